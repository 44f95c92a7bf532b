"""The GPU version: a fused dequantize-matmul for Pallas's Triton back end.

A program owns a block of outputs and walks along the columns, in steps that never cross a group. A step
unpacks `code - zero`, which is exact in bfloat16, multiplies it by the inputs on the tensor cores, and
scales the float32 result. So nothing is rounded to bfloat16 but the transformed inputs.

The weights are the dot's left operand, which tensor cores take from registers: they are unpacked where they
are used. Pallas does not guard the edges of blocks on a GPU, so the kernel takes whole arrays and masks.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from harness_kernels.formats import CHUNK, TILE, Format, Packed, round_up
from harness_kernels.packing import transform_input

Ref = Any  # Pallas has no public type for the references that a kernel gets.

_BOTH_HALVES = 0x0001_0001
_BF16_64, _BF16_128 = 0x4280, 0x4300  # Their last mantissa bits are worth 1/2 and 1.
_PROGRAMS_TO_FILL = 512  # About four on each multiprocessor of an A100 or H100.

# Pallas counts elements with signed 32-bit offsets in arrays of up to 2^32 bytes, so those of a byte array can wrap.
_OFFSETS_WRAP = range(2**31 + 1, 2**32 + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """How a product is cut into programs. All but `splits` and `stages` are powers of two."""

    block_m: int
    block_rows: int
    step: int  # Columns in one dot: whole chunks, and a divisor of both the padded width and the group.
    splits: int  # Programs that share the columns of one block of outputs.
    warps: int
    stages: int  # Steps whose loads are in flight at once.


def _longest_step(matrix: Packed) -> int:
    return math.gcd(round_up(matrix.columns, CHUNK), matrix.format.group_size(matrix.columns))


def choose_config(batch: int, m: int, matrix: Packed) -> Config:
    """A heuristic that goes by registers and instruction counts. It has not been tuned on a GPU."""
    block_m = min(max(pl.next_power_of_2(m), 16), 64)
    warps = 8 if block_m == 64 else 4  # Long inputs are reread for each block of rows, so they get taller ones.
    block_rows = TILE * warps
    blocks = batch * pl.cdiv(m, block_m) * pl.cdiv(matrix.rows, block_rows)
    # Each split writes its own float32 sums, which must stay small beside the weights that it reads.
    fewest_columns = max(256, 32 * min(m, block_m))
    splits = max(1, min(_PROGRAMS_TO_FILL // blocks, matrix.columns // fewest_columns))
    step = math.gcd(_longest_step(matrix), 128)
    return Config(block_m=block_m, block_rows=block_rows, step=step, splits=splits, warps=warps, stages=3)


class _Rows(NamedTuple):
    """Where a program's rows lie in the packed arrays."""

    tile: jax.Array
    lane: jax.Array
    stored: jax.Array


def _deal(values: jax.Array, run: int) -> jax.Array:
    """Interleaves the quarters of the last axis, `run` values at a time.

    Four threads share a row of a dot's operand and take four columns each in turn. In this order each one gets
    a quarter of the step, and so whole words. Weights and inputs are dealt alike, which leaves the dot unchanged.
    """
    return values.reshape(*values.shape[:-1], 4, -1, run).swapaxes(-2, -3).reshape(values.shape)


