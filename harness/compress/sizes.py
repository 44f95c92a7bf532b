"""Computes the bytes that a recipe stores, from shapes alone."""

from collections.abc import Iterable, Sequence

import numpy as np

from harness.compress import exl3_steps
from harness.compress.operators import Gptq, Grid, Hadamard, Native, Nearest, Scale, Shrink
from harness.compress.recipe import Recipe, Steps, Variant
from harness.models.architecture import Architecture, head_among
from harness.models.sublayers.per_layer_input import PER_LAYER_EMBEDDING
from harness.plan.memory import Footprint
from harness.plan.rates import ASSUMED_DECODING, Decoding
from harness.plan.runtimes import EXLLAMA, OWN, RUNTIMES
from harness.spec.schema import Target
from harness.storage import exl3_layout
from harness_kernels import TILE, WIDTHS, Format, round_up

# A token's row must be read by itself, which rules out a trellis and a rotation of the rows.
TABLE_STEPS = Steps.of([Shrink(strength=2), Scale(), Hadamard(block=128), Grid(group=128), Gptq(block=4)])
QUICK_STEPS = Steps.of([Hadamard(block=128), Grid(group=128, clip="none"), Nearest()])  # The same format, with no text.
_ROWS_PER_SALIENT = 32
_PRECISE_BITS = 8  # A table's loss is then too small to be worth a second matmul.
_EXCESS = 1.06  # An artifact gives each group a whole scale and zero: up to a quarter of a bit more, at four bits.
_EXL3_EXCESS = 1.001  # An artifact has a scale for each tile of rows too.
_NATIVE_TABLE_STEPS = Steps.of([Shrink(strength=2), Grid(group=128), Gptq(block=4)])


def _nbytes(arch: Architecture, target: Target, matrix: str, steps: Steps, bits: float) -> int:
    """Returns a matrix's bytes. For another runtime they are its scheme's, since a norm absorbs any multipliers."""
    if isinstance(codebook := steps.codebook, Native):
        count, rows, columns = RUNTIMES[target].shape(arch, matrix)
        return codebook.scheme(bits).nbytes(count * rows, columns)
    count, rows, columns = arch.shapes.get(matrix, (1, arch.vocabulary, arch.tables.get(matrix, arch.hidden)))
    format = steps.format(bits)
    return (exl3_layout.nbytes if format.is_exl3 else Format.nbytes)(format, rows, columns, count)


def layer(arch: Architecture, recipe: Recipe, variant: Variant = "own") -> np.ndarray:
    """Returns the bytes of each matrix in a layer that has it, [matrices, recipe.widths]."""
    return np.array(
        [
            [_nbytes(arch, recipe.target, matrix, steps, bits) for bits in steps.widths(recipe.widths)]
            for matrix in arch.matrices
            for steps in [recipe.fitted(arch, matrix, variant)]
        ],
        np.int64,
    )


def arithmetic(arch: Architecture, recipe: Recipe, decoding: Decoding, variant: Variant = "own") -> np.ndarray:
    """Returns one layer's decoding time, [matrices, bits], as the bytes that could be read in that time."""
    if recipe.target != OWN:  # Nothing is known of another runtime's kernels, so they are taken to keep up.
        return np.zeros((len(arch.matrices), len(recipe.widths)))
    fitted = (recipe.fitted(arch, matrix, variant) for matrix in arch.matrices)
    costs = [[decoding.of(steps.format(bits)) for bits in steps.widths(recipe.widths)] for steps in fitted]
    return np.prod(list(arch.shapes.values()), axis=1)[:, None] * np.array(costs)


def over_layers(arch: Architecture, by_matrix: np.ndarray) -> np.ndarray:
    """Multiplies one layer's figures [matrices, ...] by the number of layers that have each matrix."""
    return (by_matrix.T * arch.present.sum(0)).T


def totals(arch: Architecture, recipe: Recipe) -> list[int]:
    """Returns the bytes of all blocks' matrices, at each of the recipe's widths."""
    return over_layers(arch, layer(arch, recipe)).sum(0).tolist()


def table_steps(arch: Architecture, target: Target = OWN) -> Steps:
    """Returns the operators for the embedding and the head. For exllamav3 only the head is packed."""
    if target == EXLLAMA:
        return Steps.of(exl3_steps.of_head(arch))
    return TABLE_STEPS if target == OWN else _NATIVE_TABLE_STEPS.native(target, arch, "embedding")


def steps_for(table: str, steps: Steps) -> Steps:
    """Adapts the embedding's operators to one of `Architecture.tables`. The format stays the same.

    A per-layer embedding's errors count alike in every direction, so statistics and feedback would only cost time.
    """
    if table != PER_LAYER_EMBEDDING:
        return steps
    return Steps.of([*steps.without(Shrink, Scale, Gptq, Nearest), Nearest()])


