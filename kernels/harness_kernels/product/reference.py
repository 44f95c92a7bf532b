"""The plain XLA version: it unpacks one matrix at a time, for the length of one product."""

import jax
import jax.numpy as jnp

from harness_kernels.formats import TILE, Packed, round_up
from harness_kernels.packing import grid, transform_input, transform_output


def matmul(x: jax.Array, matrix: Packed, index: jax.Array) -> jax.Array:
    def product(rows: jax.Array, i: jax.Array) -> jax.Array:
        return jax.lax.cond(
            (i >= 0) & (i < matrix.count),
            lambda: jnp.matmul(rows, grid(matrix, i).T, precision="highest"),
            lambda: jnp.zeros((len(rows), round_up(matrix.rows, TILE)), jnp.float32),
        )

    products = jax.lax.map(lambda pair: product(*pair), (transform_input(x, matrix, index), index))
    return transform_output(products, matrix, index)
