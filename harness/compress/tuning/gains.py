"""A gain for each row and column of a packed matrix. Its scales absorb them, so they cost no bytes."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.compress.operators import Native
from harness.compress.recipe import Recipe
from harness.models.architecture import Architecture
from harness.models.mixed_matrix import MixedMatrix
from harness.plan.runtimes import EXLLAMA, Scheme
from harness.storage import exl3_layout
from harness_kernels import packing
from harness_kernels.formats import Axis

Gains = dict[str, dict[str, jax.Array]]  # By matrix: the logs of its "rows" and "columns", each [experts, n].


def no_gains(shapes: Mapping[str, tuple[int, int, int]]) -> Gains:
    """Returns gains that change nothing, for matrices of these counts, rows and columns."""
    return {
        name: {"rows": jnp.zeros((count, rows)), "columns": jnp.zeros((count, columns))}
        for name, (count, rows, columns) in shapes.items()
    }


def with_gains(matrix: MixedMatrix, gains: Mapping[str, jax.Array]) -> MixedMatrix:
    """Returns the matrix times its gains, in the same formats."""
    rows, columns = (np.exp(np.asarray(gains[axis])) for axis in ("rows", "columns"))
    return matrix.map(lambda stack, experts: _scale_packed(stack, rows[experts], columns[experts]))


def _scale_packed(matrix: kernels.Packed, rows: np.ndarray, columns: np.ndarray) -> kernels.Packed:
    """Multiplies a packed matrix's rows and columns by factors, through its scales and residuals."""

    def padded(values: np.ndarray, side: Axis) -> np.ndarray:
        result = np.ones((len(values), matrix.format.padded(side, values.shape[1])), values.dtype)
        result[:, packing.places(matrix.format, side, values.shape[1])] = values
        return result

    padded_rows = padded(rows, "rows")
    factors = {
        "multipliers": padded(columns, "columns"),
        "left": rows[..., None],
        "right": columns[:, None],
    }
    if matrix.row_multipliers is None:
        factors["scales"] = padded_rows.reshape(matrix.count, -1, 1, kernels.TILE)
    else:
        factors["row_multipliers"] = padded_rows
    if matrix.outlier_places is not None:
        row, column = np.divmod(np.asarray(matrix.outlier_places), matrix.columns)
        factors["outlier_values"] = np.take_along_axis(rows, row, 1) * np.take_along_axis(columns, column, 1)
    arrays = ((name, np.asarray(array)) for name, array in matrix.arrays().items() if name in factors)
    return dataclasses.replace(matrix, **{name: (array * factors[name]).astype(array.dtype) for name, array in arrays})


def tied(gradient: Gains, sharing: Iterable[Sequence[str]]) -> Gains:
    """Gives each group of matrices the sum of their columns' gradients, so that those take the same steps."""
    summed = dict(gradient)
    for names in sharing:
        total = jnp.stack([gradient[name]["columns"] for name in names]).sum(0)
        summed |= {name: gradient[name] | {"columns": total} for name in names}
    return summed


@dataclasses.dataclass(frozen=True)
class BlockGains:
    """Says which gains one block's packed matrices can store, and stores them.

    Another runtime holds fewer than harness. Its scales may be too coarse for a row's gain, and it takes the columns'
    gains into a norm, so the matrices that read that norm must agree on them.
    """

    matrices: Mapping[str, MixedMatrix]
    schemes: Mapping[str, Scheme]  # Of the matrices that are in another runtime's number formats.
    sharing: Sequence[Sequence[str]]  # The groups of matrices that must agree on their columns' gains.

    @classmethod
    def of(cls, recipe: Recipe, arch: Architecture, layer: int, matrices: Mapping[str, MixedMatrix]) -> "BlockGains":
        if recipe.target == EXLLAMA:
            return cls(matrices, {}, [tuple(names) for names in exl3_layout.joined(arch) if names[0] in matrices])
        schemes = {
            name: codebook.scheme_of(next(iter(matrix.stacks)))
            for name, matrix in matrices.items()
            if isinstance(codebook := recipe.fitted(arch, name).codebook, Native)
        }
        scaled = {name for name in schemes if all(format.scaled for format in matrices[name].stacks)}
        readers = ([matrix.name for matrix in sublayer.op.readers] for sublayer in arch.declarations[layer].sublayers)
        return cls(matrices, schemes, [names for names in readers if len(names) > 1 and scaled.issuperset(names)])

    def movable(self) -> Gains:
        """Returns a mask for the gains, with 0 for those that have nowhere to be stored."""
        return {
            name: {
                "rows": jnp.array(float(name not in self.schemes or self.schemes[name].has_fine_scales)),
                "columns": jnp.array([[float(bool(format and format.scaled))] for format in matrix.formats]),
            }
            for name, matrix in self.matrices.items()
        }

    def applied(self, gains: Gains) -> dict[str, MixedMatrix]:
        """Returns the matrices times their gains."""
        scaled = {name: with_gains(matrix, gains[name]) for name, matrix in self.matrices.items()}
        return scaled | {name: _in_steps(scaled[name], scheme.finest) for name, scheme in self.schemes.items()}


def _in_steps(matrix: MixedMatrix, finest: float) -> MixedMatrix:
    """Rounds a matrix's scales to multiples of the finest that a runtime stores."""

    def rounded(stack: kernels.Packed, _: np.ndarray) -> kernels.Packed:
        scales = np.asarray(stack.scales)
        steps = np.round(scales.astype(np.float32) / np.float32(finest))
        stored: Any = (steps * np.float32(finest)).astype(scales.dtype)  # It stays in the host's memory.
        return dataclasses.replace(stack, scales=stored)

    return matrix.map(rounded)
