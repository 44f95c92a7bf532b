"""The C++ version, which rounds inputs to int16 and never unpacks more than a tile."""

import jax
import jax.numpy as jnp
import numpy as np

from harness_kernels import native, trellis
from harness_kernels.formats import Packed


def matmul(x: jax.Array, matrix: Packed, index: jax.Array, *, lanes: int = 16) -> jax.Array:
    """Runs the widest build that this CPU has within `lanes`: 16 is AVX-512, 8 is AVX2 and 4 is portable."""
    format = matrix.format
    multiplier, slope, _ = trellis.CONSTANTS[format.bits] if format.code == "trellis" else (0, 0, 0)
    return native.kernel("harness_matmul", jax.ShapeDtypeStruct((*x.shape[:2], matrix.rows), jnp.float32))(
        x,
        index,
        matrix.words,
        matrix.scales,
        np.zeros(0, np.uint8) if matrix.zeros is None else matrix.zeros,
        np.zeros(0, jnp.bfloat16) if matrix.multipliers is None else matrix.multipliers,
        np.zeros(0, np.int16) if matrix.levels is None else matrix.levels,
        np.zeros(0, np.uint32) if matrix.positions is None else matrix.positions,
        np.zeros(0, jnp.bfloat16) if matrix.row_multipliers is None else matrix.row_multipliers,
        bits=np.int64(format.bits),
        group=np.int64(format.group_size(matrix.columns)),
        hadamard=np.int64(format.hadamard_block(matrix.columns)),
        row_hadamard=np.int64(format.row_hadamard_block(matrix.rows)),
        trellis_multiplier=np.int64(multiplier),
        trellis_slope=np.int64(slope),
        lanes=np.int64(lanes),
    )
