"""Tool calls, thinking and sampling defaults, through OpenAI's client and in the terminal."""

import contextlib
import dataclasses
import io
import json
import runpy
import sys
from typing import Literal

import chat_formats
import openai
import pages
import pydantic
import pytest
from chat_formats import CALLS, FORMATS, TOOLS
from pages import ROOT

from harness import cli
from harness.serve import model
from harness.serve.chat_request import Chat

ASK = {"role": "user", "content": "Weather?"}
CALL = {"id": "a", "type": "function", "function": {"name": "get", "arguments": "{}"}}
CALLING = {"role": "assistant", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "Rain."}


@pytest.fixture(scope="module")
def loaded(run):
    return model.load(run, slots=2, context=1536, reuse=False)


@pytest.fixture
def assistant(loaded, serving, tmp_path):
    """Serves the tiny model with a format's tokenizer and template. Gives a client and that tokenizer."""
    with contextlib.ExitStack() as stack:

        def assistant(name):
            tokenizer = chat_formats.tokenizer(tmp_path / "tokenizer", name)
            url = stack.enter_context(serving(dataclasses.replace(loaded, tokenizer=tokenizer)))
            return stack.enter_context(openai.OpenAI(base_url=url, api_key="unused", max_retries=0)), tokenizer

        yield assistant


def ask(client, stream, **body):
    if not stream:
        return client.chat.completions.create(model="tiny", **body)
    with client.chat.completions.stream(model="tiny", stream_options={"include_usage": True}, **body) as events:
        return events.get_final_completion()


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss", "gemma-4"])
@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_tool_loop_completes(assistant, script, monkeypatch, name, stream):
    (client, tokenizer), format = assistant(name), FORMATS[name]
    script(format.thought + format.calls, tokenizer)
    (first,) = ask(client, stream, messages=[ASK], tools=TOOLS).choices
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.content or None) == ("tool_calls", None)
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLS[: format.count]
    assert len({call.id for call in calls}) == format.count

    prompts, encode = [], tokenizer.encode
    script(format.thought + format.answer_header + "It rains.", tokenizer)
    monkeypatch.setattr(tokenizer, "encode", lambda text: prompts.append(text) or encode(text))
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"Result of {call.function.name}."} for call in calls
    ]
    for message in (first.message, first.message.model_dump()):
        (second,) = ask(client, stream, messages=[ASK, message, *results], tools=TOOLS).choices
        reply = second.message
        assert (second.finish_reason, reply.content, reply.reasoning_content) == ("stop", "It rains.", "hm")
        assert not reply.tool_calls
        assert "*hm*" in prompts[-1] and "Result of get." in prompts[-1]


@pytest.fixture
def cued(assistant, script, monkeypatch):
    """Gives the client of a model that writes the first of some replies whose cue is in its prompt."""

    def cued(replies):
        client, tokenizer = assistant("qwen3")

        def encode_and_script(prompt, encode=tokenizer.encode):
            script(encode(next(reply for cue, reply in replies.items() if cue in prompt)))
            return encode(prompt)

        monkeypatch.setattr(tokenizer, "encode", encode_and_script)
        return client

    return cued


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("stream", [False, True])
def test_the_benchmarks_conversation_takes_two_calls(cued, stream):
    replies = {
        '{"city": "Bergen"}': "In Bergen.",
        '{"order_number": 4817}': calling("track_order", order_number=4817),
        "Ingrid": calling("find_order", customer="Ingrid"),
    }
    converse = runpy.run_path(str(ROOT / "benchmarks/tool_conversation.py"))["converse"]
    assert converse(cued(replies), stream=stream, required=2) == "In Bergen."


def test_the_manuals_tool_loop_runs(cued, monkeypatch):
    client = cued({'{"city": "Bergen", "rain": true}': "It is.", "raining": calling("get_weather", city="Bergen")})
    monkeypatch.setattr(openai, "OpenAI", lambda **_: client)
    (example,) = (block for block in pages.blocks(ROOT / "docs/deploy.md", "python") if "tool_calls" in block)
    printed = []
    exec(example.replace('"smol"', '"tiny"'), {"print": printed.append})
    assert printed == ["It is."]


def test_a_call_that_the_model_only_spells_is_text(assistant, script, tmp_path):
    client, tokenizer = assistant("qwen3")
    spell = chat_formats.tokenizer(tmp_path / "plain", "qwen3", special=False).encode
    calls = FORMATS["qwen3"].calls
    script([*tokenizer.encode("<think>"), *spell("No </think>"), *tokenizer.encode("</think>"), *spell(calls)])
    (choice,) = ask(client, False, messages=[ASK], tools=TOOLS).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("No </think>", calls)
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)


