"""Rounds a matrix to one of ggml's block types, with error feedback.

With the Hessian `H = U' U` and `U` lower triangular, an error `e` costs `|U e|^2`. So each group of columns aims at its
weights less what the earlier groups' errors have added to `U e`, as in `feedback`. Only then is its multiple chosen:
several are each taken through the group's codes, with feedback from one code to the next, and the cheapest is kept.
The float16 scales are set beforehand, which lets the groups of a row go in any order.
"""

import functools
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

import harness_kernels as kernels
from harness.compress.operators import common, feedback
from harness.compress.operators.base import Importance, Rounded
from harness.models.module import Module
from harness_kernels import CHUNK, TILE, ggml
from harness_kernels.ggml import BlockType

_PANEL = 128  # The columns that get the errors of all earlier panels in one matmul.
_MOST_BANDS = 16  # Of rows, each of which is fed the errors of those before it.
_ROW_DAMPING = 0.1
_LATTICE_TRIES = 6  # Consecutive multiples.
# By the size of a lattice's points: the usual best scale, over the one that gives it the group's fourth moment.
_LATTICE_FIT = {8: 1.02, 4: 1.22}
_ROOM = 1.05  # How far a block's highest multiple lies above the first guess for its largest group.
_LATTICE_ROOM = 1.15
_FINALISTS = 3  # Of the scales for single weights, which are first compared without feedback.
_RATIOS = 8
_SHIFTS = (-0.25, 0.0, 0.25)  # Of a group's levels from the middle of its range, in steps.
_HALF_RANGE = (2.0**-24, 65504.0)


class BlockScales(Module):
    """A block type with the float16 scales of one matrix. Without `searches`, a group's multiple is the first guess."""

    static: ClassVar[tuple[str, ...]] = ("kind", "searches")

    def __init__(self, kind: BlockType, scales: Float[Array, "blocks scales rows"], searches: bool) -> None:
        self.kind = kind
        self.scales = scales
        self.searches = searches

    def stored(self) -> dict[str, jax.Array]:
        return {"scales": self.scales.reshape(-1, self.scales.shape[-1]).T}


class RowBands(NamedTuple):
    """The order in which bands of rows are rounded, and the coupling of the outputs' Fisher in that order."""

    order: Int[Array, " rows"]
    lower: Float[Array, "bands band rows"]


def _guess(kind: BlockType, groups: Float[Array, "*groups size rows"]) -> tuple[jax.Array, jax.Array]:
    """Returns a first guess at each group's scale, and the middle of its range. Both are [*groups, rows]."""
    low, high = groups.min(-2), groups.max(-2)
    if kind.has_minimums:
        low = jnp.minimum(low, 0)
        return (high - low) / kind.table[-1], (high + low) / 2
    peak = jnp.maximum(high, -low) + common.SMALLEST_SCALE
    if kind.points:  # The fourth moment gives an outlier about as much room as is worth it.
        moment = ((groups / peak[..., None, :]) ** 4).mean(-2) / np.mean(kind.table**4)
        return _LATTICE_FIT[kind.point_size] * peak * jnp.sqrt(jnp.sqrt(moment)), jnp.zeros_like(peak)
    # The levels reach further below zero, so the sign puts the peak on that side.
    return jnp.where(high > -low, peak, -peak) / kind.table[0], jnp.zeros_like(peak)


