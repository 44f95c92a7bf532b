"""The matmul in plain XLA. It dequantizes one matrix at a time, for the length of one matmul."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from harness_kernels.formats import Packed
from harness_kernels.packing import grid, transform_input, transform_output


def matmul(
    x: Float[Array, "batch m columns"], matrix: Packed, index: Int[Array, " batch"]
) -> Float[Array, "batch m rows"]:
    """See `api.matmul`. It leaves out the residuals."""

    def multiply(rows: jax.Array, i: jax.Array) -> jax.Array:
        return jax.lax.cond(
            (i >= 0) & (i < matrix.count),
            lambda: jnp.matmul(rows, grid(matrix, i).T, precision="highest"),
            lambda: jnp.zeros((len(rows), matrix.format.padded("rows", matrix.rows)), jnp.float32),
        )

    outputs = jax.lax.map(lambda pair: multiply(*pair), (transform_input(x, matrix, index), index))
    return transform_output(outputs, matrix, index)
