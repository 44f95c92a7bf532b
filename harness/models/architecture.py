"""A model's shapes and constants, and the layers that its family declares from them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness.models.rope import Rope, Rotary
from harness.models.routing import Routing
from harness.models.states import KvState, RecurrentState, State
from harness.models.sublayers import Attention, Layer, Norm, PerLayerEmbedding, ScaledMoe
from harness.models.sublayers.per_layer_input import PER_LAYER_EMBEDDING, PER_LAYER_INPUTS
from harness.models.weights import Matrix, Role, Vector
from harness_kernels import Format

UNLIMITED = 2**30  # The window of a layer that sees everything.

Rotaries = tuple[Rotary, ...]  # One for each of `Architecture.ropes`.


def head_among(tables: Container[str]) -> str:
    """Returns which of a model's stored tables gives the logits."""
    return "head" if "head" in tables else "embedding"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that `config.json` says of a model. `families.from_config` makes one.

    Layers may have different matrices. Arrays over [layers, matrices] have a column for each matrix that any layer has,
    in the order of `matrices`, and `present` says which entries are real.
    """

    family: str  # Its `model_type`.
    declare_layer: Callable[["Architecture", int], Layer]  # The family's, which takes a layer's number.
    layers: int
    hidden: int
    heads: int  # These three are the config's. A layer's own declaration may differ.
    kv_heads: int
    head_dim: int
    mlp: int  # The inner size of an MLP, or of each expert.
    vocabulary: int
    tied: bool
    norm_epsilon: float
    attention_scale: float
    original_itemsize: int  # Bytes per parameter in the checkpoint, as its config declares.

    windows: tuple[int, ...]  # How far back each layer attends.
    rope: Rope  # It sets the context, and every layer has it unless `rope_numbers` says otherwise.
    other_ropes: tuple[Rope | None, ...] = ()  # None is no position embedding.
    rope_numbers: tuple[int, ...] = ()  # For each layer, its place in `ropes`.
    rope_head_dims: tuple[int, ...] = ()  # For each of `ropes`, the size of the heads that get it, if not `head_dim`.

    experts: int = 0  # In each MoE layer.
    active_experts: int = 0
    routing: Routing
    shared_mlp: int = 0  # The inner size of an MLP that every token passes, beside its experts.
    dense_layers: tuple[int, ...] = ()  # In a model with experts, the layers that have a plain MLP,
    dense_mlp: int = 0  # and its inner size.

    per_layer_embedding: PerLayerEmbedding | None = None
    kv_reusing_layers: int = 0  # So many of the last layers attend to the keys and values of earlier ones.

    activation: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    norm_offset: float = 0.0  # Added to every norm's weights.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None  # Logits are then `cap * tanh(logits / cap)`.
    settings: Any = None  # Whatever else the family's `declare_layer` needs. It must be hashable.

    shards: int = 1  # The devices over which its packed form is laid out. The spec sets this, not the config.

    def norm(self, name: str, tensor: str | None, size: int | None = None) -> Norm:
        """Declares a norm with this model's constants. By default it is one of the residual stream."""
        return Norm(name, tensor, size or self.hidden, self.norm_epsilon, self.norm_offset)

    @property
    def final_norm(self) -> Norm:
        return self.norm("norm", "model.norm.weight")

    @functools.cached_property
    def declarations(self) -> tuple[Layer, ...]:
        """Each layer's declaration. Equal ones are one object, which makes them quick to compare."""
        distinct: dict[Layer, Layer] = {}
        layers = (self.declare_layer(self, number) for number in range(self.layers))
        return tuple(distinct.setdefault(layer, layer) for layer in layers)

    @functools.cached_property
    def layer_kinds(self) -> tuple[Layer, ...]:
        """The distinct declarations, those with experts first."""
        return tuple(sorted(dict.fromkeys(self.declarations), key=lambda layer: not layer.moe))

    @functools.cached_property
    def matrices(self) -> Mapping[str, Matrix]:
        """Every matrix that some layer has, by name."""
        matrices: dict[str, Matrix] = {}
        for matrix in (matrix for layer in self.layer_kinds for matrix in layer.matrices.values()):
            if matrices.setdefault(matrix.name, matrix) != matrix:
                raise ValueError(f"{self.family} declares different matrices named {matrix.name!r}; give one a prefix")
        return matrices

    @functools.cached_property
    def shapes(self) -> Mapping[str, tuple[int, int, int]]:
        """The count, rows and columns of each of `matrices`."""
        return {name: matrix.shape for name, matrix in self.matrices.items()}

    @functools.cached_property
    def vectors(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of every unquantized weight that some layer has, by name."""
        return {name: shape for layer in self.layer_kinds for name, shape in layer.vectors.items()}

    @property
    def sharded_vectors(self) -> list[Vector]:
        """The unquantized weights that tensor parallelism divides, such as biases."""
        vectors = (vector for layer in self.layer_kinds for vector in layer.declared_vectors.values())
        return [vector for vector in dict.fromkeys(vectors) if vector.sharded_with]

    @functools.cached_property
    def present(self) -> np.ndarray:
        """[layers, matrices]: whether each layer has each matrix."""
        return np.array([[name in layer.matrices for name in self.matrices] for layer in self.declarations])

    @functools.cached_property
    def occurrences(self) -> Mapping[str, int]:
        """How many layers have each matrix."""
        return dict(zip(self.matrices, self.present.sum(0).tolist(), strict=True))

    def columns_where(self, holds: Callable[[Matrix], object]) -> np.ndarray:
        """Returns a mask over `matrices`."""
        return np.array([bool(holds(matrix)) for matrix in self.matrices.values()])

    def role_columns(self, role: Role | str) -> np.ndarray:
        """Returns the mask over `matrices` of those that have a role."""
        return self.columns_where(lambda matrix: matrix.role == role)

    def with_role(self, role: Role | str) -> list[Matrix]:
        """Returns the matrices that get one of a recipe's lists of operators, any experts' first."""
        return sorted((m for m in self.matrices.values() if m.role == role), key=lambda matrix: not matrix.experts)

    @property
    def routed(self) -> list[Matrix]:
        """The experts' matrices."""
        return [matrix for matrix in self.matrices.values() if matrix.experts]

    @property
    def moe_layers(self) -> list[int]:
        """The numbers of the layers that have experts."""
        return [number for number, layer in enumerate(self.declarations) if layer.moe]

    @functools.cached_property
    def slots(self) -> tuple[tuple[str, int], ...]:
        """Each matrix with each of its experts: what can have a format of its own in a layer."""
        return tuple((name, expert) for name, matrix in self.matrices.items() for expert in range(matrix.count))

    @functools.cached_property
    def tables(self) -> Mapping[str, int]:
        """The columns of each matrix with a row for each token: the embedding, any untied head, any per-layer one."""
        per_layer = {PER_LAYER_EMBEDDING: self.per_layer_embedding.width} if self.per_layer_embedding else {}
        return dict.fromkeys(("embedding", self.head_table), self.hidden) | per_layer

    @property
    def head_table(self) -> str:
        """The one of `tables` that gives the logits."""
        return "embedding" if self.tied else "head"

    @functools.cached_property
    def end_vectors(self) -> Mapping[str, Vector]:
        """The unquantized weights outside the layers, such as the final norm, by the names of their tensors."""
        per_layer = self.per_layer_embedding.vectors if self.per_layer_embedding else {}
        return {str(self.final_norm.tensor): self.final_norm.vector, **per_layer}

    @functools.cached_property
    def side_channels(self) -> Mapping[str, slice]:
        """What passes from layer to layer after the residual stream's `hidden` columns, with the columns of each."""
        sublayers = [sublayer for layer in self.layer_kinds for sublayer in layer.sublayers]
        widths = {name: width for sublayer in sublayers for name, width in sublayer.op.side_channels.items()}
        if widths and not all(sublayer.is_normed_after for sublayer in sublayers):
            # Otherwise streaming and error correction take a layer's output for a plain sum.
            raise ValueError(f"{self.family} has side channels, and so needs a norm after every op")
        edges = itertools.pairwise(itertools.accumulate(widths.values(), initial=self.hidden))
        return dict(zip(widths, itertools.starmap(slice, edges), strict=True))

    @property
    def stream_width(self) -> int:
        """The numbers that each token takes from one layer to the next."""
        return max((columns.stop for columns in self.side_channels.values()), default=self.hidden)

    def columns_used_by(self, layer: int) -> np.ndarray:
        """Returns a mask over `stream_width`, without the columns that hold only other layers' per-layer inputs."""
        used = np.ones(self.stream_width, bool)
        if embedding := self.per_layer_embedding:
            used[self.side_channels[PER_LAYER_INPUTS]] = np.arange(embedding.width) // embedding.size == layer
        return used

    @property
    def can_rotate_stream(self) -> bool:
        """Whether a rotation of the residual stream folds into the weights, as in QuaRot.

        A norm after an op scales the stream's channels one by one, and no matrix follows that could absorb it. The
        values within each head are rotated too, which must commute with all that attention does to them.
        """
        sublayers = [sublayer for layer in self.layer_kinds for sublayer in layer.sublayers]
        mixers = [layer.attention for layer in self.layer_kinds]
        return (
            not self.norm_offset
            and not any(sublayer.is_normed_after or isinstance(sublayer.op, ScaledMoe) for sublayer in sublayers)
            and all(
                isinstance(op, Attention) and op.can_rotate_values and op.head_dim == self.head_dim for op in mixers
            )
        )

    # What layers keep of earlier tokens.

    @functools.cached_property
    def states(self) -> Mapping[State, tuple[int, ...]]:
        """The numbers of the layers that keep each kind of state. Each kind has a cache of its own."""
        states = {number: self.declarations[number].attention.state for number in self.state_owners}
        return {kind: tuple(n for n, state in states.items() if state == kind) for kind in states.values()}

    @functools.cached_property
    def state_owners(self) -> tuple[int, ...]:
        """For each layer, the number of the layer whose state it uses: its own, unless it reuses an earlier one's."""
        owners = []
        last_writers: dict[tuple[str, ...], int] = {}
        for number, mixer in enumerate(layer.attention for layer in self.declarations):
            if not mixer.reuses_state:
                last_writers[tuple(mixer.side_channels)] = number
            owners.append(last_writers[tuple(mixer.side_channels)])
        return tuple(owners)

    @property
    def has_plain_cache(self) -> bool:
        """Whether every layer keeps keys and values of the config's size."""
        return self.states == {KvState(self.kv_heads, self.head_dim): tuple(range(self.layers))}

    @property
    def why_cache_is_not_packed(self) -> str | None:
        """Says what keeps the KV cache at 16 bits, as the end of a sentence; or None if it can be packed."""
        if self.recurrent_values:
            return "some of its layers keep a recurrent state in place of keys and values"
        if any(isinstance(state, KvState) and not state.has_values for state in self.states):
            return "it caches a compressed latent vector in place of keys and values"
        if self.kv_reusing_layers:
            return "some of its layers reuse the keys and values of others"
        if not self.has_plain_cache:
            return "its layers differ in their KV heads"
        if any(isinstance(layer.attention, Attention) and layer.attention.has_sinks for layer in self.layer_kinds):
            return "its attention has learned sinks"
        return None

    @functools.cached_property
    def cached_values_per_token(self) -> int:
        """The numbers that all layers keep for each token of the context."""
        states = self.states.items()
        return sum(len(layers) * state.values_per_token for state, layers in states if isinstance(state, KvState))

    @functools.cached_property
    def attended_values_per_token(self) -> int:
        """The numbers that all layers read for each token of the context. Several may read the same."""
        states = (layer.attention.state for layer in self.declarations)
        return sum(state.values_per_token for state in states if isinstance(state, KvState))

    @functools.cached_property
    def recurrent_values(self) -> int:
        """The numbers that all layers keep for a sequence, whatever its length."""
        recurrent = ((state, layers) for state, layers in self.states.items() if isinstance(state, RecurrentState))
        return sum(len(layers) * state.values_per_sequence for state, layers in recurrent)

    # Positions.

    @property
    def ropes(self) -> tuple[Rope | None, ...]:
        return self.rope, *self.other_ropes

    @functools.cached_property
    def rope_switch(self) -> int | None:
        """The length past which LongRoPE changes its frequencies. All that is cached must then be computed again."""
        switching = [rope for rope in self.ropes if rope and rope.short_factor != rope.long_factor]
        return next((rope.original_max_position_embeddings for rope in switching if rope.rope_type == "longrope"), None)

    def rotaries(self, positions: jax.Array, length: jax.Array | int) -> Rotaries:
        """Returns the cosines and sines of each of `ropes`, for positions in a sequence of `length` so far."""
        shape = len(positions), 1, self.head_dim // 2
        return tuple(
            rope.rotary(head_dim, positions, length) if rope else Rotary(jnp.ones(shape), jnp.zeros(shape))
            for rope, head_dim in zip(self.ropes, self.rope_head_dims or [self.head_dim] * len(self.ropes), strict=True)
        )

    def rotary_of(self, declaration: Layer, number: jax.Array, rotaries: Rotaries) -> Rotary:
        """Picks the cosines and sines of a layer, which has that declaration."""
        numbers = self.rope_numbers or (0,) * self.layers
        possible = sorted(
            {rope for rope, layer in zip(numbers, self.declarations, strict=True) if layer == declaration}
        )
        if len(possible) == 1:
            return rotaries[possible[0]]
        choice = jnp.asarray(np.searchsorted(possible, numbers), jnp.int32)[number]
        return jax.tree.map(lambda *parts: jax.lax.select_n(choice, *parts), *(rotaries[rope] for rope in possible))

    @property
    def key_frequencies(self) -> np.ndarray:
        """The RoPE that a packed cache undoes, for channels that are half a head apart. It leaves a partial one be."""
        frequencies = self.rope.usual_frequencies(self.head_dim)
        return frequencies if len(frequencies) == self.head_dim // 2 else np.zeros(self.head_dim // 2, np.float32)

    # Sizes.

    @functools.cached_property
    def weight_counts(self) -> Mapping[str, int]:
        """The weights of each matrix, over all layers and experts."""
        return {name: self.occurrences[name] * math.prod(shape) for name, shape in self.shapes.items()}

    @property
    def matrix_count(self) -> int:
        """How many matrices are quantized, counting each expert's."""
        return sum(self.occurrences[name] * matrix.count for name, matrix in self.matrices.items())

    @property
    def block_weights(self) -> int:
        """The weights of all blocks' matrices: what bits per weight divides by."""
        return sum(self.weight_counts.values())

    @property
    def largest_block_weights(self) -> int:
        return max(layer.weight_count for layer in self.layer_kinds)

    @functools.cached_property
    def vector_parameters(self) -> int:
        in_layers = sum(math.prod(shape) for layer in self.declarations for shape in layer.vectors.values())
        return in_layers + self.end_vector_parameters

    @property
    def end_vector_parameters(self) -> int:
        return sum(math.prod(vector.shape) for vector in self.end_vectors.values())

    @property
    def table_weights(self) -> int:
        return self.vocabulary * sum(self.tables.values())

    @property
    def per_layer_table_weights(self) -> int:
        """Those of `table_weights` that are in a per-layer embedding, which is never widened to float32."""
        return self.vocabulary * self.tables.get(PER_LAYER_EMBEDDING, 0)

    @property
    def refinable_tables(self) -> list[str]:
        """Those of `tables` whose salient rows can have a residual: the embedding and the head."""
        return [name for name in self.tables if name != PER_LAYER_EMBEDDING]

    def table_formats(self, format: Format | None) -> dict[str, Format | None]:
        """Returns the tables that a packed model stores, each with its format, or None for 16-bit floats.

        No row can be looked up in a format that mixes rows. Only the head then has it, even if the model ties that.
        """
        if format and not format.rows_apart:
            return {**dict.fromkeys(self.tables), "head": format}
        return dict.fromkeys(self.tables, format)

    def table_columns(self, name: str) -> int:
        """Returns the columns of one of `table_formats`."""
        return self.tables.get(name, self.hidden)

    def table_bytes(self, format: Format | None, salient_rows: int = 0) -> dict[str, int]:
        """Returns the stored size of each of `table_formats`."""
        sizes = {}
        for name, stored in self.table_formats(format).items():
            shape = self.vocabulary, self.table_columns(name)
            sizes[name] = stored.nbytes(*shape) if stored else 2 * math.prod(shape)
            if stored and salient_rows and name in self.refinable_tables:
                sizes[name] += stored.nbytes(salient_rows, self.hidden) + 4 * salient_rows  # With their tokens.
        return sizes

    @property
    def parameters(self) -> int:
        return self.block_weights + self.vector_parameters + self.table_weights

    def bits_per_weight(self, block_bytes: int) -> float:
        return 8 * block_bytes / self.block_weights

    @property
    def active_weights(self) -> float:
        """Those of the blocks' weights that one token reads."""
        return sum(count * self.active_share(name) for name, count in self.weight_counts.items())

    def expert_share(self, batch: int = 1) -> float:
        """Returns the part of a layer's experts that a step of `batch` tokens reads; 1 for a dense model."""
        return min(batch * (self.active_experts / self.experts), 1.0) if self.experts else 1.0

    def active_share(self, matrix: str, batch: int = 1) -> float:
        """Returns the part of a matrix that a step of `batch` tokens reads."""
        return self.expert_share(batch) if self.matrices[matrix].experts else 1.0
