"""What a recipe stores, from shapes alone."""

import numpy as np

from harness.compress.recipe import Recipe
from harness.models.architecture import Architecture
from harness_kernels import WIDTHS


def table(arch: Architecture, recipe: Recipe) -> np.ndarray:
    """Bytes for one layer, [matrices, widths]."""
    return np.array(
        [
            [recipe.steps(matrix).format(bits).nbytes(rows, columns, count) for bits in WIDTHS]
            for matrix, (count, rows, columns) in arch.matrices.items()
        ],
        np.int64,
    )


def totals(arch: Architecture, recipe: Recipe) -> list[int]:
    """Bytes for all blocks' matrices, with every matrix at each width in turn."""
    return (arch.layers * table(arch, recipe).sum(0)).tolist()
