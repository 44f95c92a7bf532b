"""The artifact: a packed model with all that inference needs. WORKSPACE.md describes the layout."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import harness_kernels as kernels
from harness.common import progress
from harness.common.errors import InputError
from harness.models import families, mixed_matrix
from harness.models.architecture import Architecture
from harness.models.linear import Dense, Quantized
from harness.models.mixed_matrix import ExpertFormats, Formats, MixedMatrix
from harness.models.sublayers.per_layer_input import PER_LAYER_EMBEDDING
from harness.runtime import binding
from harness.runtime.decoder import Decoder, EmbedAndHead, Table
from harness.runtime.refined_table import RefinedTable, Residual
from harness.runtime.streamed_block import StreamedBlock
from harness.sandbox import code
from harness.sandbox.code import Code
from harness.storage import artifact_files, codecs, encoded, inventory, manifest, seal, source
from harness.storage.encoded import EncodedMatrix
from harness.storage.manifest import FORMAT_VERSION, MANIFEST
from harness.workspace import arrays, files, inputs
from harness.workspace.arrays import Arrays

# What an edit of `config.json` may change in the architecture: the context, and the type that it declares.
_EDITABLE = ("rope", "other_ropes", "windows", "original_itemsize")
_CONSENT_VARIABLE = "HARNESS_RUN_CODE"


def flatten(weights: Mapping[str, MixedMatrix | kernels.Packed | np.ndarray]) -> Arrays:
    """Returns weights by their stored names.

    A packed `name` becomes `name.words`, `name.scales` and so on; with several formats, `name.0.words`.
    """
    flat: Arrays = {}
    for name, value in weights.items():
        if isinstance(value, EncodedMatrix):
            flat |= {f"{name}.{field}": array for field, array in value.arrays().items()}
        elif isinstance(value, MixedMatrix):
            flat |= flatten(
                {
                    stack_name: value.stacks[format]
                    for format, stack_name in mixed_matrix.stack_names(name, value.formats).items()
                }
            )
        elif isinstance(value, kernels.Packed):
            flat |= {f"{name}.{field}": np.asarray(array) for field, array in value.arrays().items()}
        else:
            flat[name] = value
    return flat


def mixed_matrix_of(stored: Arrays, name: str, formats: ExpertFormats, rows: int, columns: int) -> MixedMatrix:
    """Reverses `flatten` for one matrix."""
    names = mixed_matrix.stack_names(name, formats).items()
    return MixedMatrix(
        formats, {f: _packed_stack(stored, stack_name, f, (formats.count(f), rows, columns)) for f, stack_name in names}
    )


def _packed_stack(stored: Arrays, name: str, format: kernels.Format, shape: tuple[int, int, int]) -> kernels.Packed:
    count, rows, columns = shape
    fields: dict[str, Any] = arrays.select(stored, name)
    expected = format.arrays(rows, columns, count)
    if {k: (a.shape, a.dtype) for k, a in fields.items()} != {k: (a.shape, a.dtype) for k, a in expected.items()}:
        raise arrays.DamagedError(f"The arrays of {name!r} do not match the manifest")
    return kernels.Packed(**fields, format=format, rows=rows, columns=columns)


def _kept_packed(table: kernels.Packed) -> Quantized:
    first = np.zeros(1, np.int32)
    return Quantized([table], *jax.device_put((first, first)))  # Unlike `jnp.asarray`, this compiles nothing.


class PackedModel:
    """A quantized model's stored weights, wherever they lie: in an artifact, in a workspace or in memory."""

    has_kernels = True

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

    def matrix_formats(self) -> Iterator[tuple[kernels.Format | None, int, int]]:
        """Yields the format, rows and columns of each of the blocks' matrices. A pruned expert's have no format."""
        for block in self.formats.blocks:
            for name, formats in block.items():
                _, rows, columns = self.arch.shapes[name]
                yield from ((format, rows, columns) for format in formats)

    @property
    def block_bytes(self) -> int:
        """The stored bytes of the blocks' matrices."""
        return self.loaded_bytes

    @property
    def loaded_bytes(self) -> int:
        """The memory that the blocks' matrices take in a decoder."""
        return sum(format.nbytes(rows, columns) for format, rows, columns in self.matrix_formats() if format)

    def block(self, layer: int) -> tuple[dict[str, MixedMatrix], Arrays]:
        """Reads a layer's matrices and vectors."""
        stored = self._block(layer)
        formats = self.formats.blocks[layer]
        declaration = self.arch.declarations[layer]
        matrices = {
            name: mixed_matrix_of(stored, name, formats[name], matrix.rows, matrix.columns)
            for name, matrix in declaration.matrices.items()
        }
        return matrices, {name: stored[name] for name in declaration.vectors}

    def ends(self) -> tuple[dict[str, kernels.Packed | np.ndarray], Arrays, np.ndarray | None]:
        """Reads the tables, the vectors outside the layers, and the signs of the stream's rotation if there is one."""
        arch = self.arch
        stored = self._ends()
        tables = {
            name: _packed_stack(stored, name, f, (1, arch.vocabulary, arch.table_columns(name))) if f else stored[name]
            for name, f in arch.table_formats(self.formats.tables).items()
        }
        return tables, {vector.name: stored[vector.name] for vector in arch.end_vectors.values()}, stored.get("signs")

    def residuals(self) -> dict[str, Residual]:
        """Reads what is added to the salient rows of the tables that `ends` gives, if they have any."""
        format, count = self.formats.tables, self.formats.salient_rows
        if not (format and count):
            return {}
        stored = self._ends()
        residuals = {}
        for name in self.arch.refinable_tables:
            if (np.diff(tokens := stored[inventory.SALIENT + name]) <= 0).any():
                raise arrays.DamagedError(f"The salient tokens of {name!r} are not in order")
            rows = _packed_stack(stored, inventory.RESIDUAL + name, format, (1, count, self.arch.hidden))
            residuals[name] = Residual(tokens, rows)
        return residuals

    def layer(self, number: int) -> StreamedBlock:
        """Returns a dequantized layer for streaming. One compiled block then serves every mix of formats."""
        matrices, vectors = self.block(number)
        layer = StreamedBlock(
            self.arch, number, {name: matrix.dequantize for name, matrix in matrices.items()}, vectors
        )
        return layer.with_codec(self.codec and self.codec.layer(number))

    def bound_ends(self, bind: Callable[[kernels.Packed], Dense | Quantized] = _kept_packed) -> EmbedAndHead:
        """Puts the embedding, the final norm and the head on the device. `bind` wraps a packed matrix.

        A per-layer embedding stays packed, since it is large and only looked up.
        """
        stored, vectors, signs = self.ends()
        vectors = {name: vector.astype(np.float32) for name, vector in vectors.items()}
        stored, on_device, device_signs = jax.device_put((stored, vectors, signs))
        residuals = jax.device_put(self.residuals())

        def bound(name: str, table: Any) -> Table:
            if not isinstance(table, kernels.Packed):
                return Dense(table)
            if name in residuals:
                return RefinedTable(bind(table), bind(residuals[name].rows), residuals[name].tokens)
            return _kept_packed(table) if name == PER_LAYER_EMBEDDING else bind(table)

        tables = {name: bound(name, table) for name, table in stored.items()}
        return EmbedAndHead(self.arch, tables, on_device, device_signs)

    def decoder(self) -> Decoder:
        """Binds the weights to the kernels. They stay packed."""
        return binding.decoder(self.bound_ends(), self.formats.blocks, self.block).with_codec(self.codec)

    def save(
        self, folder: Path, support_files: Iterable[Path], about: Mapping[str, Any], link_from: Sequence[Path] = ()
    ) -> seal.Seal:
        """Writes the artifact, and returns its seal. Nothing in it depends on the time or the place.

        Args:
            folder: an empty folder.
            support_files: the config and the tokenizer, which are copied.
            about: more keys for the manifest.
            link_from: the folders that the blocks are read from, if their files are to be linked and not written.
        """
        for path in support_files:
            artifact_files.copy_support(path, folder)
        arrays.write(folder / "ends", self._ends())
        for layer in range(self.arch.layers):
            path, block = folder / "blocks" / str(layer), self._block(layer)  # Reading it checks it.
            if link_from:
                arrays.link(link_from[layer], path, block)
            else:
                arrays.write(path, block)
        blocks, more = self._manifest_entries()
        formats: dict[str, Any] = {
            "blocks": blocks,
            "tables": self.formats.tables and dataclasses.asdict(self.formats.tables),
        }
        if self.formats.salient_rows:
            formats["salient_rows"] = self.formats.salient_rows
        if self.codec:
            arrays.write(folder / "cache", codecs.flatten(self.codec))
            formats["cache"] = dataclasses.asdict(self.codec.format)
        document = {"format_version": FORMAT_VERSION, **about, **more, "formats": formats, "shards": self.arch.shards}
        (folder / MANIFEST).write_text(json.dumps(document, sort_keys=True))
        seal.write(folder, new_seal := seal.of_files(folder))
        return new_seal

    def _manifest_entries(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Returns the manifest's `formats.blocks`, and any further keys that reading the blocks needs."""
        blocks = self.formats.blocks
        return [{name: manifest.matrix_entry(experts) for name, experts in block.items()} for block in blocks], {}


class EncodedModel(PackedModel):
    """A model whose blocks' matrices are in a method's own format. It runs on their float32 values.

    Its `formats` are those of the decoded matrices. It has a decoder of its own, which sees no other model's arrays.
    """

    has_kernels = False

    def __init__(
        self,
        arch: Architecture,
        tables: kernels.Format | None,
        block: Callable[[int], Arrays],
        ends: Callable[[], Arrays],
        codec: kernels.Codec | None,
        method: Code,
        salient_rows: int = 0,
    ) -> None:
        formats = dataclasses.replace(Formats.uniform(arch, encoded.DECODED, tables), salient_rows=salient_rows)
        super().__init__(arch, formats, block, ends, codec)
        self.reference_decoder = encoded.ReferenceDecoder(method)

    def _matrices(self, stored: Arrays, layer: int) -> dict[str, EncodedMatrix]:
        return {
            name: EncodedMatrix.from_arrays(arrays.select(stored, name), *matrix.shape[1:], self.reference_decoder)
            for name, matrix in self.arch.declarations[layer].matrices.items()
        }

    @functools.cached_property
    def block_bytes(self) -> int:
        layers = (self._matrices(self._block(layer), layer) for layer in range(self.arch.layers))
        return sum(matrix.nbytes for matrices in layers for matrix in matrices.values())

    def block(self, layer: int) -> tuple[dict[str, MixedMatrix], Arrays]:
        stored = self._block(layer)
        return dict(self._matrices(stored, layer)), {
            name: stored[name] for name in self.arch.declarations[layer].vectors
        }

    def decoder(self) -> Decoder:
        layers = [self.layer(number).whole() for number in progress.track(range(self.arch.layers), "Decoding")]
        return Decoder(self.bound_ends(), layers).with_codec(self.codec)

    def _manifest_entries(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        def lengths(layer: int) -> dict[str, int]:
            stored = self._block(layer)
            return {name: len(stored[f"{name}.encoded"]) for name in self.arch.declarations[layer].matrices}

        method = self.reference_decoder.code
        blocks = list(map(lengths, range(self.arch.layers)))
        return [], {"method": manifest.Method(name=method.name, source=method.text, blocks=blocks).model_dump()}


def find(run: Path) -> Path:
    """Returns the artifact's folder, given that folder or its run's."""
    for folder in (run / "artifact", run, files.displaced(run / "artifact")):
        if (folder / MANIFEST).is_file():
            return folder
    raise InputError(f"{run} holds no artifact. Name the folder of a finished, measured `harness run`.")


def check(folder: Path) -> seal.Checked:
    """Raises `InputError` unless the artifact is as it was written, but for its context and generation settings."""
    shards = manifest.read(folder).shards
    checked = seal.check(folder)
    if source.CONFIG in checked.edited:
        edited = _architecture(folder, source.read_json(folder / source.CONFIG), shards)
        written = _architecture(folder, checked.config, shards) if checked.config else edited
        for field in dataclasses.fields(Architecture):
            if field.name not in _EDITABLE and getattr(edited, field.name) != getattr(written, field.name):
                raise InputError(
                    f"{folder / source.CONFIG} has been edited to describe another model (its {field.name} was "
                    f"{getattr(written, field.name)}). Only the context may be changed: undo the edit, or run the "
                    "spec again."
                )
    return checked


def load(folder: Path, *, as_shipped: bool = False) -> PackedModel:
    """Opens an artifact, after checking it against its seal. Each array's values are checked when they are read.

    Args:
        folder: the artifact's folder.
        as_shipped: whether to ignore the user's edit of `config.json`, as a measurement must.
    """
    marker = inputs.InputFile(folder / (seal.SEAL if (folder / seal.SEAL).is_file() else MANIFEST))
    contents = manifest.read(folder)
    checked = check(folder)
    marker.digest()
    config = checked.config if as_shipped and checked.config else source.read_json(folder / source.CONFIG)
    for name in () if as_shipped else checked.edited:
        progress.say(f"{folder / name} has been edited, so this may not be the model that was measured.")
    arch = _architecture(folder, config, contents.shards)
    tables = contents.formats.tables
    cache = contents.formats.cache
    for layer in arch.moe_layers[:1] or [0]:  # A router bounds the experts, before they are listed.
        inventory.of_block(folder / "blocks", arch, layer, {})
    method = contents.method
    try:
        formats = Formats(() if method else contents.blocks(arch), tables, contents.formats.salient_rows)
        if method and len(method.blocks) != arch.layers:
            raise ValueError(f"its method must list {arch.layers} layers")
    except ValueError as error:
        raise arrays.DamagedError(f"{folder / MANIFEST} does not fit {source.CONFIG} ({error})") from None
    blocks = [
        inventory.of_block(folder / "blocks", arch, i, block_formats) for i, block_formats in enumerate(formats.blocks)
    ]
    for layer, lengths in enumerate(method.blocks if method else ()):
        blocks.append(inventory.of_encoded_block(folder / "blocks", arch, layer, lengths))
    ends = inventory.of_ends(folder / "ends", arch, tables, contents.rotates_stream, formats.salient_rows)
    if not cache and (folder / "cache" / arrays.INDEX).exists():
        raise arrays.DamagedError(f"{folder / MANIFEST} gives no format for the cache that lies beside it")
    codec = codecs.read(folder / "cache", arch, cache) if cache else None

    def read(part: inventory.Inventory) -> Arrays:
        with marker.reading():  # A run may put another artifact here meanwhile.
            return part.read()

    readers = (lambda layer: read(blocks[layer])), functools.partial(read, ends)
    if method:
        decoder_code = _allowed(Code(method.name, method.source), folder)
        return EncodedModel(arch, tables, *readers, codec, decoder_code, formats.salient_rows)
    return PackedModel(arch, formats, *readers, codec)


def _allowed(method: Code, folder: Path) -> Code:
    """Returns an artifact's decoder, if it is the user's own code or the user has agreed to run it."""
    if method.is_trusted or code.is_runnable(method.sha256):
        return method
    if os.environ.get(_CONSENT_VARIABLE) != (short := method.sha256[:16]):
        raise InputError(
            f"{folder} is decoded by Python code, {method.name}, that you have not run on this machine. It is "
            f"`method.source` in {MANIFEST}. To run it inside bubblewrap, set {_CONSENT_VARIABLE}={short}."
        )
    return code.allow_foreign(method)


def _architecture(folder: Path, config: Mapping[str, Any], shards: int) -> Architecture:
    try:
        return families.from_config(config, shards)
    except InputError as error:
        raise InputError(f"The artifact {folder} cannot be loaded. {error}") from None
