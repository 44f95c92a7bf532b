"""One decoder layer: attention, then a gated MLP or a mixture of them."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

import harness_kernels as kernels
from harness.models import experts
from harness.models.architecture import Architecture
from harness.models.linear import Dense, Linear
from harness.models.module import Module
from harness.models.rope import Rotary, rotate

Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]  # (q, k, v, window) -> mixed values
Tap = Callable[[str, jax.Array], jax.Array]  # Sees a named activation, and returns what goes on in its place.


def rms_norm(x: jax.Array, weight: jax.Array, epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight.astype(jnp.float32)


def untouched(name: str, value: jax.Array) -> jax.Array:
    return value


class Block(Module):
    """`Architecture.matrices` and `Architecture.vectors` name its weights. Activations are float32."""

    static = ("arch",)

    def __init__(
        self, arch: Architecture, matrices: Mapping[str, Linear], vectors: Mapping[str, jax.Array], window: jax.Array
    ) -> None:
        self.arch = arch
        self.matrices = dict(matrices)
        self.vectors = dict(vectors)
        self.window = window

    def __call__(
        self, x: jax.Array, rotary: Rotary, attend: Attend = kernels.attention, tap: Tap = untouched
    ) -> jax.Array:
        """[batch, t, hidden] -> the same. Taps see [batch * t, width]."""
        arch, (stream, inputs) = self.arch, self.attended(x, rotary, attend, tap)
        if arch.experts:
            outputs = experts.mix(self.mlp, inputs, *self.route(inputs), arch.experts)
        else:
            middle = self.activation(self._project("gate", inputs), self._project("up", inputs))
            outputs = self._project("down", tap("middle", middle))
        return (stream + arch.residual_scale * tap("mlp_out", outputs)).reshape(x.shape)

    def attended(
        self, x: jax.Array, rotary: Rotary, attend: Attend = kernels.attention, tap: Tap = untouched
    ) -> tuple[jax.Array, jax.Array]:
        """The first half: the residual stream after attention, and the MLP's input. Both are [batch * t, hidden]."""
        arch, (batch, t, hidden) = self.arch, x.shape
        x = x.reshape(-1, hidden)
        inputs = tap("attention_in", self._norm("attention", x))
        q, k, v = (tap(name, self._project(name, inputs)).reshape(batch, t, -1, arch.head_dim) for name in "qkv")
        if arch.qk_norm:
            q, k = self._norm("q", q), self._norm("k", k)
        mixed = attend(rotate(q, rotary) * arch.attention_scale, rotate(k, rotary), v, self.window)
        x += arch.residual_scale * tap("o", self._project("o", tap("mixed", mixed.reshape(batch * t, -1))))
        return x, tap("mlp_in", self._norm("mlp", x))

    def with_matrices(self, matrices: Mapping[str, Linear]) -> "Block":
        """A copy in which some matrices are replaced."""
        return Block(self.arch, {**self.matrices, **matrices}, self.vectors, self.window)

    def route(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts and their gates, both [tokens, k]."""
        logits = jnp.matmul(x, self.vectors["router"].astype(jnp.float32).T, precision="highest")
        top, chosen = jax.lax.top_k(logits, self.arch.active_experts)
        total = jax.nn.logsumexp(top if self.arch.normalize_gates else logits, axis=-1, keepdims=True)
        return chosen, jnp.exp(top - total)

    def linear(self, name: str, x: jax.Array, expert: jax.Array) -> jax.Array:
        """Applies one of the matrices, and its bias, to tiles [tiles, m, columns] of experts [tiles]."""
        y = self.matrices[name](x, expert)
        return y + self.vectors[f"{name}_bias"].astype(jnp.float32) if name in self.arch.biased else y

    def weight(self, name: str, expert: jax.Array | int | slice = 0) -> jax.Array:
        """One matrix of an uncompressed block, [rows, columns], in its stored type."""
        matrix = self.matrices[name]
        assert isinstance(matrix, Dense)
        return matrix.weight[expert]

    @staticmethod
    def activation(gate: jax.Array, up: jax.Array) -> jax.Array:
        return jax.nn.silu(gate) * up

    def mlp(self, x: jax.Array, expert: jax.Array) -> jax.Array:
        return self.linear(
            "down", self.activation(self.linear("gate", x, expert), self.linear("up", x, expert)), expert
        )

    def _project(self, name: str, x: jax.Array) -> jax.Array:
        return self.linear(name, x[None], jnp.zeros(1, jnp.int32))[0]

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.vectors[f"{name}_norm"], self.arch.norm_epsilon)
