"""Packs quantized matrices, and dequantizes packed ones."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Integer

from harness_kernels import ggml, layout, trellis
from harness_kernels.backends import Backend
from harness_kernels.exl3 import code as exl3
from harness_kernels.formats import CHUNK, EXL3_BLOCK, TILE, Axis, Format, Packed, round_up
from harness_kernels.rotate.api import hadamard

PRUNED = -1  # In place of a code, where a sparse grid is zero.


def _is_spread(format: Format, side: Axis) -> bool:
    return format.code == f"exl3_spread_{side}"


def places(format: Format, side: Axis, length: int) -> Int[np.ndarray, " length"]:
    """Returns where each of a matrix's rows, or columns, lies among the padded ones."""
    if not _is_spread(format, side):
        return np.arange(length)
    by_block = np.array_split(np.arange(length), format.padded(side, length) // EXL3_BLOCK)
    return np.concatenate([number * EXL3_BLOCK + np.arange(len(part)) for number, part in enumerate(by_block)])


def pad(array: jax.Array, format: Format, side: Axis, axis: int, fill: float = 0) -> jax.Array:
    """Pads an array's `axis`, which runs along a matrix's rows or columns, as those are stored."""
    length = array.shape[axis]
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, format.padded(side, length) - length
    array = jnp.pad(array, widths, constant_values=fill)
    if not _is_spread(format, side):
        return array
    sources = np.full(array.shape[axis], length)
    sources[places(format, side, length)] = np.arange(length)
    return jnp.take(array, sources, axis, mode="clip")


def unpad(array: jax.Array, format: Format, side: Axis, axis: int, length: int) -> jax.Array:
    """Reverses `pad`, for a matrix that has `length` rows or columns."""
    if _is_spread(format, side):
        return jnp.take(array, places(format, side, length), axis, mode="clip")
    return jax.lax.slice_in_dim(array, 0, length, axis=axis)


@functools.partial(jax.jit, static_argnames=("format", "rows", "columns"))
def pack(
    codes: Integer[Array, "code_rows codes"],
    scales: Float[Array, "code_rows groups"],
    zeros: Float[Array, "code_rows groups"] | None = None,
    multipliers: Float[Array, " padded_columns"] | None = None,
    *,
    format: Format,
    columns: int,
    rows: int | None = None,
    **others: jax.Array,
) -> Packed:
    """Packs one matrix.

    Args:
        codes: Integers below `2 ** format.bits`; `PRUNED` in two of each four if sparse.
            For a trellis they may be whole windows, of which it keeps each row's code. For EXL3 they must be.
            For one of ggml's types they are each row's words, from `ggml.to_words`.
            A trellis and an output rotation need the padded rows too, here and in `scales`.
        scales: With `format.tile_scales`, those of a tile's rows are equal.
        zeros: Zero points in code units, multiples of `format.zero_step`; None if symmetric.
        multipliers: For the input channels; None unless the format is scaled.
        format: How to store it.
        columns: Their number before padding.
        rows: Their number before padding; by default that of `codes`.
        others: `levels`, `row_multipliers` and the residuals, as in `Packed`, without its first axis.
    """
    rows = rows or len(codes)
    arrays = dict(others)
    if format.sparse:
        fours = codes.reshape(len(codes), -1, 4)
        positions = jnp.stack([(fours != PRUNED).argmax(-1), 3 - (fours[..., ::-1] != PRUNED).argmax(-1)], -1)
        codes = jnp.take_along_axis(fours, positions, -1).reshape(len(codes), -1)
        arrays["positions"] = layout.to_tiles(layout.to_planes(positions.reshape(len(codes), -1), 2))
    if format.is_trellis:
        arrays["words"] = layout.to_strings(codes, format.bits)
    elif format.is_exl3:
        arrays["words"] = exl3.to_words(codes, format.bits)
    elif format.block_type:
        arrays["words"] = layout.to_tiles(codes)
    else:
        arrays["words"] = layout.to_tiles(layout.to_planes(codes, format.whole_bits))
    arrays["scales"] = layout.to_tiles(scales)[..., : 1 if format.tile_scales else TILE]
    if zeros is not None:
        arrays["zeros"] = layout.to_tiles(jnp.round(zeros / format.zero_step))
    if multipliers is not None:
        arrays["multipliers"] = multipliers
    wanted = format.arrays(rows, columns)
    stored = {name: a[None].astype(wanted[name].dtype if name in wanted else a.dtype) for name, a in arrays.items()}
    packed = Packed(variants=(), **stored, format=format, rows=rows, columns=columns)
    packed.check()
    return packed


def _plane_values(
    matrix: Packed, index: jax.Array | int, read_rows: Callable[[jax.Array], jax.Array]
) -> Float[Array, "rows padded_columns"]:
    """Returns the unscaled values of a grid's or a lookup table's codes. `read_rows` untiles an array."""
    format = matrix.format
    padded = round_up(matrix.columns, CHUNK)
    codes = layout.from_planes(read_rows(matrix.words), format.whole_bits)
    is_kept = None
    if matrix.positions is not None:
        pairs, positions = (
            a[:, : padded // 2].reshape(len(codes), -1, 2, 1)
            for a in (codes, layout.from_planes(read_rows(matrix.positions), 2))
        )
        hits = positions == jnp.arange(4, dtype=jnp.uint32)
        codes = jnp.where(hits[:, :, 1], pairs[:, :, 1], pairs[:, :, 0]).reshape(len(codes), -1)
        is_kept = hits.any(2).reshape(codes.shape)
    if matrix.levels is not None:
        values = matrix.levels[index].astype(jnp.float32)[codes]
    elif matrix.zeros is not None:
        values = codes.astype(jnp.float32) - _repeat_per_column(read_rows(matrix.zeros), matrix) * format.zero_step
    else:
        values = codes.astype(jnp.float32) - format.middle
    return values if is_kept is None else jnp.where(is_kept, values, 0)


def _repeat_per_column(per_group: jax.Array, matrix: Packed) -> jax.Array:
    """Repeats each group's value for all of its columns."""
    size = matrix.format.group_size(matrix.columns)
    return jnp.repeat(per_group.astype(jnp.float32), size, 1)[:, : matrix.format.padded("columns", matrix.columns)]


def grid(matrix: Packed, index: Int[Array, ""] | int) -> Float[Array, "padded_rows padded_columns"]:
    """Dequantizes one matrix without undoing its transforms, as the kernels multiply it."""

    def read_rows(array: jax.Array) -> jax.Array:
        return layout.from_tiles(jnp.broadcast_to(array[index], (*array.shape[1:3], TILE)))

    if kind := matrix.format.block_type:
        blocks = ggml.from_words(kind, matrix.words[index].reshape(-1, kind.block_words, TILE))
        weights = ggml.dequantize(kind, blocks, matrix.scales[index].reshape(-1, kind.block_scales, TILE))
        return layout.from_tiles(weights.reshape(matrix.words.shape[1], -1, TILE))[:, : round_up(matrix.columns, CHUNK)]
    if matrix.format.is_trellis:
        words = matrix.words[index]
        strings = layout.from_strings(words, words[trellis.following_tiles(len(words))], matrix.format.bits)
        values = trellis.codebook(matrix.format).value(strings).astype(jnp.float32)
    elif matrix.format.is_exl3:
        values = exl3.value(exl3.from_words(matrix.words[index], matrix.format.bits))
    else:
        values = _plane_values(matrix, index, read_rows)
    return _repeat_per_column(read_rows(matrix.scales), matrix) * values


def transform_input(
    x: Float[Array, "batch m columns"], matrix: Packed, index: Int[Array, " batch"]
) -> Float[Array, "batch m padded_columns"]:
    """Pads, scales and rotates a matmul's input, so that `grid` can multiply it."""
    x = pad(x, matrix.format, "columns", 2)
    if matrix.multipliers is not None:
        x *= matrix.multipliers[index, None].astype(x.dtype)
    return hadamard(x, matrix.format.hadamard_block(matrix.columns))


def transform_output(
    y: Float[Array, "batch m padded_rows"], matrix: Packed, index: Int[Array, " batch"]
) -> Float[Array, "batch m rows"]:
    """Rotates, scales and unpads the output of a matmul with `grid`."""
    if matrix.row_multipliers is not None:
        y = hadamard(y, matrix.format.row_hadamard_block(matrix.rows))
        y *= matrix.row_multipliers[index, None].astype(y.dtype)
    return unpad(y, matrix.format, "rows", 2, matrix.rows)


def _undo_transform(values: jax.Array, matrix: Packed, index: jax.Array | int, backend: Backend = "xla") -> jax.Array:
    values = hadamard(values, matrix.format.hadamard_block(matrix.columns), backend=backend)
    if matrix.multipliers is not None:
        values *= matrix.multipliers[index].astype(jnp.float32)
    return unpad(values, matrix.format, "columns", 1, matrix.columns)


@jax.jit
def dequantize(matrix: Packed, index: Int[Array, ""] | int = 0) -> Float[Array, "rows columns"]:
    """Returns the float32 matrix that one packed matrix of a stack stands for."""
    values = _undo_transform(grid(matrix, index), matrix, index)
    if matrix.row_multipliers is not None:
        values = hadamard(values, matrix.format.row_hadamard_block(matrix.rows), axis=0)
        values *= matrix.row_multipliers[index, :, None].astype(jnp.float32)
    values = unpad(values, matrix.format, "rows", 0, matrix.rows)
    if matrix.outlier_places is not None and matrix.outlier_values is not None:
        places = jnp.divmod(matrix.outlier_places[index], matrix.columns)
        values = values.at[places].add(matrix.outlier_values[index].astype(jnp.float32), mode="drop")
    if matrix.left is not None and matrix.right is not None:
        left, right = (factor[index].astype(jnp.float32) for factor in (matrix.left, matrix.right))
        values += jnp.matmul(left, right, precision="highest")
    return values


def take_rows(
    matrix: Packed, rows: Int[Array, " tokens"], *, backend: Backend = "xla"
) -> Float[Array, "tokens columns"]:
    """Looks up embeddings: `dequantize(matrix)[rows]`, reading only those rows. `backend` undoes the rotation."""
    format = matrix.format
    if not format.rows_apart:
        raise ValueError(f"the rows of {format} are not stored apart")

    def read_rows(array: jax.Array) -> jax.Array:
        return array[0, rows // TILE, :, rows % TILE]

    values = _repeat_per_column(read_rows(matrix.scales), matrix) * _plane_values(matrix, 0, read_rows)
    return _undo_transform(values, matrix, 0, backend)
