"""What a recipe stores, from shapes alone."""

from collections.abc import Iterable

import numpy as np

from harness.compress.operators import Gptq, Grid, Hadamard, Nearest, Scale, Shrink
from harness.compress.recipe import Recipe, Steps, Variant
from harness.models.architecture import MATRICES, Architecture
from harness.plan.memory import Footprint
from harness.plan.rates import ASSUMED_DECODING, Decoding
from harness_kernels import WIDTHS, Format

# A token's row must be read by itself, which rules out a trellis and a rotation of the rows.
TABLE_STEPS = Steps.of([Shrink(strength=2), Scale(), Hadamard(block=128), Grid(group=128), Gptq(block=4)])
QUICK_STEPS = Steps.of([Hadamard(block=128), Grid(group=128, clip="none"), Nearest()])  # The same format, with no text.


def layer(arch: Architecture, recipe: Recipe, variant: Variant = "own") -> np.ndarray:
    """Bytes for one layer, [matrices, widths]."""
    return np.array(
        [
            [steps.format(bits).nbytes(rows, columns, count) for bits in WIDTHS]
            for matrix, (count, rows, columns) in arch.matrices.items()
            for steps in [recipe.fitted(arch, matrix, variant)]
        ],
        np.int64,
    )


def arithmetic(arch: Architecture, recipe: Recipe, decoding: Decoding, variant: Variant = "own") -> np.ndarray:
    """For one layer, [matrices, widths]: the bytes that could be read in the time that it takes to decode them."""
    formats = (recipe.fitted(arch, matrix, variant).format(WIDTHS[0]) for matrix in arch.matrices)
    return np.prod(list(arch.matrices.values()), axis=1)[:, None] * np.array(list(map(decoding.of, formats)))


def totals(arch: Architecture, recipe: Recipe) -> list[int]:
    """Bytes for all blocks' matrices, with every matrix at each width in turn."""
    return (arch.layers * layer(arch, recipe).sum(0)).tolist()


def table_format(bits: int) -> Format | None:
    """For the embedding and the head. At 16 bits they stay as floats."""
    return None if bits == 16 else TABLE_STEPS.format(bits)


def table(arch: Architecture, bits: int) -> int:
    format = table_format(bits)
    return format.nbytes(arch.vocabulary, arch.hidden) if format else 2 * arch.vocabulary * arch.hidden


def footprint(
    arch: Architecture,
    recipe: Recipe,
    table_widths: Iterable[int],
    decoding: Decoding = ASSUMED_DECODING,
    ends_as: Recipe | None = None,
) -> Footprint:
    """`ends_as` is a recipe whose speed a search from this one is expected to end with."""

    def times(recipe: Recipe, variant: Variant = "own") -> np.ndarray:
        stored = layer(arch, recipe, variant)
        return arch.layers * np.maximum(stored, arithmetic(arch, recipe, decoding, variant)).sum(0)

    variants = recipe.variants
    return Footprint(
        stored=totals(arch, recipe),
        times=times(ends_as or recipe).tolist(),
        least_time=max(min(float(times(recipe, variant)[0]) for variant in variants), totals(arch, recipe)[0]),
        tables={bits: table(arch, bits) for bits in table_widths},
        formats={name: [recipe.steps(name).variant(v).format(WIDTHS[0]) for v in variants] for name in MATRICES},
    )
