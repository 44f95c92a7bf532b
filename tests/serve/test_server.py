"""The server, through OpenAI's client, against transformers on the dequantized model."""

import concurrent.futures
import http.client
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.parse

import numpy as np
import openai
import psutil
import pytest
import scipy.special
import tiny
import transformers

from harness import cli
from harness.common.quantities import format_size, parse_size
from harness.llm import clients
from harness.serve import intake, mailbox, model, scoring, server, worker

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

CONTEXT = 640  # More than one chunk of a prompt.
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
HELLO = [{"role": "user", "content": "it was"}]
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def loaded(run):
    return model.load(run, slots=4, context=CONTEXT, speculate=False)  # Some tests count or hold back its steps.


@pytest.fixture(scope="module")
def client(loaded, serving):
    with serving(loaded) as url, openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=300) as client:
        yield client


@pytest.fixture(scope="module")
def oracle(exported):
    network = transformers.AutoModelForCausalLM.from_pretrained(exported)
    return lambda tokens: scipy.special.log_softmax(tiny.logits(network, [tokens])[0], axis=-1)


@pytest.fixture
def gate(loaded, monkeypatch):
    """Each step of decoding waits for a permit. `sizes` has the number of sequences in those that were asked for."""
    permits, step = threading.Semaphore(0), loaded.batch.step
    permits.sizes = []

    def gated(slots, tokens):
        permits.sizes.append(len(slots))
        permits.acquire()
        return step(slots, tokens)

    monkeypatch.setattr(loaded.batch, "step", gated)
    yield permits
    permits.release(10_000)


def connect(client):
    return http.client.HTTPConnection(urllib.parse.urlsplit(str(client.base_url)).netloc, timeout=300)


def raw(client, method, path, body=None, headers=JSON):
    connection = connect(client)
    connection.request(method, path, body, headers)
    response = connection.getresponse()
    result = response.status, response.read().decode()
    connection.close()
    return result


def health(client):
    return json.loads(raw(client, "GET", "/health")[1])


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_the_model_is_listed(client):
    assert [(one.id, one.max_model_len) for one in client.models.list()] == [("tiny", CONTEXT)]
    assert client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model="gpt", prompt="a")
    assert caught.value.code == "model_not_found"


def test_a_chat_is_what_transformers_would_write(client, exported, oracle, loaded):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "be that"}]}, *HELLO]
    reply = client.chat.completions.create(messages=messages, max_tokens=12, logprobs=True, top_logprobs=3, **GREEDY)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    prompt = tokenizer("system: be that\nuser: it was\nassistant: ").input_ids
    by_bytes = {loaded.token_bytes(token): token for token in range(tiny.VOCABULARY)}
    (choice,) = reply.choices
    tokens = [by_bytes[bytes(entry.bytes)] for entry in choice.logprobs.content]
    expected = np.sort(oracle(prompt + tokens)[len(prompt) - 1 : -1])[:, :-4:-1]
    found = [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]
    np.testing.assert_allclose(found, expected, atol=0.02)
    assert [entry.logprob for entry in choice.logprobs.content] == [row[0] for row in found]
    assert choice.message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (choice.finish_reason, reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        "length",
        len(prompt),
        12,
    )


def test_an_echoed_prompt_of_two_chunks_is_scored_as_in_transformers(client, oracle):
    prompt = tiny.tokens(530).tolist()
    found = client.completions.create(prompt=prompt, max_tokens=0, echo=True, logprobs=0, **GREEDY).choices[0].logprobs
    assert found.token_logprobs[0] is None
    np.testing.assert_allclose(found.token_logprobs[1:], oracle(prompt)[np.arange(529), prompt[1:]], atol=0.03)


