"""Continuous batching: decodes sequences together that start and end at different times.

Each has a slot. A prompt is prefilled alone, in chunks whose borders do not depend on the other slots. A decoding step
runs any of the slots through the matrices at once.

In a GPU's 16-bit cache the slots are rows of one cache, so that they share attention's launches too. Otherwise each is
a cache of its own, which on a CPU takes memory only for the tokens that it holds: see `paging`.

A recurrent state cannot be rewound to a shared prefix. So a slot keeps two snapshots of it on the host, from the starts
of chunks: one near its prompt's end, and one where that prompt parted from the slot's previous tokens.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.models.architecture import Architecture, head_among
from harness.models.linear import Dense
from harness.runtime import caches, paging, program_cache
from harness.runtime.caches import AnyCache, MixedCache
from harness.runtime.decoder import Decoder, EmbedAndHead
from harness.runtime.prefill import affordable_chunk, cache_capacity, longest_chunk, next_chunk

CHECKED_TOKENS = 8  # The most that `Batch.check` takes.
_LOGIT_ROWS = 16
_TEMPLATE_TOKENS = 16  # A chat template may write the end of a prompt otherwise, once the reply follows it.
_head = jax.jit(EmbedAndHead.logits)


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def _keys_are_final(arch: Architecture) -> bool:
    """Under some RoPE scalings, a cached key depends on the length that its sequence had."""
    return not any(rope.rope_type in ("dynamic", "longrope") for rope in arch.ropes if rope)


def obstacle_to_checking(arch: Architecture, has_packed_cache: bool) -> str | None:
    """Says why tokens that a model has read cannot be taken back one by one, if they cannot."""
    if has_packed_cache:
        return "its KV cache is packed"
    if arch.recurrent_values:
        return "it has a recurrent state"
    return None if _keys_are_final(arch) else "its RoPE changes with the sequence's length"


class _Snapshot(NamedTuple):
    """A slot's recurrent state after so many tokens."""

    length: int
    state: Any


