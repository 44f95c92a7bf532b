"""The lattice search in C++."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from harness_kernels import native
from harness_kernels.ggml import BlockType


def nearest_points(
    targets: Float[Array, "8 n"], weights: Float[Array, " 8"], kind: BlockType, *, lanes: int = 16
) -> tuple[Int[Array, " n"], Float[Array, "8 n"]]:
    """Runs the widest build that this CPU has within `lanes`: 16 is AVX-512, 8 is AVX2 and 4 is NEON or portable."""
    levels, digits = np.unique(kind.table, return_inverse=True)
    halves = (digits.reshape(kind.points, 2, -1) @ len(levels) ** np.arange(kind.point_size // 2)).astype(np.int32)
    results = jax.ShapeDtypeStruct(targets.shape[1:], jnp.int32), jax.ShapeDtypeStruct(targets.shape, jnp.float32)
    kernel = native.kernel("harness_lattice", results)
    codes, values = kernel(
        targets, weights, levels, halves, kind.table, even_signs=np.bool_(kind.even_signs), lanes=np.int64(lanes)
    )
    return codes, values