@functools.partial(jax.jit, static_argnames="kind")
def fit_scales(
    weight: Float[Array, "rows columns"], widen: Float[Array, ""], kind: BlockType
) -> Float[Array, "blocks scales rows"]:
    """Returns the float16 scales with which each block's largest group has nearly the highest multiple."""
    guesses, middles = _guess(kind, weight.T.reshape(-1, kind.block // kind.group, kind.group, len(weight)))
    sizes = [jnp.abs(guesses), guesses * kind.table[-1] / 2 - middles] if kind.has_minimums else [jnp.abs(guesses)]
    room = _LATTICE_ROOM if kind.points else _ROOM if kind.block > kind.group else 1
    scales = (
        jnp.stack([size.max(1) for size in sizes], 1) * widen * room / ((kind.multiples[1] + kind.offset) * kind.step)
    )
    return jnp.clip(scales, *_HALF_RANGE).astype(jnp.float16)


def _nearest_level(kind: BlockType, steps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the codes and the values of the nearest levels, in a type without a lattice."""
    levels = kind.table
    if kind.is_even:
        values = jnp.clip(jnp.round(steps), levels[0], levels[-1])
        return (values - levels[0]).astype(jnp.int32), values
    codes, values = jnp.zeros(steps.shape, jnp.int32), jnp.full_like(steps, levels[0])
    for code in range(1, len(levels)):
        is_nearer = steps > (levels[code - 1] + levels[code]) / 2
        codes, values = jnp.where(is_nearer, code, codes), jnp.where(is_nearer, levels[code], values)
    return codes, values


def _nonzero(scales: jax.Array) -> jax.Array:
    return jnp.where(scales == 0, 1, scales)


def _take(choice: Int[Array, "*batch"], options: jax.Array, axis: int = 0) -> jax.Array:
    """Selects along an axis that is followed by those of `choice`. A gather would be slower on a CPU."""
    numbers = np.arange(options.shape[axis]).reshape(-1, *[1] * choice.ndim)
    is_chosen = jnp.expand_dims(numbers == choice[None], range(axis))
    return jnp.where(is_chosen, options, 0).sum(axis)


def _candidates(
    alphabet: BlockScales,
    aims: Float[Array, "group rows"],
    scales: Float[Array, "scales rows"],
    weights: Float[Array, " group"],
) -> tuple[Int[Array, "tries rows"], Int[Array, "tries rows"]]:
    """Returns the multiples and the minimums that are worth taking through a group's codes."""
    kind = alphabet.kind
    lowest, highest = kind.multiples
    guess, middle = _guess(kind, aims)
    exact = (guess / (scales[0] * kind.step))[None]
    if kind.points or lowest == highest:
        tries = min(_LATTICE_TRIES if alphabet.searches else 1, highest - lowest + 1)
        first = jnp.clip(jnp.round(exact - kind.offset - (tries - 1) / 2), lowest, highest + 1 - tries)
        multiples = first.astype(jnp.int32) + np.arange(tries, dtype=np.int32)[:, None]
        return multiples, jnp.zeros_like(multiples)

    ratios, shifts = np.ones(1), np.zeros(1)
    if alphabet.searches:  # With fewer levels it pays to clip more.
        ratios = 1 + np.linspace(-1, 0.4, _RATIOS * (1 if kind.has_minimums else 2)) * 0.9 * 2 ** (-kind.bits / 2)
        if kind.has_minimums:
            ratios, shifts = (part.reshape(-1) for part in np.meshgrid(ratios, _SHIFTS))
        else:
            ratios = np.r_[ratios, -ratios[_RATIOS:]]
    multiples = jnp.clip(jnp.round(exact * ratios[:, None].astype(np.float32)), lowest, highest)
    minimums = jnp.zeros_like(multiples)
    sizes = multiples * scales[:1]
    if kind.has_minimums:
        depths = sizes * (kind.table[-1] / 2 + shifts[:, None]).astype(np.float32) - middle[None]
        minimums = jnp.clip(jnp.round(depths / scales[1:]), lowest, highest)
    if alphabet.searches:
        raised = aims[:, None] + (minimums * scales[-1:])[None]
        errors = _nearest_level(kind, raised / _nonzero(sizes)[None])[1] * sizes[None] - raised
        costs = (jnp.square(errors) * weights[:, None, None]).sum(0)
        heats = -1, _FINALISTS, aims.shape[1]
        winners = costs.reshape(heats).argmin(0)
        multiples, minimums = (_take(winners, part.reshape(heats)) for part in (multiples, minimums))
    return multiples.astype(jnp.int32), minimums.astype(jnp.int32)


def _round_group(
    alphabet: BlockScales,
    aims: Float[Array, "group rows"],
    scales: Float[Array, "scales rows"],
    corner: Float[Array, "group group"],
    inverse: Float[Array, "group group"],
) -> tuple[ggml.Blocks, Float[Array, "group rows"]]:
    """Returns a group's integers and values. An error `e` from its aims costs `|corner @ e|^2`."""
    kind = alphabet.kind
    unit = kind.unit
    multiples, minimums = _candidates(alphabet, aims, scales, jnp.square(jnp.diag(corner)))
    tries, rows = multiples.shape
    sizes = kind.group_scales(scales[:1], multiples).reshape(1, -1)
    depths = (scales[-1:] * minimums.astype(jnp.float32)).reshape(1, -1)
    count = kind.group // unit
    factors = jnp.einsum("ibic->ibc", corner.reshape(count, unit, count, unit))
    # What a code's error moves the aims by. Its own aims move all the way, so they end as the values.
    moves = jnp.einsum("gib,ibc->igc", inverse.reshape(-1, count, unit), factors, precision="highest")

    def times(matrix: jax.Array, errors: jax.Array) -> jax.Array:
        return matrix * errors if unit == 1 else jnp.matmul(matrix, errors, precision="highest")

    def round_unit(state: tuple[jax.Array, jax.Array], part: tuple[jax.Array, ...]) -> tuple[tuple, jax.Array]:
        moved, costs = state
        start, factor, move = part
        raised = jax.lax.dynamic_slice_in_dim(moved, start, unit) + depths
        if kind.points:
            codes, values = kernels.nearest_points(raised / sizes, jnp.square(factor).sum(0), kind)
        else:
            codes, values = _nearest_level(kind, raised / _nonzero(sizes))
        errors = values * sizes - raised
        return (moved + times(move, errors), costs + jnp.square(times(factor, errors)).sum(0)), codes.reshape(-1)

    first = jnp.tile(aims, (1, tries)), jnp.zeros(tries * rows)
    (values, costs), codes = jax.lax.scan(round_unit, first, (jnp.arange(0, kind.group, unit), factors, moves))
    best = costs.reshape(tries, rows).argmin(0)
    codes, values = (_take(best, part.reshape(-1, tries, rows), 1) for part in (codes, values))
    return ggml.Blocks(codes, _take(best, multiples)[None], _take(best, minimums)[None]), values


def column_order(energy: np.ndarray) -> np.ndarray:
    """Returns the columns with the largest inputs first, as far as every type's groups and points stay together."""
    order = np.arange(len(energy))
    for within, size in ((len(energy), CHUNK), (CHUNK, CHUNK // 2), (CHUNK // 2, ggml.LATTICE_UNIT)):
        runs = order.reshape(-1, within // size, size)
        order = np.take_along_axis(runs, np.argsort(-energy[runs].sum(2, keepdims=True), 1, "stable"), 1)
    return order.reshape(-1)


@jax.jit
def factor(
    hessian: Float[Array, "n n"], order: Int[Array, " n"], damping: Float[Array, ""]
) -> tuple[Float[Array, "n n"], Bool[Array, ""]]:
    """Returns `U` for the columns in the given order, and whether the factorization succeeded."""
    lower = feedback.reversed_cholesky(hessian, order, damping)
    return lower, jnp.isfinite(lower).all()


def band_count(rows: int) -> int:
    """Returns into how many bands of whole tiles the rows are divided, for feedback along them."""
    return math.gcd(rows // TILE, _MOST_BANDS)


@jax.jit
def row_bands(importance: Importance) -> RowBands:
    """Returns the feedback along the rows. Those that matter most go first, so that the others can make up for them."""
    fisher = jnp.diag(importance.diagonal) + jnp.matmul(importance.factors, importance.factors.T, precision="highest")
    rows = len(fisher)
    band = rows // band_count(rows)
    order = jnp.argsort(-jnp.diag(fisher))
    lower, exists = feedback.coupling(fisher, order, _ROW_DAMPING, band)
    return RowBands(order, jnp.where(exists, lower, 0).reshape(-1, band, rows))


@jax.jit
def round_matrix(
    weight: Float[Array, "rows columns"],
    order: Int[Array, " columns"],
    lower: Float[Array, "columns columns"],
    bands: RowBands | None,
    alphabet: BlockScales,
) -> Rounded:
    """Rounds a matrix. Its codes are returned as each row's packed words.

    Args:
        weight: The matrix, whose rows are whole super-blocks.
        order: The columns in the order in which they are rounded, from `column_order`.
        lower: The Hessian's `factor`, in that order.
        bands: The `row_bands`, or None for no feedback along the rows.
        alphabet: The type and its scales.
    """
    kind = alphabet.kind
    rows, columns = weight.shape
    size = kind.group
    strips = lower.reshape(-1, size, columns)
    corners = jnp.einsum("ibic->ibc", strips.reshape(-1, size, columns // size, size))
    inverses = feedback.invert_lower(corners)
    couplings = jnp.matmul(inverses, strips, precision="highest").reshape(columns, columns)

    def in_panels(array: jax.Array, *inner: int) -> jax.Array:
        return array.reshape(columns // _PANEL, *inner, *array.shape[1:])

    def round_band(targets: jax.Array, scales: jax.Array) -> tuple[ggml.Blocks, jax.Array]:
        """Rounds some rows' targets [columns, rows], given each group's scales."""

        def round_panel(errors: jax.Array, panel: tuple[jax.Array, ...]) -> tuple[jax.Array, ggml.Blocks]:
            start, originals, panel_couplings, *by_group = panel
            aims = originals - jnp.matmul(panel_couplings, errors, precision="highest")
            within = jax.lax.dynamic_slice_in_dim(panel_couplings, start, _PANEL, axis=1)

            def round_group(recent: jax.Array, part: tuple[jax.Array, ...]) -> tuple[jax.Array, ggml.Blocks]:
                offset, group_originals, group_aims, group_couplings, *fitted = part
                group_aims -= jnp.matmul(group_couplings, recent, precision="highest")
                integers, values = _round_group(alphabet, group_aims, *fitted)
                return jax.lax.dynamic_update_slice_in_dim(recent, values - group_originals, offset, 0), integers

            groups = (part.reshape(-1, size, part.shape[1]) for part in (originals, aims, within))
            parts = jnp.arange(0, _PANEL, size), *groups, *by_group
            recent, integers = jax.lax.scan(round_group, jnp.zeros_like(originals), parts)
            return jax.lax.dynamic_update_slice_in_dim(errors, recent, start, 0), integers

        panels = (in_panels(part, -1) for part in (targets, couplings, scales, corners, inverses))
        errors, integers = jax.lax.scan(round_panel, jnp.zeros_like(targets), (jnp.arange(0, columns, _PANEL), *panels))
        return jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), integers), targets + errors

    targets = weight.T[order]
    scales = alphabet.scales.astype(jnp.float32)[order[::size] // kind.block]
    if bands is None:
        integers, values = round_band(targets, scales)
    else:
        count, band, _ = bands.lower.shape

        def next_band(errors: jax.Array, part: tuple[jax.Array, ...]) -> tuple[jax.Array, tuple]:
            start, band_rows, coupling = part
            originals = targets[:, band_rows]
            aims = originals - jnp.matmul(errors, coupling.T, precision="highest")
            done = round_band(aims, scales[..., band_rows])
            return jax.lax.dynamic_update_slice_in_dim(errors, done[1] - originals, start, 1), done

        parts = jnp.arange(0, rows, band), bands.order.reshape(count, band), bands.lower
        _, by_band = jax.lax.scan(next_band, jnp.zeros_like(targets), parts)
        places = jnp.argsort(bands.order)
        integers, values = jax.tree.map(lambda part: part.swapaxes(0, 1).reshape(-1, rows)[:, places], by_band)

    def in_place(part: jax.Array) -> jax.Array:
        return part[jnp.argsort(order[:: columns // len(part)])]

    blocks = jax.tree.map(lambda part: in_place(part).reshape(columns // kind.block, -1, rows), integers)
    return Rounded(ggml.to_words(kind, blocks).reshape(-1, rows).T, in_place(values).T)
