"""The trellis encoder in C++."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real

from harness_kernels import native, trellis


def best_path(
    targets: Float[Array, "batch n"],
    bits: Real[Array, ""] | float,
    lengths: Int[Array, " batch"],
    first: Int[Array, " batch"],
    last: Int[Array, " batch"],
    *,
    lanes: int = 16,
) -> Int[Array, "batch n"]:
    """Runs the widest build that this CPU has within `lanes`: 16 is AVX-512, 8 is AVX2 and 4 is NEON or portable."""
    kernel = native.kernel("harness_encode", jax.ShapeDtypeStruct(targets.shape, jnp.int32))
    pair_bits = jnp.asarray(2 * bits).astype(jnp.int32)
    return kernel(targets, trellis.values(), pair_bits, lengths, first, last, lanes=np.int64(lanes))
