"""The C++ version."""

import jax
import jax.numpy as jnp

from harness_kernels import native, trellis


def best_path(
    targets: jax.Array,
    bits: jax.Array,
    lengths: jax.Array,
    first: jax.Array,
    last: jax.Array,
    *,
    portable: bool = False,
) -> jax.Array:
    """`portable` runs the code for CPUs without AVX2, whatever this one has."""
    kernel = native.kernel("harness_encode", jax.ShapeDtypeStruct(targets.shape, jnp.int32))
    return kernel(targets, trellis.values(), bits, lengths, first, last, portable=portable)
