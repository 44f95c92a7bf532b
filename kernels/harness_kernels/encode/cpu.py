"""The C++ version."""

import jax
import jax.numpy as jnp
import numpy as np

from harness_kernels import native, trellis


def best_path(
    targets: jax.Array,
    bits: jax.Array,
    lengths: jax.Array,
    first: jax.Array,
    last: jax.Array,
    *,
    lanes: int = 16,
) -> jax.Array:
    """Runs the widest build that this CPU has within `lanes`: 16 is AVX-512, 8 is AVX2 and 4 is portable."""
    kernel = native.kernel("harness_encode", jax.ShapeDtypeStruct(targets.shape, jnp.int32))
    return kernel(targets, trellis.values(), bits, lengths, first, last, lanes=np.int64(lanes))
