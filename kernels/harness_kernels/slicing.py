"""Takes a window of rows or columns out of a packed stack, without decoding it. It works in host memory."""

import dataclasses
from typing import Any

import numpy as np

from harness_kernels.formats import CHUNK, EXL3_BLOCK, TILE, Axis, Format, Packed, round_up
from harness_kernels.trellis import SEGMENT

# Where the matrix's rows and columns run in each array. An array that is not named is kept whole.
_ARRAY_AXES: dict[Axis, dict[str, int]] = {
    "rows": {"words": 1, "scales": 1, "zeros": 1, "positions": 1, "row_multipliers": 1, "left": 1},
    "columns": {"words": 2, "scales": 2, "zeros": 2, "positions": 2, "multipliers": 1, "right": 2},
}


def least_granule(format: Format, axis: Axis) -> int:
    """Returns the granule that the codes' layout imposes, however small the groups and rotations are."""
    if format.is_exl3:  # Its rotations have one size.
        return EXL3_BLOCK
    if axis == "rows":
        return SEGMENT if format.is_trellis else TILE
    if kind := format.block_type:
        return kind.block
    return 2 * CHUNK if format.sparse or format.has_half_bit else CHUNK


def _window_group(format: Format, columns: int) -> int:
    """Returns a window's group size: 0 if a row has one scale, which each window can keep."""
    return format.group if format.group < round_up(columns, CHUNK) else 0


def granule(format: Format, axis: Axis, length: int) -> int:
    """Returns the power of two at whose multiples a window may begin and end."""
    if axis == "rows":
        return max(least_granule(format, axis), format.row_hadamard_block(length))
    return max(least_granule(format, axis), format.hadamard_block(length), _window_group(format, length))


def window_layout(format: Format, rows: int, columns: int, axis: Axis, size: int) -> tuple[Format, int, int]:
    """Returns a window's format, rows and columns. It has room for all the outliers, since all may lie in it."""
    shape = (size, columns) if axis == "rows" else (rows, size)
    window_format = dataclasses.replace(
        format,
        group=_window_group(format, columns),
        hadamard=format.hadamard_block(columns),
        row_hadamard=format.row_hadamard_block(rows),
        outliers=min(-(-10_000 * format.outlier_count(rows, columns) // (shape[0] * shape[1])), 10_000),
    )
    return window_format, *shape


def window(matrix: Packed, axis: Axis, start: int, size: int) -> Packed:
    """Returns `size` rows or columns from `start`, of each matrix in the stack.

    It may run past the matrix's end. Rows there give arbitrary finite outputs, and columns there need inputs of zero.
    """
    unit = granule(matrix.format, axis, getattr(matrix, axis))
    if start % unit or size % unit:
        raise ValueError(
            f"the {axis} of {matrix.format} part at multiples of {unit}, not at {start} and {start + size}"
        )
    format, rows, columns = window_layout(matrix.format, matrix.rows, matrix.columns, axis, size)
    wanted = format.arrays(rows, columns, matrix.count)
    arrays: dict[str, Any] = {name: np.asarray(array) for name, array in matrix.arrays().items()}
    for name in _ARRAY_AXES[axis].keys() & arrays.keys():
        array_axis = _ARRAY_AXES[axis][name]
        available = arrays[name].shape[array_axis]
        length = wanted[name].shape[array_axis]
        first = start * length // size
        if first + length <= available:
            arrays[name] = arrays[name][(slice(None),) * array_axis + (slice(first, first + length),)]
            continue
        # A trellis's short last segment wraps round to its first tile, so that is the tile which must come next.
        filler = (
            (available - 1) // (SEGMENT // TILE) * (SEGMENT // TILE)
            if (name, axis) == ("words", "rows")
            else available - 1
        )
        index = np.arange(first, first + length)
        arrays[name] = arrays[name].take(np.where(index < available, index, filler), array_axis)
    if format.outliers:
        corner = (start, 0) if axis == "rows" else (0, start)
        arrays |= _outliers(matrix, corner, (rows, columns), format.outlier_count(rows, columns))
    return Packed(**arrays, format=format, rows=rows, columns=columns)


def _outliers(matrix: Packed, corner: tuple[int, int], shape: tuple[int, int], capacity: int) -> dict[str, np.ndarray]:
    """Returns the outliers that lie in the window, padded with zeros to `capacity`."""
    row, column = np.divmod(np.asarray(matrix.outlier_places, np.int64), matrix.columns)
    row = row - corner[0]
    column = column - corner[1]
    stored = np.asarray(matrix.outlier_values)
    inside = (row >= 0) & (row < shape[0]) & (column >= 0) & (column < shape[1])
    places = np.tile(np.arange(capacity, dtype=np.uint32), (matrix.count, 1))  # Distinct, or a GPU would add serially.
    values = np.zeros(places.shape, stored.dtype)
    at = np.nonzero(inside)[0], (inside.cumsum(1) - 1)[inside]
    places[at] = (row * shape[1] + column)[inside]
    values[at] = stored[inside]
    return {"outlier_places": places, "outlier_values": values}
