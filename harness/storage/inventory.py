"""The arrays that a folder of an artifact must hold, going by its manifest and its config, which may be wrong."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from harness.common.quantities import format_size
from harness.models import mixed_matrix
from harness.models.architecture import Architecture
from harness.models.mixed_matrix import ExpertFormats
from harness.workspace import arrays, files
from harness.workspace.arrays import Arrays, DamagedError
from harness_kernels.formats import LARGEST_LEVEL, Format

# Before a table's name: the residuals of its salient rows, and their tokens.
RESIDUAL = "residual."
SALIENT = "salient."

_FLOATS = tuple(map(np.dtype, (jnp.bfloat16, np.float16, np.float32, np.float64)))


class ExpectedArray(NamedTuple):
    """The shape, types and range that a stored array must have."""

    shape: tuple[int, ...]
    types: tuple[np.dtype, ...] = _FLOATS  # The narrowest first.
    within: tuple[int, int] | None = None  # The least and the greatest value, where the kernels rely on them.

    def problem(self, array: np.ndarray) -> str | None:
        """Describes how an array differs from what is expected, or returns None."""
        if array.shape != self.shape or array.dtype not in self.types:
            return f"is {array.dtype}{list(array.shape)}, not {self.types[0]}{list(self.shape)}"
        if self.within and not self.within[0] <= array.min().item() <= array.max().item() <= self.within[1]:
            return "has values outside {} to {}".format(*self.within)
        return None


@dataclasses.dataclass(frozen=True)
class Inventory:
    """The arrays that one folder must hold."""

    folder: Path
    items: Mapping[str, ExpectedArray]

    def __post_init__(self) -> None:
        """Checks that the files are large enough, since memory is allocated by these shapes before they are read."""
        needed = sum(math.prod(item.shape) * item.types[0].itemsize for item in self.items.values())
        if needed > (size := files.folder_size(self.folder)):
            raise self._damage(f"its files have {format_size(size)}, which is too little")

    def read(self) -> Arrays:
        """Reads the arrays, and raises `DamagedError` unless they are as expected."""
        stored = arrays.read(self.folder)
        if mismatched := sorted(stored.keys() ^ self.items.keys()):
            raise self._damage(f"{mismatched[0]!r} is {'missing' if mismatched[0] in self.items else 'not expected'}")
        for name, item in self.items.items():
            if problem := item.problem(stored[name]):
                raise self._damage(f"{name!r} {problem}")
        return stored

    def _damage(self, problem: str) -> DamagedError:
        return DamagedError(f"{self.folder} is damaged, or is not what manifest.json and config.json say ({problem})")


def of_packed(format: Format, rows: int, columns: int, count: int = 1) -> dict[str, ExpectedArray]:
    """Returns the arrays of a packed stack, by their field in `Packed`."""
    ranges = {"outlier_places": (0, rows * columns - 1), "levels": (-LARGEST_LEVEL, LARGEST_LEVEL)}
    shapes = format.arrays(rows, columns, count).items()
    return {field: ExpectedArray(like.shape, (like.dtype,), ranges.get(field)) for field, like in shapes}


def _packed(name: str, format: Format, rows: int, columns: int, count: int = 1) -> dict[str, ExpectedArray]:
    return {f"{name}.{field}": item for field, item in of_packed(format, rows, columns, count).items()}


def of_matrices(arch: Architecture, formats: Mapping[str, ExpertFormats]) -> dict[str, ExpectedArray]:
    """Returns the arrays of a layer's packed matrices, by their stored names."""
    items: dict[str, ExpectedArray] = {}
    for matrix, expert_formats in formats.items():
        for format, name in mixed_matrix.stack_names(matrix, expert_formats).items():
            items |= _packed(name, format, *arch.shapes[matrix][1:], expert_formats.count(format))
    return items


def of_block(blocks: Path, arch: Architecture, layer: int, formats: Mapping[str, ExpertFormats]) -> Inventory:
    """Returns the inventory of one layer's folder under `blocks`."""
    items = {name: ExpectedArray(shape) for name, shape in arch.declarations[layer].vectors.items()}
    return Inventory(blocks / str(layer), items | of_matrices(arch, formats))


def of_encoded_block(blocks: Path, arch: Architecture, layer: int, lengths: Mapping[str, int]) -> Inventory:
    """Returns `of_block` for matrices in a method's own format, given the bytes of each."""
    items = dict(of_block(blocks, arch, layer, {}).items)
    for name, matrix in arch.declarations[layer].matrices.items():
        length = lengths.get(name, 0)
        items[f"{name}.encoded"] = ExpectedArray((length,), (np.dtype(np.uint8),))
        items[f"{name}.lengths"] = ExpectedArray((matrix.count,), (np.dtype(np.int64),), (0, length))
    return Inventory(blocks / str(layer), items)


def of_ends(
    folder: Path, arch: Architecture, tables: Format | None, rotates_stream: bool, salient_rows: int = 0
) -> Inventory:
    """Returns the inventory of the embedding, the head, the final norm and the rotation's signs."""
    items = {vector.name: ExpectedArray(vector.shape) for vector in arch.end_vectors.values()}
    for name, format in arch.table_formats(tables).items():
        shape = arch.vocabulary, (columns := arch.table_columns(name))
        items |= _packed(name, format, *shape) if format else {name: ExpectedArray((1, *shape))}
        if format and salient_rows and name in arch.refinable_tables:
            items |= _packed(RESIDUAL + name, format, salient_rows, columns)
            items[SALIENT + name] = ExpectedArray((salient_rows,), (np.dtype(np.int32),), (0, arch.vocabulary - 1))
    if rotates_stream or (folder / "signs").exists():
        items["signs"] = ExpectedArray((arch.hidden,), (np.dtype(np.int8), *_FLOATS), (-1, 1))
    return Inventory(folder, items)