def test_echoed_tokens_lie_at_their_offsets(client, script):
    script(" to be")
    (choice,) = client.completions.create(model="tiny", prompt="<end>it was", echo=True, logprobs=1).choices
    assert choice.text == "".join(choice.logprobs.tokens) == "<end>it was to be"
    assert choice.logprobs.text_offset == np.cumsum([0, *map(len, choice.logprobs.tokens[:-1])]).tolist()


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (None, "né 日本語 🙂\u2028 the end"),
        ("語 🙂", "né 日本"),
        (["he e", "本x"], "né 日本語 🙂\u2028 t"),
        ("end!", None),
    ],
)
def test_characters_and_stops_span_tokens(client, script, stop, expected):
    text = "né 日本語 🙂\u2028 the end"
    assert len(script(text)) > len(text)
    options = {"model": "tiny", "messages": HELLO, "stop": stop}
    whole = client.chat.completions.create(**options)
    *chunks, last = client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **options)
    deltas = [chunk.choices[0] for chunk in chunks]
    assert whole.choices[0].message.content == "".join(one.delta.content for one in deltas) == (expected or text)
    assert [one.finish_reason for one in deltas] == [None] * (len(deltas) - 1) + ["stop"]
    assert [one.delta.role for one in deltas[:2]] == ["assistant", None]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_special_token_can_be_a_stop(client, script):
    script("it<end> was")
    assert client.completions.create(prompt="a", stop="<end>", **GREEDY).choices[0].text == "it"


def test_a_seed_repeats_and_choices_differ(client):
    def texts(**options):
        return [one.text for one in client.completions.create(model="tiny", prompt=["it", "a"], n=3, **options).choices]

    assert texts(seed=-1) == texts(seed=-1) != texts(seed=2)
    assert len({*texts(seed=1)[:3], *texts()[:3], *texts()[:3]}) == 9
    assert len(set(texts(top_p=0)[:3])) == 1
    streamed = [""] * 6
    for chunk in client.completions.create(model="tiny", prompt=["it", "a"], n=3, seed=2, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts(seed=2)


def test_a_reply_keeps_to_its_schema(client):
    properties = {"big": {"type": "boolean"}, "name": {"enum": ["né", "b"]}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    format = {"type": "json_schema", "json_schema": {"name": "thing", "schema": schema}}
    for one in client.chat.completions.create(
        model="tiny", messages=HELLO, response_format=format, n=3, seed=0
    ).choices:
        reply = json.loads(one.message.content)
        assert (one.finish_reason, type(reply["big"]), reply["name"] in ("né", "b")) == ("stop", bool, True)


def test_it_can_be_the_llm_of_a_search(client, monkeypatch):
    monkeypatch.setattr(clients, "_SHORT_REPLY_TOKENS", CONTEXT // 2)
    ours, schema = clients.Server("tiny", str(client.base_url), 300), {"enum": ["yes"]}
    assert ours(clients.LlmRequest(HELLO, schema, 0)).reply == '"yes"'


def test_clients_join_a_running_batch_and_get_the_text_that_they_would_alone(client, gate):
    def text(number):
        prompt = tiny.text(3 + 5 * number, seed=number)
        return client.completions.create(prompt=prompt, max_tokens=30 - 3 * number, **GREEDY).choices[0].text

    def load():
        return sum(health(client).values())

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = [pool.submit(text, 0)]
        until(lambda: gate.sizes)
        results += [pool.submit(text, number) for number in range(1, 8)]
        until(lambda: load() == 8)
        gate.release(10_000)
    assert (gate.sizes[0], max(gate.sizes)) == (1, 4)
    assert [result.result() for result in results] == [text(number) for number in range(8)]


def test_a_later_turn_reuses_the_cache(client, loaded):
    options = {"prompt": tiny.text(50, seed=99), "max_tokens": 4, **GREEDY}
    first, second = (client.completions.create(**options) for _ in range(2))
    assert first.usage.prompt_tokens_details.cached_tokens < 5
    assert second.usage.prompt_tokens_details.cached_tokens == (first.usage.prompt_tokens - 1) * loaded.batch.reuses
    assert first.choices == second.choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slots_and_its_place_in_the_queue(client, gate, stream):
    connection, body = connect(client), {"prompt": "a", "n": 6, "max_tokens": 600, "ignore_eos": True, "stream": stream}
    connection.request("POST", "/v1/completions", json.dumps(body), JSON)
    until(lambda: gate.sizes)
    assert health(client) == {"running": 4, "waiting": 2}
    connection.close()
    until(lambda: gate.release() or health(client) == {"running": 0, "waiting": 0})
    assert len(gate.sizes) < 599


def test_the_context_can_be_filled_but_not_passed(client):
    prompt = tiny.tokens(CONTEXT - 3).tolist()
    assert client.completions.create(prompt=prompt, **GREEDY).usage.total_tokens == CONTEXT
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT}") as caught:
            client.completions.create(prompt=prompt, max_tokens=4, stream=stream, **GREEDY)
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.chat.completions.create(messages=[{"role": "user", "content": tiny.text(CONTEXT)}], **GREEDY)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tools": [{"type": "function"}]}, "tools.0.function: Field required"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"temperature": "1"}, "temperature: Input should be a valid number"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"stop": ""}, "stop"),
        ({"logit_bias": {"300": 1}}, "outside the model's 300"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"stream_options": {"include_usage": True}}, "needs stream"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only parts of the type text"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid JSON"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot be set"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}},
            "cannot be enforced",
        ),
        ({"prompt": [1, -1]}, "outside the model's 300"),
        ({"prompt": [[]]}, "give a text"),
        ({"prompt": "a", "suffix": "b"}, "does not support 'suffix'"),
        ({"prompt": ["a", "b"], "n": 65}, "128 choices"),
    ],
)
def test_what_cannot_be_honoured_is_refused(client, changes, message):
    path, body = ("/v1/completions", {}) if "prompt" in changes else ("/v1/chat/completions", {"messages": HELLO})
    status, reply = raw(client, "POST", path, json.dumps(body | changes))
    error = json.loads(reply)["error"]
    assert (status, error["type"], message in error["message"]) == (400, "invalid_request_error", True), error


