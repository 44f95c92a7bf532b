"""Keeps what transformers makes of a model's tokenizer files, so that generating need not import transformers.

transformers does not take tokenizer.json at its word: a class may bring its own pre-tokenizer, and the config may add
tokens or a BOS. The outcome is a tokenizer of the `tokenizers` library. That is stored, under the hashes of the files
and the libraries' versions. Whatever the stored one cannot do is left to transformers.
"""

import contextlib
import dataclasses
import functools
import json
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from harness.common import imports, installation, user_cache
from harness.storage import plain_chat, source, tokenizer_files
from harness.storage.tokenizer import Tokenizer
from harness.workspace import files

_VERSION = 1  # Raise it whenever the same files would give another entry, as after a change to `tokenizer_files`.
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "sentencepiece")
_PROBE = "  The value of x is 42,\r\n\tisn't it? café 日本 \N{GRINNING FACE} "


class CachedTokenizer(Tokenizer):
    """A `Tokenizer` that starts in a tenth of the time, once its files have been seen."""

    @functools.cached_property
    def backend(self) -> Any:
        """A `StandIn`, or the transformers tokenizer if nothing can stand in for it."""
        if user_cache.folder() is None:
            return self.original
        key = _key(self._folder)
        if (entry := user_cache.read(key)) is not None:
            return StandIn(entry, lambda: self.original)
        if (entry := _entry(self.original)) is None:
            return self.original
        if key == _key(self._folder):  # The files may have changed meanwhile.
            user_cache.write(key, entry)
        return StandIn(entry, lambda: self.original)

    @functools.cached_property
    def original(self) -> Any:
        return tokenizer_files.load(self._folder)


@dataclasses.dataclass(frozen=True)
class _Settings:
    """What a transformers tokenizer knows beside its `tokenizers` one."""

    bos_token_id: int | None
    eos_token_id: int | None
    special_tokens_map: dict[str, str]
    split_special_tokens: bool
    chat_template: str | dict[str, str] | None
    plain_template: str | None  # The default template, if `plain_chat` renders it as transformers does.


class StandIn:
    """The part of a transformers tokenizer that generating uses. For the rest it loads the original."""

    def __init__(self, entry: bytes, original: Callable[[], Any]) -> None:
        header, _, core = entry.partition(b"\n")
        self._settings = settings = _Settings(**json.loads(header))
        self._original = original
        self.backend_tokenizer = tokenizers.Tokenizer.from_buffer(core)
        self.backend_tokenizer.no_padding()
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.encode_special_tokens = settings.split_special_tokens
        self.bos_token_id = settings.bos_token_id
        self.eos_token_id = settings.eos_token_id
        self.chat_template = settings.chat_template

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original(), name)

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def __call__(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        return_special_tokens_mask: bool = False,
        verbose: bool = True,
    ) -> types.SimpleNamespace:
        # Unlike `encode`, this lets other threads run.
        (encoding,) = self.backend_tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        mask = encoding.special_tokens_mask if return_special_tokens_mask else None
        return types.SimpleNamespace(input_ids=encoding.ids, special_tokens_mask=mask)

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False, **options: Any) -> str:
        if options != {"clean_up_tokenization_spaces": False}:
            return self._original().decode(tokens, skip_special_tokens=skip_special_tokens, **options)
        return self.backend_tokenizer.decode(list(map(int, tokens)), skip_special_tokens=skip_special_tokens)

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    @property
    def added_tokens_decoder(self) -> dict[int, tokenizers.AddedToken]:
        return self.backend_tokenizer.get_added_tokens_decoder()

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: number for number, token in sorted(self.added_tokens_decoder.items())}

    def get_chat_template(self, *, tools: Any = None) -> str:
        if isinstance(self.chat_template, str):
            return self.chat_template
        if tools is None and self._settings.plain_template:
            return self._settings.plain_template
        return self._original().get_chat_template(tools=tools)

    def apply_chat_template(self, messages: Any, **options: Any) -> Any:
        template = self._settings.plain_template
        if template and options == _plain_options(template) and plain_chat.is_plain(messages):
            with contextlib.suppress(Exception):  # A template is a program. If it fails, transformers says how.
                return plain_chat.render(template, messages, self._settings.special_tokens_map)
        return self._original().apply_chat_template(messages, **options)


def _key(folder: Path) -> str:
    digests = {}
    for name, path in source.support_files(folder).items():
        source.check_file(path)
        digests[name] = files.file_digest(path)
    return user_cache.key("tokenizer", _VERSION, digests, list(map(installation.installed_version, _LIBRARIES)))


def _plain_options(template: str) -> Mapping[str, Any]:
    return {"tools": None, "chat_template": template, "tokenize": False, "add_generation_prompt": True}


def _entry(original: Any) -> bytes | None:
    """Returns what a `StandIn` for a transformers tokenizer is made from, or None if it might give other results."""
    if not _only_wraps_its_core(type(original)):
        return None
    settings = _Settings(
        bos_token_id=original.bos_token_id,
        eos_token_id=original.eos_token_id,
        special_tokens_map=original.special_tokens_map,
        split_special_tokens=original.split_special_tokens,
        chat_template=original.chat_template,
        plain_template=_plain_template(original),
    )
    with contextlib.suppress(Exception):  # The tokenizers library raises the bare type.
        entry = f"{json.dumps(dataclasses.asdict(settings))}\n{original.backend_tokenizer.to_str()}".encode()
        if _behaviour(StandIn(entry, lambda: None)) == _behaviour(original):
            return entry
    return None


def _only_wraps_its_core(kind: type) -> bool:
    """Whether a class of transformers leaves all work to its `tokenizers` one. Code Llama's, for one, does not."""
    with imports.of_transformers():
        from transformers import PreTrainedTokenizerFast

    if not issubclass(kind, PreTrainedTokenizerFast):
        return False
    subclasses = (parent for parent in kind.__mro__ if parent not in PreTrainedTokenizerFast.__mro__)
    methods = {name for parent in subclasses for name, value in vars(parent).items() if hasattr(value, "__get__")}
    return methods <= {"__init__"}


def _behaviour(tokenizer: Any) -> list[object]:
    """Returns a tokenizer's vocabulary, and what it makes of a text with all its added tokens."""
    added = tokenizer.added_tokens_decoder
    results = [tokenizer.get_vocab(), {number: repr(token) for number, token in added.items()}]
    text = _PROBE + " a".join(tokenizer.get_added_vocab()) + _PROBE
    for special in (False, True):
        tokens = tokenizer(text, add_special_tokens=special, verbose=False).input_ids
        results += [tokens, tokenizer.decode(tokens, skip_special_tokens=special, clean_up_tokenization_spaces=False)]
    return results


def _plain_template(original: Any) -> str | None:
    """Returns the default chat template, if `plain_chat` and transformers agree on each probe."""

    def outcome(render: Callable[..., str], *arguments: Any, **options: Any) -> str | None:
        with contextlib.suppress(Exception):  # Many templates refuse a system prompt.
            return render(*arguments, **options)
        return None

    if not (template := outcome(original.get_chat_template)):
        return None
    ours = [outcome(plain_chat.render, template, probe, original.special_tokens_map) for probe in plain_chat.PROBES]
    theirs = [outcome(original.apply_chat_template, probe, **_plain_options(template)) for probe in plain_chat.PROBES]
    return template if any(ours) and ours == theirs else None