class Paint(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    glossy: bool


@pytest.mark.parametrize("name", ["glm-4.5", "deepseek-v3", "no tools"])
def test_a_random_model_is_held_to_the_chosen_tool(assistant, name):
    choices = (
        assistant(name)[0]
        .chat.completions.parse(
            model="tiny",
            messages=[ASK],
            tools=[openai.pydantic_function_tool(Paint, name=name) for name in ("paint", "other")],
            tool_choice={"type": "function", "function": {"name": "paint"}},
            reasoning_effort="none",
            n=2,
            seed=0,
        )
        .choices
    )
    for choice in choices:
        (call,) = choice.message.tool_calls
        assert (call.function.name, type(call.function.parsed_arguments)) == ("paint", Paint)


def test_stops_apply_to_the_answer_and_thinking_is_counted(assistant, script):
    client, tokenizer = assistant("qwen3.5")
    script("a. b.</think>\n\nYes. No.", tokenizer)
    reply = ask(client, False, messages=[ASK], stop=".")
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == ("a. b.", "Yes")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("a. b.") + 1
    (cut,) = ask(client, False, messages=[ASK], max_tokens=2).choices
    assert (cut.finish_reason, cut.message.reasoning_content, cut.message.content) == ("length", "a.", "")


def test_mistakes_with_tools_are_refused(assistant):
    client, _ = assistant("qwen3")
    bad_arguments = CALL | {"function": {"name": "get", "arguments": "{"}}
    for body, message in [
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "give .none."),
        ({"tools": TOOLS * 2}, "Two tools have the name"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools.0.function.name"),
        (
            {"tools": [{"type": "function", "function": {"name": "a", "description": "a" * 2**18}}]},
            "all tools together",
        ),
        ({"messages": [ASK, RESULT]}, "no call with that id"),
        ({"messages": [ASK, CALLING, RESULT, RESULT]}, "Message 3"),
        ({"messages": [ASK, CALLING, {"role": "tool", "content": ""}]}, "go together"),
        ({"messages": [ASK, CALLING | {"tool_calls": [bad_arguments]}]}, "give a JSON object"),
        ({"messages": [ASK | {"tool_calls": [CALL]}]}, "only the assistant"),
        ({"messages": [{"role": "user"}]}, "needs its content"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            ask(client, False, **{"messages": [ASK]} | body)


@pytest.mark.parametrize(
    ("config", "body", "expected"),
    [
        ({}, {}, (1, 0, 1)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {}, (0.6, 20, 1)),
        ({"temperature": 0.6, "top_k": 20, "top_p": 0.9}, {"temperature": 1, "top_k": 0, "top_p": None}, (1, 0, 0.9)),
        ({"do_sample": False, "temperature": 0.6}, {}, (0, 0, 1)),
        ({"temperature": 0.6, "top_p": 7}, {}, (1, 0, 1)),
    ],
)
def test_the_models_sampling_defaults_fill_in_a_request(edited, loaded, monkeypatch, capsys, config, body, expected):
    folder = edited(lambda copy: (copy / "generation_config.json").write_text(json.dumps(config)))
    monkeypatch.setattr(model.StoredModel, "load", lambda *_, **__: loaded)
    request = Chat.parse(json.dumps({"messages": [ASK], **body}).encode(), 100)
    (sampling, neutral) = (
        request.generations(model.load(folder, slots=1, context=None, model_sampling=flag))[0].sampling
        for flag in (True, False)
    )
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == expected
    assert (neutral.temperature, neutral.top_k, neutral.top_p) == (1, 0, 1)
    assert ("has a bad top_p" in capsys.readouterr().err) == (config.get("top_p") == 7)


def test_the_terminal_keeps_thinking_out_of_the_replies(run, loaded, script, tmp_path, monkeypatch, capsys):
    tokenizer, format = chat_formats.tokenizer(tmp_path, "gpt-oss"), FORMATS["gpt-oss"]
    script(format.thought + format.answer_header + "Hello.", tokenizer)
    prompts, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: prompts.append(text) or encode(text))
    monkeypatch.setattr(model, "CachedTokenizer", lambda _: tokenizer)
    monkeypatch.setattr(model.StoredModel, "load", lambda *_, **__: dataclasses.replace(loaded, tokenizer=tokenizer))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nAgain\n"))
    assert cli.main(["chat", str(run)]) == cli.main(["generate", str(run), "--chat", "--prompt=Hi"]) == 0
    assert capsys.readouterr() == ("Hello.\n" * 3, "Thinking: hm\n\n" * 3)
    assert "(user)Hi(assistant)Hello.(user)Again(assistant)" in prompts
