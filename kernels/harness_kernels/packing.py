"""Codes to words and back, and packed matrices to floats. `formats` describes the layout."""

import functools

import jax
import jax.numpy as jnp

from harness_kernels.formats import CHUNK, TILE, Format, Packed, round_up
from harness_kernels.rotation import hadamard


def _to_tiles(array: jax.Array) -> jax.Array:
    """[rows, n] -> [1, tiles, n, 16]"""
    rows, n = array.shape
    padded = jnp.pad(array, ((0, round_up(rows, TILE) - rows), (0, 0)))
    return padded.reshape(1, -1, TILE, n).swapaxes(2, 3)


def _from_tiles(array: jax.Array) -> jax.Array:
    """[tiles, n, 16] -> [tiles * 16, n]"""
    return array.swapaxes(1, 2).reshape(-1, array.shape[1])


def _shifts(width: int) -> jax.Array:
    """Where in a word of this plane its consecutive codes lie."""
    position = jnp.arange(32 // width, dtype=jnp.uint32)
    return position // 2 * width + position % 2 * 16


@functools.partial(jax.jit, static_argnames=("format", "columns"))
def pack(
    codes: jax.Array,
    scales: jax.Array,
    zeros: jax.Array | None = None,
    multipliers: jax.Array | None = None,
    *,
    format: Format,
    columns: int,
) -> Packed:
    """Packs one matrix.

    Args:
        codes: [rows, padded columns], integers below `2 ** format.bits`.
        scales: [rows, groups].
        zeros: [rows, groups] in code units, multiples of `format.zero_step`; None if symmetric.
        multipliers: [padded columns]; None unless the format is scaled.
        format: how to store it.
        columns: the width before padding.
    """
    rows = codes.shape[0]
    rest = codes.astype(jnp.uint32)
    planes = []
    for width in format.planes:
        fields = (rest & (2**width - 1)).reshape(rows, -1, width, CHUNK // width)
        planes.append((fields << _shifts(width)).sum(-1, dtype=jnp.uint32))
        rest >>= width
    packed = Packed(
        words=_to_tiles(jnp.concatenate(planes, -1).reshape(rows, -1)),
        scales=_to_tiles(scales.astype(jnp.bfloat16)),
        zeros=None if zeros is None else _to_tiles(jnp.round(zeros / format.zero_step).astype(jnp.uint8)),
        multipliers=None if multipliers is None else multipliers.astype(jnp.bfloat16)[None],
        format=format,
        rows=rows,
        columns=columns,
    )
    packed.check()
    return packed


def _decode(words: jax.Array, scales: jax.Array, zeros: jax.Array | None, matrix: Packed) -> jax.Array:
    """The grid's values for some rows: [n, chunks * bits] words -> [n, padded columns]."""
    format = matrix.format
    chunks = words.reshape(len(words), -1, format.bits)
    codes, done = jnp.uint32(0), 0
    for width in format.planes:
        fields = (chunks[:, :, done : done + width, None] >> _shifts(width)) & (2**width - 1)
        codes |= fields.reshape(len(words), -1) << done
        done += width

    def spread(per_group: jax.Array) -> jax.Array:
        return jnp.repeat(per_group.astype(jnp.float32), format.group_size(matrix.columns), 1)[:, : codes.shape[1]]

    zero = format.middle if zeros is None else spread(zeros) * format.zero_step
    return spread(scales) * (codes.astype(jnp.float32) - zero)


def grid(matrix: Packed, index: jax.Array | int) -> jax.Array:
    """One matrix as the kernels multiply it, after the input transform: [rows, padded columns]."""
    zeros = None if matrix.zeros is None else _from_tiles(matrix.zeros[index])
    return _decode(_from_tiles(matrix.words[index]), _from_tiles(matrix.scales[index]), zeros, matrix)[: matrix.rows]


def transform_input(x: jax.Array, matrix: Packed, index: jax.Array) -> jax.Array:
    """What a grid multiplies: [batch, m, columns] -> [batch, m, padded columns]."""
    x = jnp.pad(x, ((0, 0), (0, 0), (0, round_up(matrix.columns, CHUNK) - matrix.columns)))
    if matrix.multipliers is not None:
        x *= matrix.multipliers[index, None].astype(x.dtype)
    return hadamard(x, matrix.format.hadamard_block(matrix.columns))


def _undo_transform(values: jax.Array, matrix: Packed, index: jax.Array | int) -> jax.Array:
    values = hadamard(values, matrix.format.hadamard_block(matrix.columns))
    if matrix.multipliers is not None:
        values *= matrix.multipliers[index].astype(jnp.float32)
    return values[:, : matrix.columns]


@jax.jit
def dequantize(matrix: Packed, index: jax.Array | int = 0) -> jax.Array:
    """The plain float32 matrix [rows, columns] that one packed matrix stands for."""
    return _undo_transform(grid(matrix, index), matrix, index)


def take_rows(matrix: Packed, rows: jax.Array) -> jax.Array:
    """`dequantize(matrix)[rows]`, reading only those rows: an embedding look-up."""
    at = (0, rows // TILE, slice(None), rows % TILE)
    zeros = None if matrix.zeros is None else matrix.zeros[at]
    return _undo_transform(_decode(matrix.words[at], matrix.scales[at], zeros, matrix), matrix, 0)
