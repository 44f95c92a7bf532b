"""Runs all layers of a decoder as one CPU kernel, which interprets a list of `instructions` for each layer.

Its reference is the same model built from `matmul` and `attention`.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from harness_kernels import instructions, native
from harness_kernels.attend.cache import Cache
from harness_kernels.backends import default_backend
from harness_kernels.formats import Format, Packed
from harness_kernels.instructions import Instruction
from harness_kernels.kv import cpu as kv
from harness_kernels.kv.format import Codec, PackedCache
from harness_kernels.product import cpu, variants

AnyCache = Cache | PackedCache

_NONE = -1  # In place of a vector that an instruction does without.
# In the order of `Operation` in layers.h.
_OPERATIONS = (
    instructions.Norm,
    instructions.Add,
    instructions.Clear,
    instructions.Rope,
    instructions.Matmul,
    instructions.Attend,
    instructions.Activate,
    instructions.FeedForward,
)
_OPERANDS = 11


class Matrix(NamedTuple):
    """One matrix of every layer. An expert lies at `place` in `stacks[stack]`; `stack` is -1 if it is pruned."""

    stacks: Sequence[Packed]
    stack: jax.Array  # int32 [layers, experts]
    place: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """What the layers compute. The three tuples of numbers have an entry for each layer."""

    heads: int
    kv_heads: int
    head_dim: int | None = None  # None if RoPE rotates whole heads, whose size then follows from its angles.
    programs: tuple[tuple[Instruction, ...], ...]
    program_numbers: tuple[int, ...]
    windows: tuple[int, ...]
    rope_numbers: tuple[int, ...]


class _Assembler:
    """Encodes programs as the numbers that layers_call.cc reads. Names are numbered in the order of their first use."""

    def __init__(self, programs: Sequence[Sequence[Instruction]]) -> None:
        self.buffers = {instructions.STREAM: 0}
        self.matrices: dict[str, int] = {}
        self.vectors: dict[str, int] = {}
        self.active_experts: dict[str, int] = {}  # By matrix: how many of its experts a token uses.
        self.code: list[list[int]] = []
        self.constants: list[tuple[float, float]] = []
        self.ends: list[int] = []
        self.scales_by_position = False
        for program in programs:
            for instruction in program:
                self._add(instruction)
            self.ends.append(len(self.code))

    def _buffer(self, name: str) -> int:
        return self.buffers.setdefault(name, len(self.buffers))

    def _vector(self, name: str | None) -> int:
        return _NONE if name is None else self.vectors.setdefault(name, len(self.vectors))

    def _routing(self, routing: instructions.Routing | None) -> tuple[int, ...]:
        """Returns a feed-forward's operands that say how it picks experts."""
        if routing is None:
            return _NONE, 1, True, _NONE, False, _NONE, 1, 1
        router, bias, selection_bias = map(self._vector, (routing.router, routing.bias, routing.selection_bias))
        choice = (router, routing.active, routing.normalize)
        return *choice, bias, routing.sigmoid, selection_bias, routing.groups, routing.active_groups

    def _add(self, instruction: Instruction, active_experts: int = 1) -> None:
        def emit(*operands: int, constants: tuple[float, float] = (0, 0)) -> None:
            numbers = [self._buffer(instruction.target), *operands]
            self.code.append([_OPERATIONS.index(type(instruction)), *numbers, *[0] * (_OPERANDS - len(numbers))])
            self.constants.append(constants)

        match instruction:
            case instructions.Norm(source, _, vector, epsilon, offset):
                emit(self._buffer(source), self._vector(vector), constants=(epsilon, offset))
            case instructions.Add(source, _, scale):
                emit(self._buffer(source), constants=(scale, 0))
            case instructions.Clear():
                emit()
            case instructions.Rope(target, scale, by_position):
                self.scales_by_position |= by_position
                emit(self._buffer(target), by_position, constants=(scale, 0))
            case instructions.Matmul(source, _, matrix, bias):
                self.active_experts[matrix] = active_experts
                emit(self._buffer(source), self.matrices.setdefault(matrix, len(self.matrices)), self._vector(bias))
            case instructions.Attend(queries, keys, values, _, sinks):
                emit(self._buffer(queries), self._buffer(keys), self._buffer(values), self._vector(sinks))
            case instructions.Activate(_, factors, function, limit, alpha):
                emit(self._buffer(factors), instructions.ACTIVATIONS.index(function), constants=(limit, alpha))
            case instructions.FeedForward(source, _, scale, body, routing):
                gate_scale = routing.scale if routing else 1
                emit(self._buffer(source), len(body), *self._routing(routing), constants=(scale * gate_scale, 0))
                for step in body:
                    self._add(step, routing.active if routing else 1)


def can_run(formats: Iterable[Format]) -> bool:
    """Says whether the kernel runs matrices of these formats here. Outliers and low-rank terms are XLA's work."""
    return default_backend() == "cpu" and all(f.has_kernels and not (f.outliers or f.rank) for f in formats)