class Batch:
    """Prefills and decodes sequences in a fixed number of slots.

    It compiles one program for each prefill chunk size, and one for each power of two of slots in a step.
    """

    def __init__(
        self,
        decoder: Decoder,
        size: int,
        positions: int,
        *,
        reuse: bool = True,
        exact: bool = True,
        keep_programs: bool = False,
    ) -> None:
        """Makes `size` slots of `positions` tokens each.

        Args:
            reuse: whether to skip the prefill of a prefix that a free slot has cached.
            exact: on a CPU, reuse only where it changes no bit of the logits. Otherwise it may change their rounding.
            keep_programs: whether to use `program_cache` where that can be done.
        """
        self.size = size
        self.capacity = cache_capacity(positions)
        self._decoder = decoder
        self._fused = decoder.is_fused
        self._one_cache = decoder.shares_cache
        keys_are_final = _keys_are_final(decoder.arch)
        same_bits = keys_are_final and decoder.is_fused and not decoder.codec
        must_repeat = exact and not kernels.uses_pallas()
        self.reuses = reuse and keys_are_final and not (must_repeat and decoder.codec)
        # XLA's loop gives a token the same bits only in the same place of a chunk of a prompt.
        self._reuses_whole_chunks = must_repeat and not self._fused
        self._is_recurrent = decoder.arch.recurrent_values > 0
        # Whether tokens that were decoded one by one may be read again in chunks. XLA's rounding varies with the
        # batch as it is.
        self.rereads = same_bits or (keys_are_final and not decoder.is_fused and size > 1)
        self.can_check = not obstacle_to_checking(decoder.arch, bool(decoder.codec))
        # Whether `check` gives the very logits that steps would. XLA multiplies by a float head.
        tables = decoder.ends.tables
        self.checks_exactly = same_bits and not isinstance(tables[head_among(tables)], Dense)
        self._weights, structure = jax.tree.flatten(decoder)  # Flattening at each step would cost more than the step.

        def read(
            weights: list[jax.Array], cache: AnyCache, tokens: jax.Array, place: jax.Array
        ) -> tuple[jax.Array, jax.Array, AnyCache]:
            model = jax.tree.unflatten(structure, weights)
            slot, start, length = place
            states, cache = model(tokens[None], cache, start, length, slot[None])
            return model.ends.logits(states[0, jnp.minimum(length - start, len(tokens)) - 1]), states[0], cache

        def step(
            weights: list[jax.Array], in_use: list[AnyCache], inputs: jax.Array
        ) -> tuple[jax.Array, list[AnyCache]]:
            model = jax.tree.unflatten(structure, weights)
            tokens, positions, slots = inputs  # One transfer is quicker than three.
            if not self._one_cache:
                return model.step_apart(tokens, in_use, positions, (slots >= 0).sum())
            logits, cache = model.step_together(tokens, in_use[0], kernels.Slots(slots, positions))
            return logits, [cache]

        def check(weights: list[jax.Array], cache: AnyCache, inputs: jax.Array) -> tuple[jax.Array, AnyCache]:
            model = jax.tree.unflatten(structure, weights)
            tokens, (slot, start, count) = inputs[:CHECKED_TOKENS], inputs[CHECKED_TOKENS:]
            states, cache = model(tokens[None], cache, start, start + count, slot[None])
            return model.ends.first_logits(states[0], count), cache

        keeps = keep_programs and decoder.mesh is None and program_cache.is_usable()
        jit: Callable[..., Callable[..., Any]] = program_cache.jit if keeps else jax.jit
        self._check = jit(check, donate_argnames="cache")
        self._read = jit(read, donate_argnames="cache")
        self._step = jit(step, donate_argnames="in_use")
        new_cache = functools.partial(decoder.empty_cache, size if self._one_cache else 1, self.capacity)
        # Outside a program, each array's zeros would be compiled apart. A codec's arrays would become constants in one.
        self._new_cache = jit(new_cache) if keeps and not decoder.codec else new_cache
        self.reset()
        longest = longest_chunk(decoder.arch, self.capacity, self._fused)
        self.chunk = affordable_chunk(decoder.arch, longest, 1, jax.tree.leaves(self._caches)[0].devices())

    def reset(self) -> None:
        """Frees all slots and makes new caches. A call that fails loses the caches that were donated to it."""
        self._caches: list[AnyCache] = []
        count, rows = (1, self.size) if self._one_cache else (self.size, 1)
        first = self._new_cache()  # All are alike, so only one is scanned.
        self.is_paged = paging.is_paged(first) and not self._one_cache
        self._blank = paging.blank_arrays(first) if self.is_paged else []
        self._slot_bytes = sum(array.nbytes for array in jax.tree.leaves(first)) // rows
        paging.discard(first, self._blank)
        self._caches += [first, *(self._empty_cache() for _ in range(count - 1))]
        self._tokens: list[list[int]] = [[] for _ in range(self.size)]
        self._prefilled = [0] * self.size  # How many of each slot's first tokens were read as a prompt.
        self._parted_at = [0] * self.size  # Where each slot's prompt parted from the tokens that the slot had before.
        self._snapshots: list[dict[str, _Snapshot]] = [{} for _ in range(self.size)]
        self.free = list(range(self.size))  # The one that has been free for longest comes first.

    @property
    def cache_bytes(self) -> int:
        """The size of all slots' caches when they are full, over all devices."""
        return self.size * self._slot_bytes

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self._weights)

    def compile(self) -> None:
        """Runs each program once, so that no sequence has to wait for the compiler. All slots must be free."""
        slots = [self.claim(()) for _ in range(self.size)]
        for slot in 2 * slots[:1] + slots[1:]:  # On a mesh, a new cache and a used one may not share a program.
            self._tokens[slot].clear()
            self.read(slot, [0])
        if next_chunk(1, self.chunk, self._fused) < self.chunk:
            self._tokens[slots[0]].clear()
            self.read(slots[0], [0] * self.chunk)
            del self._tokens[slots[0]][1:]
        for count in sorted({self._padded_count(count) for count in range(1, self.size + 1)}):
            self.step(slots[:count], [0] * count)
        for slot in slots:
            self.release(slot, forget=True)

    def claim(self, prefix: Sequence[int]) -> int:
        """Takes a free slot, which keeps as much of `prefix` as it has cached. `length` tells how much that is."""
        shared = {slot: self._reusable_length(slot, prefix) for slot in self.free}
        # A system prompt in common is no reason to overwrite a recent conversation.
        slot = max(self.free, key=lambda slot: shared[slot] if 2 * shared[slot] >= len(self._tokens[slot]) else 0)
        self.free.remove(slot)
        self._parted_at[slot] = _common_prefix_length(self._tokens[slot], prefix)
        if shared[slot]:
            self._rewind(slot, shared[slot])
        else:
            self._forget(slot)
        return slot

    def release(self, slot: int, *, forget: bool = False) -> None:
        """Frees a slot. It keeps its tokens, and their memory, only if a later prompt can reuse them."""
        if forget or not self.reuses:
            self._forget(slot)
        self.free.append(slot)

    def scrub(self, slot: int) -> None:
        """Clears a slot's cache of values that may not be finite.

        Attention gives stale values a weight of 0, which does not cancel a NaN or an infinity.
        """
        self._tokens[slot].clear()
        self._snapshots[slot].clear()
        if not self._one_cache:  # Its kernel masks them.
            self._caches[slot] = self._empty_cache()

    def length(self, slot: int) -> int:
        """Returns the number of tokens in a slot."""
        return len(self._tokens[slot])

    def read(self, slot: int, prompt: Sequence[int]) -> tuple[np.ndarray, jax.Array]:
        """Prefills the next chunk of a prompt.

        Returns:
            The logits after the last token that was read, and the last layer's output [chunk, hidden].
        """
        start = self.length(slot)
        cache_index = self._cache_index(slot)
        if not start < len(prompt) <= self.capacity:
            raise ValueError(f"{len(prompt)} tokens do not continue {start} in a cache of {self.capacity}")
        tokens = np.zeros(next_chunk(len(prompt) - start, self.chunk, self._fused), np.int32)
        part = prompt[start : start + len(tokens)]
        place = np.array([slot, start, len(prompt)], np.int32)
        tokens[: len(part)] = part
        if self._is_recurrent and self.reuses and start:
            self._take_snapshots(slot, range(start, start + len(part)), len(prompt))
        if self._prefilled[slot] >= start:
            self._prefilled[slot] = start + len(part)
        logits, states, self._caches[cache_index] = self._read(self._weights, self._caches[cache_index], tokens, place)
        self._tokens[slot] += part
        return np.asarray(logits), states

    def logits(self, states: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the logits for each row of the last layer's output."""
        for first in range(0, len(states), _LOGIT_ROWS):
            part = states[first : first + _LOGIT_ROWS]
            padded = np.pad(part, ((0, _LOGIT_ROWS - len(part)), (0, 0)))
            yield from np.asarray(_head(self._decoder.ends, padded))[: len(part)]

    def step(self, slots: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
        """Appends a token to each of some slots. Returns their next logits, [slots, vocabulary]."""
        positions = [self.length(slot) for slot in slots]
        if max(positions) >= self.capacity:
            raise ValueError(f"a cache of {self.capacity} is full")
        padded = [*slots, *(slot for slot in range(self.size) if slot not in slots)][: self._padded_count(len(slots))]
        cache_indices = list(dict.fromkeys(map(self._cache_index, padded)))
        inputs = np.zeros((3, len(padded)), np.int32)
        inputs[:, : len(slots)] = tokens, positions, slots
        inputs[2, len(slots) :] = -1
        logits, updated = self._step(
            self._weights, [self._caches[cache_index] for cache_index in cache_indices], inputs
        )
        for cache_index, cache in zip(cache_indices, updated, strict=True):
            self._caches[cache_index] = cache
        for slot, token in zip(slots, tokens, strict=True):
            self._tokens[slot].append(token)
        rows = np.asarray(logits)[: len(slots)]
        if (switch := self._decoder.arch.rope_switch) in positions:
            pairs = zip(slots, positions, rows, strict=True)
            return np.stack([self._prefill_again(slot) if position == switch else row for slot, position, row in pairs])
        return rows

    def has_room_to_check(self, slot: int) -> bool:
        """Says whether a slot can take a `check`, which may write its padding too."""
        return self.length(slot) + CHECKED_TOKENS <= self.capacity

    def check(self, slot: int, tokens: Sequence[int]) -> np.ndarray:
        """Appends a few tokens to a slot at once. Returns the logits after each, [tokens, vocabulary].

        `drop_after` takes back those that turn out wrong. Both need a batch that `can_check`.
        """
        if not (self.can_check and self.has_room_to_check(slot) and 0 < len(tokens) <= CHECKED_TOKENS):
            raise ValueError(f"{len(tokens)} tokens cannot be checked after {self.length(slot)} in this cache")
        padding = [0] * (CHECKED_TOKENS - len(tokens))
        inputs = np.array([*tokens, *padding, slot, self.length(slot), len(tokens)], np.int32)
        cache_index = self._cache_index(slot)
        logits, self._caches[cache_index] = self._check(self._weights, self._caches[cache_index], inputs)
        self._tokens[slot] += tokens
        return np.asarray(logits)[: len(tokens)]

    def drop_after(self, slot: int, length: int) -> None:
        """Keeps only so many of a slot's tokens, after a `check`."""
        self._rewind(slot, length)

    def _prefill_again(self, slot: int) -> np.ndarray:
        """Computes a slot's cache anew from its tokens. Returns the next token's logits."""
        tokens = list(self._tokens[slot])
        self._forget(slot)
        while self.length(slot) < len(tokens):
            logits, _ = self.read(slot, tokens)
        return logits

    def _cache_index(self, slot: int) -> int:
        """Returns the index of the cache that holds a slot."""
        return 0 if self._one_cache else slot

    def _empty_cache(self) -> AnyCache:
        cache = self._new_cache()
        paging.discard(cache, self._blank)
        return cache

    def _forget(self, slot: int) -> None:
        self._snapshots[slot].clear()
        if self._tokens[slot]:
            self._tokens[slot].clear()
            paging.discard(self._caches[self._cache_index(slot)], self._blank)

    def _reusable_length(self, slot: int, prefix: Sequence[int]) -> int:
        """Returns how many of the slot's tokens can stay. A packed cache can be extended, but not rewound."""
        shared = _common_prefix_length(self._tokens[slot], prefix) if self.reuses else 0
        if self._reuses_whole_chunks:
            shared = min(shared, self._prefilled[slot]) // self.chunk * self.chunk
        if shared == self.length(slot) or not (self._decoder.codec or self._is_recurrent):
            return shared
        return max((saved.length for saved in self._snapshots[slot].values() if saved.length <= shared), default=0)

    def _rewind(self, slot: int, length: int) -> None:
        """Drops a slot's tokens from a `_reusable_length` on."""
        snapshots = self._snapshots[slot]
        self._snapshots[slot] = {purpose: saved for purpose, saved in snapshots.items() if saved.length <= length}
        if self._is_recurrent and length < self.length(slot):
            state = next(saved.state for saved in snapshots.values() if saved.length == length)
            cache_index = self._cache_index(slot)
            self._caches[cache_index] = caches.restore(self._caches[cache_index], self._row(slot), state)
        del self._tokens[slot][length:]
        self._prefilled[slot] = min(self._prefilled[slot], length)

    def _take_snapshots(self, slot: int, chunk: range, prompt_length: int) -> None:
        """Saves the recurrent state before a chunk, if a later prompt is likely to part from this one within it."""
        places = {"reply": prompt_length - _TEMPLATE_TOKENS, "other prompt": self._parted_at[slot]}
        if purposes := [purpose for purpose, place in places.items() if place in chunk]:
            cache = self._caches[self._cache_index(slot)]
            assert isinstance(cache, MixedCache)
            saved = _Snapshot(chunk.start, caches.snapshot(cache, self._row(slot)))
            self._snapshots[slot] |= dict.fromkeys(purposes, saved)

    def _row(self, slot: int) -> int:
        """Returns a slot's row in its cache."""
        return slot if self._one_cache else 0

    def _padded_count(self, count: int) -> int:
        """Returns the compiled batch size for a step of `count` slots."""
        return min(1 << (count - 1).bit_length(), self.size)
