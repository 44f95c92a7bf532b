"""Tool calls, their results and reasoning go through the chat template, and nothing is dropped without a word."""

import csv
import json

import corpora
import pyarrow
import pyarrow.parquet
import pytest
import transformers

CHATML = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<{{ m.role }}>"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}"
)
SCHEMA = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
# In the form that transformers documents.
MESSAGES = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Is it cold"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": '{"degrees": -3}'},
    {"role": "assistant", "content": "Quite", "reasoning_content": "Below zero"},
]
SHAREGPT = {
    "conversations": [
        {"from": "human", "value": "Is it cold"},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": '{"degrees": -3}'},
        {"from": "gpt", "value": "Quite", "reasoning": "Below zero"},
    ],
    "system": "Be brief",
    "tools": json.dumps([SCHEMA]),
}
OPENAI_CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
OPENAI = {
    "messages": [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": "Is it cold"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "call_1", "function": OPENAI_CALL}]},
        {"role": "tool", "tool_call_id": "call_1", "content": '{"degrees": -3}'},
        MESSAGES[-1],
    ],
    "tools": TOOLS,
}
ROWS = {
    "sharegpt": SHAREGPT,
    "openai": OPENAI,
    "functions": {
        "messages": [
            *MESSAGES[:2],
            {"role": "assistant", "function_call": OPENAI_CALL},
            {"role": "function", "name": "weather", "content": {"degrees": -3}},
            MESSAGES[-1],
        ],
        "functions": [SCHEMA],
    },
    "parts": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Is it "}, {"type": "text", "text": "cold"}]},
            {"role": "assistant", "content": [{"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": '{"degrees": -3}'}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Below zero"}, {"text": "Quite"}]},
        ],
        "system": "Be brief",
        "tools": [SCHEMA],
    },
}
EVERYTHING = ("Be brief", "Is it cold", "Oslo", "degrees", "Below zero", "Quite", "properties")


@pytest.fixture
def read(workspace, llama, spec_path, tmp_path):
    """Returns a file's decoded tokens and the notes on it, under a template."""

    def under(template, path, **settings):
        if not (model := tmp_path / "model").exists():
            corpora.model_with(llama, model, template=template)
        corpus = corpora.corpus_of(workspace, model, spec_path, data__calibration=path, **settings)
        return corpus.tokenizer.decode(corpus.tokens("calibration")), corpus.notes()

    return under


def test_every_form_gives_what_transformers_renders(read, tmp_path):
    paths = [corpora.write_rows(tmp_path / f"{name}.jsonl", [row]) for name, row in ROWS.items()]
    other_tools = [{"type": "function", "function": {"name": "clock", "description": "The time"}}]
    rows = pyarrow.Table.from_pylist(
        [OPENAI, OPENAI | {"tools": other_tools}]
    )  # Each gets the other's fields as nulls.
    pyarrow.parquet.write_table(rows[:1], tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([SHAREGPT, [json.dumps(SHAREGPT["conversations"]), "Be brief", SHAREGPT["tools"]]])
    found = [read(CHATML, path) for path in (*paths, tmp_path / "a.parquet", tmp_path / "a.csv")]
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    expected = oracle.apply_chat_template(MESSAGES, tools=TOOLS, tokenize=False)
    assert all(text in expected for text in EVERYTHING)
    assert found == [(expected, [])] * len(found)


LACKING = {
    "prints only content": "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}",
    "skips other roles": "{% for m in messages if m.role in ['user', 'assistant'] %}<{{ m.content }}>{% endfor %}",
    "wants alternation": (
        "{% for m in messages %}{{ raise_exception('no') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
        "<{{ m.content | trim }}>{% endfor %}"
    ),
}


@pytest.mark.parametrize("kind", LACKING)
def test_what_a_template_has_no_place_for_is_given_as_text(read, tmp_path, kind):
    narrated = SHAREGPT | {"conversations": [{"from": "narrator", "value": "Dawn"}, *SHAREGPT["conversations"]]}
    text, (note,) = read(LACKING[kind], corpora.write_rows(tmp_path / "a.jsonl", [narrated, OPENAI]))
    assert [text.count(part) for part in (*EVERYTHING, "Dawn")] == [2] * len(EVERYTHING) + [1]
    assert "In 2 conversations of a.jsonl" in note


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("{{ raise_exception('no') if c.id | length != 9 }}{{ c.function.arguments | tojson }}", '{"city": "Oslo"}'),
        ("{{ '=' + c.function.arguments }}", '={"city": "Oslo"}'),
    ],
    ids=["ids of nine characters", "arguments as text"],
)
def test_a_particular_template_still_renders_calls_itself(read, tmp_path, call, expected):
    template = CHATML.replace("{{ c.function.arguments | tojson }}", call)
    text, notes = read(template, corpora.write_rows(tmp_path / "a.jsonl", [OPENAI]))
    assert f"<call>weather{expected}<tool>" in text and not notes


def test_schemas_stay_where_the_template_puts_them_if_it_lacks_only_calls(read, tmp_path):
    template = CHATML.replace("m.tool_calls or []", "[]")
    text, _ = read(template, corpora.write_rows(tmp_path / "a.jsonl", [OPENAI]))
    assert text.startswith(f"<tools>{json.dumps(TOOLS)}</tools>") and f"<assistant>{json.dumps(CALL)}<tool>" in text


def test_what_is_still_left_out_is_counted(read, tmp_path):
    template = "{% for m in messages[-3:] %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}{% endfor %}"
    messages = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}, {"text": "one"}]},
        {"role": "assistant", "content": "two"},
        {"role": "user", "content": "three"},
        {"role": "assistant", "content": "<think>hm</think>four"},
    ]
    text, notes = read(template, corpora.write_rows(tmp_path / "a.jsonl", [{"messages": messages}] * 2))
    assert text.startswith("<assistant>two<user>three<assistant>four")
    for note, words in zip(notes, ("leaves out 2 turns", "the reasoning of 2 turns", "2 images"), strict=True):
        assert words in note


def test_version_1_renders_conversations_as_its_reports_did(read, tmp_path):
    path = corpora.write_rows(tmp_path / "a.jsonl", [SHAREGPT, OPENAI])
    assert read(CHATML, path, version=1) == (
        '<user>Is it cold<assistant>Quite\n\n<user>Is it cold<assistant><tool>{"degrees": -3}<assistant>Quite',
        [],
    )
