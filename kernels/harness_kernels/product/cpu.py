"""The C++ version, which rounds inputs to int16 and never unpacks more than a tile."""

import jax
import jax.numpy as jnp
import numpy as np

from harness_kernels import native
from harness_kernels.formats import Packed


def matmul(x: jax.Array, matrix: Packed, index: jax.Array, *, portable: bool = False) -> jax.Array:
    """`portable` runs the code for CPUs without AVX2, whatever this one has."""
    format = matrix.format
    return native.kernel("harness_matmul", jax.ShapeDtypeStruct((*x.shape[:2], matrix.rows), jnp.float32))(
        x,
        index,
        matrix.words,
        matrix.scales,
        np.zeros(0, np.uint8) if matrix.zeros is None else matrix.zeros,
        np.zeros(0, jnp.bfloat16) if matrix.multipliers is None else matrix.multipliers,
        bits=np.int64(format.bits),
        group=np.int64(format.group_size(matrix.columns)),
        hadamard=np.int64(format.hadamard_block(matrix.columns)),
        portable=portable,
    )
