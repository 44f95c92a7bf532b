"""The whole model: embedding, layers and head."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import harness_kernels as kernels
from harness.models import rotation
from harness.models.architecture import Architecture, head_among
from harness.models.block import Block
from harness.models.module import Module
from harness.models.partition import partition
from harness.models.sharding import (
    BY_PACKED_HEAD,
    by_packed_head,
    placement,
)
from harness.models.sublayers.per_layer_input import PER_LAYER_EMBEDDING, PER_LAYER_INPUTS
from harness.models.weights import Computes
from harness.runtime import caches
from harness.runtime.caches import AnyCache, StepInputs
from harness.runtime.layer_stack import LayerStack, StreamAndCache, advance
from harness.runtime.refined_table import PlainTable, RefinedTable
from harness_kernels.kv import format as kv

State = tuple[jax.Array, AnyCache | None]
Table = PlainTable | RefinedTable


class EmbedAndHead(Module):
    """All that lies outside the layers: the embeddings, the final norm and the head."""

    static = ("arch",)

    def __init__(
        self,
        arch: Architecture,
        tables: Mapping[str, Table],
        vectors: Mapping[str, jax.Array],
        signs: jax.Array | None = None,
    ) -> None:
        """`signs` are given if the blocks work on a rotated stream: see `rotation`."""
        self.arch = arch
        self.tables = dict(tables)
        self.vectors = dict(vectors)
        self.signs = signs

    def embed(self, tokens: jax.Array, backend: kernels.Backend = "xla") -> jax.Array:
        """Looks up the first layer's input for tokens. `backend` runs the Hadamard rotations."""
        rows = self.tables["embedding"].take(tokens.reshape(-1), backend)
        x = rows.reshape(*tokens.shape, -1) * self.arch.embedding_scale
        x = x if self.signs is None else rotation.rotate(x, self.signs, backend=backend)
        if self.arch.side_channels:
            x = self._with_side_channels(x.reshape(tokens.size, -1), tokens.reshape(-1), backend)
        return x.reshape(*tokens.shape, -1)

    def _with_side_channels(self, x: jax.Array, tokens: jax.Array, backend: kernels.Backend) -> jax.Array:
        """Appends the side channels to [tokens, hidden]. All but the per-layer inputs start as zeros."""
        arch = self.arch
        side = {name: jnp.zeros((len(x), part.stop - part.start)) for name, part in arch.side_channels.items()}
        if embedding := arch.per_layer_embedding:
            rows = self.tables[PER_LAYER_EMBEDDING].take(tokens, backend)
            side[PER_LAYER_INPUTS] = embedding.from_table(rows) + embedding.from_embedding(x, self.vectors)
        return jnp.concatenate([x, *side.values()], axis=1)

    def normed(self, x: jax.Array) -> jax.Array:
        """Turns the last layer's output into the head's input: undoes any rotation, and applies the final norm."""
        x = x[..., : self.arch.hidden]
        x = x if self.signs is None else rotation.rotate(x, self.signs, back=True)
        return self.arch.final_norm(x, self.vectors)

    def logits(self, x: jax.Array) -> jax.Array:
        """Maps the last layer's output [..., hidden] to logits [..., vocabulary]."""
        return self.head(self.normed(x))

    def first_logits(self, x: jax.Array, count: jax.Array) -> jax.Array:
        """Does `logits` for the first `count` rows of [rows, hidden], or a few more. The others' are zeros.

        XLA orders a sum by the shapes around it, so the rows are normalized one by one, as in a decoding step.
        """

        def of_first(rows: int, x: jax.Array) -> jax.Array:
            return jnp.pad(self.head(jax.lax.map(self.normed, x[:rows])), ((0, len(x) - rows), (0, 0)))

        sizes = [*(1 << power for power in range(1, (len(x) - 1).bit_length())), len(x)]
        return jax.lax.switch((count > np.array(sizes)).sum(), [functools.partial(of_first, n) for n in sizes], x)

    def head(self, normed: jax.Array) -> jax.Array:
        """Maps the result of `normed` to logits."""
        head = self.tables[head_among(self.tables)]
        logits = head(normed.reshape(1, -1, self.arch.hidden), jnp.zeros(1, jnp.int32))
        logits = logits.reshape(*normed.shape[:-1], -1) / self.arch.logit_divisor
        return cap * jnp.tanh(logits / cap) if (cap := self.arch.logit_cap) else logits


