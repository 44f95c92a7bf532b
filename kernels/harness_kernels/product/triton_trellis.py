"""Decodes a trellis inside the Triton product, in registers.

A thread holds rows `n` and `n + 8` of a dot's operand. A tile's rows are ordered so that those two are neighbours in
the matrix: their windows then come from the same two words, which halves the loads.
"""

import jax
import jax.numpy as jnp
from jax import lax

from harness_kernels import trellis
from harness_kernels.formats import CHUNK, TILE, Packed
from harness_kernels.product.triton_step import Step, deal, locate

_SEGMENT_TILES = trellis.SEGMENT // TILE


def _run(bits: int) -> int:
    """How many rows share their loads. At 7 bits, two windows can reach into a third word."""
    return 2 if all(row * bits % 16 + bits + trellis.WINDOW_BITS <= 32 for row in range(0, TILE, 2)) else 1


def row_order(row: jax.Array, bits: int) -> jax.Array:
    """The matrix's row for each row of the dot's operand. It lies in the same tile."""
    lane, run = lax.rem(row, TILE), _run(bits)
    return row - lane + lax.rem(lane, TILE // run) * run + lax.div(lane, TILE // run)


def _following(tile: jax.Array, tiles: int) -> jax.Array:
    """`trellis.following_tiles`, computed: a kernel cannot hold a table."""
    wraps = (tile + 1 == tiles) | (lax.rem(tile + 1, _SEGMENT_TILES) == 0)
    return jnp.where(wraps, tile - lax.rem(tile, _SEGMENT_TILES), tile + 1)


def weights(matrix: Packed, step: Step) -> jax.Array:
    """A step's values before scaling, dealt and in `row_order`: bfloat16 [rows, columns]."""
    bits, run = matrix.format.bits, _run(matrix.format.bits)
    tile, lane, stored = locate(step.first_row + run * jnp.arange(step.rows // run)[:, None], matrix)
    pair = jnp.arange(step.columns // 2)[None]
    chunk = lax.div(step.start, CHUNK) + lax.div(pair, TILE)

    def load(tile: jax.Array, half: jax.Array) -> jax.Array:
        words = step.load(matrix.words, tile, chunk * bits + half, lax.rem(pair, TILE), mask=stored)
        return deal(words, 2).reshape(-1, 1, TILE // run, step.columns // 2)

    half = lax.div(lane * bits, 16)
    ends = half + 1 == bits
    low = load(tile, half)
    high = load(jnp.where(ends, _following(tile, matrix.words.shape[1]), tile), jnp.where(ends, 0, half + 1))
    n, runs = (lax.broadcasted_iota(jnp.uint32, (1, run, TILE // run, 1), axis) for axis in (1, 2))
    shift = (runs * run * bits & 15) + n * bits
    strings = low & 0xFFFF | high << 16, low >> 16 | high & jnp.uint32(0xFFFF_0000)
    values = [trellis.value(string >> shift, bits).astype(jnp.float32) for string in strings]
    return jnp.stack(values, -1).reshape(step.rows, step.columns).astype(jnp.bfloat16)
