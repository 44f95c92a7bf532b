"""Finds the paths through EXL3's trellis with the least squared error, by Viterbi's algorithm over all windows.

A CPU runs it in C++, in 16-bit fixed point. Any other device runs it in XLA, in floats.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from harness_kernels import native
from harness_kernels.backends import Backend, choose_backend
from harness_kernels.encode.api import ANY_STATE
from harness_kernels.exl3 import code
from harness_kernels.formats import EXL3_RATES, round_up

_CHOICE_BYTES = 2**29  # That XLA's search keeps for its way back.
_SEAM_BITS = 96  # Of the codes on either side of a seam, from which its state is chosen.
_MOST_AT_SEAM = 48


def seam_reach(bits: float) -> int:
    """Returns how many weights on either side of a path's seam are searched first, to choose its state."""
    return min(round_up(math.ceil(_SEAM_BITS / bits), 2), _MOST_AT_SEAM)


def paths_at_once(bits: float) -> int:
    """Returns the most paths that XLA's search runs side by side."""
    return _CHOICE_BYTES // (code.PATH * code.WINDOWS >> math.floor(bits))


def _one_path(bits: float, targets: Float[Array, " n"], seam: Int[Array, ""]) -> Int[Array, " n"]:
    """Searches one sequence. A turn of either loop takes an even place and an odd one."""
    even, odd = code.code_bits(bits)
    steps = (even, odd), (odd, even)  # The bits that a window has and the one before it lacks, and the one after it.

    def forwards(costs: jax.Array, pair: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        choices = []
        for target, (code_bits, choice_bits) in zip(pair, steps, strict=True):
            values = code.values().reshape(1 << choice_bits, -1, 1 << code_bits)
            totals = ((target - values) ** 2 + costs.reshape(len(values), -1, 1)).reshape(len(values), -1)
            costs = totals.min(0)
            choices.append(totals.argmin(0).astype(jnp.uint8))
        return costs, choices

    def backwards(state: jax.Array, choices: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        windows = []
        for chosen, (code_bits, _) in zip(choices[::-1], steps[::-1], strict=True):
            windows.append(chosen[state].astype(jnp.int32) * len(chosen) + state)
            state = windows[-1] >> code_bits
        return state, jnp.stack(windows[::-1])

    at_the_start = jnp.where((seam < 0) | (jnp.arange(code.WINDOWS >> even) == seam), 0, jnp.float32(jnp.inf))
    costs, choices = jax.lax.scan(forwards, at_the_start, targets.reshape(-1, 2))
    return jax.lax.scan(backwards, jnp.where(seam < 0, costs.argmin(), seam), choices, reverse=True)[1].reshape(-1)


@functools.cache
def _in_xla(bits: float) -> Any:
    """Returns the search for a batch. Under `vmap` the batch just grows, so that its memory stays bounded."""

    @jax.custom_batching.custom_vmap
    def search(targets: jax.Array, seams: jax.Array) -> jax.Array:
        count, length = targets.shape
        parts = -(-count // paths_at_once(bits))
        padding = 0, -count % parts
        split = (
            jnp.pad(targets, (padding, (0, 0))).reshape(parts, -1, length),
            jnp.pad(seams, padding).reshape(parts, -1),
        )
        search_part = jax.vmap(functools.partial(_one_path, bits))
        return jax.lax.map(lambda part: search_part(*part), split).reshape(-1, length)[:count]

    @search.def_vmap
    def _(lanes: int, is_batched: list[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
        pairs = zip(arrays, is_batched, strict=True)
        targets, seams = (a if batched else jnp.broadcast_to(a, (lanes, *a.shape)) for a, batched in pairs)
        return search(targets.reshape(-1, targets.shape[-1]), seams.reshape(-1)).reshape(targets.shape), True

    return search


def best_path(
    targets: Float[Array, "batch n"],
    bits: float,
    seams: Int[Array, " batch"],
    wanted: Bool[Array, " batch"] | None = None,
    *,
    backend: Backend | None = None,
    lanes: int = 16,
) -> Int[Array, "batch n"]:
    """Returns the windows whose values are nearest to some targets.

    Args:
        targets: An even number for each path. Any beyond the largest value count as that, and NaN as 0.
        bits: One of `EXL3_RATES`.
        seams: The state in which each path begins and ends: its first window without the code. Or `ANY_STATE`.
        wanted: The paths that are needed, if not all are. The others' windows are 0, and cost a CPU no time.
        backend: "cpu", or any other for XLA. None takes the fastest here.
        lanes: On "cpu", the widest build to use: 16 is AVX-512, 8 is AVX2 and 4 is NEON or portable.
    """
    if bits not in EXL3_RATES:
        raise ValueError(f"bits must be one of {EXL3_RATES}, not {bits}")
    if targets.ndim != 2 or targets.shape[1] % 2 or seams.shape != targets.shape[:1]:
        raise ValueError(f"expected targets [batch, even n] and seams [batch], not {targets.shape}, {seams.shape}")
    values = code.values()
    targets = jnp.clip(jnp.nan_to_num(jnp.asarray(targets, jnp.float32)), values.min(), values.max())
    seams = jnp.asarray(seams, jnp.int32)
    wanted = jnp.ones(len(targets), bool) if wanted is None else wanted
    if choose_backend(backend) != "cpu":
        return jnp.where(wanted[:, None], _in_xla(bits)(targets, seams), 0)
    kernel = native.kernel("harness_exl3", jax.ShapeDtypeStruct(targets.shape, jnp.int32))
    return kernel(targets, values, wanted, seams, pair_bits=np.int64(2 * bits), lanes=np.int64(lanes))


def encode(
    tiles: Float[Array, "batch 16 16"],
    bits: float,
    wanted: Bool[Array, " batch"] | None = None,
    *,
    backend: Backend | None = None,
) -> Int[Array, "batch 16 16"]:
    """Returns the windows of tiles [rows, columns]. The other arguments are as for `best_path`.

    A path must end in the state in which it began. That state is taken from a free path across the seam, as in QTIP
    (arXiv 2406.11235).
    """
    targets = code.to_paths(tiles)
    reach = seam_reach(bits)
    search = functools.partial(best_path, bits=bits, wanted=wanted, backend=backend)
    across = search(jnp.roll(targets, reach, axis=1)[:, : 2 * reach], seams=jnp.full(len(tiles), ANY_STATE))
    windows = search(targets, seams=across[:, reach] >> math.floor(bits))
    return code.from_paths(code.closed(windows, bits))  # Fixed point may lose the seam among wild targets.