class Decoder(Module):
    """A whole model on its devices, for prefill and decoding.

    Packed layers run as a `LayerStack`. Float layers come as a sequence and are unrolled, because XLA would copy each
    layer's matrices out of a stack.
    """

    static = ("arch",)

    def __init__(
        self, ends: EmbedAndHead, layers: LayerStack | Sequence[Block], codec: kernels.Codec | None = None
    ) -> None:
        """With a codec, attention always reads a packed cache, even for a whole sequence."""
        self.arch = ends.arch
        self.codec = codec
        self.ends = ends
        self.layers = layers

    def __call__(
        self,
        tokens: jax.Array,
        cache: AnyCache | None = None,
        start: jax.Array | int = 0,
        length: jax.Array | None = None,
        rows: jax.Array | None = None,
    ) -> State:
        """Runs [batch, t] tokens that stand at positions `start...` of a sequence of `length` (default: to their end).

        If the decoder `shares_cache`, `rows` may name the sequences' rows in a cache that has more.

        Returns:
            The last layer's output [batch, t, hidden], and the cache with these tokens in it.
        """
        start = jnp.asarray(start)
        t = tokens.shape[1]
        length = start + t if length is None else length
        rotaries = self.arch.rotaries(start + jnp.arange(t), length)
        step = StepInputs(rotaries, start, length - start, self.codec)
        is_temporary = cache is None and self.codec is not None
        if cache is not None and self.shares_cache:
            rows = jnp.arange(len(tokens)) if rows is None else rows
            step = step._replace(slots=kernels.Slots(rows, jnp.full(len(tokens), start)))
        x = self._embed(tokens)
        state = self._run_layers((x, self.empty_cache(len(tokens), t) if is_temporary else cache), step)
        return (state[0], None) if is_temporary else state

    def step_apart(
        self, tokens: jax.Array, apart: list[AnyCache], positions: jax.Array, real: jax.Array
    ) -> tuple[jax.Array, list[AnyCache]]:
        """Appends a token to each of several sequences, which share the matmuls but have a cache each.

        Only the first `real` count. The others are padding, and their caches stay as they are.

        Returns:
            The logits [sequences, vocabulary], and the caches.
        """
        rotaries = self.arch.rotaries(positions, positions[:, None, None] + 1)
        x, apart = self._run_layers(
            (self._embed(tokens[None]), apart), StepInputs(rotaries, positions, real, self.codec)
        )
        # XLA orders a sum by the shapes around it. Taken one by one, a token gets the same bits in any batch.
        return self.ends.head(jax.lax.map(self.ends.normed, x[0])), apart

    def step_together(self, tokens: jax.Array, cache: AnyCache, slots: kernels.Slots) -> tuple[jax.Array, AnyCache]:
        """Does `step_apart` for a decoder that `shares_cache`: one attention call serves all the sequences."""
        rotaries = self.arch.rotaries(slots.starts, slots.starts[:, None, None] + 1)
        step = StepInputs(rotaries, slots.starts, jnp.int32(1), None, slots)
        x, cache = self._run_layers((self._embed(tokens[:, None]), cache), step)
        return self.ends.logits(x[:, 0]), cache

    def _embed(self, tokens: jax.Array) -> jax.Array:
        """Embeds tokens. Unlike XLA's, the C++ Hadamard rotation gives a token the same bits in calls of any shape."""
        return self.ends.embed(tokens, "cpu" if self.is_fused else "xla")

    def _run_layers(self, state: StreamAndCache, step: StepInputs) -> StreamAndCache:
        if isinstance(self.layers, LayerStack):
            state = self.layers(state, step)
        else:
            for block in self.layers:
                state = advance(block, state, step)
        return state[0][..., : self.arch.hidden], state[1]

    def with_codec(self, codec: kernels.Codec | None) -> "Decoder":
        """Returns a decoder with the same weights and another KV cache codec. None gives the 16-bit cache."""
        if codec and (mesh := self.mesh):
            keys = next(matrix for matrix in self.arch.matrices.values() if matrix.computes is Computes.KEYS)
            cut = partition(self.arch, mesh.size).cuts[keys.name]
            head_dim = self.arch.head_dim
            heads = np.add.outer(cut.firsts, np.arange(0, cut.share, head_dim)).ravel() // head_dim
            codec = codec.by_head(lambda array: np.take(array, heads, kv.HEAD_AXIS, mode="clip"), np.asarray)
            where = jax.tree.map(functools.partial(placement, mesh), by_packed_head(codec))
            return Decoder(self.ends, self.layers, jax.device_put(codec, where))
        return Decoder(self.ends, self.layers, jax.device_put(codec))

    @property
    def is_fused(self) -> bool:
        return isinstance(self.layers, LayerStack) and self.layers.is_fused

    @property
    def shares_cache(self) -> bool:
        """Whether sequences of different lengths can be rows of one cache. They can in a GPU's 16-bit cache."""
        return self.codec is None and kernels.uses_pallas()

    @property
    def mesh(self) -> Mesh | None:
        """The mesh over which the layers are sharded, or None on one device."""
        return self.layers.mesh if isinstance(self.layers, LayerStack) else None

    def empty_cache(self, batch: int, capacity: int, dtype: jax.typing.DTypeLike = jnp.bfloat16) -> AnyCache:
        """Allocates a KV cache, with any recurrent state.

        On a mesh, each device makes only its own heads' part. `dtype` is as for `kernels.empty_cache`.
        """
        if self.codec:
            return kv.empty(self.codec, batch, capacity, placement(self.mesh, BY_PACKED_HEAD))
        return caches.empty(self.arch, batch, capacity, dtype, self.mesh)