def table_format(bits: int, steps: Steps = TABLE_STEPS) -> Format | None:
    """Returns the format of the embedding and the head, or None at 16 bits, where they stay as floats."""
    return None if bits == 16 else steps.format(bits)


def table(arch: Architecture, bits: int, target: Target = OWN, name: str = "embedding") -> int:
    """Returns the bytes of one of `arch.tables`. The head has as many as the embedding. `tables` adds residuals."""
    if bits == 16:
        return 2 * arch.vocabulary * arch.tables[name]
    return _nbytes(arch, target, name, table_steps(arch, target), bits)


def salient_rows(arch: Architecture, bits: int, recipe: Recipe) -> int:
    """Returns how many rows of the embedding, and of the head, get a residual."""
    if bits >= _PRECISE_BITS or not recipe.salient_rows:
        return 0
    return min(round_up(-(-arch.vocabulary // _ROWS_PER_SALIENT), TILE), arch.vocabulary)


def tables(arch: Architecture, bits: int, recipe: Recipe) -> dict[str, int]:
    """Returns the bytes of each table that is stored, with any residuals."""
    if recipe.target == EXLLAMA and bits < 16:
        return {"embedding": table(arch, 16), "head": table(arch, bits, recipe.target, "head")}
    if count := salient_rows(arch, bits, recipe):
        return arch.table_bytes(table_format(bits), count)
    return {name: table(arch, bits, recipe.target, name) for name in arch.tables}


def head(arch: Architecture, bits: int, recipe: Recipe) -> int:
    """Returns the bytes of the table that gives the logits."""
    by_name = tables(arch, bits, recipe)
    return by_name[head_among(by_name)]


def by_kind(arch: Architecture, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    """Returns the total bytes of attention under each option, ascending; and likewise of the MLPs."""
    stored = over_layers(arch, np.hstack([layer(arch, recipe, variant) for variant in recipe.variants]))
    attention = arch.columns_where(lambda matrix: matrix.is_attention)
    return np.unique(stored[attention].sum(0)), np.unique(stored[~attention].sum(0))


def _gaps(arch: Architecture, recipe: Recipe) -> list[tuple[int, int]]:
    """Returns the ranges of sizes that no allocation can have.

    Where all experts share one scheme, attention alone cannot fill the room from one to the next.
    """
    if recipe.target == OWN or not RUNTIMES[recipe.target].model_wide(arch):
        return []
    rest, experts = by_kind(arch, recipe)
    return list(zip((experts[:-1] + rest.max()).tolist(), (experts[1:] + rest.min()).tolist(), strict=True))


def _fewest(widths: Sequence[float]) -> list[float]:
    """Returns the fewest whole bits among some widths, and the fewest with a half bit if there are any."""
    return [min(bits for bits in widths if bits % 1 == fraction) for fraction in sorted({bits % 1 for bits in widths})]


def footprint(
    arch: Architecture,
    recipe: Recipe,
    table_widths: Iterable[int],
    decoding: Decoding = ASSUMED_DECODING,
    ends_as: Recipe | None = None,
) -> Footprint:
    """Returns a recipe's sizes and decoding times, for the planner.

    `ends_as` is a recipe whose speed a search from this one is expected to end with.
    """

    def times(recipe: Recipe, variant: Variant = "own") -> np.ndarray:
        stored = layer(arch, recipe, variant)
        return over_layers(arch, np.maximum(stored, arithmetic(arch, recipe, decoding, variant))).sum(0)

    def formats(matrix: str) -> list[Format]:
        if recipe.target == EXLLAMA:
            return [recipe.fitted(arch, matrix).format(WIDTHS[0])]
        if recipe.target != OWN:  # It divides among devices as a plain grid does.
            return [Format(WIDTHS[0], recipe.fitted(arch, matrix).format(WIDTHS[0]).group)]
        if keep := dict(recipe.kept).get(matrix):
            return [keep.shape_format(Format(WIDTHS[0]))]
        options = (recipe.steps(arch.matrices[matrix].role).variant(variant) for variant in variants)
        return [steps.format(bits) for steps in options for bits in _fewest(steps.widths(recipe.widths))]

    variants = recipe.variants
    table_sizes = {bits: tables(arch, bits, recipe) for bits in table_widths}
    return Footprint(
        stored=totals(arch, recipe),
        times=np.interp(recipe.widths, (ends_as or recipe).widths, times(ends_as or recipe)).tolist(),
        least_time=max(min(float(times(recipe, variant)[0]) for variant in variants), totals(arch, recipe)[0]),
        tables={bits: by_name[head_among(by_name)] for bits, by_name in table_sizes.items()},
        table_sizes=table_sizes,
        formats={name: formats(name) for name in arch.matrices},
        gaps=_gaps(arch, recipe),
        excess={OWN: 1.0, EXLLAMA: _EXL3_EXCESS}.get(recipe.target, _EXCESS),
    )
