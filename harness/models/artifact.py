"""The artifact: a packed model with all that inference needs. WORKSPACE.md describes the layout."""

import dataclasses
import json
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.errors import InputError
from harness.models import architecture, source
from harness.models.architecture import Architecture
from harness.models.block import Block, dense_block
from harness.models.decoder import Decoder, Ends, Tower
from harness.models.linear import Dense, Quantized, dequantized
from harness.workspace import arrays
from harness.workspace.arrays import Arrays

FORMAT_VERSION = 2  # Version 1 has only integer grids and no rotation of the stream, and reads the same way.
MANIFEST = "manifest.json"


@dataclasses.dataclass(frozen=True)
class Formats:
    """The format of every packed matrix of a model."""

    blocks: tuple[Mapping[str, kernels.Format], ...]
    tables: kernels.Format | None  # None keeps the embedding and the head in 16-bit floats.


def flatten(weights: Mapping[str, kernels.Packed | np.ndarray]) -> Arrays:
    """Weights as they are stored: a packed matrix `q` becomes `q.words`, `q.scales` and so on."""
    flat: Arrays = {}
    for name, value in weights.items():
        if isinstance(value, kernels.Packed):
            flat |= {f"{name}.{field}": np.asarray(array) for field, array in value.arrays().items()}
        else:
            flat[name] = value
    return flat


def _packed(stored: Arrays, name: str, format: kernels.Format, shape: tuple[int, int, int]) -> kernels.Packed:
    count, rows, columns = shape
    fields: dict[str, Any] = arrays.select(stored, name)
    expected = format.arrays(rows, columns, count)
    if {k: (a.shape, a.dtype) for k, a in fields.items()} != {k: (a.shape, a.dtype) for k, a in expected.items()}:
        raise arrays.DamagedError(f"The arrays of {name!r} do not match the manifest")
    return kernels.Packed(**fields, format=format, rows=rows, columns=columns)


class PackedModel:
    """Stored weights, wherever they lie: in an artifact, in a workspace or in memory."""

    def __init__(
        self, arch: Architecture, formats: Formats, block: Callable[[int], Arrays], ends: Callable[[], Arrays]
    ) -> None:
        self.arch = arch
        self.formats = formats
        self._block = block
        self._ends = ends

    def block(self, layer: int) -> tuple[dict[str, kernels.Packed], Arrays]:
        """A layer's matrices and vectors."""
        stored, formats = self._block(layer), self.formats.blocks[layer]
        matrices = {name: _packed(stored, name, formats[name], shape) for name, shape in self.arch.matrices.items()}
        return matrices, {name: stored[name] for name in self.arch.vectors}

    def ends(self) -> tuple[dict[str, kernels.Packed | np.ndarray], np.ndarray, np.ndarray | None]:
        """The tables, the final norm, and the signs of the stream's rotation if there is one."""
        stored, format, shape = self._ends(), self.formats.tables, (1, self.arch.vocabulary, self.arch.hidden)
        tables = {name: _packed(stored, name, format, shape) if format else stored[name] for name in self.arch.tables}
        return tables, stored["norm"], stored.get("signs")

    def with_blocks(self, block: Callable[[int], Arrays]) -> "PackedModel":
        """Other weights in the same formats."""
        return PackedModel(self.arch, self.formats, block, self._ends)

    def dense_block(self, layer: int) -> Block:
        """A layer in float32, for running the model a block at a time."""
        matrices, vectors = self.block(layer)
        weights = {name: dequantized(jax.device_put(matrix)).weight for name, matrix in matrices.items()}
        return dense_block(self.arch, layer, weights | vectors)

    def bound_ends(
        self, bind: Callable[[kernels.Packed], Dense | Quantized] = lambda table: Quantized([table])
    ) -> Ends:
        stored, norm, signs = jax.device_put(self.ends())
        tables = {name: bind(t) if isinstance(t, kernels.Packed) else Dense(t) for name, t in stored.items()}
        return Ends(self.arch, tables, norm.astype(jnp.float32), signs)

    def decoder(self) -> Decoder:
        """Binds the weights to the kernels. They stay packed."""
        blocks = [self.block(layer) for layer in range(self.arch.layers)]
        matrices = {name: _stack([packed.pop(name) for packed, _ in blocks]) for name in self.arch.matrices}
        vectors = {
            name: jnp.asarray(np.stack([own[name] for _, own in blocks]), jnp.float32) for name in self.arch.vectors
        }
        return Decoder(self.bound_ends(), Tower(self.arch, matrices, vectors))

    def save(self, folder: Path, support_files: Iterable[Path], about: Mapping[str, Any]) -> None:
        """Writes the artifact into an empty folder. Nothing in it depends on the time or the place."""
        for path in support_files:
            shutil.copyfile(path, folder / path.name)
        arrays.write(folder / "ends", self._ends())
        for layer in range(self.arch.layers):
            arrays.write(folder / "blocks" / str(layer), self._block(layer))
        manifest = {"format_version": FORMAT_VERSION, **about, "formats": dataclasses.asdict(self.formats)}
        (folder / MANIFEST).write_text(json.dumps(manifest, sort_keys=True))


def _stack(layers: Sequence[kernels.Packed]) -> Quantized:
    """One matrix of every layer, gathered into a stack for each format."""
    formats = sorted({matrix.format for matrix in layers})
    members: list[list[kernels.Packed]] = [[] for _ in formats]
    places = []
    for matrix in layers:
        number = formats.index(matrix.format)
        places.append((number, len(members[number]) * matrix.count))
        members[number].append(matrix)
    stacks = [jax.tree.map(lambda *parts: jax.device_put(np.concatenate(parts)), *group) for group in members]
    return Quantized(stacks, *jnp.asarray(places, jnp.int32).T)


def find(run: Path) -> Path:
    """The artifact's folder, given it or its run's."""
    for folder in (run / "artifact", run):
        if (folder / MANIFEST).is_file():
            return folder
    raise InputError(f"{run} holds no artifact. Name the folder of a finished, measured `harness run`.")


def load(folder: Path) -> PackedModel:
    manifest = source.read_json(folder / MANIFEST)
    if (version := manifest.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"The artifact {folder} has format version {version}, and this harness reads up to {FORMAT_VERSION}. "
            "Upgrade harness."
        )
    arch = architecture.from_config(source.read_json(folder / source.CONFIG))
    try:
        blocks, tables = manifest["formats"]["blocks"], manifest["formats"]["tables"]
        formats = Formats(
            tuple({name: kernels.Format(**blocks[i][name]) for name in arch.matrices} for i in range(arch.layers)),
            tables and kernels.Format(**tables),
        )
    except (LookupError, TypeError, ValueError) as error:
        raise arrays.DamagedError(f"{folder / MANIFEST} is damaged ({error!r})") from None
    return PackedModel(
        arch, formats, lambda layer: arrays.read(folder / "blocks" / str(layer)), lambda: arrays.read(folder / "ends")
    )
