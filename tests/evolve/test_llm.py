"""The LLM proposer, in process and against a stand-in server on loopback."""

import contextlib
import http.server
import json
import threading

import pytest

from harness.compress.operators import Gptq
from harness.compress.recipe import CLASSES, shipped
from harness.evolve import llm_proposer

KEY = "sk-never-stored"


def completion(content, finish_reason="stop"):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": content}}
    return 200, json.dumps({"choices": [choice]})


def answer(recipe, **changes):
    return completion(json.dumps({"reason": "because"} | llm_proposer.as_reply(shipped(recipe), "down") | changes))


@pytest.fixture
def server(monkeypatch):
    """Gives each request the `reply` set on it; for None, only a trickle of spaces."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    done = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            running.requests.append((self.path, self.headers["Authorization"], body))
            if running.reply is None:
                self.send_response(200)
                self.end_headers()
                with contextlib.suppress(ConnectionError):
                    for _ in range(500):
                        self.wfile.write(b"" if done.wait(0.02) else b" ")
                return
            self.send_response(running.reply[0])
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(running.reply[1].encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests = []
        running.options = {"llm__model": "m", "llm__base_url": f"http://127.0.0.1:{running.server_port}/v1"}
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        done.set()
        running.shutdown()


def test_a_server_is_asked_for_the_schema_and_only_once(search, server):
    server.reply = answer("gptq")
    for _ in range(2):
        child = search(1, search__proposers="llm", **server.options).candidates[1]
    ((path, authorization, body),) = server.requests
    assert (path, authorization, body["model"]) == ("/v1/chat/completions", f"Bearer {KEY}", "m")
    assert body["response_format"]["json_schema"] == {"name": "edit", "strict": True, "schema": llm_proposer.schema()}
    assert [child.recipe.steps(name).rounding for name in CLASSES].count(Gptq()) == 1
    assert (child.reason, child.transcript["request"]) == ("because", body["messages"][0]["content"])


@pytest.mark.parametrize(
    ("reply", "failure"),
    [
        (completion("Have you tried more bits?"), "not a valid recipe"),
        (completion("[]"), "not a valid recipe"),
        (answer("rtn", hadamard={"block": 7}), "not a valid recipe"),
        (answer("rtn"), "repeats an earlier recipe"),
        (completion('{"reason": "be', "length"), "cut off"),
        (completion(None), "empty"),
        ((200, "{}"), "not a chat completion"),
        ((200, "<html>"), "not a chat completion"),
        ((401, json.dumps({"error": {"message": f"bad key {KEY}"}})), "status 401"),
        ((429, "{}"), "status 429"),
        (None, "did not answer within"),
    ],
)
def test_a_useless_llm_costs_only_its_proposals(search, server, tmp_path, reply, failure):
    server.reply = reply
    timeout = "0.2s" if reply is None else "30s"
    found = search(2, search__proposers=("llm", "graph"), llm__timeout=timeout, **server.options)
    assert found.evaluations == 2
    (note,) = found.notes(2)
    assert "llm proposer gave nothing usable" in note
    assert failure in note
    assert KEY.encode() not in (tmp_path / "workspace" / "workspace.sqlite").read_bytes()


def test_a_search_with_no_working_proposer_says_so(search, server):
    server.reply = (500, "{}")
    assert "ended after 0 of 9 evaluations" in search(9, search__proposers="llm", **server.options).notes(9)[-1]
    server.reply = answer("gptq")
    assert search(1, search__proposers="llm", **server.options).evaluations == 1  # Once mended, it is asked again.


def test_the_grammar_makes_even_a_random_model_write_a_valid_recipe(search, llama):
    found = search(1, search__proposers="llm", llm__model=llama)
    assert found.evaluations == 1
    assert list(json.loads(found.candidates[-1].transcript["reply"])) == llm_proposer.schema()["required"]


def test_an_llm_that_answered_badly_stays_left_out(search, server):
    server.reply = completion("{", "length")
    for _ in range(2):
        search(1, search__proposers="llm", **server.options)
    assert len(server.requests) == 5