def test_nulls_idle_settings_and_a_byte_order_mark_are_accepted(client):
    body = {"messages": HELLO, "max_tokens": 2, "tools": [], "audio": None, "stream": True, "logit_bias": {"7": 100}}
    body |= {"safety_identifier": "a", "prompt_cache_key": "b", "metadata": {"c": "d"}, "service_tier": "auto"}
    status, reply = raw(client, "POST", "/v1/chat/completions", json.dumps(body).encode("utf-8-sig"))
    assert (status, reply.count('"content":"\'"'), reply.endswith("\n\ndata: [DONE]\n\n")) == (200, 2, True)


def test_faults_of_http_come_in_the_same_shape(client):
    path, large = "/v1/completions", b" " * (intake.LARGEST_BODY + 1)
    replies = [
        raw(client, "POST", path, "[" * 10_000),
        raw(client, "POST", path, "[]"),
        raw(client, "GET", "/v1/models", headers={"Host": "elsewhere.example"}),
        raw(client, "POST", "/completions", "{}"),
        raw(client, "GET", path),
        raw(client, "POST", path, None, JSON | {"Content-Length": str(len(large))}),
        raw(client, "POST", path, iter([large])),
        raw(client, "POST", path, "{}", {"Content-Type": "text/plain"}),
    ]
    assert [status for status, _ in replies] == [400, 400, 403, 404, 405, 413, 413, 415]
    assert all(json.loads(reply)["error"]["message"] for _, reply in replies)


def test_a_full_queue_refuses(client, monkeypatch):
    monkeypatch.setattr(worker, "MOST_GENERATIONS", 2)
    with pytest.raises(openai.RateLimitError):
        client.completions.create(prompt="a", n=3, **GREEDY)


@pytest.fixture
def unread(client):
    """Opens a stream of many long replies, and does not read it."""
    connection = connect(client)
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)

    def unread(**changes):
        body = {"prompt": "a", "n": 128, "max_tokens": 600, "ignore_eos": True, "logprobs": 20, "stream": True}
        connection.request("POST", "/v1/completions", json.dumps(body | changes), JSON)
        return connection

    yield unread
    connection.close()
    until(lambda: health(client) == {"running": 0, "waiting": 0})


@pytest.fixture
def pauses(monkeypatch):
    """The mailboxes that have asked the engine to pause, once it has."""
    paused, pause = [], worker.Worker._pause

    def noted(self, box, is_paused):
        pause(self, box, is_paused)
        self._commands.put(lambda: paused.append(box) if is_paused else paused.remove(box))

    monkeypatch.setattr(worker.Worker, "_pause", noted)
    return paused


def test_a_stream_that_is_not_read_is_paused_while_others_are_served(client, unread, pauses):
    options = {"prompt": "it", "n": 4, "max_tokens": 30, **GREEDY}
    expected = client.completions.create(**options).choices
    connection = unread(n=8, max_tokens=100)
    until(lambda: pauses)
    assert client.completions.create(**options).choices == expected
    assert sum(health(client).values()) > 0
    assert len(pauses[0]._events) <= mailbox.MOST_UNREAD
    *chunks, done = connection.getresponse().read().decode().strip().split("\n\n")
    scored = [json.loads(chunk.removeprefix("data: "))["choices"][0]["logprobs"]["tokens"] for chunk in chunks]
    assert (sum(map(len, scored)), done) == (800, "data: [DONE]")


