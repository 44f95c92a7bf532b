"""The operators that put a matrix in exllamav3's format, EXL3. Under that target they take a trellis's place."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from harness.compress.operators import feedback, tile_feedback
from harness.compress.operators.base import Alphabet, Importance, Problem, Rounded, Transform
from harness.compress.operators.rounding import Gptq
from harness.compress.operators.trellis import Trellis, row_scales
from harness.models.module import Module
from harness_kernels import EXL3_BLOCK, EXL3_RATES, TILE, Format, packing
from harness_kernels.exl3 import code, encoder
from harness_kernels.formats import Exl3Code

# By rate, the RMS of the normal targets that the code suits best. More bits need more room for the tails.
_SUITED_RMS = dict(zip(EXL3_RATES, (1.13, 1.03, 0.99, 0.96, 0.94, 0.92, 0.9, 0.88, 0.83, 0.79, 0.75), strict=True))


class Exl3Padding(Transform):
    """Pads both axes with zeros to whole Hadamard blocks. Feedback can then move errors into the padding."""

    op: Literal["exl3_padding"] = "exl3_padding"
    order: ClassVar[int] = 55
    searched: ClassVar[bool] = False
    # Whether the matrix shares a tensor with others. Its columns' multipliers must then not depend on its weights.
    joined: bool = False

    @property
    def calibrated(self) -> bool:
        return False

    def apply(self, problem: Problem) -> Problem:
        rows, columns = problem.shape

        def pad_rows(array: jax.Array | np.ndarray, fill: float = 0) -> jax.Array:
            return packing.pad(jnp.asarray(array)[:rows], problem.format, "rows", 0, fill)

        def pad_columns(array: jax.Array, axis: int = 0, fill: float = 0) -> jax.Array:
            real = jax.lax.slice_in_dim(array, 0, columns, axis=axis)
            return packing.pad(real, problem.format, "columns", axis, fill)

        return problem._replace(
            weight=pad_columns(pad_rows(problem.weight), 1),
            hessian=pad_columns(pad_columns(problem.hessian), 1) if problem.hessian.size else problem.hessian,
            column_rms=pad_columns(jnp.ones(columns) if self.joined else problem.column_rms),
            multipliers=pad_columns(problem.multipliers, fill=1),
            row_multipliers=pad_rows(problem.row_multipliers, 1),
            importance=problem.importance and Importance(*map(pad_rows, problem.importance)),
            balanced=problem.balanced and not self.joined,
            drift=None,
            starts=None,
            pooled=None,
        )


class Tiles(Module):
    """EXL3's alphabet. Its codes are windows, and it rounds whole tiles of 16 rows and 16 columns."""

    static: ClassVar[tuple[str, ...]] = ("bits",)

    def __init__(self, scales: Float[Array, " rows"], bits: int | float) -> None:
        self.scales = scales
        self.bits = bits

    def round_tiles(
        self,
        tiles: Float[Array, "batch 16 16"],
        bands: Int[Array, " batch"],
        wanted: Bool[Array, " batch"] | None = None,
    ) -> Rounded:
        """Rounds tiles [rows, columns] that lie in those bands of 16 rows, or only the `wanted` among them."""
        scales = self.scales[bands * TILE, None, None]
        windows = encoder.encode(tiles / scales, self.bits, wanted)
        return Rounded(windows, scales * code.value(windows))

    def _round_from(self, targets: Float[Array, "columns rows"], start: Int[Array, ""] | int) -> Rounded:
        tiles = code.to_tiles(targets.T)
        bands = start // TILE + jnp.repeat(jnp.arange(len(tiles)), tiles.shape[1])
        rounded = self.round_tiles(tiles.reshape(-1, TILE, TILE), bands)
        return jax.tree.map(lambda array: code.from_tiles(array.reshape(tiles.shape)).T, rounded)

    def nearest(self, targets: Float[Array, "columns rows"], columns: Int[Array, " columns"]) -> Rounded:
        return self._round_from(targets, 0)

    def extend(
        self,
        targets: Float[Array, "columns rows"],
        columns: Int[Array, " columns"],
        codes: Int[Array, "columns rows"],
        start: Int[Array, ""],
        size: int,
    ) -> Rounded:
        return self._round_from(jax.lax.dynamic_slice_in_dim(targets, start, size, 1), start)

    def tile(
        self, targets: Float[Array, "block tile_rows"], columns: Int[Array, " columns"], rows: Int[Array, " tile_rows"]
    ) -> "Tiles":
        return Tiles(self.scales[rows], self.bits)

    def stored(self) -> dict[str, jax.Array]:
        return {"scales": self.scales[:, None]}


class Exl3(Trellis):
    """exllamav3's trellis, which codes a tile of 16 by 16 weights together and has windows of 16 bits."""

    op: Literal["exl3"] = "exl3"  # type: ignore[assignment]
    searched: ClassVar[bool] = False
    code: Exl3Code = "exl3"

    def real_bits(self, wanted: int | float) -> int | float:
        return next(rate for rate in EXL3_RATES if rate >= wanted)

    def shape_format(self, format: Format) -> Format:
        return dataclasses.replace(format, bits=self.real_bits(format.bits), code=self.code)

    def fit(self, problem: Problem, bits: int | float) -> Alphabet:
        rate = self.real_bits(bits)
        # A scale is applied after the outputs' rotation, so a block of rows shares one.
        return Tiles(row_scales(problem.weight, self.widen / _SUITED_RMS[rate], EXL3_BLOCK), rate)


class TileGptq(Gptq):
    """GPTQ for a codebook that rounds whole tiles. Its `block` is a tile's 16 columns."""

    op: Literal["tile_gptq"] = "tile_gptq"  # type: ignore[assignment]
    searched: ClassVar[bool] = False

    def _prepare_columns(self, problem: Problem, damping: float) -> Callable[[Alphabet], Rounded] | None:
        order = self._column_order(problem, TILE)
        lower, factored = feedback.coupling(problem.hessian, order, damping, TILE)
        if not factored:
            return None
        if (bands := self._row_coupling(problem)) is None:
            return functools.partial(feedback.round_columns, problem.weight, order, lower, None, TILE)
        return functools.partial(tile_feedback.round_matrix, problem.weight, order, lower, bands)

    def _row_coupling(self, problem: Problem) -> Float[Array, "bands band rows"] | None:
        """Rows of padding take errors at no cost, so they are worth feedback even where the Fisher is diagonal."""
        if not ((self.outputs or self.broad) and problem.importance):
            return None
        if not problem.importance.factors.size and len(problem.weight) == problem.shape[0]:
            return None
        return feedback.row_coupling(problem.importance, problem.row_multipliers, EXL3_BLOCK, False)

    def left_by_padding(self, format: Format, rows: int) -> float:
        """Predicts a matrix's error, over what it would be if none of its rows were padding.

        Padding lowers a block's variance. With feedback, the first `n` rotated rows of a block also pass as many
        dimensions of their error to the padding as it has rows.
        """
        real = np.bincount(packing.places(format, "rows", rows) // EXL3_BLOCK)
        seen = np.arange(TILE, EXL3_BLOCK + 1, TILE) if self.outputs or self.broad else np.array([EXL3_BLOCK])
        return float(np.average(np.maximum(1 - (EXL3_BLOCK - real[:, None]) / seen, 0).mean(1), weights=real))
