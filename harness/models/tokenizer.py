"""A model's tokenizer, chat template and special tokens."""

import codecs
import contextlib
import functools
import inspect
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.models import source

_DECODING_CONTEXT = 8  # Some tokenizers drop the space before a text's first token.
_BROKEN = "\N{REPLACEMENT CHARACTER}"


def copy_unmarked(path: Path, folder: Path) -> None:
    """Without its byte order mark, which transformers refuses in JSON and would put into prompts from a template."""
    (folder / path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))


@contextlib.contextmanager
def _unmarked(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    if not any((folder / name).read_bytes().startswith(codecs.BOM_UTF8) for name in names):
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for name in names:
            copy_unmarked(folder / name, Path(copy))
        yield Path(copy)


class Tokenizer:
    """transformers takes seconds to import, so it is loaded only when a text is to be read or written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @functools.cached_property
    def backend(self) -> Any:
        import transformers

        names = [name for name in source.SUPPORT_FILES if os.path.lexists(self._folder / name)]
        if not {"tokenizer.json", "tokenizer.model", "vocab.json"}.intersection(names):
            raise InputError(
                f"{self._folder} has no tokenizer, or only one in code, which harness never runs. "
                "Save the model's tokenizer.json beside its weights."
            )
        for name in names:
            source.check_file(self._folder / name)
        with _unmarked(self._folder, names) as folder:
            try:
                return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # The tokenizers library raises the bare type.
                if "trust_remote_code" in str(error):
                    raise InputError(
                        f"The tokenizer in {self._folder} asks for code of its own, which harness never runs. If its "
                        "tokenizer.json is complete, remove auto_map and tokenizer_class from tokenizer_config.json."
                    ) from None
                raise InputError(f"The tokenizer in {self._folder} does not load ({error}). Fetch it again.") from None

    @property
    def largest_ordinary_token(self) -> int:
        """Added ones do not count: many a model has no row for its padding token."""
        return max(set(self.backend.get_vocab().values()) - self.backend.added_tokens_decoder.keys(), default=0)

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        return self.backend(text, add_special_tokens=special_tokens, verbose=False).input_ids

    def encode_document(self, text: str) -> list[int]:
        """With whatever the tokenizer puts around a text by default, unless the text brings its own start."""
        return self.encode(text, special_tokens=not text.startswith(self._start_text))

    @functools.cached_property
    def _start_text(self) -> str:
        return self.backend.decode(self.start_token, clean_up_tokenization_spaces=False)

    def encode_chat(self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, Any] = {}) -> list[int]:
        """The prompt for the assistant's next turn."""
        return self.encode(self.chat_text(messages, variables))

    def chat_text(
        self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, Any] = {}, *, new_turn: bool = True
    ) -> str:
        """`variables` go to the template. Without a new turn, the last message is left open to be continued."""
        if not self.backend.chat_template:
            raise InputError("This model has no chat template. Use an instruction-tuned model, or a plain prompt.")
        apply, turn = (
            self.backend.apply_chat_template,
            "add_generation_prompt" if new_turn else "continue_final_message",
        )
        # transformers would take some names as its own options, one of which replaces the template.
        taken = {*inspect.signature(apply).parameters, "self", "messages", "conversations"}
        if reserved := sorted(taken & variables.keys()):
            raise InputError(f"{reserved[0]!r} cannot be set as a variable of the chat template. Leave it out.")
        try:
            return apply(messages, tokenize=False, **{turn: True}, **variables)
        except Exception as error:  # A template is a program, run in Jinja's sandbox.
            raise InputError(f"The model's chat template refuses these messages: {error}") from None

    def decode(self, tokens: Sequence[int], *, special_tokens: bool = False) -> str:
        return self.backend.decode(tokens, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False)

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of the tokens that follow a prompt, in whole characters."""
        text = TextStream(self, prompt)
        yield from map(text.add, tokens)
        yield text.flush()

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """By their names."""
        return {token.content: number for number, token in self.backend.added_tokens_decoder.items() if token.special}

    @property
    def start_token(self) -> int:
        """What comes before a new document."""
        return next((t for t in (self.backend.bos_token_id, self.backend.eos_token_id) if t is not None), 0)

    @functools.cached_property
    def stop_tokens(self) -> set[int]:
        stops = {self.backend.eos_token_id}
        for name in (source.CONFIG, "generation_config.json"):
            if (self._folder / name).exists():
                listed = source.read_json(self._folder / name).get("eos_token_id")
                stops.update(listed if isinstance(listed, list) else [listed])
        return stops - {None}


class TextStream:
    """Decodes tokens one by one. A token's text depends on its neighbours, so the last few are decoded with it."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = (), *, special_tokens: bool = False) -> None:
        self._decode = functools.partial(tokenizer.decode, special_tokens=special_tokens)
        self._tokens = list(before[-_DECODING_CONTEXT:])
        while self._tokens and self._decode(self._tokens).startswith(_BROKEN):  # It was cut inside a character.
            del self._tokens[0]
        self._whole = len(self._tokens)  # So many of them end with a character.
        self._shown = len(self._decode(self._tokens))

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        self._tokens.append(token)
        text = self._decode(self._tokens)
        piece = text.rstrip(_BROKEN)[self._shown :]
        self._shown += len(piece)
        if not text.endswith(_BROKEN):
            if latest := self._decode(self._tokens[self._whole :]):
                self._tokens, self._shown = self._tokens[self._whole :], len(latest)
            self._whole = len(self._tokens)
        return piece

    def flush(self) -> str:
        """At the end, bytes that never became a character."""
        return self._decode(self._tokens)[self._shown :]