def test_a_stream_that_stays_unread_is_ended(client, unread, pauses, monkeypatch):
    monkeypatch.setattr(worker, "STALL_SECONDS", 0)
    connection = unread()
    until(lambda: pauses and health(client) == {"running": 0, "waiting": 0})
    assert "was not read for 0 seconds" in connection.getresponse().read().decode()[-300:]


def test_large_requests_that_fill_the_queue_do_not_shut_out_a_small_one(client, unread, monkeypatch):
    monkeypatch.setattr(worker, "MOST_GENERATIONS", 128)
    unread()
    until(lambda: sum(health(client).values()) == 128)
    with pytest.raises(openai.RateLimitError):
        client.completions.create(prompt="a", n=2, **GREEDY)
    assert client.completions.create(prompt="a", **GREEDY).usage.completion_tokens == 16
    monkeypatch.setattr(worker, "FEW_REQUESTS", 1)
    with pytest.raises(openai.RateLimitError):
        client.completions.create(prompt="a", **GREEDY)


HUGE = "it was in the " * 270_000


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": HUGE}, "maximum context length"),
        ({"prompt": ["it was " * 200] * 127 + [HUGE[:2_000_000]]}, "maximum context length"),
        ({"prompt": [1] * 1_000_000}, "maximum context length"),
        ({"prompt": [""] * 900_000}, "up to 128 prompts"),
        ({"prompt": "a", "stop": ["a"] * 700_000}, "at most 16"),
        ({"prompt": "a", "logit_bias": dict.fromkeys(range(200_000), "a")}, "1024 keys"),
        ({"prompt": "a", **dict.fromkeys(range(200_000), 1)}, "1024 keys"),
        ({"messages": [{"role": "user", "content": HUGE}]}, "maximum context length"),
        ({"messages": [{"role": "user", "content": HUGE[:7000]}] * 500}, "maximum context length"),
        ({"messages": [{}] * 900_000}, "900000 messages"),
        ({"messages": HELLO, "metadata": dict.fromkeys(range(200_000), 1)}, "1024 keys"),
        (
            {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": HUGE}}}},
            "a schema may have",
        ),
    ],
    ids=itertools.count(),
)
def test_an_oversized_request_is_refused_without_being_tokenized(client, loaded, monkeypatch, body, message):
    lengths, encode = [], loaded.tokenizer.encode
    monkeypatch.setattr(loaded.tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text))
    status, reply = raw(
        client, "POST", "/v1/completions" if "prompt" in body else "/v1/chat/completions", json.dumps(body)
    )
    assert (status, message in reply) == (400, True), reply
    assert sum(lengths) < 20_000


def test_large_requests_wait_apart_from_small_ones_within_a_budget(client, loaded, monkeypatch):
    entered, released, encode = threading.Event(), threading.Event(), loaded.tokenizer.encode

    def slow_if_long(text):
        if len(text) > 1000:
            entered.set()
            released.wait()
        return encode(text)

    def post():
        return raw(client, "POST", "/v1/completions", json.dumps({"prompt": HUGE[: intake.SMALL_BODY + 1000]}))[0]

    monkeypatch.setattr(loaded.tokenizer, "encode", slow_if_long)
    monkeypatch.setattr(intake, "LARGE_BODIES", 41_000)
    with concurrent.futures.ThreadPoolExecutor(41) as pool:  # More than the event loop has threads.
        try:
            results = [pool.submit(post) for _ in range(41)]
            assert next(concurrent.futures.as_completed(results)).result() == 429
            assert entered.wait(300)
            assert client.completions.create(prompt="a", **GREEDY).usage.completion_tokens == 16
        finally:
            released.set()
    assert (sorted(result.result() for result in results), post()) == ([400] * 40 + [429], 400)


def test_a_response_that_is_held_whole_is_bounded(client, monkeypatch):
    monkeypatch.setattr(mailbox, "MOST_ALTERNATIVES", 100)
    options = {"prompt": [1] * 7, "logprobs": 20, **GREEDY}
    assert client.completions.create(max_tokens=5, **options).usage.completion_tokens == 5
    for more in ({"max_tokens": 600}, {"max_tokens": 0, "echo": True}):
        with pytest.raises(openai.BadRequestError, match="Stream it"):
            client.completions.create(**options, **more)
    assert len(list(client.completions.create(max_tokens=6, stream=True, **options))) == 6
    until(lambda: health(client) == {"running": 0, "waiting": 0})


