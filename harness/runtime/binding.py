"""Binds stored weights to the kernels and the devices."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import harness_kernels as kernels
from harness.models import mixed_matrix, sharding
from harness.models.architecture import Architecture
from harness.models.linear import Dense, Quantized
from harness.models.mixed_matrix import ExpertFormats, MixedMatrix
from harness.models.partition import Cut, partition
from harness.models.sharding import STACKED, WHOLE, Piece, placement
from harness.models.weights import Vector
from harness.runtime.decoder import Decoder, EmbedAndHead, Table
from harness.runtime.layer_stack import LayerStack
from harness.runtime.refined_table import PlainTable, RefinedTable
from harness.runtime.sharded_embedding import ShardedEmbedding
from harness.runtime.stack_loading import Loader
from harness.workspace.arrays import Arrays
from harness_kernels import Format, slicing

BlockFormats = Sequence[Mapping[str, ExpertFormats]]


def decoder(
    ends: EmbedAndHead, formats: BlockFormats, block: Callable[[int], tuple[dict[str, MixedMatrix], Arrays]]
) -> Decoder:
    """Loads packed weights into a decoder, one layer at a time.

    It uses a device for each shard if there are enough, and otherwise one.
    """
    arch = ends.arch
    mesh = sharding.local_mesh(ends.arch.shards)
    if mesh:
        ends = _split_ends(ends, mesh)
    stacks = _all_stacks(arch, formats, mesh)
    loaders = {name: {f: Loader(matrix.arrays(f), mesh) for f in matrix.counts} for name, matrix in stacks.items()}
    vectors = {name: np.zeros((arch.layers, *shape), np.float32) for name, shape in arch.vectors.items()}
    for layer in range(arch.layers):
        matrices, layer_vectors = block(layer)
        for name in list(matrices):
            for format, packed in matrices.pop(name).stacks.items():
                loaders[name][format].add([part.arrays() for part in stacks[name].parts(packed)])
        for name, values in layer_vectors.items():
            vectors[name][layer] = values
    bound = {
        name: matrix.bind({f: loader.finish() for f, loader in loaders[name].items()})
        for name, matrix in stacks.items()
    }
    layers = _layer_stack(arch, bound, vectors, mesh)
    return Decoder(ends, jax.tree.map(lambda a, spec: jax.device_put(a, placement(mesh, spec)), layers, layers.specs()))


def abstract_decoder(arch: Architecture, formats: BlockFormats, tables: Format | None, devices: list[Any]) -> Decoder:
    """Returns `decoder`'s result on these devices with shapes in place of arrays, which can compile but not run."""
    mesh = sharding.mesh_of(devices) if len(devices) > 1 else None

    def placed(array: Any, spec: jax.sharding.PartitionSpec) -> jax.ShapeDtypeStruct:
        shape = (array.shape[0] * (len(devices) if spec == STACKED else 1), *array.shape[1:])
        where = placement(mesh, spec) or jax.sharding.make_single_device_sharding(devices[0])
        return jax.ShapeDtypeStruct(shape, array.dtype, sharding=where)

    def table(columns: int) -> Table:
        height = partition(arch, mesh.size).tokens if mesh else arch.vocabulary
        rows: Any = jax.ShapeDtypeStruct((1, height, columns), jnp.bfloat16)
        if tables:
            arrays: dict[str, Any] = tables.arrays(height, columns)
            rows = kernels.Packed(**arrays, format=tables, rows=height, columns=columns)
        bound = ShardedEmbedding(rows, mesh, arch.vocabulary) if mesh else Quantized([rows]) if tables else Dense(rows)
        return jax.tree.map(lambda array: placed(array, STACKED), bound)

    stacks = _all_stacks(arch, formats, mesh)
    bound = {name: matrix.bind({f: matrix.arrays(f) for f in matrix.counts}) for name, matrix in stacks.items()}
    vectors = {name: np.zeros((arch.layers, *shape), np.float32) for name, shape in arch.vectors.items()}
    layers = _layer_stack(arch, bound, vectors, mesh)
    outside: Any = {v.name: placed(jax.ShapeDtypeStruct(v.shape, np.float32), WHOLE) for v in arch.end_vectors.values()}
    ends = EmbedAndHead(arch, {name: table(columns) for name, columns in arch.tables.items()}, outside)
    return Decoder(ends, jax.tree.map(placed, layers, layers.specs()))


