"""A GGUF file, for llama.cpp."""

import contextlib
import math
import shlex
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from harness.common import progress
from harness.export import card, destination, ggml_blocks, gguf_metadata, gguf_sampling
from harness.export.gguf_tokenizer import Vocabulary
from harness.export.native import BlockMatrix, CodedMatrix, NativeModel
from harness.models.architecture import Architecture
from harness.plan import gguf_limits
from harness.plan.runtimes import RUNTIMES, Scheme
from harness.storage import gguf_layout, manifest, sampling_defaults
from harness.storage.tensor_names import join_rows

_RUNTIME = RUNTIMES["llama.cpp"]
_FILE = "model.gguf"
_TYPES = gguf.GGMLQuantizationType
_FILE_TYPES = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S"}
_FLOAT_TYPES = {"float32": _TYPES.F32, "float16": _TYPES.F16, "bfloat16": _TYPES.BF16}


def _declare_packed(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], scheme: Scheme) -> None:
    nbytes = scheme.nbytes(math.prod(shape[:-1]), shape[-1])
    writer.add_tensor_info(name, shape, np.dtype(np.float32), nbytes, getattr(_TYPES, scheme.name))


def _declare_floats(writer: gguf.GGUFWriter, name: str, values: np.ndarray) -> None:
    writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes, _FLOAT_TYPES[values.dtype.name])


def _as_bytes(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values).view(np.uint8)


def _declare_block(writer: gguf.GGUFWriter, model: NativeModel, layer: int) -> None:
    """Adds the headers of a layer's tensors, in the order of `_block_data`."""
    arch = model.arch
    declaration = arch.declarations[layer]
    for name, holds in gguf_layout.matrix_tensors(arch, declaration).items():
        first = arch.matrices[holds[0]]
        shape = sum(arch.matrices[matrix].rows for matrix in holds), first.columns
        stack = (first.experts,) if first.experts else ()
        _declare_packed(writer, f"blk.{layer}.{name}", (*stack, *shape), model.schemes[layer][first.name])
    placeholders = {name: np.zeros(shape, np.float32) for name, shape in declaration.vectors.items()}
    for name, values in gguf_layout.vector_tensors(arch, declaration, placeholders).items():
        _declare_floats(writer, f"blk.{layer}.{name}", values)


def _encode(arch: Architecture, name: str, matrix: CodedMatrix | BlockMatrix) -> np.ndarray:
    """Returns one expert's matrix as ggml's blocks, with its rows and columns in llama.cpp's order."""
    if isinstance(matrix, BlockMatrix):
        data = ggml_blocks.encode_blocks(matrix)
        if gguf_layout.moved_columns(arch, name):  # They move as whole blocks.
            data = np.ascontiguousarray(gguf_layout.reorder_value_heads(arch, data.T).T)
        return gguf_layout.reorder_rows(arch, name, data)
    if gguf_layout.moved_columns(arch, name):
        codes, scales = (gguf_layout.reorder_value_heads(arch, part.T).T for part in (matrix.codes, matrix.scales))
        matrix = matrix._replace(codes=np.ascontiguousarray(codes), scales=np.ascontiguousarray(scales))
    return gguf_layout.reorder_rows(arch, name, ggml_blocks.encode(matrix))


def _block_data(model: NativeModel, layer: int) -> Iterator[np.ndarray]:
    """Yields the data of a layer's tensors."""
    arch = model.arch
    declaration = arch.declarations[layer]
    matrices, vectors = model.block(layer)
    for holds in gguf_layout.matrix_tensors(arch, declaration).values():
        parts = [np.concatenate([_encode(arch, name, expert) for expert in matrices[name]]) for name in holds]
        yield join_rows(parts, holds.groups)
    yield from map(_as_bytes, gguf_layout.vector_tensors(arch, declaration, vectors).values())


def _add_ends(writer: gguf.GGUFWriter, model: NativeModel) -> list[np.ndarray]:
    """Adds the headers of the tensors outside the layers, and returns their data."""
    arch = model.arch
    tables, vectors = model.ends()
    tensors = {gguf_layout.tensor_name(arch, name): table for name, table in tables.items()}
    tensors |= gguf_layout.end_vector_tensors(arch, vectors) | gguf_metadata.rope_tensors(arch)
    data = []
    for name, tensor in tensors.items():
        if isinstance(tensor, CodedMatrix):
            _declare_packed(writer, name, tensor.codes.shape, tensor.scheme)
            data.append(ggml_blocks.encode(tensor))
        else:
            _declare_floats(writer, name, tensor)
            data.append(_as_bytes(tensor))
    return data


def _write(
    path: Path, model: NativeModel, vocabulary: Vocabulary, sampling: sampling_defaults.SamplingDefaults, title: str
) -> None:
    arch = model.arch
    counts = model.weights_by_scheme
    commonest = max(counts, key=counts.__getitem__)
    with contextlib.closing(gguf.GGUFWriter(path, gguf_layout.runs_as(arch).name)) as writer:
        writer.add_name(vocabulary.model_name(title))
        writer.add_quantized_by("harness")
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_FILE_TYPES.get(commonest, commonest)}"])
        gguf_metadata.add_to(writer, arch)
        vocabulary.add_to(writer)
        gguf_sampling.add_to(writer, sampling)
        ends = _add_ends(writer, model)
        for layer in range(arch.layers):
            _declare_block(writer, model, layer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        while ends:
            writer.write_tensor_data(ends.pop(0))
        for layer in progress.track(range(arch.layers), "Exporting"):
            for data in _block_data(model, layer):
                writer.write_tensor_data(data)


def export(folder: Path, target: Path, report: card.Report | None = None) -> None:
    """Exports the artifact in `folder`.

    `target` is a folder for the file and its card; or the file, if it ends in `.gguf`, with the card beside it.
    """
    model = NativeModel(folder, _RUNTIME)
    vocabulary = Vocabulary(folder, model.arch.vocabulary)
    sampling = sampling_defaults.read(folder)
    name = _FILE
    place = destination.folder(target, model.nbytes, last=_FILE)
    if target.suffix == ".gguf" and not target.is_dir():
        name = target.name
        names = {_FILE: target.name, card.NAME: f"{target.stem}.md"}
        place = destination.renamed(target.parent, names, model.nbytes, last=_FILE)
    about = ["A GGUF file with llama.cpp's own types, the tokenizer, the chat templates and the sampling defaults."]
    differences = [*vocabulary.differences(), *gguf_limits.differences(model.arch)]
    if context := _RUNTIME.longest_context(model.arch):
        differences.append(f"Beyond {context} tokens, llama.cpp does not compute what the original does.")
    if manifest.read(folder).carried_sha256:
        differences.append("It holds the language model alone, without the original's other towers or MTP head.")
    flags = [
        "--ctx-size",
        str(card.context(report, context or model.arch.rope.context)),
        *gguf_limits.flags(model.arch),
    ]
    use = "sh", shlex.join(["llama-server", "--model", " ".join(name.split()), *flags])
    model_card = card.text(report, "gguf", about, use, model.weights_by_scheme, differences)
    with place as partial:
        _write(partial / _FILE, model, vocabulary, sampling, card.source_of(report) or "model")
        (partial / card.NAME).write_text(model_card, encoding="utf-8")
    for difference in differences:
        progress.say(difference)
