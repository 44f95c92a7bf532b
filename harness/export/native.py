"""Reads an artifact that was made for another runtime as that runtime's own codes and scales."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.common.errors import InputError
from harness.models.architecture import Architecture
from harness.models.mixed_matrix import ExpertFormats, MixedMatrix
from harness.models.weights import Computes
from harness.plan.runtimes import BLOCK_SCHEMES, OWN, RUNTIMES, SCHEMES, Numbers, Runtime, Scheme
from harness.storage import artifact, manifest, tensor_names
from harness.workspace.arrays import Arrays, DamagedError
from harness_kernels import ggml, layout

_TILES = 512  # Unpacked at a time.


class CodedMatrix(NamedTuple):
    """One matrix: `scales[n, k // scheme.group] * scheme.levels[codes[n, k]]`. Without groups, a row has one scale."""

    scheme: Scheme
    codes: np.ndarray  # uint8
    scales: np.ndarray  # float32

    @classmethod
    def joined(cls, parts: Sequence[Self], groups: int) -> Self:
        """Joins matrices of one scheme, as `tensor_names.join_rows` does."""
        codes = tensor_names.join_rows([part.codes for part in parts], groups)
        return cls(parts[0].scheme, codes, tensor_names.join_rows([part.scales for part in parts], groups))


class BlockMatrix(NamedTuple):
    """One matrix in one of ggml's block types. Each array is [rows, blocks, numbers of a block]."""

    kind: ggml.BlockType
    codes: np.ndarray
    multiples: np.ndarray
    minimums: np.ndarray
    scales: np.ndarray  # float32


@functools.partial(jax.jit, static_argnames="kind")
def _block_integers(words: jax.Array, kind: ggml.BlockType) -> list[jax.Array]:
    parts = ggml.from_words(kind, words.reshape(-1, kind.block_words, kernels.TILE))
    return [layout.from_tiles(part.reshape(len(words), -1, kernels.TILE)) for part in parts]


def unpack_blocks(packed: kernels.Packed, rows: int) -> BlockMatrix:
    """Unpacks a matrix that has a block type, and pads it to `rows` with rows whose scales are zero."""
    kind = packed.format.block_type
    assert kind
    blocks = packed.columns // kind.block
    arrays = *_block_integers(packed.words[0], kind), layout.from_tiles(packed.scales[0]).astype(jnp.float32)
    by_block = (np.asarray(array)[: packed.rows].reshape(packed.rows, blocks, -1) for array in arrays)
    return BlockMatrix(kind, *(_zero_padded(array, rows, *array.shape[1:]) for array in by_block))


@functools.partial(jax.jit, static_argnames="bits")
def _codes(words: jax.Array, bits: int) -> jax.Array:
    return layout.from_planes(layout.from_tiles(words), bits).astype(jnp.uint8)


def _zero_padded(array: np.ndarray, *shape: int) -> np.ndarray:
    return np.pad(array, [(0, wanted - has) for wanted, has in zip(shape, array.shape, strict=True)])


def _multipliers(matrix: MixedMatrix) -> Any:
    (stack,) = matrix.stacks.values()
    return stack.multipliers


def unpack(scheme: Scheme, packed: kernels.Packed, rows: int, columns: int) -> CodedMatrix:
    """Unpacks a matrix's codes and scales, and pads them to `rows` by `columns`.

    A row of padding has scales of zero, and a column of padding gets zeros as its input.
    """
    words = np.asarray(packed.words[0])
    scales = np.asarray(packed.scales[0], np.float32)
    codes = np.concatenate([_codes(words[i : i + _TILES], scheme.bits) for i in range(0, len(words), _TILES)])
    codes, scales = codes[: packed.rows], scales.swapaxes(1, 2).reshape(len(codes), -1)[: packed.rows]
    groups = columns // scheme.group if scheme.group else 1
    return CodedMatrix(scheme, _zero_padded(codes, rows, columns), _zero_padded(scales, rows, groups))


def checked_recipe(folder: Path, arch: Architecture, runtime: Runtime) -> dict[str, Any]:
    """Returns the recipe in an artifact's manifest. Raises `InputError` unless it was made for this runtime."""
    recipe = manifest.read(folder).recipe
    if (target := recipe.get("target", OWN)) == runtime.name:
        return recipe
    if objection := runtime.objection(arch):
        raise InputError(f"{runtime.name} cannot run this model packed: {objection}. Export with --format hf.")
    also = f" or --format {RUNTIMES[target].export}" if target in list(RUNTIMES) else ""
    raise InputError(
        f"This run was made for {target}, and the {runtime.export} format cannot hold its weights. Run the "
        f'spec again with c.target = "{runtime.name}", or export this run with --format hf{also}.'
    )


