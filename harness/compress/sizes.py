"""What a recipe stores, from shapes alone."""

import numpy as np

from harness.compress.recipe import Recipe, data_free_steps
from harness.models.architecture import Architecture
from harness_kernels import WIDTHS, Format


def layer(arch: Architecture, recipe: Recipe) -> np.ndarray:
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
    return (arch.layers * layer(arch, recipe).sum(0)).tolist()


def table_format(bits: int) -> Format | None:
    """For the embedding and the head. At 16 bits they stay as floats."""
    return None if bits == 16 else data_free_steps(bits).format(bits)


def table(arch: Architecture, bits: int) -> int:
    format = table_format(bits)
    return format.nbytes(arch.vocabulary, arch.hidden) if format else 2 * arch.vocabulary * arch.hidden
