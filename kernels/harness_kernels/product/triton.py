"""The GPU version: a fused dequantize-matmul for Pallas's Triton back end.

A program owns a block of outputs and walks along the columns, in steps that never cross a group. A step
unpacks the codes' values, multiplies them by the inputs on the tensor cores, and scales the float32 result.
Nothing is rounded to bfloat16 but the transformed inputs, and a trellis's odd values beyond 256.

The weights are the dot's left operand, which tensor cores take from registers: they are unpacked where they
are used. Pallas does not guard the edges of blocks on a GPU, so the kernel takes whole arrays and masks.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from harness_kernels.backends import Backend
from harness_kernels.formats import CHUNK, TILE, Packed, round_up
from harness_kernels.packing import transform_input, transform_output
from harness_kernels.product import triton_planes, triton_trellis
from harness_kernels.product.triton_step import Ref, Step, deal, locate
from harness_kernels.rotate import triton as rotation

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
    block_rows, longest = TILE * warps, 128
    if matrix.format.code == "trellis" and block_m > 16:
        # On an A100, warps that have fewer rows than inputs share them, and each decodes them again.
        block_rows, longest = 128, 64
    elif matrix.format.sparse or matrix.format.code == "table":
        longest = 64  # Their many loads would otherwise overflow an A100's shared memory, or nearly its registers.
    blocks = batch * pl.cdiv(m, block_m) * pl.cdiv(matrix.rows, block_rows)
    # Each split writes its own float32 sums, which must stay small beside the weights that it reads.
    fewest_columns = max(256, 32 * min(m, block_m))
    splits = max(1, min(_PROGRAMS_TO_FILL // blocks, matrix.columns // fewest_columns))
    step = math.gcd(_longest_step(matrix), longest)
    return Config(block_m=block_m, block_rows=block_rows, step=step, splits=splits, warps=warps, stages=3)


def choices(batch: int, m: int, matrix: Packed) -> dict[str, tuple[int, ...]]:
    """The settings that make a difference to this product. Not every combination fits a card's shared memory."""
    padded, tallest = round_up(matrix.columns, CHUNK), max(pl.next_power_of_2(m), 16)
    return {
        "block_m": tuple(rows for rows in (16, 32, 64, 128) if rows <= tallest),
        "block_rows": (16, 32, 64, 128, 256),
        "step": tuple(step for step in (32, 64, 128, 256, 512) if _longest_step(matrix) % step == 0),
        "splits": tuple(splits for splits in (1, 2, 4, 8, 16, 32) if padded >= 128 * splits),
        "warps": (1, 2, 4, 8),
        "stages": (1, 2, 3, 4, 5),
    }


def mark(config: Config) -> str:
    """The kernel's name. A compiled program's text has it, and so does a profile."""
    return "packed_matmul_m{}_r{}_k{}_x{}_w{}_s{}_".format(*dataclasses.astuple(config))


