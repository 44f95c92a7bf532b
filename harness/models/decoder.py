"""The whole model: embedding, layers and head."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

import harness_kernels as kernels
from harness.models import rotation
from harness.models.architecture import Architecture
from harness.models.block import Block, rms_norm
from harness.models.linear import Dense, Quantized

State = tuple[jax.Array, kernels.Cache | None]


class Ends(nnx.Module):
    """What lies before the first layer and after the last."""

    def __init__(
        self,
        arch: Architecture,
        tables: Mapping[str, Dense | Quantized],
        norm: jax.Array,
        signs: jax.Array | None = None,
    ) -> None:
        """`signs` are given if the blocks work on a turned stream: see `rotation`."""
        self.arch = arch
        self.tables = nnx.data(dict(tables))
        self.norm = nnx.data(norm)
        self.signs = nnx.data(signs)

    def embed(self, tokens: jax.Array) -> jax.Array:
        x = self.tables["embedding"].take(tokens.reshape(-1)).reshape(*tokens.shape, -1) * self.arch.embedding_scale
        return x if self.signs is None else rotation.turn(x, self.signs)

    def normed(self, x: jax.Array) -> jax.Array:
        """The last layer's output -> the head's input."""
        x = x if self.signs is None else rotation.turn(x, self.signs, back=True)
        return rms_norm(x, self.norm, self.arch.norm_epsilon)

    def logits(self, x: jax.Array) -> jax.Array:
        """The last layer's output [..., hidden] -> [..., vocabulary]."""
        normed = self.normed(x).reshape(1, -1, self.arch.hidden)
        logits = self.tables[self.arch.tables[-1]](normed, jnp.zeros(1, jnp.int32))
        return logits.reshape(*x.shape[:-1], -1) / self.arch.logit_divisor


class Tower(nnx.Module):
    """All layers of a packed model, stacked so that one compiled loop runs them."""

    def __init__(self, arch: Architecture, matrices: Mapping[str, Quantized], vectors: Mapping[str, jax.Array]) -> None:
        """Every array but the packed stacks has a leading layer axis."""
        self.arch = arch
        self.matrices = nnx.data(dict(matrices))
        self.vectors = nnx.data(dict(vectors))

    def layer(self, i: jax.Array) -> Block:
        matrices = {name: Quantized(m.stacks, m.stack[i], m.place[i]) for name, m in self.matrices.items()}
        vectors = {name: vector[i] for name, vector in self.vectors.items()}
        return Block(self.arch, matrices, vectors, jnp.asarray(self.arch.windows)[i])


class Decoder(nnx.Module):
    """Packed layers run as a `Tower`. Float layers come as a sequence and are unrolled, because XLA
    would copy each layer's matrices out of a stack."""

    def __init__(self, ends: Ends, layers: Tower | Sequence[Block]) -> None:
        self.arch = ends.arch
        self.ends = ends
        self.layers = nnx.data(layers)

    def __call__(
        self,
        tokens: jax.Array,
        cache: kernels.Cache | None = None,
        start: jax.Array | int = 0,
        length: jax.Array | None = None,
    ) -> State:
        """Runs [batch, t] tokens that stand at positions `start...` of a sequence of `length` (default: to their end).

        Returns:
            The last layer's output [batch, t, hidden], and the cache with these tokens in it.
        """
        start, t = jnp.asarray(start), tokens.shape[1]
        rotary = self.arch.rope.rotary(
            self.arch.head_dim, start + jnp.arange(t), start + t if length is None else length
        )

        def advance(block: Block, layer: jax.Array, state: State) -> State:
            x, cache = state

            def attend(q: jax.Array, k: jax.Array, v: jax.Array, window: jax.Array) -> jax.Array:
                nonlocal cache
                if cache is None:
                    return kernels.attention(q, k, v, window)
                mixed, cache = kernels.cached_attention(q, k, v, window, cache, layer, start)
                return mixed

            x = block(x, rotary, attend)
            return x, cache

        state: State = (self.ends.embed(tokens), cache)
        layers = self.layers
        if isinstance(layers, Tower):
            return jax.lax.fori_loop(0, self.arch.layers, lambda i, state: advance(layers.layer(i), i, state), state)
        for i, block in enumerate(layers):
            state = advance(block, jnp.int32(i), state)
        return state

    def empty_cache(self, batch: int, capacity: int, dtype: jax.typing.DTypeLike = jnp.bfloat16) -> kernels.Cache:
        return kernels.empty_cache(self.arch.layers, batch, capacity, self.arch.kv_heads, self.arch.head_dim, dtype)
