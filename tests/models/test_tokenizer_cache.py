"""The cached tokenizer gives what transformers gives, and does without it where it can."""

import chat_formats
import pytest
import tiny
import tiny_tokenizers

from harness.common import installation, user_cache
from harness.common.errors import InputError
from harness.storage import tokenizer_files
from harness.storage.tokenizer import Tokenizer
from harness.storage.tokenizer_cache import CachedTokenizer, StandIn

TEXTS = ["", " ", "it was the café,\n  when 42", "<s> it<turn> is </s>\n", "a <new>  b<pad>日本", tiny.text(40)]
HELLO = [{"role": "user", "content": "it is"}]
CHAT = [{"role": "system", "content": "be"}, *HELLO, {"role": "assistant", "content": " é<b>\n"}, *HELLO]
TURNS = "{{ bos_token }}{% for m in messages %}{{ m.content }}<turn>{% endfor %}"
ADDED = {"300": {"content": "<new>", "lstrip": True, "rstrip": True, "special": False, "normalized": False}}
# In most of these, transformers changes what tokenizer.json says.
KINDS = {
    "as written": (tiny_tokenizers.byte_level, {}),
    "gpt2": (tiny_tokenizers.byte_level, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "qwen": (tiny_tokenizers.byte_level, {"tokenizer_class": "Qwen2Tokenizer", "model_type": "qwen3"}),
    "qwen3.5": (tiny_tokenizers.byte_level, {"tokenizer_class": "Qwen3_5Tokenizer", "model_type": "qwen3_5"}),
    "wrong class": (tiny_tokenizers.byte_level, {"tokenizer_class": "LlamaTokenizerFast"}),
    "llama": (tiny_tokenizers.sentencepiece, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
    "gemma": (tiny_tokenizers.sentencepiece, {"tokenizer_class": "GemmaTokenizer", "model_type": "gemma3_text"}),
    "added": (tiny_tokenizers.byte_level, {"added_tokens_decoder": ADDED, "pad_token": "<pad>", "add_bos_token": True}),
    "split": (tiny_tokenizers.byte_level, {"split_special_tokens": True}),
}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv(user_cache.FOLDER_VARIABLE, str(tmp_path_factory.mktemp("cache")))


def warm(folder):
    """A tokenizer from the cache. It has loaded transformers' if it has the attribute `original`."""
    CachedTokenizer(folder).encode("")
    return CachedTokenizer(folder)


def with_template(folder, template):
    return tiny_tokenizers.save(folder, tiny_tokenizers.byte_level(), chat_template=template)


def results(tokenizer):
    encoded = [tokenizer.encode(text, special_tokens=special) for text in TEXTS for special in (False, True)]
    tokens = [*encoded, *tiny.tokens(20, 6)]
    return {
        "encoded": encoded,
        "decoded": [tokenizer.decode(ids, special_tokens=special) for ids in tokens for special in (False, True)],
        "prompts": [*map(tokenizer.encode_prompt, TEXTS), tokenizer.encode_chat(CHAT)],
        "tokens": (tokenizer.control_tokens, tokenizer.stop_tokens, tokenizer.start_token),
        "vocabulary": (len(tokenizer.backend), tokenizer.backend.get_vocab(), tokenizer.largest_ordinary_token),
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_cached_tokenizer_agrees_with_transformers_without_loading_it(kind, tmp_path):
    make, settings = KINDS[kind]
    core = make()
    core.enable_truncation(5)
    core.enable_padding(length=64)
    tokenizer = warm(tiny_tokenizers.save(tmp_path, core, chat_template=TURNS, **settings))
    assert results(tokenizer) == results(Tokenizer(tmp_path))
    assert "original" not in vars(tokenizer)


def test_a_class_with_methods_of_its_own_is_not_cached(tmp_path):
    tiny_tokenizers.save(tmp_path, tiny_tokenizers.sentencepiece(), tokenizer_class="CodeLlamaTokenizer")
    assert type(warm(tmp_path).backend).__name__ == "CodeLlamaTokenizer"


@pytest.mark.parametrize("name", chat_formats.FORMATS)
def test_each_familys_template_renders_as_in_transformers(name, tmp_path):
    expected = chat_formats.tokenizer(tmp_path, name)
    tokenizer = warm(tmp_path)
    assert tokenizer.chat_text(CHAT) == expected.chat_text(CHAT)
    assert "original" not in vars(tokenizer)
    assert tokenizer.chat_text(HELLO, tools=chat_formats.TOOLS) == expected.chat_text(HELLO, tools=chat_formats.TOOLS)


@pytest.mark.parametrize(
    "template",
    [
        "  {% for m in messages %}\n {{ m | tojson }}{{ m | tojson(indent=1, sort_keys=True) }}\n{% endfor %}\n",
        "{% for m in messages %}{% generation %}{% set a = 1 %}{{ m.role }}{% endgeneration %}{{ a }}{% break %}{% endfor %}",  # noqa: E501
        "{% set n = namespace(a=1) %}{% set n.a = dict(b=2) %}{{ n.a }} {{ strftime_now('%%') }} {{ eos_token }}",
        "{{ tools }} {{ documents }} {{ add_generation_prompt }} {{ messages }} {{ unk_token is defined }}",
        [{"name": "default", "template": TURNS}, {"name": "tool_use", "template": "tools"}],
    ],
)
def test_templates_have_what_transformers_gives_them(template, tmp_path):
    tokenizer = warm(with_template(tmp_path, template))
    assert tokenizer.chat_text(CHAT) == Tokenizer(tmp_path).chat_text(CHAT)
    assert "original" not in vars(tokenizer)


def test_all_but_plain_chats_are_left_to_transformers(tmp_path):
    template = "{{ messages }}{{ flag }}{{ messages[-1].content }}{{ raise_exception('no') if messages[3] }}"
    expected = Tokenizer(with_template(tmp_path, template))
    thought = {"role": "assistant", "content": "a", "reasoning_content": "hm", "name": None}
    for arguments, options in [(([*HELLO, thought],), {}), ((HELLO, {"flag": 1}), {}), ((HELLO,), {"new_turn": False})]:
        tokenizer = warm(tmp_path)
        assert tokenizer.chat_text(*arguments, **options) == expected.chat_text(*arguments, **options)
        assert "original" in vars(tokenizer)
    with pytest.raises(InputError, match="refuses these messages: no"):
        warm(tmp_path).chat_text(CHAT)
    with pytest.raises(InputError, match="cannot be set"):
        warm(tmp_path).chat_text(HELLO, {"tokenize": True})


@pytest.mark.parametrize(
    "misuse", ["{{ ''.__class__.__name__ }}", "{{ dict.clear(messages[0]) }}", "{{ namespace(_a=1) }}"]
)
def test_what_the_sandbox_refuses_goes_to_transformers(misuse, tmp_path):
    tokenizer = warm(with_template(tmp_path, f"a{{% if messages[0].content == 'it is' %}}{misuse}{{% endif %}}"))
    tokenizer.original = None
    with pytest.raises(InputError, match="NoneType"):
        tokenizer.chat_text([dict(HELLO[0])])


def test_a_template_that_renders_otherwise_is_left_to_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.storage.plain_chat.render", lambda *_: "otherwise")
    assert warm(with_template(tmp_path, TURNS)).chat_text(HELLO) == "<s>it is<turn>"


def test_an_edit_or_an_upgrade_is_resolved_anew(tmp_path, monkeypatch):
    assert warm(with_template(tmp_path, TURNS)).chat_text(HELLO) == "<s>it is<turn>"
    (tmp_path / "chat_template.jinja").write_text("edited")
    assert CachedTokenizer(tmp_path).chat_text(HELLO) == "edited"
    monkeypatch.setattr(installation, "installed_version", lambda _: "99")
    upgraded = CachedTokenizer(tmp_path)
    assert isinstance(upgraded.backend, StandIn)
    assert "original" in vars(upgraded)


def test_files_that_change_while_they_load_are_not_cached(tmp_path, monkeypatch):
    load = tokenizer_files.load

    def load_after_an_edit(folder):
        with_template(folder, "edited")
        return load(folder)

    with_template(tmp_path, "first")
    with monkeypatch.context() as patch:
        patch.setattr(tokenizer_files, "load", load_after_an_edit)
        CachedTokenizer(tmp_path).encode("")
    assert CachedTokenizer(with_template(tmp_path, "first")).chat_text(HELLO) == "first"
