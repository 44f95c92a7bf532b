"""A stand-in for an LLM's server, on loopback."""

import contextlib
import http.server
import json
import threading

KEY = "sk-never-stored"
TOKENS = 700


def completion(content, finish_reason="stop"):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": content}}
    return 200, json.dumps({"choices": [choice], "usage": {"total_tokens": TOKENS}})


def answer(**fields):
    return completion(json.dumps({"reason": "because"} | fields))


def sensible(body, edit=None):
    """One of the edits that are on offer, or a valid formula. Its seed decides which."""
    properties, seed = body["response_format"]["json_schema"]["schema"]["properties"], body["seed"]
    if "edits" in properties:
        offered = properties["edits"]["items"]["enum"]
        return answer(edits=[edit if edit in offered else offered[seed % len(offered)]])
    prompt, number = body["messages"][0]["content"], 0.2 + seed % 1000 / 5000
    if "quantile" in prompt.partition("Known formulas:")[2]:
        return answer(formula=f"(1 + {number}) * normal_quantile(p)")
    if "kurtosis" in prompt.partition("Known formulas:")[2]:
        return answer(formula=f"1 - {number} / bits")
    return answer(formula=f"1 + {number} * depth" if "The prior now" in prompt else f"activation ** {number}")


def _trickle(handler, done):
    handler.send_response(200)
    handler.end_headers()
    for _ in range(500):
        handler.wfile.write(b"" if done.wait(0.02) else b" ")


def silence(handler, done):
    done.wait(10)


def breaking_off(handler, done):
    handler.send_response(200)
    handler.send_header("Content-Length", 1000)
    handler.end_headers()
    handler.wfile.write(b'{"choices": [')


def flood(status):
    def write(handler, done):
        handler.send_response(status)
        handler.end_headers()
        for _ in range(256):
            handler.wfile.write(b" " * 2**20)
        handler.server.flooded = True

    return write


@contextlib.contextmanager
def serving():
    """Gives each chat the `reply` set on it, or what that makes of its body; and `listing` for the list of models.

    A reply is a status and a body, a function above that writes its own, or None for a trickle of spaces.
    """
    done = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(running.listing)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            running.requests.append((self.path, self.headers["Authorization"], body))
            self.answer(running.reply(body) if callable(running.reply) else running.reply)

        def answer(self, reply):
            if not isinstance(reply, tuple):
                with contextlib.suppress(ConnectionError):
                    (reply or _trickle)(self, done)
                return
            self.send_response(reply[0])
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(reply[1].encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.reply, running.flooded = [], sensible, False
        running.listing = 200, json.dumps({"object": "list", "data": [{"id": "m", "object": "model"}]})
        running.options = {"llm__model": "m", "llm__base_url": f"http://127.0.0.1:{running.server_port}/v1"}
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        done.set()
        running.shutdown()