def run(
    x: jax.Array,
    rotaries: Sequence[tuple[jax.Array, jax.Array]],
    cache: AnyCache | list[AnyCache] | None,
    start: jax.Array,
    length: jax.Array,
    matrices: Mapping[str, Matrix],
    vectors: Mapping[str, jax.Array],
    model: Model,
    codec: Codec | None = None,
    *,
    query_scales: jax.Array | None = None,
    lanes: int = 16,
) -> tuple[jax.Array, AnyCache | list[AnyCache] | None]:
    """Returns the last layer's output, and the cache with these tokens in it.

    Args:
        x: float32 [batch, t, hidden].
        rotaries: for each RoPE, its cosines and sines, each with `t * pairs` values. They rotate a head's first
            `2 * pairs` channels, each with the one `pairs` away.
        cache: as for `cached_attention` or `packed_attention`; None for whole sequences. Or, for a batch of one, a
            list of like caches with one for each token: the tokens then belong to different sequences.
        start: the position of the first token in the cache; with a list, that of each token in its own.
        length: how many of the `t` tokens are not padding. The others cost nothing, and come back unchanged.
        matrices: those that the programs name.
        vectors: those that the programs name, as float32 with a leading layer axis.
        model: the programs, and which layer runs which.
        codec: that of a packed cache.
        query_scales: `t` values, one for each position, if a `Rope` is `by_position`.
        lanes: as for `matmul`.

    Raises:
        ValueError: if the programs do not use exactly the weights that are given, so that none is ever ignored.
    """
    batch, t, _ = x.shape
    assembled = _Assembler(model.programs)
    if odd := sorted((assembled.matrices.keys() ^ matrices.keys()) | (assembled.vectors.keys() ^ vectors.keys())):
        raise ValueError(f"the instructions and the weights disagree about {', '.join(odd)}")
    if assembled.scales_by_position != (query_scales is not None):
        raise ValueError("`query_scales` must be given if a `Rope` is `by_position`, and only then")

    tables = [table for name in assembled.matrices for table in (matrices[name].stack, matrices[name].place)]
    stack_arrays: list[jax.Array] = []
    stack_numbers: list[int] = []
    for name in assembled.matrices:
        active = assembled.active_experts[name]
        experts = matrices[name].stack.shape[1]
        usual_rows = max(-(-batch * t * active // experts), min(batch * t, 2))  # Those that share one matrix.
        for stack in matrices[name].stacks:
            tuned = functools.partial(variants.bound, stack, "cpu", active)
            configs = (cpu.configured(1, rows, stack, tuned(rows), lanes) for rows in (1, usual_rows))
            arrays, numbers = cpu.describe(stack, *configs)
            stack_arrays += arrays
            stack_numbers += numbers

    caches = cache if isinstance(cache, list) else [cache] if cache else []
    written = [array for each in caches for array in _written(each)] or [jnp.zeros(0), jnp.zeros(0)]
    coders: list[jax.Array] = []
    cache_format = np.zeros(0, np.int64)
    if caches and isinstance(caches[0], PackedCache):
        if codec is None:
            raise ValueError("a packed cache needs its codec")
        coders, cache_format = kv.describe(codec, caches[0])

    cos, sin = (jnp.stack(parts).reshape(len(rotaries), t, -1) for parts in zip(*rotaries, strict=True))
    operands = [
        *written[:2],
        x,
        cos,
        sin,
        jnp.zeros(0, jnp.float32) if query_scales is None else jnp.asarray(query_scales, jnp.float32).reshape(t),
        jnp.asarray(start, jnp.int32),
        jnp.asarray(length, jnp.int32),
        np.array([model.program_numbers, model.windows, model.rope_numbers], np.int32),
        *(vectors[name] for name in assembled.vectors),
        *tables,
        *stack_arrays,
    ]
    aliases = {0: 0, 1: 1} | {len(operands) + i: 3 + i for i in range(len(written) - 2)}
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (*written[:2], x, *written[2:])]
    first, second, y, *further = native.kernel("harness_layers", results, aliases=aliases if caches else None)(
        *operands,
        *written[2:],
        *coders,
        code=np.array(assembled.code, np.int64).reshape(-1),
        constants=np.array(assembled.constants, np.float32).reshape(-1),
        ends=np.array(assembled.ends, np.int64),
        counts=np.array([len(matrices[name].stacks) for name in assembled.matrices], np.int64),
        numbers=np.array(stack_numbers, np.int64),
        format=cache_format,
        vectors=np.int32(len(assembled.vectors)),
        heads=np.int32(model.heads),
        kv_heads=np.int32(model.kv_heads),
        head_dim=np.int32(model.head_dim or 2 * cos.shape[-1]),
        lanes=np.int64(lanes),
    )
    written = [first, second, *further]
    filled = [_holding(each, *written[2 * i : 2 * i + 2]) for i, each in enumerate(caches)]
    return y, filled if isinstance(cache, list) else filled[0] if caches else None


def _written(cache: AnyCache) -> tuple[jax.Array, jax.Array]:
    """Returns the two arrays of a cache that the kernel updates."""
    if isinstance(cache, PackedCache):
        return cache.words, cache.exact
    if cache.values is None:
        raise ValueError("the fused layers need a cache with values; use `cached_attention` for one without")
    return cache.keys, cache.values


def _holding(cache: AnyCache, first: jax.Array, second: jax.Array) -> AnyCache:
    """Returns the cache with those two arrays replaced."""
    if isinstance(cache, PackedCache):
        return dataclasses.replace(cache, words=first, exact=second)
    return Cache(first, second)
