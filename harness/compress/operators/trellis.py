"""Trellis-coded quantization. `harness_kernels.trellis` defines the values; this module chooses the paths."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, Int, Real

import harness_kernels as kernels
from harness.compress.operators import common
from harness.compress.operators.base import Alphabet, Codebook, Problem, Rounded, as_stored, setting
from harness.models.module import Module
from harness.plan.gpu import LOOKAHEAD
from harness_kernels import ANY_STATE, RATES, TILE, WIDTHS, Format, round_up
from harness_kernels.trellis import CODEBOOKS, SEGMENT

_FURTHEST = 16  # The largest target, in units of the RMS that a codebook suits.
_FULL_LOOKAHEAD_BITS = 2  # The most at which a search looks as far as it may.


def rows_seen(lookahead: int, bits: int | float) -> int:
    """Returns how many rows past a band a search looks at. With more bits, a window spans fewer of them."""
    return min(lookahead, round_up(math.ceil(_FULL_LOOKAHEAD_BITS * lookahead / bits), 2))


class Paths(Module):
    """A trellis's alphabet. Its codes are whole windows; packing keeps their low bits, from which the rest follow."""

    static: ClassVar[tuple[str, ...]] = ("lookahead",)

    def __init__(self, scales: Float[Array, " rows"], bits: Real[Array, ""], lookahead: int = LOOKAHEAD) -> None:
        """`bits` are as `best_path` takes them. See `Trellis` for `lookahead`."""
        self.scales = scales
        self.bits = bits
        self.lookahead = lookahead

    def nearest(self, targets: Float[Array, "columns rows"], columns: Int[Array, " columns"]) -> Rounded:
        count, rows = targets.shape
        size = min(SEGMENT, rows)
        segments = jnp.pad(self.in_units(targets), ((0, 0), (0, round_up(rows, size) - rows))).reshape(-1, size)
        lengths = jnp.tile(np.minimum(rows - np.arange(0, rows, size), size), count)
        seams = self._seams(segments, lengths)
        windows = kernels.best_path(segments, self.bits, lengths, seams, seams).reshape(count, -1)[:, :rows]
        return Rounded(windows, self.scales * self._values(windows))

    def extend(
        self,
        targets: Float[Array, "columns rows"],
        columns: Int[Array, " columns"],
        codes: Int[Array, "columns rows"],
        start: Int[Array, ""],
        size: int,
    ) -> Rounded:
        count, rows = targets.shape
        targets = self.in_units(targets)
        first = start // SEGMENT * SEGMENT
        left = jnp.full(count, jnp.minimum(first + SEGMENT, rows) - start)

        def ahead(length: int) -> jax.Array:
            return jnp.take(targets, start + jnp.arange(length), axis=1, mode="clip")

        seams = jax.lax.cond(
            start == first, lambda: self._seams(ahead(SEGMENT), left), lambda: self.state_before(codes[:, first])
        )
        states = jnp.where(start == first, seams, self.state_after(codes[:, start - 1]))
        return self.band(ahead(size + self.lookahead), start, left, states, seams)

    def band(
        self,
        ahead: Float[Array, "columns reach"],
        start: Int[Array, ""],
        left: Int[Array, " columns"],
        states: Int[Array, " columns"],
        seams: Int[Array, " columns"],
    ) -> Rounded:
        """Continues some columns' paths from their `states` through one band of rows.

        Args:
            ahead: The targets of the band and its lookahead, in the code's units.
            start: The band's first row.
            left: The rows from there to the segment's end.
            states: Each path's current state.
            seams: The state in which each must end its segment.
        """
        size = ahead.shape[1] - self.lookahead
        reach = size + self._of_rate(functools.partial(rows_seen, self.lookahead))
        ends = jnp.where(left <= reach, seams, ANY_STATE)
        windows = kernels.best_path(ahead, self.bits, jnp.minimum(left, reach), states, ends)[:, :size]
        return Rounded(windows, jax.lax.dynamic_slice_in_dim(self.scales, start, size) * self._values(windows))

    def tile(
        self, targets: Float[Array, "block tile_rows"], columns: Int[Array, " columns"], rows: Int[Array, " tile_rows"]
    ) -> "Segment":
        paths = Paths(self.scales[rows], self.bits, self.lookahead)
        length = (rows < len(self.scales)).sum()
        return Segment(paths, length, self._seams(paths.in_units(targets), jnp.full(len(targets), length)))

    def stored(self) -> dict[str, jax.Array]:
        return {"scales": self.scales[:, None]}

    def in_units(self, targets: jax.Array) -> jax.Array:
        """Divides targets by their scales, and clips them.

        Feedback can aim a dead row far beyond its scale, and so large a cost would swamp those of its neighbours.
        """
        furthest = self._of_rate(lambda bits: _FURTHEST * CODEBOOKS[bits].unit)
        return jnp.clip(targets / self.scales, -furthest, furthest)

    def _seams(
        self, segments: Float[Array, "segments size"], lengths: Int[Array, " segments"]
    ) -> Int[Array, " segments"]:
        """Chooses the state in which each segment begins and ends (tail-biting), from a free path across its seam."""
        side = self.lookahead
        around = jnp.take_along_axis(segments, jnp.arange(-side, side) % lengths[:, None], axis=1)
        whole = jnp.full(len(segments), 2 * side)
        free = jnp.full(len(segments), ANY_STATE)
        return self.state_before(kernels.best_path(around, self.bits, whole, free, free)[:, side])

    def state_before(self, windows: jax.Array) -> jax.Array:
        """Returns the state from which each window of an even row starts."""
        return windows & self._of_rate(kernels.trellis.states) - 1

    def state_after(self, windows: jax.Array) -> jax.Array:
        """Returns the state to which each window of an odd row leads."""
        return windows >> self._of_rate(math.ceil)

    def _of_rate(self, figure: Callable[[float], int]) -> Int[Array, ""]:
        """Evaluates a function of the bits per weight, though they are traced."""
        return jnp.array([figure(bits) for bits in RATES])[kernels.trellis.rate_number(self.bits)]

    def _values(self, windows: jax.Array) -> jax.Array:
        return kernels.trellis.values()[kernels.trellis.rate_number(self.bits), windows]