class _Stacks:
    """One matrix of every layer, gathered into a stack for each format. Without a cut, it is on one device."""

    def __init__(self, layers: Sequence[ExpertFormats], rows: int, columns: int, cut: Cut | None) -> None:
        self._layers = layers
        self._shape = (rows, columns)
        self._cut = cut
        counts = collections.Counter(format for layer in layers for format in layer)
        self.counts = {format: counts[format] for format in mixed_matrix.distinct(list(counts))}

    def _layout(self, format: Format) -> tuple[Format, int, int]:
        return self._cut.layout(format) if self._cut else (format, *self._shape)

    def arrays(self, format: Format) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes of one format's stack on each device."""
        local_format, rows, columns = self._layout(format)
        return local_format.arrays(rows, columns, self.counts[format])

    def parts(self, packed: kernels.Packed) -> list[kernels.Packed]:
        """Splits packed matrices into each device's part."""
        if (cut := self._cut) is None:
            return [packed]
        starts, size = cut.windows(packed.format)
        return [packed if size == cut.length else slicing.window(packed, cut.axis, start, size) for start in starts]

    def bind(self, arrays: Mapping[Format, Mapping[str, Any]]) -> Quantized:
        """Returns the `Quantized` for each format's arrays, with the stack and place of every layer's experts."""
        numbers = {format: number for number, format in enumerate(self.counts)}
        stack = np.array([[numbers[f] if f else -1 for f in layer] for layer in self._layers], np.int32)
        place = np.full_like(stack, -1)
        stacks = list[kernels.Packed | Piece]()
        for format, count in self.counts.items():
            place[stack == numbers[format]] = np.arange(count)
            local_format, rows, columns = self._layout(format)
            packed = kernels.Packed(**arrays[format], format=local_format, rows=rows, columns=columns)
            stacks.append(Piece(packed, self._cut, self._cut.windows(format)[0]) if self._cut else packed)
        return Quantized(stacks, *jax.device_put((stack, place)))  # Unlike `jnp.asarray`, this compiles nothing.


def _all_stacks(arch: Architecture, formats: BlockFormats, mesh: Mesh | None) -> dict[str, _Stacks]:
    cuts = partition(arch, mesh.size).cuts if mesh else {}
    return {
        name: _Stacks([layer.get(name, (None,) * count) for layer in formats], rows, columns, cuts.get(name))
        for name, (count, rows, columns) in arch.shapes.items()
    }


def _layer_stack(
    arch: Architecture, matrices: Mapping[str, Quantized], vectors: dict[str, Any], mesh: Mesh | None
) -> LayerStack:
    if mesh:
        cuts = partition(arch, mesh.size).cuts
        vectors = vectors | {
            v.name: _split_vector(vectors[v.name], v, cuts[v.sharded_with]) for v in arch.sharded_vectors
        }
    return LayerStack(arch, matrices, vectors, mesh)


def _split_vector(values: np.ndarray, vector: Vector, cut: Cut) -> np.ndarray:
    """Shards a vector of every layer, with the devices' parts side by side.

    Where the devices' outputs are summed, the first device has all of a bias.
    """
    axis = 1 + vector.shard_axis
    if cut.axis == "columns":
        return np.concatenate([values, *[np.zeros_like(values)] * (len(cut.firsts) - 1)], axis)
    return values.take(cut.places(vector).ravel(), axis)


def _split_ends(ends: EmbedAndHead, mesh: Mesh) -> EmbedAndHead:
    """Shards the embedding and the head by rows."""
    arch = ends.arch
    share = partition(ends.arch, mesh.size).tokens

    def split(table: PlainTable, height: int, size: int) -> ShardedEmbedding:
        rows: Any
        if isinstance(table, Dense):
            rows = np.asarray(table.weight)[0].take(np.arange(mesh.size * size).reshape(-1, size), axis=0, mode="clip")
        else:
            assert isinstance(table, Quantized)
            (packed,) = jax.device_get(table.stacks)
            size = packed.format.padded("rows", size)
            rows = mixed_matrix.join(
                [slicing.window(packed, "rows", device * size, size) for device in range(mesh.size)]
            )
        return ShardedEmbedding(jax.device_put(rows, placement(mesh, STACKED)), mesh, height)

    def split_whole(table: Table) -> Table:
        if not isinstance(table, RefinedTable):
            return split(table, arch.vocabulary, share)
        count = len(table.tokens)
        residual = split(table.residual, count, kernels.round_up(-(-count // mesh.size), kernels.TILE))
        tokens = jax.device_put(table.tokens, placement(mesh, WHOLE))
        return RefinedTable(split(table.table, arch.vocabulary, share), residual, tokens)

    tables = {name: split_whole(table) for name, table in ends.tables.items()}
    return EmbedAndHead(arch, tables, *jax.device_put((ends.vectors, ends.signs), placement(mesh, WHOLE)))
