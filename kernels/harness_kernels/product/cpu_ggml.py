"""The matmul with ggml's block types in C++. It dequantizes a block of a tile at a time, and multiplies in float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from harness_kernels import native
from harness_kernels.formats import TILE, Packed, round_up
from harness_kernels.packing import transform_input, transform_output


def matmul(
    x: Float[Array, "batch m columns"], matrix: Packed, index: Int[Array, " batch"], *, lanes: int = 16
) -> Float[Array, "batch m rows"]:
    """Runs the widest build that this CPU has within `lanes`: 16 is AVX-512, 8 is AVX2 and 4 is NEON or portable."""
    kind = matrix.format.block_type
    assert kind
    x = transform_input(x, matrix, index)
    x = jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % kind.block)))
    numbers = [  # The fields of the C++ `GgmlType`.
        *(kind.block, kind.group, kind.code_bits, kind.multiple_bits, kind.multiples[0], kind.has_minimums),
        *(kind.lowest, kind.point_bits if kind.points else 0, kind.point_size, kind.even_signs),
    ]
    table = np.array(() if kind.is_even else kind.table, np.int8).reshape(-1)
    outputs = jax.ShapeDtypeStruct((*x.shape[:2], round_up(matrix.rows, TILE)), jnp.float32)
    y = native.kernel("harness_ggml_matmul", outputs)(
        *(x, index, matrix.words, matrix.scales, table),
        numbers=np.array(numbers, np.int64),
        offset=np.float32(kind.offset),
        step=np.float32(kind.step),
        lanes=np.int64(lanes),
    )
    return transform_output(y, matrix, index)
