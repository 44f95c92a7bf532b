"""The lattice search in plain XLA, which compares every point."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from harness_kernels.ggml import LATTICE_UNIT, BlockType


def nearest_points(
    targets: Float[Array, "8 n"], weights: Float[Array, " 8"], kind: BlockType
) -> tuple[Int[Array, " n"], Float[Array, "8 n"]]:
    """See `api.nearest_points`. Where the targets' signs are not allowed, the best point has just one of them wrong."""
    points = jnp.asarray(kind.table)
    n = targets.shape[1]
    parts = LATTICE_UNIT // kind.point_size
    is_negative = targets < 0
    pulls = (weights[:, None] * jnp.abs(targets)).reshape(parts, kind.point_size, n)
    norms = jnp.matmul(weights.reshape(parts, -1), jnp.square(points).T, precision="highest")
    costs = norms[:, None] - 2 * jnp.einsum("sjn,pj->snp", pulls, points, precision="highest")
    chosen = costs.argmin(-1)
    if kind.even_signs:
        flipped = costs + 4 * (pulls[..., None] * points.T[None, :, None]).min(1)
        is_odd = is_negative.sum(0) % 2 == 1
        flipping_part = (flipped.min(-1) - costs.min(-1)).argmin(0)
        chosen = jnp.where(is_odd & (flipping_part == np.arange(parts)[:, None]), flipped.argmin(-1), chosen)
        cheapest = (pulls * points[chosen].swapaxes(1, 2)).reshape(LATTICE_UNIT, n).argmin(0)
        is_negative ^= is_odd & (cheapest == np.arange(LATTICE_UNIT)[:, None])
    signs = (is_negative.astype(jnp.int32) << np.arange(LATTICE_UNIT)[:, None])[: kind.sign_bits].sum(0)
    codes = (chosen << kind.point_bits * np.arange(parts)[:, None]).sum(0) | signs << parts * kind.point_bits
    return codes, kind.values(codes[None])
