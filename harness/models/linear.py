"""The kinds of matrix. The rest of the model never asks which it has."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import harness_kernels as kernels
from harness.models.module import Module
from harness.models.sharding import Piece

Stack = kernels.Packed | Piece


class Dense(Module):
    """Floating-point matrices [count, rows, columns], multiplied in float32."""

    def __init__(self, weight: jax.Array) -> None:
        self.weight = weight

    def __call__(self, x: jax.Array, index: jax.Array) -> jax.Array:
        """[batch, m, columns] -> [batch, m, rows], by matrix `index[b]`. A negative index gives zeros."""

        def product(rows: jax.Array, i: jax.Array | int) -> jax.Array:
            # A CPU multiplies in float32 either way, and with "highest" jax 0.12.2 takes thrice as long over one row.
            precision = None if rows.size == rows.shape[-1] and kernels.default_backend() == "cpu" else "highest"
            return jnp.einsum("...k,nk->...n", rows, self.weight[i].astype(jnp.float32), precision=precision)

        def product_or_zeros(rows: jax.Array, i: jax.Array) -> jax.Array:
            return jax.lax.cond(i >= 0, product, lambda *_: jnp.zeros((len(rows), self.weight.shape[1])), rows, i)

        if len(self.weight) == 1:
            return product(x, 0)
        # Without the checkpoint, a backward pass would keep a copy of the weights for each batch entry.
        return jax.lax.map(jax.checkpoint(lambda pair: product_or_zeros(*pair)), (x, index))

    def take(self, rows: jax.Array, backend: kernels.Backend = "xla") -> jax.Array:
        return self.weight[0, rows].astype(jnp.float32)


class Gained(Module):
    """Dense matrices times a gain for each row and each column. Tuning the gains needs no gradient of the weights."""

    def __init__(self, dense: Dense, rows: jax.Array, columns: jax.Array) -> None:
        self.dense = dense
        self.rows = rows
        self.columns = columns

    def __call__(self, x: jax.Array, index: jax.Array) -> jax.Array:
        return self.dense(x * self.columns[index, None], index) * self.rows[index, None]


class Quantized(Module):
    """Packed matrices. Expert `e` lies at `place[e]` in stack number `stack[e]` of `stacks`; in stack -1 if pruned.

    There is one stack for each format, shared by all layers. `stack` and `place` are run-time data, so
    the compiled program has a kernel call for each format, not for each layer or expert.
    """

    def __init__(self, stacks: Sequence[Stack], stack: Any = (0,), place: Any = (0,)) -> None:
        self.stacks = tuple(stacks)
        self.stack = jnp.asarray(stack)
        self.place = jnp.asarray(place)

    def __call__(self, x: jax.Array, index: jax.Array) -> jax.Array:
        """A call reads only the experts that `index` names, and a stack that has none of them is not called."""
        places = jnp.where((index >= 0) & (self.stack[index] >= 0), self.place[index], -1)
        if len(self.stack) == 1 or len(self.stacks) == 1:
            return jax.lax.switch(self.stack[0], [functools.partial(_product, x, m, places) for m in self.stacks])
        total = jnp.zeros((*x.shape[:2], self.stacks[0].rows))
        for number, stack in enumerate(self.stacks):
            own = jnp.where(self.stack[index] == number, places, -1)
            total = jax.lax.cond((own >= 0).any(), functools.partial(_add_product, x, stack, own), lambda y: y, total)
        return total

    def take(self, rows: jax.Array, backend: kernels.Backend = "xla") -> jax.Array:
        (table,) = self.stacks
        assert isinstance(table, kernels.Packed)
        return kernels.take_rows(table, rows, backend=backend)


def _product(x: jax.Array, stack: Stack, places: jax.Array) -> jax.Array:
    return stack.matmul(x, places) if isinstance(stack, Piece) else kernels.matmul(x, stack, places)


def _add_product(x: jax.Array, stack: Stack, places: jax.Array, total: jax.Array) -> jax.Array:
    return total + _product(x, stack, places)


Linear = Dense | Gained | Quantized