def _load_pairs(words_ref: Ref, i: jax.Array, rows: _Rows, start: jax.Array, step: int, format: Format) -> jax.Array:
    """The codes of one step, two neighbours to a word: uint32 [rows, step / 2]."""
    tile, lane, stored = (a[:, None] for a in rows)
    pairs, done = jnp.uint32(0), 0
    for width in format.planes:
        n = jnp.arange(step // CHUNK * width)[None]
        word = (lax.div(start, CHUNK) + lax.div(n, width)) * format.bits + done + lax.rem(n, width)
        words = plt.load(words_ref.at[i, tile, word, lane], mask=stored, other=0)
        shifts = jnp.arange(16 // width, dtype=jnp.uint32) * width
        fields = (words[:, :, None] >> shifts[None, None]) & jnp.uint32((2**width - 1) * _BOTH_HALVES)
        pairs |= fields.reshape(-1, step // 2) << done
        done += width
    return _deal(pairs, 2)


def _as_bfloat16(pairs: jax.Array, interpret: bool) -> jax.Array:
    """Reads each word as two numbers, the low half first: [rows, n] -> [rows, 2 n]."""
    if interpret:
        halves = [lax.bitcast_convert_type(h.astype(jnp.uint16), jnp.bfloat16) for h in (pairs, pairs >> 16)]
    else:  # Given the line above, LLVM swaps the halves and swaps them back, for a quarter more instructions.
        halves = [
            plt.elementwise_inline_asm(
                f"{{ .reg .b16 other; mov.b32 {targets}, $1; }}",
                args=[pairs],
                constraints="=h,r",
                pack=1,
                result_shape_dtypes=[jax.ShapeDtypeStruct(pairs.shape, jnp.bfloat16)],
            )[0]
            for targets in ("{$0, other}", "{other, $0}")
        ]
    return jnp.stack(halves, -1).reshape(len(pairs), -1)


def _centre(pairs: jax.Array, zeros: jax.Array | None, format: Format, interpret: bool) -> jax.Array:
    """`code - zero` in bfloat16, exactly: it never has more than eight significant bits.

    Converting integers is slow on a GPU, so codes are written into the mantissa of a power of two instead.
    """
    if zeros is None and format.bits < 7:
        return _as_bfloat16(pairs << 1 | _BF16_64 * _BOTH_HALVES, interpret) - (64 + format.middle)
    if format.bits < 7:
        codes = _as_bfloat16(pairs | _BF16_128 * _BOTH_HALVES, interpret) - 128
    else:  # A mantissa holds seven bits. Where the eighth is set, the 128 stays.
        excess = _as_bfloat16((~pairs >> 7 & _BOTH_HALVES) * _BF16_128, interpret)
        codes = _as_bfloat16(pairs & 0x7F * _BOTH_HALVES | _BF16_128 * _BOTH_HALVES, interpret) - excess
    if zeros is None:
        return codes - format.middle
    return codes - (zeros.astype(jnp.float32) * format.zero_step).astype(jnp.bfloat16)[:, None]


def _kernel(
    index_ref: Ref, x_ref: Ref, matrix: Packed, out_ref: Ref, *, config: Config, zeros_picked: bool, interpret: bool
) -> None:
    format, step = matrix.format, config.step
    _, m, padded = x_ref.shape
    blocks_m = pl.cdiv(m, config.block_m)
    b, split = lax.div(pl.program_id(0), blocks_m), pl.program_id(2)
    token = lax.rem(pl.program_id(0), blocks_m) * config.block_m + jnp.arange(config.block_m)
    row = pl.program_id(1) * config.block_rows + jnp.arange(config.block_rows)
    rows = _Rows(lax.div(row, TILE), lax.rem(row, TILE), row < round_up(matrix.rows, TILE))
    i = index_ref[b]

    def add_step(n: jax.Array, total: jax.Array) -> jax.Array:
        start = n * step
        group = lax.div(start, format.group_size(matrix.columns))

        def per_group(ref: Ref, which: jax.Array) -> jax.Array:
            return plt.load(ref.at[which, rows.tile, group, rows.lane], mask=rows.stored, other=0)

        zeros = None if matrix.zeros is None else per_group(matrix.zeros, b if zeros_picked else i)
        weights = _centre(_load_pairs(matrix.words, i, rows, start, step, format), zeros, format, interpret)
        column = start + jnp.arange(step)
        x = plt.load(x_ref.at[b, token[:, None], column[None]], mask=token[:, None] < m, other=0)
        product = lax.dot_general(
            weights,
            x,
            (((1,), (1,)), ((), ())),
            precision=lax.DotAlgorithmPreset.BF16_BF16_F32,
            preferred_element_type=jnp.float32,
        )
        return total + per_group(matrix.scales, i).astype(jnp.float32)[:, None] * product

    steps = ((i >= 0) & (i < matrix.count)).astype(jnp.int32) * (padded // step)
    first, last = (lax.div(s * steps, config.splits) for s in (split, split + 1))
    total = lax.fori_loop(first, last, add_step, jnp.zeros((config.block_rows, config.block_m), jnp.float32))
    inside = (row[:, None] < matrix.rows) & (token[None] < m)
    plt.store(out_ref.at[b, split, token[None], row[:, None]], total, mask=inside)


def matmul(
    x: jax.Array, matrix: Packed, index: jax.Array, *, interpret: bool, config: Config | None = None
) -> jax.Array:
    """The product that `api.matmul` describes. With `interpret` the kernel runs as plain JAX, on any device."""
    batch, m, _ = x.shape
    if batch * m == 0:
        return jnp.zeros((batch, m, matrix.rows), jnp.float32)
    config = config or choose_config(batch, m, matrix)
    if config.step % CHUNK or _longest_step(matrix) % config.step:  # Columns are the one axis with no mask.
        raise ValueError(f"step must be a multiple of {CHUNK} that divides {_longest_step(matrix)}, not {config.step}")

    x = transform_input(x, matrix, index).astype(jnp.bfloat16)
    x = _deal(x.reshape(-1, config.step), 4).reshape(x.shape)
    zeros, zeros_picked = matrix.zeros, False
    if zeros is not None and zeros.size in _OFFSETS_WRAP:
        zeros, zeros_picked = zeros[index], True

    sums = pl.pallas_call(
        functools.partial(_kernel, config=config, zeros_picked=zeros_picked, interpret=interpret),
        out_shape=jax.ShapeDtypeStruct((batch, config.splits, m, matrix.rows), jnp.float32),
        # Programs that read the same weights are neighbours, so that all but the first find them in the cache.
        grid=(batch * pl.cdiv(m, config.block_m), pl.cdiv(matrix.rows, config.block_rows), config.splits),
        compiler_params=plt.CompilerParams(num_warps=config.warps, num_stages=config.stages),
        interpret=interpret,
        name="packed_matmul",
    )(index, x, dataclasses.replace(matrix, zeros=zeros, multipliers=None))
    return sums.sum(1)
