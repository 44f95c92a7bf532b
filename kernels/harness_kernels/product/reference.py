"""The plain XLA version: it unpacks one matrix at a time, for the length of one product."""

import jax
import jax.numpy as jnp

from harness_kernels.formats import Packed
from harness_kernels.packing import grid, transform_input


def matmul(x: jax.Array, matrix: Packed, index: jax.Array) -> jax.Array:
    def product(rows: jax.Array, i: jax.Array) -> jax.Array:
        return jax.lax.cond(
            (i >= 0) & (i < matrix.count),
            lambda: jnp.matmul(rows, grid(matrix, i).T, precision="highest"),
            lambda: jnp.zeros((len(rows), matrix.rows), jnp.float32),
        )

    return jax.lax.map(lambda pair: product(*pair), (transform_input(x, matrix, index), index))
