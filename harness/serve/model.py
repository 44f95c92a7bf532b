"""Loads a run for `serve`, `chat`, `generate` and `score`, once it is known that its caches fit."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

import harness_kernels as kernels
from harness.common import progress
from harness.common.errors import InputError
from harness.common.quantities import MIB, format_size
from harness.evolve.kernels import autotuning
from harness.markup import reply_grammar
from harness.markup.lark import ControlTokens
from harness.markup.reply_reader import ReplyLayout
from harness.plan import device_memory, local, machine
from harness.report import kernel_variants
from harness.runtime.batch import Batch, obstacle_to_checking
from harness.runtime.decoder import Decoder
from harness.serve.engine import Engine
from harness.serve.prompts import PromptEncoder
from harness.serve.speculation.guesses import DraftModel
from harness.serve.speculation.speculator import Speculator
from harness.storage import artifact, sampling_defaults
from harness.storage.tokenizer import Tokenizer
from harness.storage.tokenizer_cache import CachedTokenizer

_WORKING_MEMORY = 150 * MIB  # An allowance for activations, ordinary requests, and llguidance's copy of the vocabulary.
_USUAL_CONTEXTS = (4096, 2048, 1024)
_LARK_POSITION = re.compile(r"^at \d+\(\d+\): ")  # In llguidance's errors. The user never sees that grammar.


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """A model that is ready to run, with its caches."""

    batch: Batch
    tokenizer: Tokenizer
    context: int  # For a prompt and its reply together.
    vocabulary: int
    sampling_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Fields of `Sampling`.
    speculator: Speculator | None = None

    @functools.cached_property
    def encoder(self) -> PromptEncoder:
        return PromptEncoder(self.tokenizer, self.context, self.vocabulary)

    def engine(self) -> Engine:
        """Returns a new engine on the model's batch. Only one engine may have work at a time."""
        return Engine(self.batch, self.tokenizer, self.speculator)

    def compile(self) -> None:
        """Runs each program once, so that no reply has to wait for the compiler."""
        self.batch.compile()
        if self.speculator:
            self.speculator.compile()

    @functools.cached_property
    def _grammar_tokenizer(self) -> Any:
        """llguidance's view of the tokenizer, which knows each token's bytes."""
        backend = self.tokenizer.original
        import llguidance.hf  # It imports transformers, which `original` has done without torch.

        ends = sorted(self.tokenizer.stop_tokens) or None
        try:
            return llguidance.hf.from_tokenizer(backend, n_vocab=max(self.vocabulary, len(backend)), eos_token=ends)
        except ValueError as error:
            raise InputError(f"This tokenizer allows no logprobs, tools or response_format ({error}).") from None

    def token_bytes(self, token: int) -> bytes:
        """Returns a token's bytes, which need not be whole characters."""
        return self._grammar_tokenizer.decode_bytes([token])

    @functools.cached_property
    def _grammar_tokens(self) -> ControlTokens:
        is_control = self._grammar_tokenizer.is_special_token
        added = self.tokenizer.backend.get_added_vocab()
        return ControlTokens({text: token for text, token in added.items() if is_control(token)})

    def matcher(self, layout: ReplyLayout, constraints: reply_grammar.Constraints) -> Any:
        """Returns a `GenerationRequest.matcher` that holds a reply to its layout, its tools and its JSON schema."""
        import llguidance

        try:
            grammar = reply_grammar.build(layout, constraints, self._grammar_tokens)
            matcher = llguidance.LLMatcher(self._grammar_tokenizer, grammar, log_level=0)
            problem = matcher.get_error()
        except RecursionError:
            problem = "it is nested too deeply"
        except ValueError as error:
            problem = str(error)
        if problem:
            raise InputError(f"A JSON schema cannot be enforced: {_LARK_POSITION.sub('', problem.splitlines()[0])}")
        return matcher


