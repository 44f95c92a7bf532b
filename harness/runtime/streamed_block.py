"""A block for streaming. An MoE's experts stay on the host as they are stored, and reach a device one at a time."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.models.architecture import Architecture
from harness.models.block import Block
from harness.models.linear import Dense, Linear
from harness.models.sublayers import FeedForward, Moe
from harness.models.weights import Matrix
from harness.runtime.device_map import map_devices
from harness.runtime.prefill import CHUNK_ROWS

OUTPUT = "output"  # Among taps, the layer's own output.

Reader = Callable[[int], Any]  # Gives an expert's matrix [rows, columns]. A dense matrix is expert 0.
Watch = Callable[[int, np.ndarray, np.ndarray], None]  # Sees an expert, its tokens' gates, and its outputs times those.
Routes = list[tuple[np.ndarray, np.ndarray]]  # For each expert, the numbers of its tokens and their gates.


def chunks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields the arrays' rows in equal chunks, the last padded with zeros. There is always at least one."""
    for start in range(0, max(len(arrays[0]), 1), CHUNK_ROWS):
        parts = [array[start : start + CHUNK_ROWS] for array in arrays]
        lacking = CHUNK_ROWS - len(parts[0])
        yield tuple(np.pad(part, [(0, lacking)] + [(0, 0)] * (part.ndim - 1)) if lacking else part for part in parts)


def chunks_at(rows: np.ndarray, x: np.ndarray) -> Iterator[np.ndarray]:
    """Yields `x[rows]` as `chunks` would. Gathering one chunk at a time keeps it in the CPU's cache."""
    for start in range(0, max(len(rows), 1), CHUNK_ROWS):
        yield from next(chunks(x[rows[start : start + CHUNK_ROWS]]))


def by_route(routes: Routes, activations: np.ndarray) -> list[np.ndarray]:
    """Splits an array that has each expert's tokens in turn into a view for each expert."""
    return np.split(activations, np.cumsum([len(tokens) for tokens, _ in routes[:-1]], dtype=int))


@jax.jit
def _as_float32(matrix: jax.Array) -> jax.Array:
    return matrix.astype(jnp.float32)[None]


def exact(matrix: Any) -> Dense:
    """Binds a matrix as float32, so that original and dequantized layers share their compiled programs."""
    return Dense(_as_float32(matrix))


@jax.jit
def gated_outputs(expert: Block, x: jax.Array, gates: jax.Array) -> jax.Array:
    """Computes what one `StreamedBlock.expert` adds to its MoE's output for its tokens."""
    assert expert.declaration.moe
    return expert.declaration.moe.expert(x, expert.project, expert.vectors) * gates[:, None]


@jax.jit
def expert_activations(expert: Block, x: jax.Array) -> jax.Array:
    """Computes the first part of `gated_outputs`: the input of the expert's writer."""
    assert expert.declaration.moe
    return expert.declaration.moe.activations(x, expert.project, expert.vectors)


@jax.jit
def _gated_writer_outputs(expert: Block, activations: jax.Array, gates: jax.Array) -> jax.Array:
    assert expert.declaration.moe
    return expert.project([expert.declaration.moe.writer], activations)[0] * gates[:, None]


_route = jax.jit(Block.route)


@functools.partial(jax.jit, static_argnames="wanted")
def _finish(block: Block, paused: jax.Array, output: jax.Array, wanted: tuple[str, ...]) -> dict[str, jax.Array]:
    seen: dict[str, jax.Array] = {}
    seen[OUTPUT] = block.after_feed_forward(paused, output, seen.setdefault)
    return {name: seen[name] for name in wanted if name in seen}


