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
from harness import progress
from harness.errors import InputError
from harness.models import architecture, binding, codecs, inventory, manifest, mixed, source
from harness.models.architecture import Architecture
from harness.models.decoder import Decoder, Ends
from harness.models.layer import Layer
from harness.models.linear import Dense, Quantized
from harness.models.manifest import FORMAT_VERSION, MANIFEST
from harness.models.mixed import ExpertFormats, Mixed
from harness.workspace import arrays, files
from harness.workspace.arrays import Arrays


@dataclasses.dataclass(frozen=True)
class Formats:
    """The format of every packed matrix of a model."""

    blocks: tuple[Mapping[str, ExpertFormats], ...]
    tables: kernels.Format | None  # None keeps the embedding and the head in 16-bit floats.


def flatten(weights: Mapping[str, Mixed | kernels.Packed | np.ndarray]) -> Arrays:
    """Weights as they are stored: `q` becomes `q.words`, `q.scales` and so on; with several formats, `up.0.words`."""
    flat: Arrays = {}
    for name, value in weights.items():
        if isinstance(value, Mixed):
            flat |= flatten(
                {its: value.stacks[format] for format, its in mixed.stack_names(name, value.formats).items()}
            )
        elif isinstance(value, kernels.Packed):
            flat |= {f"{name}.{field}": np.asarray(array) for field, array in value.arrays().items()}
        else:
            flat[name] = value
    return flat


def _mixed(stored: Arrays, name: str, formats: ExpertFormats, rows: int, columns: int) -> Mixed:
    names = mixed.stack_names(name, formats).items()
    return Mixed(formats, {f: _packed(stored, its, f, (formats.count(f), rows, columns)) for f, its in names})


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
        self,
        arch: Architecture,
        formats: Formats,
        block: Callable[[int], Arrays],
        ends: Callable[[], Arrays],
        codec: kernels.Codec | None = None,
    ) -> None:
        self.codec = codec  # None for a 16-bit cache.
        self.arch = arch
        self.formats = formats
        self._block = block
        self._ends = ends

    def block(self, layer: int) -> tuple[dict[str, Mixed], Arrays]:
        """A layer's matrices and vectors."""
        stored, formats = self._block(layer), self.formats.blocks[layer]
        matrices = {name: _mixed(stored, name, formats[name], *size) for name, (_, *size) in self.arch.matrices.items()}
        return matrices, {name: stored[name] for name in self.arch.vectors}

    def ends(self) -> tuple[dict[str, kernels.Packed | np.ndarray], np.ndarray, np.ndarray | None]:
        """The tables, the final norm, and the signs of the stream's rotation if there is one."""
        stored, format, shape = self._ends(), self.formats.tables, (1, self.arch.vocabulary, self.arch.hidden)
        tables = {name: _packed(stored, name, format, shape) if format else stored[name] for name in self.arch.tables}
        return tables, stored["norm"], stored.get("signs")

    def with_blocks(self, block: Callable[[int], Arrays]) -> "PackedModel":
        """Other weights in the same formats."""
        return PackedModel(self.arch, self.formats, block, self._ends, self.codec)

    def layer(self, number: int) -> Layer:
        """Dequantized, for running the model a block at a time. One compiled block serves every mix of formats."""
        matrices, vectors = self.block(number)
        layer = Layer(self.arch, number, {name: matrix.dequantize for name, matrix in matrices.items()}, vectors)
        return layer.with_codec(self.codec and self.codec.layer(number))

    def bound_ends(
        self, bind: Callable[[kernels.Packed], Dense | Quantized] = lambda table: Quantized([table])
    ) -> Ends:
        stored, norm, signs = jax.device_put(self.ends())
        tables = {name: bind(t) if isinstance(t, kernels.Packed) else Dense(t) for name, t in stored.items()}
        return Ends(self.arch, tables, norm.astype(jnp.float32), signs)

    def decoder(self) -> Decoder:
        """Binds the weights to the kernels. They stay packed."""
        return binding.decoder(self.bound_ends(), self.formats.blocks, self.block).with_codec(self.codec)

    def save(
        self, folder: Path, support_files: Iterable[Path], about: Mapping[str, Any], stored: Sequence[Path] = ()
    ) -> None:
        """Writes the artifact into an empty folder. Nothing in it depends on the time or the place.

        `stored` are the folders that the blocks are read from, if any. Their files are then linked, not written again.
        """
        for path in support_files:
            shutil.copyfile(path, folder / path.name)
        arrays.write(folder / "ends", self._ends())
        for layer in range(self.arch.layers):
            path, block = folder / "blocks" / str(layer), self._block(layer)  # Reading it checks it.
            if stored:
                arrays.link(stored[layer], path, block)
            else:
                arrays.write(path, block)
        blocks = [{name: manifest.described(its) for name, its in block.items()} for block in self.formats.blocks]
        formats = {"blocks": blocks, "tables": self.formats.tables and dataclasses.asdict(self.formats.tables)}
        if self.codec:
            arrays.write(folder / "cache", codecs.flatten(self.codec))
            formats["cache"] = dataclasses.asdict(self.codec.format)
        written = {"format_version": FORMAT_VERSION, **about, "formats": formats, "shards": self.arch.shards}
        (folder / MANIFEST).write_text(json.dumps(written, sort_keys=True))


def find(run: Path) -> Path:
    """The artifact's folder, given it or its run's."""
    for folder in (run / "artifact", run, files.displaced(run / "artifact")):
        if (folder / MANIFEST).is_file():
            return folder
    raise InputError(f"{run} holds no artifact. Name the folder of a finished, measured `harness run`.")


def load(folder: Path) -> PackedModel:
    """Sizes are checked against the files now, and each array when it is read."""
    said = manifest.read(folder)
    arch, tables, cache = _architecture(folder, said), said.formats.tables, said.formats.cache
    inventory.of_block(folder / "blocks" / "0", arch, {})  # The router bounds the experts, before they are listed.
    try:
        formats = Formats(said.blocks(arch), tables)
    except ValueError as error:
        raise arrays.DamagedError(f"{folder / MANIFEST} does not fit {source.CONFIG} ({error})") from None
    blocks = [inventory.of_block(folder / "blocks" / str(i), arch, its) for i, its in enumerate(formats.blocks)]
    ends = inventory.of_ends(folder / "ends", arch, tables, said.turns_stream)
    if not cache and (folder / "cache").exists():
        raise arrays.DamagedError(f"{folder / MANIFEST} gives no format for the cache that lies beside it")
    codec = codecs.read(folder / "cache", arch, cache) if cache else None
    return PackedModel(arch, formats, lambda layer: blocks[layer].read(), ends.read, codec)


def _architecture(folder: Path, said: manifest.Manifest) -> Architecture:
    config = source.read_json(path := folder / source.CONFIG)
    try:
        arch = architecture.from_config(config, said.shards)
    except InputError as error:
        raise InputError(f"The artifact {folder} cannot be loaded. {error}") from None
    # A longer context is a fair edit. Nothing else can tell a wrong one that leaves the arrays' shapes as they are.
    if (original := said.original_sha256.get(source.CONFIG)) and original != files.file_digest(path):
        progress.say(f"{path} has been edited, so this may not be the model that was measured.")
    return arch