def _kernel(
    index_ref: Ref, x_ref: Ref, matrix: Packed, out_ref: Ref, *, config: Config, zeros_picked: bool, interpret: bool
) -> None:
    format, step = matrix.format, config.step
    _, m, padded = x_ref.shape
    blocks_m = pl.cdiv(m, config.block_m)
    b, split = lax.div(pl.program_id(0), blocks_m), pl.program_id(2)
    token = lax.rem(pl.program_id(0), blocks_m) * config.block_m + jnp.arange(config.block_m)
    first_row = pl.program_id(1) * config.block_rows
    row = first_row + jnp.arange(config.block_rows)
    if format.code == "trellis":
        row = triton_trellis.row_order(row, format.bits)
    tile, lane, stored = locate(row, matrix)
    i = index_ref[b]
    in_stack, one_group = (i >= 0) & (i < matrix.count), matrix.scales.shape[2] == 1

    def per_group(ref: Ref, which: jax.Array, group: jax.Array | int) -> jax.Array:
        return plt.load(ref.at[which, tile, group, 0 if format.tile_scales else lane], mask=stored & in_stack, other=0)

    def scale(sums: jax.Array, group: jax.Array | int) -> jax.Array:
        return per_group(matrix.scales, i, group).astype(jnp.float32)[:, None] * sums

    def add_step(n: jax.Array, total: jax.Array) -> jax.Array:
        start = n * step
        group = lax.div(start, format.group_size(matrix.columns))
        block = Step(i, first_row, config.block_rows, start, step)
        if format.code == "trellis":
            weights = triton_trellis.weights(matrix, block)
        else:
            zeros = None if matrix.zeros is None else per_group(matrix.zeros, b if zeros_picked else i, group)
            weights = triton_planes.weights(matrix, block, zeros, interpret)
        column = start + jnp.arange(step)
        x = plt.load(x_ref.at[b, token[:, None], column[None]], mask=token[:, None] < m, other=0)
        product = lax.dot_general(
            weights,
            x,
            (((1,), (1,)), ((), ())),
            precision=lax.DotAlgorithmPreset.BF16_BF16_F32,
            preferred_element_type=jnp.float32,
        )
        return total + (product if one_group else scale(product, group))

    steps = in_stack.astype(jnp.int32) * (padded // step)
    first, last = (lax.div(s * steps, config.splits) for s in (split, split + 1))
    total = lax.fori_loop(first, last, add_step, jnp.zeros((config.block_rows, config.block_m), jnp.float32))
    inside = (row[:, None] < out_ref.shape[3]) & (token[None] < m)
    plt.store(out_ref.at[b, split, token[None], row[:, None]], scale(total, 0) if one_group else total, mask=inside)


def matmul(
    x: jax.Array, matrix: Packed, index: jax.Array, *, interpret: bool, knobs: Mapping[str, int] | None = None
) -> jax.Array:
    """The product that `api.matmul` describes. With `interpret` the kernel runs as plain JAX, on any device."""
    batch, m, _ = x.shape
    if batch * m == 0:
        return jnp.zeros((batch, m, matrix.rows), jnp.float32)
    config = dataclasses.replace(choose_config(batch, m, matrix), **knobs or {})
    if config.step % CHUNK or _longest_step(matrix) % config.step:  # Columns are the one axis with no mask.
        raise ValueError(f"step must be a multiple of {CHUNK} that divides {_longest_step(matrix)}, not {config.step}")

    backend: Backend = "interpret" if interpret else "triton"
    blocks = matrix.format.hadamard_block(matrix.columns), matrix.format.row_hadamard_block(matrix.rows)
    if not rotation.can_run(batch * m * round_up(max(matrix.rows, matrix.columns), CHUNK), max(blocks)):
        backend = "xla"
    x = transform_input(x, matrix, index, backend).astype(jnp.bfloat16)
    x = deal(x.reshape(-1, config.step), 4).reshape(x.shape)
    zeros, zeros_picked = matrix.zeros, False
    if zeros is not None and zeros.size in _OFFSETS_WRAP:
        zeros, zeros_picked = zeros[index], True
    rows = matrix.rows if matrix.row_multipliers is None else round_up(matrix.rows, TILE)

    sums = pl.pallas_call(
        functools.partial(_kernel, config=config, zeros_picked=zeros_picked, interpret=interpret),
        out_shape=jax.ShapeDtypeStruct((batch, config.splits, m, rows), jnp.float32),
        # Programs that read the same weights are neighbours, so that all but the first find them in the cache.
        grid=(batch * pl.cdiv(m, config.block_m), pl.cdiv(matrix.rows, config.block_rows), config.splits),
        compiler_params=plt.CompilerParams(num_warps=config.warps, num_stages=config.stages),
        interpret=interpret,
        name=mark(config),
    )(index, x, dataclasses.replace(matrix, zeros=zeros, multipliers=None, row_multipliers=None))
    return transform_output(sums.sum(1), matrix, index, backend)
