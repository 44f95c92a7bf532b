"""LDLQ with feedback along columns and rows, for a codebook that rounds tiles of 16 by 16 weights.

A tile waits only for the tiles above it and to its left, so an anti-diagonal is rounded at once. The codes are those of
`feedback.round_columns`, whose serial steps are the product of the tiles down and across, where these are their sum.
"""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from harness.compress.operators.base import Rounded
from harness_kernels import TILE
from harness_kernels.exl3 import code


class TileRounder(Protocol):
    def round_tiles(
        self, tiles: Float[Array, "batch 16 16"], bands: Int[Array, " batch"], wanted: Bool[Array, " batch"]
    ) -> Rounded:
        """Rounds the `wanted` among some tiles, which lie in those bands of rows."""


def _sweep(
    weight: Float[Array, "rows columns"],
    row_lower: Float[Array, "rows rows"],
    column_lower: Float[Array, "columns columns"],
    round_front: Callable[[jax.Array, jax.Array, jax.Array], Rounded],
) -> Rounded:
    """Rounds by anti-diagonals. `round_front` takes a tile of each band of rows, its place there, and if it is due."""
    originals = code.to_tiles(weight)
    bands, across = originals.shape[:2]
    band_numbers = jnp.arange(bands)
    row_lower = row_lower.reshape(bands, TILE, -1)
    column_lower = column_lower.reshape(across, TILE, -1)

    def advance(step: jax.Array, state: tuple[jax.Array, jax.Array, Rounded]) -> tuple[jax.Array, jax.Array, Rounded]:
        errors, misses, done = state  # Later columns cancel the errors, and later rows the misses of those targets.
        front = jnp.clip(step - band_numbers, 0, across - 1)
        is_due = front == step - band_numbers
        weights = originals[band_numbers, front]
        with jax.default_matmul_precision("highest"):
            targets = weights - jnp.einsum("bki,bjk->bij", errors.reshape(bands, -1, TILE), column_lower[front])
            aims = targets - jnp.einsum("bik,bkj->bij", row_lower, misses[front].reshape(bands, -1, TILE))
        rounded = round_front(aims, front, is_due)
        places = jnp.where(is_due, front, across)  # A band that is idle stores nothing.

        def store(array: jax.Array, new: jax.Array) -> jax.Array:
            return array.at[band_numbers, places].set(new, mode="drop", unique_indices=True)

        return (
            store(errors, (rounded.values - weights).swapaxes(1, 2)),
            misses.at[places, band_numbers].set(rounded.values - targets, mode="drop", unique_indices=True),
            jax.tree.map(store, done, rounded),
        )

    zeros = jnp.zeros_like(originals)
    start = zeros, zeros.swapaxes(0, 1), Rounded(zeros.astype(jnp.int32), zeros)
    return jax.tree.map(code.from_tiles, jax.lax.fori_loop(0, bands + across - 1, advance, start)[2])


@jax.jit
def round_matrix(
    weight: Float[Array, "rows columns"],
    order: Int[Array, " columns"],
    lower: Float[Array, "columns columns"],
    row_bands: Float[Array, "bands band rows"],
    alphabet: TileRounder,
) -> Rounded:
    """Rounds a matrix. The arguments are those of `feedback.round_columns`, with blocks and bands of 16."""
    rows, columns = weight.shape
    weight = weight[:, order]
    row_lower = row_bands.reshape(rows, rows).T

    def round_bands(tiles: jax.Array, _: jax.Array, is_due: jax.Array) -> Rounded:
        return alphabet.round_tiles(tiles, jnp.arange(len(tiles)), is_due)

    def round_transposed(tiles: jax.Array, front: jax.Array, is_due: jax.Array) -> Rounded:
        return jax.tree.map(jnp.matrix_transpose, alphabet.round_tiles(tiles.mT, front, is_due))

    if rows <= columns:
        rounded = _sweep(weight, row_lower, lower, round_bands)
    else:  # The two sides are alike, and a front along the shorter one is idle least.
        rounded = jax.tree.map(jnp.transpose, _sweep(weight.T, lower, row_lower, round_transposed))
    return jax.tree.map(lambda array: array[:, jnp.argsort(order)], rounded)
