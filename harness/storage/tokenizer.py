"""A model's tokenizer, chat template and special tokens."""

import functools
import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.common.errors import InputError
from harness.models import families
from harness.storage import source, tokenizer_files

_DECODING_CONTEXT = 8  # Some tokenizers drop the space before a text's first token.
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_TAG = re.compile("<.+>")
_BAR = re.compile("[|\N{FULLWIDTH VERTICAL LINE}]")
# Put before a template, it hides the function of that name which transformers provides.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format | replace('%Y', '2025') | replace('%m', '01') | replace('%d', '01')"
    " | replace('%B', 'January') | replace('%b', 'Jan') }}{% endmacro %}"
)

Messages = Sequence[Mapping[str, Any]]  # In OpenAI's form: a role and content, and perhaps `tool_calls`.
Tools = Sequence[Mapping[str, Any]]  # The JSON schemas of the functions that the model may call.


class Tokenizer:
    """Encodes and decodes a model's text. transformers takes seconds to import, so it is loaded on first use."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @functools.cached_property
    def backend(self) -> Any:
        """The transformers tokenizer."""
        return tokenizer_files.load(self._folder)

    @property
    def original(self) -> Any:
        """The transformers tokenizer, even where a subclass's `backend` only stands in for it."""
        return self.backend

    @property
    def largest_ordinary_token(self) -> int:
        """The largest id that is not an added token's. Many models have no embedding row for their padding token."""
        return max(set(self.backend.get_vocab().values()) - self.backend.added_tokens_decoder.keys(), default=0)

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        return self.backend(text, add_special_tokens=special_tokens, verbose=False).input_ids

    @functools.cached_property
    def prompt_start(self) -> tuple[int, ...]:
        """The tokens that come before every text: BOS for Llama and Mistral, and none for Qwen.

        The tokenizer decides, unless the family needs BOS. Gemma 4's instruct models leave that to the chat template.
        """
        probe = self.backend("a", return_special_tokens_mask=True)
        added = tuple(probe.input_ids[: len(list(itertools.takewhile(bool, probe.special_tokens_mask)))])
        bos = self.backend.bos_token_id
        return (bos,) if not added and bos is not None and self._family_needs_bos() else added

    def _family_needs_bos(self) -> bool:
        try:
            config = families.text_config(source.read_json(self._folder / source.CONFIG))
        except InputError:  # A tokenizer can be used without a model that harness runs.
            return False
        return families.FAMILIES[config["model_type"]].needs_bos

    def encode_document(self, text: str) -> list[int]:
        """Encodes the beginning of a document: `prompt_start` unless the text brings its own, and no end token."""
        tokens = self.encode(text)
        return tokens if tuple(tokens[:1]) == self.prompt_start[:1] else [*self.prompt_start, *tokens]

    def encode_prompt(self, text: str) -> list[int]:
        """Encodes a plain prompt for the model to continue. The result is never empty."""
        return self.encode_document(text) or [self.start_token]

    def encode_chat(self, messages: Messages, variables: Mapping[str, Any] = {}) -> list[int]:
        """Encodes the prompt for the assistant's next turn. As in transformers, only the template adds a BOS."""
        return self.encode(self.chat_text(messages, variables)) or [self.start_token]

    def chat_text(
        self,
        messages: Messages,
        variables: Mapping[str, Any] = {},
        *,
        new_turn: bool = True,
        tools: Tools | None = None,
    ) -> str:
        """Renders a chat prompt. `variables` go to the template. Without a new turn, the last message is left open."""
        if variables and (reserved := sorted(self._reserved_names() & variables.keys())):
            raise InputError(f"{reserved[0]!r} cannot be set as a variable of the chat template. Leave it out.")
        turn = "add_generation_prompt" if new_turn else "continue_final_message"
        return self._render(messages, tools, {turn: True, **variables})

    def _reserved_names(self) -> set[str]:
        """Returns the names that transformers would take as its own options. One of them replaces the template."""
        return {*inspect.signature(self.original.apply_chat_template).parameters, "self", "messages", "conversations"}

    def transcript(self, messages: Messages, tools: Tools | None = None, options: Mapping[str, Any] = {}) -> str:
        """Renders a conversation. A template that writes today's date gets a fixed one, so runs repeat.

        `options` are the template's variables, and `add_generation_prompt` for a conversation that is not finished.
        """
        return self._render(messages, tools, options, preamble=_FIXED_DATE)

    @functools.cached_property
    def is_chat_model(self) -> bool:
        """Whether the model was tuned on a template that works.

        Some base models, such as Qwen2.5's, ship one too. It ends a turn with a token at which they do not stop.
        """
        try:
            text = self.transcript([{"role": "user", "content": "a"}, {"role": "assistant", "content": "qzprobezq"}])
        except InputError:
            return False
        closing = set(self.encode(text.partition("qzprobezq")[2])) & set(self.special_tokens.values())
        return not closing or bool(closing & self.stop_tokens)

    def _render(self, messages: Messages, tools: Tools | None, options: Mapping[str, Any], preamble: str = "") -> str:
        if not self.backend.chat_template:
            raise InputError("This model has no chat template. Use an instruction-tuned model, or a plain prompt.")
        tools = tools or None  # Even an empty list would select the template for tool use.
        try:
            template = preamble + self.backend.get_chat_template(tools=tools)
            return self.backend.apply_chat_template(
                messages, tools=tools, chat_template=template, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, run in Jinja's sandbox.
            raise InputError(f"The model's chat template refuses these messages: {error}") from None

    def decode(self, tokens: Sequence[int], *, special_tokens: bool = False) -> str:
        return self.backend.decode(tokens, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False)

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """The special tokens' ids, by their text."""
        return {token.content: number for number, token in self.backend.added_tokens_decoder.items() if token.special}

    @functools.cached_property
    def control_tokens(self) -> dict[str, int]:
        """The ids of the tokens that give a chat its structure, by their text.

        Beside the special tokens, they are added tags that have bars, as DeepSeek's roles do, or that the template
        mentions, such as `<think>`. Other added tokens, such as Gemma's `<table>`, are ordinary text.
        """
        template = str(self.backend.chat_template)
        tags = {text: token for text, token in self.backend.get_added_vocab().items() if _TAG.fullmatch(text)}
        marking = {text: token for text, token in tags.items() if text in template or _BAR.search(text)}
        return marking | self.special_tokens

    @property
    def start_token(self) -> int:
        """The token that comes before a new document: BOS, or else EOS."""
        return next((t for t in (self.backend.bos_token_id, self.backend.eos_token_id) if t is not None), 0)

    @functools.cached_property
    def stop_tokens(self) -> set[int]:
        """The tokens that end a reply: the tokenizer's EOS, and those that the model's configs list."""
        stops = {self.backend.eos_token_id} - {None}
        for name in (source.CONFIG, source.GENERATION_CONFIG):
            if (self._folder / name).exists():
                stops.update(source.end_tokens(source.read_json(self._folder / name)))
        return stops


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
        """Returns the characters that this token completes."""
        self._tokens.append(token)
        text = self._decode(self._tokens)
        piece = text.rstrip(_BROKEN)[self._shown :]
        self._shown += len(piece)
        if not text.endswith(_BROKEN):
            if latest := self._decode(self._tokens[self._whole :]):
                self._tokens = self._tokens[self._whole :]
                self._shown = len(latest)
            self._whole = len(self._tokens)
        return piece

    def flush(self) -> str:
        """Returns the text of any trailing bytes that never became a character."""
        return self._decode(self._tokens)[self._shown :]
