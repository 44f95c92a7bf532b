"""The GPU version, for Pallas's Triton back end: a program for each sequence, with the states across its threads.

Values and costs stay in registers. Only the choices go to memory, several steps' to a word, for the way back.
The kernel branches on the width itself, since a branch outside it can make a GPU wait for its host.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from harness_kernels import trellis
from harness_kernels.formats import WIDTHS

Ref = Any  # Pallas has no public type for the references that a kernel gets.

_WARPS = 4


def _states(bits: int) -> int:
    return 1 << (trellis.WINDOW_BITS - bits)


def _least(costs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The minimum along the first axis and its place, which is within the axis even among NaNs.

    Looking for a cost that equals the minimum would fail where a compiler computes the costs twice, and rounds apart.
    """
    return costs.min(0), lax.argmin(costs, 0, jnp.int32) & len(costs) - 1


def _search(
    targets_ref: Ref,
    windows_ref: Ref,
    choices_ref: Ref,
    b: jax.Array,
    length: jax.Array,
    first: jax.Array,
    last: jax.Array,
    *,
    bits: int,
    interpret: bool,
) -> None:
    states, choices, per_word = _states(bits), 1 << bits, 32 // bits
    state = jnp.arange(states)
    values = trellis.value(jnp.arange(choices)[:, None] * states + state[None], bits).astype(jnp.float32)

    def backwards(done: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (to_go, words), n = carry, length - 1 - done
        miss = plt.load(targets_ref.at[b, n]) - values
        to_go, choice = _least(miss * miss + jnp.broadcast_to(to_go[:, None], (states, choices)).reshape(values.shape))
        words = words << bits | choice
        plt.store(choices_ref.at[b, lax.div(n, per_word) * states + state], words, mask=lax.rem(n, per_word) == 0)
        return to_go, words

    def forwards(n: jax.Array, at: jax.Array) -> jax.Array:
        word = plt.load(choices_ref.at[b, lax.div(n, per_word) * states + at], mask=n < length, other=0)
        window = (word >> lax.rem(n, per_word) * bits & choices - 1) * states + at
        plt.store(windows_ref.at[b, n], jnp.where(n < length, window, 0))
        return window >> bits

    at_the_end = jnp.where((last < 0) | (state == last), 0, jnp.float32(jnp.inf))
    to_go, _ = lax.fori_loop(jnp.int32(0), length, backwards, (at_the_end, jnp.zeros(states, jnp.int32)))
    if not interpret:
        plt.debug_barrier()  # The way back reads what other threads wrote.
    start = jnp.where(first < 0, _least(to_go)[1], jnp.minimum(first, states - 1))
    lax.fori_loop(jnp.int32(0), jnp.int32(targets_ref.shape[1]), forwards, start)


def _kernel(
    targets_ref: Ref,
    bits_ref: Ref,
    lengths_ref: Ref,
    first_ref: Ref,
    last_ref: Ref,
    windows_ref: Ref,
    choices_ref: Ref,
    *,
    interpret: bool,
) -> None:
    b = pl.program_id(0)
    length = jnp.clip(lengths_ref[b], 0, targets_ref.shape[1])
    search = functools.partial(_search, targets_ref, windows_ref, choices_ref, b, length, first_ref[b], last_ref[b])
    lax.switch(bits_ref[0] - WIDTHS[0], [functools.partial(search, bits=bits, interpret=interpret) for bits in WIDTHS])


def best_path(
    targets: jax.Array, bits: jax.Array, lengths: jax.Array, first: jax.Array, last: jax.Array, *, interpret: bool
) -> jax.Array:
    """The search that `api.best_path` describes. With `interpret` the kernel runs as plain JAX, on any device."""
    batch, n = targets.shape
    if batch * n == 0:
        return jnp.zeros((batch, n), jnp.int32)
    words = max(pl.cdiv(n, 32 // width) * _states(width) for width in WIDTHS)
    windows, _ = pl.pallas_call(
        functools.partial(_kernel, interpret=interpret),
        out_shape=[jax.ShapeDtypeStruct((batch, size), jnp.int32) for size in (n, words)],
        grid=(batch,),
        compiler_params=plt.CompilerParams(num_warps=_WARPS, num_stages=1),
        interpret=interpret,
        name="best_path",
    )(targets, bits.reshape(1), lengths, first, last)
    return windows