class StoredModel:
    """A run's artifact before its weights are read. Prompts can be checked against it at little cost."""

    def __init__(self, run: Path, *, draft: Path | None = None, speculate: bool = True) -> None:
        """With `speculate`, a reply's next tokens are guessed from its own text, and by the run in `draft`."""
        folder = artifact.find(run)
        self.run = run
        self._folder = folder
        self._packed = artifact.load(folder)
        self.arch = self._packed.arch
        self.tokenizer = CachedTokenizer(folder)
        self.encoder = PromptEncoder(self.tokenizer, self.arch.rope.context, self.arch.vocabulary)
        self._speculate = speculate
        self._draft = StoredModel(draft) if draft else None
        if self._draft:
            self._check_draft(self._draft)

    def _check_draft(self, draft: "StoredModel") -> None:
        """Raises `InputError` unless another run can guess this one's tokens."""
        if not self._speculate:
            raise InputError("A draft is only for speculation. Leave out the draft, or let speculation stay on.")
        for model in (self, draft):
            if obstacle := obstacle_to_checking(model.arch, model is self and bool(self._packed.codec)):
                raise InputError(f"A wrong guess cannot be taken back in {model.run}: {obstacle}. Use no draft.")
        ours, theirs = (model.tokenizer.backend.get_vocab() for model in (self, draft))
        spelling = {token: text for text, token in ours.items()}
        if differing := sum(spelling.get(token, text) != text for text, token in theirs.items()):
            raise InputError(
                f"The draft in {draft.run} has another tokenizer than {self.run}: {differing} tokens differ. Use a "
                "run of a smaller model of the same family."
            )

    def load(self, *, slots: int, context: int | None, reuse: bool = True, exact: bool = True) -> ServedModel:
        """Reads the weights and makes the caches. `reuse` and `exact` are as for `Batch`."""
        context, needed = self._fitting_context(slots, context)
        self.tokenizer.encode_prompt("")  # It loads now, and settles its options before two threads can use it at once.
        local.start_jax(needed, factors=any(model._factors for model in (self, self._draft) if model))
        if reason := kernels.fallback_reason():
            progress.say(reason)
        draft = self._draft._as_draft(context, self.arch.vocabulary) if self._draft else None
        batch = Batch(self._decoder(), slots, context, reuse=reuse, exact=exact, keep_programs=True)
        # When it guesses depends on timing, so it does so unasked only where that cannot change the text.
        speculator = Speculator(batch, draft) if draft or (self._speculate and batch.checks_exactly) else None
        return ServedModel(batch, self.tokenizer, context, self.arch.vocabulary, speculator=speculator)

    @property
    def _factors(self) -> bool:
        """Whether decoding may call LAPACK: for the delta rule, or to invert a packed cache's basis."""
        return bool(self.arch.recurrent_values or self._packed.codec)

    def _decoder(self) -> Decoder:
        return autotuning.bound(self._packed.decoder(), kernel_variants.reported(self.run))

    def _as_draft(self, context: int, vocabulary: int) -> DraftModel:
        """Reads the weights for guessing another model's tokens. Its cache has 16 bits, so that it can be rewound."""
        context = min(context, self.arch.rope.context)
        batch = Batch(self._decoder().with_codec(None), 1, context, exact=False, keep_programs=True)
        return DraftModel(batch, min(vocabulary, self.arch.vocabulary), context)

    def sampling_defaults(self) -> dict[str, Any]:
        """Returns the sampling settings that the model's makers chose, as fields of `Sampling`."""
        try:
            return sampling_defaults.read(self._folder).stated()
        except InputError as error:
            progress.say(f"The model's sampling defaults are not used. {error}")
            return {}

    def _fitting_context(self, slots: int, context: int | None) -> tuple[int, int]:
        """Returns the context, and the bytes that a device needs. The default is the longest usual one to fit."""
        arch = self.arch
        if context and context > arch.rope.context:
            raise InputError(f"The model's context is {arch.rope.context} tokens, not {context}. Ask for no more.")
        cards = machine.here().cards
        capacity = local.device().memory
        room = capacity if cards else capacity // 2  # The host has other work too.
        for length in [context] if context else [min(arch.rope.context, usual) for usual in _USUAL_CONTEXTS]:
            needed = self._serving_bytes(cards, length, self._packed.codec, slots)
            if self._draft:
                needed += self._draft._serving_bytes(cards, length, None, 1) - device_memory.overhead(cards)
            if needed <= room:
                break
        if needed > capacity:
            caches = f"{slots} caches"
            fix = "a smaller batch or a shorter context"
            if slots == 1:
                caches = "a cache"
                fix = "fewer tokens, or use a larger device"
            raise InputError(
                f"The model{', its draft' if self._draft else ''} and {caches} of {length} tokens need "
                f"{format_size(needed)}, and the device has {format_size(capacity)}. Ask for {fix}."
            )
        return length, needed

    def _serving_bytes(self, cards: int, length: int, codec: kernels.Codec | None, slots: int) -> int:
        formats = self._packed.formats
        return device_memory.serving_bytes(
            self.arch, formats.blocks, formats.tables, cards, length, codec, slots, formats.salient_rows
        )


def load(
    run: Path,
    *,
    slots: int,
    context: int | None,
    reuse: bool = True,
    model_sampling: bool = True,
    draft: Path | None = None,
    speculate: bool = True,
) -> ServedModel:
    """Loads a run with `slots` caches of `context` tokens; by default the longest usual context that fits.

    With `model_sampling`, the server takes the settings that a request leaves out from the model's generation config.
    """
    stored = StoredModel(run, draft=draft, speculate=speculate)
    loaded = stored.load(slots=slots, context=context, reuse=reuse)
    return dataclasses.replace(loaded, sampling_defaults=stored.sampling_defaults()) if model_sampling else loaded


def describe_memory(model: ServedModel) -> str:
    """Describes the memory that a model takes, now and at most. Call it once the programs are compiled."""
    batch = model.batch
    resident = psutil.Process().memory_info().rss
    weights = format_size(batch.weight_bytes)
    caches = format_size(batch.cache_bytes)
    if not batch.is_paged:
        return (
            f"Memory: {weights} of weights and {caches} of KV cache are reserved on the GPU, and "
            f"{format_size(resident)} on the host."
        )
    per_token = format_size(batch.cache_bytes / (batch.size * batch.capacity))
    return (
        f"Memory: {format_size(resident)} now, of which {weights} are weights. The KV cache takes {per_token} more for "
        f"each token that it holds: about {format_size(resident + batch.cache_bytes + _WORKING_MEMORY)} in all when it "
        "is full. --batch and --context set that limit."
    )
