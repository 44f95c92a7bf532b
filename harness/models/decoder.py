"""The whole model: embedding, layers and head."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

import harness_kernels as kernels
from harness.models import rotation
from harness.models.architecture import Architecture
from harness.models.block import Block, Tap, rms_norm, untouched
from harness.models.linear import Dense, Quantized
from harness.models.partition import partition
from harness.models.rope import Rotary
from harness.models.sharding import AXIS, BY_KV_HEAD, STACKED, WHOLE, Piece, on_each, placement
from harness.models.split_table import SplitTable
from harness_kernels import layers as fused

State = tuple[jax.Array, kernels.Cache | None]
Table = Dense | Quantized | SplitTable


class Ends(nnx.Module):
    """What lies before the first layer and after the last."""

    def __init__(
        self,
        arch: Architecture,
        tables: Mapping[str, Table],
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


def _advance(
    block: Block, layer: jax.Array, state: State, rotary: Rotary, start: jax.Array, tap: Tap = untouched
) -> State:
    x, cache = state

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, window: jax.Array) -> jax.Array:
        nonlocal cache
        if cache is None:
            return kernels.attention(q, k, v, window)
        mixed, cache = kernels.cached_attention(q, k, v, window, cache, layer, start)
        return mixed

    x = block(x, rotary, attend, tap)
    return x, cache


def _summed(name: str, value: jax.Array) -> jax.Array:
    """A device has only some heads and some of the inner axis, so these two outputs are partial sums."""
    return jax.lax.psum(value, AXIS) if name in ("o", "mlp_out") else value


def _settings(arch: Architecture) -> fused.Settings:
    return fused.Settings(
        heads=arch.heads,
        kv_heads=arch.kv_heads,
        active_experts=arch.active_experts,
        normalize_gates=arch.normalize_gates,
        windows=arch.windows,
        epsilon=arch.norm_epsilon,
        attention_scale=arch.attention_scale,
        residual_scale=arch.residual_scale,
    )


class Tower(nnx.Module):
    """All layers of a packed model, stacked so that one compiled loop runs them."""

    def __init__(
        self,
        arch: Architecture,
        matrices: Mapping[str, Quantized],
        vectors: Mapping[str, jax.Array],
        mesh: Mesh | None = None,
    ) -> None:
        """Every array but the packed stacks has a leading layer axis. On a mesh, the stacks are `Piece`s."""
        self.arch = arch
        self.matrices = nnx.data(dict(matrices))
        self.vectors = nnx.data(dict(vectors))
        self.mesh = mesh

    @property
    def is_fused(self) -> bool:
        """Whether one kernel runs all layers. Otherwise XLA loops over them, and calls a kernel for each product."""
        stacks = (stack for matrix in self.matrices.values() for stack in matrix.stacks)
        return self.mesh is None and fused.can_run(s.format for s in stacks if isinstance(s, kernels.Packed))

    def __call__(self, state: State, rotary: Rotary, start: jax.Array, count: jax.Array) -> State:
        """What becomes of the tokens after the first `count` is left open."""
        if self.is_fused:
            matrices = {name: fused.Matrix(m.stacks, m.stack, m.place) for name, m in self.matrices.items()}  # type: ignore[arg-type]
            return fused.run(state[0], rotary, state[1], start, count, matrices, self.vectors, _settings(self.arch))
        if self.mesh is None:
            return self._loop(state, rotary, start, untouched)
        states, loop = (WHOLE, BY_KV_HEAD), functools.partial(Tower._loop, tap=_summed)
        return on_each(self.mesh, loop, (self.specs(), states, WHOLE, WHOLE), states)(self, state, rotary, start)

    def _loop(self, state: State, rotary: Rotary, start: jax.Array, tap: Tap) -> State:
        return jax.lax.fori_loop(
            0, self.arch.layers, lambda i, state: _advance(self.layer(i), i, state, rotary, start, tap), state
        )

    def layer(self, i: jax.Array) -> Block:
        matrices = {name: Quantized(m.stacks, m.stack[i], m.place[i]) for name, m in self.matrices.items()}
        vectors = {name: vector[i] for name, vector in self.vectors.items()}
        return Block(self.arch, matrices, vectors, jnp.asarray(self.arch.windows)[i])

    def specs(self) -> "Tower":
        """The same tree, with how each array lies on the mesh in its place."""

        def of_part(part: Piece | jax.Array) -> Piece | PartitionSpec:
            return jax.tree.map(lambda _: STACKED if isinstance(part, Piece) else WHOLE, part)

        matrices = jax.tree.map(of_part, self.matrices, is_leaf=lambda part: isinstance(part, Piece))
        vectors: dict[str, Any] = dict.fromkeys(self.vectors, WHOLE)
        vectors |= {f"{name}_bias": PartitionSpec(None, AXIS) for name in self.arch.biased}
        return Tower(self.arch, matrices, vectors, self.mesh)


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
        length = start + t if length is None else length
        rotary = self.arch.rope.rotary(self.arch.head_dim, start + jnp.arange(t), length)
        state: State = (self.ends.embed(tokens), cache)
        if isinstance(self.layers, Tower):
            return self.layers(state, rotary, start, length - start)
        for i, block in enumerate(self.layers):
            state = _advance(block, jnp.int32(i), state, rotary, start)
        return state

    @property
    def is_fused(self) -> bool:
        return isinstance(self.layers, Tower) and self.layers.is_fused

    @property
    def mesh(self) -> Mesh | None:
        """None on one device."""
        return self.layers.mesh if isinstance(self.layers, Tower) else None

    def empty_cache(self, batch: int, capacity: int, dtype: jax.typing.DTypeLike = jnp.bfloat16) -> kernels.Cache:
        """On a mesh, each device makes only its own heads' part."""
        arch, mesh = self.arch, self.mesh
        heads = mesh.size * partition(arch, mesh.size).kv_heads if mesh else arch.kv_heads
        return kernels.empty_cache(
            arch.layers, batch, capacity, heads, arch.head_dim, dtype, placement(mesh, BY_KV_HEAD)
        )