def test_a_missing_package_is_named(client, loaded, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(openai.InternalServerError, match="llguidance"):
        client.chat.completions.create(model="tiny", messages=HELLO, response_format={"type": "json_object"})


@pytest.mark.parametrize(("fault", "message"), [(lambda *_: 1 / 0, "log"), (lambda *_: [np.full(3, np.nan)], "finite")])
def test_the_server_outlives_a_step_that_fails(client, loaded, monkeypatch, fault, message):
    expected = client.completions.create(prompt="it", **GREEDY).choices
    with monkeypatch.context() as patch:
        patch.setattr(loaded.batch, "step", fault)
        with pytest.raises(openai.InternalServerError, match=message):
            client.completions.create(prompt="it", **GREEDY)
        with pytest.raises(openai.APIError, match=message):
            list(client.completions.create(prompt="it", stream=True, **GREEDY))
    assert client.completions.create(prompt="it", **GREEDY).choices == expected


def test_evaluations_get_the_likelihoods_of_transformers_and_the_servers_text(client, loaded, oracle):
    context, long = tiny.tokens(20).tolist(), tiny.tokens(CONTEXT + 9, seed=1).tolist()
    pairs = [(context, [5, 6]), (long, [7, 8, 9]), ([], [4]), (context, [int(oracle(context)[-1].argmax())])]
    found = dict(scoring.likelihoods(loaded, pairs))
    for index, (before, after) in enumerate(pairs):
        rows = oracle(((before or [0]) + after)[-CONTEXT - 1 : -1])[-len(after) :]
        assert found[index] == (pytest.approx(rows[np.arange(len(after)), after].sum(), abs=0.03), index == 3)

    generation = scoring.generation_request(loaded, long, 9, [], {"temperature": 0.0})
    expected = client.completions.create(model="tiny", prompt=long[9 - CONTEXT :], max_tokens=9, temperature=0)
    assert list(scoring.texts(loaded, [generation])) == [(0, expected.choices[0].text)]


def test_the_command_serves_behind_a_key_until_it_is_interrupted(run, client):
    command = [sys.executable, "-m", "harness", "serve", str(run), "--port=0", "--batch=2", f"--context={CONTEXT}"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"HARNESS_API_KEY": "k1"}
    ) as own:
        try:
            url = own.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=url, api_key="k1", max_retries=0) as keyed:
                reply = keyed.completions.create(prompt="it", **GREEDY | {"model": "tiny-run"})
                with pytest.raises(openai.AuthenticationError):
                    keyed.with_options(api_key="k2").models.list()
                assert raw(keyed, "POST", "/v1/completions", '{"prompt": "a"}')[0] == 401
        finally:
            own.send_signal(signal.SIGINT)
    assert (own.returncode, reply.choices) == (0, client.completions.create(prompt="it", **GREEDY).choices)


def test_the_server_says_what_memory_it_takes(loaded):
    arch = loaded.batch._decoder.arch
    per_token = 2 * 2 * arch.layers * arch.kv_heads * arch.head_dim
    assert loaded.batch.cache_bytes == 4 * CONTEXT * per_token
    said = model.describe_memory(loaded)
    assert f"takes {format_size(per_token)} more for each token" in said
    now = parse_size(said.removeprefix("Memory: ").partition(" now")[0])
    assert now == pytest.approx(psutil.Process().memory_info().rss, rel=0.1)


def test_the_command_refuses_what_cannot_start(run, capsys, monkeypatch):
    def refusal(*flags):
        assert cli.main(["serve", str(run), "--port=0", *flags]) == 2
        return capsys.readouterr().err

    with server.bind("127.0.0.1", 0) as taken:
        assert "Choose another" in refusal(f"--port={taken.getsockname()[1]}")
    assert "context is 2048" in refusal("--context=2049")
    monkeypatch.setattr(model.device_memory, "serving_bytes", lambda *_: 2**60)
    assert "smaller batch" in refusal()
    monkeypatch.setenv("HARNESS_API_KEY", "")
    assert "HARNESS_API_KEY is empty" in refusal()
