"""Loads a run for serving, once it is known that its caches fit."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import harness_kernels as kernels
from harness import compiling, progress
from harness.errors import InputError
from harness.models import artifact
from harness.models.batch import Batch
from harness.models.tokenizer import Tokenizer
from harness.plan import local, machine, memory
from harness.quantities import format_size

_USUAL_CONTEXTS = (4096, 2048, 1024)
# Given the choice, a small model fills its reply with white space.
_JSON_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclasses.dataclass(frozen=True)
class Model:
    batch: Batch
    tokenizer: Tokenizer
    context: int  # For a prompt and its reply together.
    vocabulary: int

    @functools.cached_property
    def _spelling(self) -> Any:
        import llguidance.hf

        backend, ends = self.tokenizer.backend, sorted(self.tokenizer.stop_tokens) or None
        try:
            return llguidance.hf.from_tokenizer(backend, n_vocab=max(self.vocabulary, len(backend)), eos_token=ends)
        except ValueError as error:
            raise InputError(f"This tokenizer allows neither logprobs nor a response_format ({error}).") from None

    def token_bytes(self, token: int) -> bytes:
        """They need not be whole characters."""
        return self._spelling.decode_bytes([token])

    def matcher(self, schema: Mapping[str, Any]) -> Any:
        """For an `Order` whose reply is to be JSON of this schema."""
        import llguidance

        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_JSON_SPACING)
            matcher = llguidance.LLMatcher(self._spelling, grammar, log_level=0)
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise InputError(f"The JSON schema cannot be enforced: {problem.splitlines()[0]}")
        return matcher


def load(run: Path, *, slots: int, context: int | None, reuse: bool = True) -> Model:
    """Without a context, it takes the first of the usual ones that the model has and the memory holds."""
    folder = artifact.find(run)
    packed, tokenizer, here = artifact.load(folder), Tokenizer(folder), machine.here()
    arch, formats = packed.arch, packed.formats
    if context and context > arch.rope.context:
        raise InputError(f"The model's context is {arch.rope.context} tokens, not {context}. Ask for no more.")
    capacity = local.device().memory
    room = capacity if here.cards else capacity // 2  # The host has other work too.
    for length in [context] if context else [min(arch.rope.context, usual) for usual in _USUAL_CONTEXTS]:
        needed = memory.serving_bytes(arch, formats.blocks, formats.tables, here.cards, length, packed.codec, slots)
        if needed <= room:
            break
    if needed > capacity:
        raise InputError(
            f"The model and {slots} caches of {length} tokens need {format_size(needed)}, and the device has "
            f"{format_size(capacity)}. Ask for a smaller batch or a shorter context."
        )
    tokenizer.encode("")  # It loads now, and settles its options before two threads can use it at once.
    local.start_jax(needed)
    if reason := kernels.fallback_reason():
        progress.say(reason)
    decoder = compiling.bound(packed.decoder(), compiling.reported(run))
    return Model(Batch(decoder, slots, length, reuse=reuse), tokenizer, length, arch.vocabulary)