class StreamedBlock:
    """One layer of a streamed model.

    `block` is on the default device. It lacks an MoE's experts, and can then run only what comes before and after.
    """

    def __init__(
        self,
        arch: Architecture,
        number: int,
        matrices: Mapping[str, Reader],
        vectors: Mapping[str, Any],
        bind: Callable[[Any], Linear] = exact,
    ) -> None:
        self.arch = arch
        self.declaration = arch.declarations[number]
        self.matrices = dict(matrices)
        self.codec: kernels.Codec | None = None  # If set, `stream` has attention read a packed cache.
        self.lone_windows = 0  # In so many of the last windows that are traced, each token is a sequence of its own.
        self._bind = bind
        self.block = Block.of(arch, number, self._resident(self.declaration.matrices), vectors)

    def _resident(self, names: Iterable[str]) -> dict[str, Linear]:
        """Puts on the device those of some matrices that are not routed."""
        declared = self.declaration.matrices
        return {name: self._bind(self.matrices[name](0)) for name in names if not declared[name].experts}

    def expert(self, op: FeedForward, number: int, matrices: Iterable[Matrix] | None = None) -> Block:
        """Returns a block in which this expert is number 0, with all or some of its matrices. An MLP has just one."""
        if not isinstance(op, Moe):
            return self.block
        bound = {matrix.name: self._bind(self.matrices[matrix.name](number)) for matrix in matrices or op.matrices}
        vectors = {vector.name: self.block.vectors[vector.name] for vector in op.vectors}
        vectors |= {m.bias.name: self.block.vectors[m.bias.name][number, None] for m in op.matrices if m.bias}
        return Block(self.arch, self.declaration, self.block.number, bound, vectors)

    def whole(self) -> Block:
        """Returns the block with all its experts on the device, in float32."""
        return self.block.replaced(
            {
                name: Dense(jnp.concatenate([_as_float32(self.matrices[name](e)) for e in range(matrix.experts)]))
                for name, matrix in self.declaration.matrices.items()
                if matrix.experts
            }
        )

    def replaced(self, matrices: Mapping[str, Reader] = {}, vectors: Mapping[str, jax.Array] = {}) -> "StreamedBlock":
        """Returns a copy in which some weights are replaced."""
        changed = copy.copy(self)
        changed.matrices = {**self.matrices, **matrices}
        changed.block = self.block.replaced(changed._resident(matrices), vectors)
        return changed

    @contextlib.contextmanager
    def unloaded(self) -> Iterator[None]:
        """Takes the matrices off the device for a while, and then reads them again."""
        names = list(self.block.matrices)
        self.block = Block(self.arch, self.declaration, self.block.number, {}, self.block.vectors)
        yield
        self.block = self.block.replaced(self._resident(names))

    def with_codec(self, codec: kernels.Codec | None) -> "StreamedBlock":
        """Returns a copy that attends through a packed cache. `codec` is for this layer alone."""
        changed = copy.copy(self)
        changed.codec = codec
        return changed

    def with_lone_windows(self, count: int) -> "StreamedBlock":
        changed = copy.copy(self)
        changed.lone_windows = count
        return changed

    def route(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Does `Block.route` for any number of tokens."""
        parts = [jax.device_get(_route(self.block, part)) for (part,) in chunks(x)]
        chosen, gates = (np.concatenate(arrays)[: len(x)] for arrays in zip(*parts, strict=True))
        return chosen, gates

    def routes(self, op: FeedForward, x: np.ndarray) -> Routes:
        """Returns the tokens that each of an op's experts gets, and their gates. An MLP's only expert gets all."""
        if not isinstance(op, Moe):
            return [(np.arange(len(x)), np.ones(len(x), np.float32))]
        chosen, gates = self.route(x)
        places = (np.nonzero(chosen == expert) for expert in range(op.experts))
        return [(place[0], gates[place]) for place in places]

    def finish(
        self, paused: np.ndarray, output: np.ndarray, wanted: Iterable[str] = (OUTPUT,)
    ) -> dict[str, np.ndarray]:
        """Does `Block.after_feed_forward` for any number of tokens. Returns those of the `wanted` taps that it has."""
        if self.declaration.ends_in_sum:
            return {OUTPUT: paused + self.declaration.feed_forward.scale * output}
        parts = [jax.device_get(_finish(self.block, *part, tuple(wanted))) for part in chunks(paused, output)]
        return {name: np.concatenate([part[name] for part in parts])[: len(paused)] for name in parts[0]}

    def moe_activations(self, x: np.ndarray) -> np.ndarray:
        """Computes the inputs of the MoE's writers, [tokens * active experts, inner], in the order of `by_route`."""
        moe = self.declaration.moe
        assert moe
        routes = self.routes(moe, x)
        activations = np.empty((sum(len(tokens) for tokens, _ in routes), moe.inner), np.float32)
        views = by_route(routes, activations)

        def fill(number: int) -> None:
            expert = self.expert(moe, number, moe.readers)
            for i, rows in enumerate(chunks_at(routes[number][0], x)):
                place = views[number][i * CHUNK_ROWS : (i + 1) * CHUNK_ROWS]
                place[:] = np.asarray(expert_activations(expert, rows))[: len(place)]

        list(map_devices(fill, _reached(routes)))
        return activations

    def moe_output(
        self, x: np.ndarray, watch: Watch | None = None, activations: np.ndarray | None = None
    ) -> np.ndarray:
        """Computes the MoE's output for [tokens, hidden]. It sums in the experts' order, on any number of devices.

        Given the `moe_activations` of `x`, it runs only the writers.
        """
        moe = self.declaration.moe
        assert moe
        routes = self.routes(moe, x)
        known = None if activations is None else by_route(routes, activations)
        total = np.zeros(x.shape, x.dtype)

        def outputs_of(number: int) -> list[np.ndarray]:
            tokens, gates = routes[number]
            if known is None:
                expert = self.expert(moe, number)
                parts = zip(chunks_at(tokens, x), chunks(gates), strict=True)
                return jax.device_get([gated_outputs(expert, rows, *row_gates) for rows, row_gates in parts])
            expert = self.expert(moe, number, [moe.writer])
            return jax.device_get([_gated_writer_outputs(expert, *part) for part in chunks(known[number], gates)])

        reached = _reached(routes)
        for number, outputs in zip(reached, map_devices(outputs_of, reached), strict=True):
            tokens, gates = routes[number]
            for i, part in enumerate(outputs):
                rows = tokens[i * CHUNK_ROWS : (i + 1) * CHUNK_ROWS]
                total[rows] += part[: len(rows)]
            if watch:
                watch(number, gates, np.concatenate(outputs)[: len(tokens)])
        return total


def _reached(routes: Routes) -> list[int]:
    """Returns the experts that get any token."""
    return [number for number, (tokens, _) in enumerate(routes) if len(tokens)]