class Segment(NamedTuple):
    """Paths through one segment of rows, for extending all of its bands at once, each in other columns."""

    paths: Paths
    length: jax.Array  # The last segment of a matrix may be short.
    new_seams: jax.Array  # For the columns that are at the first band. The codes of the others hold theirs.

    def extend(
        self,
        targets: Float[Array, "columns rows"],
        columns: Int[Array, " columns"],
        codes: Int[Array, "columns rows"],
        start: Int[Array, ""],
        size: int,
    ) -> Rounded:
        seen = start + jnp.arange(size + self.paths.lookahead)
        ahead = jnp.take(self.paths.in_units(targets), seen, axis=1, mode="clip")
        left = jnp.full(len(targets), jnp.maximum(self.length - start, size))  # A band past the end is discarded.
        seams = jnp.where(start == 0, self.new_seams, self.paths.state_before(codes[:, 0]))
        states = jnp.where(start == 0, seams, self.paths.state_after(codes[:, start - 1]))
        return self.paths.band(ahead, start, left, states, seams)


class Trellis(Codebook):
    """Codes 256 weights together, near the limit for Gaussian ones; it needs a rotation (QTIP, arXiv 2406.11235)."""

    op: Literal["trellis"] = "trellis"
    order: ClassVar[int] = 230
    widen: float = setting(1.0, [0.95, 1.0, 1.05, 1.1], "room beyond the weights' spread, for feedback", ge=0.5, le=2)
    # The most rows that a search sees past a band of `gptq`, and on either side of a segment's seam. More take longer.
    lookahead: int = pydantic.Field(default=LOOKAHEAD, ge=8, le=128, multiple_of=2)
    left_out_if_default: ClassVar[tuple[str, ...]] = ("lookahead",)

    def real_bits(self, wanted: int | float) -> int | float:
        return wanted

    def bare_format(self, bits: int | float) -> Format:
        return Format(bits, code="trellis")

    def shape_format(self, format: Format) -> Format:
        return dataclasses.replace(format, code="trellis")

    @property
    def calibrated(self) -> bool:
        return False

    def fit(self, problem: Problem, bits: int | float) -> Alphabet:
        sharing = TILE if problem.format.tile_scales else 1
        scales = row_scales(problem.weight, self.widen / CODEBOOKS[bits].unit, sharing)
        clipped = common.apply_clipping(scales, problem, bits)
        return Paths(clipped, jnp.int32(bits) if bits in WIDTHS else jnp.float32(bits), self.lookahead)


@functools.partial(jax.jit, static_argnames="sharing")
def row_scales(weight: Float[Array, "rows columns"], per_rms: Float[Array, ""], sharing: int) -> Float[Array, " rows"]:
    """Returns each row's scale, from the RMS of the `sharing` rows that share it."""
    rms = common.rms(weight.reshape(len(weight) // sharing, -1))
    return jnp.repeat(as_stored(jnp.maximum(rms * per_rms, common.SMALLEST_SCALE)), sharing)
