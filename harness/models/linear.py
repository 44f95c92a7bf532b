"""The kinds of matrix. The rest of the model never asks which it has."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

import harness_kernels as kernels


class Dense(nnx.Module):
    """Floating-point matrices [count, rows, columns], multiplied in float32."""

    def __init__(self, weight: jax.Array) -> None:
        self.weight = nnx.data(weight)

    def __call__(self, x: jax.Array, index: jax.Array) -> jax.Array:
        """[batch, m, columns] -> [batch, m, rows], by matrix `index[b]`. A negative index gives zeros."""

        def product(rows: jax.Array, i: jax.Array | int) -> jax.Array:
            return jnp.einsum("...k,nk->...n", rows, self.weight[i].astype(jnp.float32), precision="highest")

        def product_or_zeros(rows: jax.Array, i: jax.Array) -> jax.Array:
            return jax.lax.cond(i >= 0, product, lambda *_: jnp.zeros((len(rows), self.weight.shape[1])), rows, i)

        if len(self.weight) == 1:
            return product(x, 0)
        # Without the checkpoint, a backward pass would keep a copy of the weights for each batch entry.
        return jax.lax.map(jax.checkpoint(lambda pair: product_or_zeros(*pair)), (x, index))

    def take(self, rows: jax.Array) -> jax.Array:
        return self.weight[0, rows].astype(jnp.float32)


class Gained(nnx.Module):
    """Dense matrices times a gain for each row and each column. Tuning the gains needs no gradient of the weights."""

    def __init__(self, dense: Dense, rows: jax.Array, columns: jax.Array) -> None:
        self.dense = dense
        self.rows = nnx.data(rows)
        self.columns = nnx.data(columns)

    def __call__(self, x: jax.Array, index: jax.Array) -> jax.Array:
        return self.dense(x * self.columns[index, None], index) * self.rows[index, None]


class Quantized(nnx.Module):
    """Packed matrices that lie, from position `first`, in stack number `stack` of `stacks`.

    There is one stack for each format, shared by all layers. `stack` and `first` are run-time data, so
    the compiled program has a kernel call for each format, not for each layer.
    """

    def __init__(
        self, stacks: Sequence[kernels.Packed], stack: jax.Array | int = 0, first: jax.Array | int = 0
    ) -> None:
        self.stacks = nnx.data(tuple(stacks))
        self.stack = nnx.data(jnp.asarray(stack))
        self.first = nnx.data(jnp.asarray(first))

    def __call__(self, x: jax.Array, index: jax.Array) -> jax.Array:
        index = jnp.where(index >= 0, self.first + index, -1)
        return jax.lax.switch(self.stack, [functools.partial(kernels.matmul, x, m, index) for m in self.stacks])

    def take(self, rows: jax.Array) -> jax.Array:
        (table,) = self.stacks
        return kernels.take_rows(table, rows)


def dequantized(matrices: kernels.Packed) -> Dense:
    """One compiled block then serves every mix of formats."""
    return Dense(jnp.stack([kernels.dequantize(matrices, i) for i in range(matrices.count)]))


Linear = Dense | Gained | Quantized
