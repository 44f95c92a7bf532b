"""A model's tokenizer, chat template and special tokens."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.models import source

_DECODING_CONTEXT = 8  # Some tokenizers drop the space before a text's first token.


class Tokenizer:
    """transformers takes seconds to import, so it is loaded only when a text is to be read or written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @functools.cached_property
    def backend(self) -> Any:
        import transformers

        if not any((self._folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise InputError(f"{self._folder} has no tokenizer. Save the model's tokenizer beside its weights.")
        try:
            return transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises the bare type.
            raise InputError(f"The tokenizer in {self._folder} does not load ({error}). Fetch it again.") from None

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        return self.backend(text, add_special_tokens=special_tokens, verbose=False).input_ids

    def encode_document(self, text: str) -> list[int]:
        """With whatever the tokenizer puts around a text by default, unless the text brings its own start."""
        return self.encode(text, special_tokens=not text.startswith(self._start_text))

    @functools.cached_property
    def _start_text(self) -> str:
        return self.backend.decode(self.start_token, clean_up_tokenization_spaces=False)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The prompt for the assistant's next turn."""
        if not self.backend.chat_template:
            raise InputError("This model has no chat template. Use an instruction-tuned model, or a plain prompt.")
        return self.encode(self.backend.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(tokens, skip_special_tokens=True)

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of the tokens that follow a prompt, in whole characters."""
        seen = list(prompt[-_DECODING_CONTEXT:])
        shown = len(self.decode(seen))
        for token in tokens:
            seen.append(token)
            text = self.decode(seen).rstrip("\N{REPLACEMENT CHARACTER}")
            yield text[shown:]
            shown = max(shown, len(text))
        yield self.decode(seen)[shown:]

    @property
    def start_token(self) -> int:
        """What comes before a new document."""
        return next((t for t in (self.backend.bos_token_id, self.backend.eos_token_id) if t is not None), 0)

    @property
    def stop_tokens(self) -> set[int]:
        stops = {self.backend.eos_token_id}
        for name in (source.CONFIG, "generation_config.json"):
            if (self._folder / name).exists():
                listed = source.read_json(self._folder / name).get("eos_token_id")
                stops.update(listed if isinstance(listed, list) else [listed])
        return stops - {None}