class NativeModel:
    """An artifact in a runtime's schemes. Opening one refuses, from the manifest, what the runtime cannot load."""

    def __init__(self, folder: Path, runtime: Runtime) -> None:
        self._model = artifact.load(folder)
        self.runtime = runtime
        self.arch = runtime.padded(self._model.arch)
        self.is_padded = self.arch != self._model.arch
        formats = self._model.formats
        recipe = checked_recipe(folder, self._model.arch, runtime)
        self.schemes = [
            {name: self._scheme(name, experts) for name, experts in block.items()} for block in formats.blocks
        ]
        # For each layer, the Hadamard block of each matrix whose input is rotated.
        self.rotations = [
            {
                name: format.hadamard_block(self.arch.matrices[name].columns)
                for name, (format, *_) in block.items()
                if format and format.hadamard > 1
            }
            for block in formats.blocks
        ]
        layers = zip(self.schemes, self.rotations, strict=True)
        for (schemes, rotations), names in itertools.product(layers, runtime.fused(self.arch)):
            if len({(schemes[name], rotations.get(name)) for name in names if name in schemes}) > 1:
                raise DamagedError(
                    f"The manifest gives {', '.join(names)} several formats, and {runtime.name} needs one"
                )
        self.is_folded = bool(recipe.get("fold"))
        self.table_scheme = self._scheme("embedding", (formats.tables,)) if formats.tables else None

    def _scheme(self, matrix: str, formats: ExpertFormats) -> Scheme:
        if len(set(formats)) == 1 and (format := formats[0]):
            may_rotate = matrix in self.arch.matrices and self.runtime.rotates(self.arch, matrix)
            free = {"scaled": format.scaled} | ({"hadamard": format.hadamard} if may_rotate else {})
            is_block_type = format.block_type and self.runtime.takes_block_types(self._model.arch, matrix)
            if is_block_type and vars(BLOCK_SCHEMES[format.code].format) | free == vars(format):
                return BLOCK_SCHEMES[format.code]
            for numbers in get_args(Numbers):
                for name in self.runtime.schemes(self.arch, matrix, format.group, numbers):
                    if vars(SCHEMES[name].format) | free == vars(format):
                        return SCHEMES[name]
        raise DamagedError(f"The manifest gives {matrix!r} a format that {self.runtime.name} does not have")

    @property
    def weights_by_scheme(self) -> dict[str, int]:
        """The number of the blocks' weights in each scheme."""
        counts = collections.Counter[str]()
        for name, scheme in (pair for block in self.schemes for pair in block.items()):
            counts[scheme.name] += math.prod(self.arch.shapes[name])
        return counts

    @property
    def nbytes(self) -> int:
        """An upper bound on the exported weights' size."""
        arch = self.arch
        shapes = ((scheme, arch.shapes[name]) for block in self.schemes for name, scheme in block.items())
        blocks = sum(scheme.nbytes(count * rows, columns) for scheme, (count, rows, columns) in shapes)
        tables = self.table_scheme.nbytes(1, arch.table_weights) if self.table_scheme else 2 * arch.table_weights
        return blocks + tables + 4 * arch.vector_parameters

    def block(self, layer: int) -> tuple[dict[str, Iterator[Any]], Arrays]:
        """Returns each matrix's experts in turn, as a `CodedMatrix` or a `BlockMatrix` each, and the vectors.

        Norms absorb the multipliers of the matrices that follow them. Those of an MLP's last matrix go into the rows
        of its gated one.
        """
        matrices, vectors = self._model.block(layer)
        row_factors: Arrays = {}

        def experts(name: str, matrix: MixedMatrix) -> Iterator[CodedMatrix | BlockMatrix]:
            count, rows, columns = self.arch.shapes[name]
            all_factors = row_factors.get(name, np.ones((count, 1), np.float32))
            for packed, factors in zip(filter(None, map(matrix.expert, range(count))), all_factors, strict=True):
                if packed.format.block_type:
                    blocks = unpack_blocks(packed, rows)
                    yield blocks._replace(scales=blocks.scales * factors[:, None, None])
                else:
                    coded = unpack(self.schemes[layer][name], packed, rows, columns)
                    yield coded._replace(scales=coded.scales * factors[:, None])

        declaration = self.arch.declarations[layer]
        for sublayer in declaration.sublayers:
            norm = sublayer.pre
            first, *others = (_multipliers(matrices[reader.name]) for reader in sublayer.op.readers)
            if any(not np.array_equal(first, other) for other in others) or not (norm or first is None):
                raise DamagedError(f"Layer {layer} has matrices whose multipliers no norm can absorb")
            if norm and first is not None:
                vectors[norm.name] = norm.gains(vectors) * first[0].astype(np.float32) - np.float32(norm.offset)
            if (last := _multipliers(matrices[sublayer.op.writer.name])) is not None:
                gated = next((m for m in sublayer.op.readers if m.computes is Computes.GATED), None)
                if gated is None or not self.schemes[layer][gated.name].has_fine_scales:
                    raise DamagedError(f"Layer {layer} has a matrix whose multipliers no other can absorb")
                row_factors[gated.name] = _zero_padded(last.astype(np.float32), gated.count, gated.rows)
                if bias := gated.bias:
                    factors = row_factors[gated.name].reshape(bias.shape)
                    vectors[bias.name] = _zero_padded(vectors[bias.name], *bias.shape) * factors
        vectors = {name: _zero_padded(vectors[name], *shape) for name, shape in declaration.vectors.items()}
        return {name: experts(name, matrix) for name, matrix in matrices.items()}, vectors

    def largest_scales(self, layer: int) -> dict[str, float]:
        """Returns for each matrix the largest scale of any expert, in it or in those that the runtime joins it to."""
        stacks = {name: matrix.stacks.values() for name, matrix in self._model.block(layer)[0].items()}
        largest = {name: max(float(stack.scales.max()) for stack in stacks[name]) for name in stacks}
        for names in self.runtime.fused(self.arch):
            if joined := [name for name in names if name in largest]:
                largest |= dict.fromkeys(joined, max(largest[name] for name in joined))
        return largest

    def ends(self) -> tuple[dict[str, CodedMatrix | np.ndarray], Arrays]:
        """Returns the tables, as floats [rows, columns] if they have 16 bits, and the vectors outside the layers."""
        tables, vectors, _ = self._model.ends()

        def table(stored: kernels.Packed | np.ndarray) -> CodedMatrix | np.ndarray:
            if isinstance(stored, np.ndarray):
                return stored[0]
            assert self.table_scheme
            return unpack(self.table_scheme, stored, stored.rows, stored.columns)

        return {name: table(stored) for name, stored in tables.items()}, vectors
