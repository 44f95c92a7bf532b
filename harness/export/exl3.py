"""An EXL3 folder, for exllamav3.

Its Llama block cannot take a hidden size that is no multiple of 128. Such a model is exported with a wider residual
stream, whose further channels are always zero.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.common import progress
from harness.common.errors import InputError
from harness.export import card, native, pretrained
from harness.models.architecture import Architecture
from harness.models.mixed_matrix import MixedMatrix
from harness.models.sublayers import Attention, Layer
from harness.models.weights import Computes
from harness.models.wrappers import Naming
from harness.plan import exl3_limits
from harness.plan.runtimes import EXLLAMA, RUNTIMES
from harness.storage import artifact, carried, exl3_layout, source, tensor_names
from harness.workspace.arrays import Arrays, DamagedError
from harness_kernels import EXL3_BLOCK, TILE, packing
from harness_kernels.exl3 import code
from harness_kernels.formats import Axis

VERSION = "1.7.4"  # Of the exllamav3 whose loader this follows.
_MARKER = np.array(code.MULTIPLIER, np.uint32).view(np.int32)
_PAGE = 256  # Tokens. exllamav3's cache holds whole pages.
_LARGEST_HALF = float(np.finfo(np.float16).max)
_STREAM = kernels.Format(2, hadamard=EXL3_BLOCK, scaled=True, code="exl3_spread_columns", row_hadamard=EXL3_BLOCK)


def _half(values: np.ndarray, name: str) -> np.ndarray:
    values = np.asarray(values, np.float32)
    if not np.abs(values).max() <= _LARGEST_HALF:
        raise InputError(f"{name} is too large for the float16 that exllamav3 computes in. Export with --format hf.")
    return values.astype(np.float16)


def _real(matrix: kernels.Packed, side: Axis) -> np.ndarray:
    """Marks the stored rows or columns that are not padding."""
    length = getattr(matrix, side)
    return np.isin(np.arange(matrix.format.padded(side, length)), packing.places(matrix.format, side, length))


def _matrix_tensors(module: str, parts: Sequence[kernels.Packed], groups: int = 1) -> Arrays:
    """Returns the tensors of one matrix, or of several that are joined as `tensor_names.join_rows` does.

    Padding gets multipliers of zero. Those of the inputs take a factor that keeps the sums as large as the inputs.
    """
    first = parts[0]
    if len({(part.format, np.asarray(part.multipliers).tobytes()) for part in parts}) > 1:
        raise DamagedError(f"The matrices of {module} differ in their rates or multipliers, and exllamav3 needs one")
    factor = 2.0 ** -round(math.log2(first.columns) / 2)

    def outputs(part: kernels.Packed) -> np.ndarray:
        scales = np.repeat(np.asarray(part.scales, np.float32).ravel(), TILE)
        return np.asarray(part.row_multipliers, np.float32)[0] * scales * _real(part, "rows") / factor

    words = tensor_names.join_rows([np.asarray(part.words[0]) for part in parts], groups)
    rings = words.reshape(len(words), -1, int(code.PATH * first.format.bits) // 32).swapaxes(0, 1)
    inputs = np.asarray(first.multipliers, np.float32)[0] * _real(first, "columns") * factor
    return {
        f"{module}.trellis": np.ascontiguousarray(rings, "<u4").view("<i2"),
        f"{module}.suh": _half(inputs, module),
        f"{module}.svh": _half(tensor_names.join_rows(list(map(outputs, parts)), groups), module),
        f"{module}.mul1": _MARKER,
    }


@dataclasses.dataclass(frozen=True)
class _Stream:
    """Widens the residual stream of a model to whole blocks, with its channels where the packed matrices have them."""

    arch: Architecture

    @property
    def hidden(self) -> int:
        return _STREAM.padded("columns", self.arch.hidden)

    @property
    def settings(self) -> dict[str, Any]:
        """The keys of `config.json` that change. A norm's mean now counts the zeros, so its epsilon shrinks alike."""
        if self.hidden == self.arch.hidden:
            return {}
        epsilon = self.arch.norm_epsilon * self.arch.hidden / self.hidden
        changed = {"hidden_size": self.hidden, "head_dim": self.arch.head_dim, "rms_norm_eps": epsilon}
        if self.arch.family == "llama" and self.hidden % self.arch.heads:
            # exllamav3 goes by `architectures`. But its chat templates come from transformers' `AutoTokenizer`, which
            # fails on a Llama whose heads do not divide its width.
            return changed | {"model_type": "mistral", "sliding_window": None}
        return changed

    def widened(self, array: np.ndarray) -> np.ndarray:
        """Pads an array whose last axis is the stream's."""
        if self.hidden == self.arch.hidden:
            return array
        result = np.zeros((*array.shape[:-1], self.hidden), array.dtype)
        result[..., packing.places(_STREAM, "columns", self.arch.hidden)] = array
        return result

    def norm(self, weights: np.ndarray) -> np.ndarray:
        """Pads the weights of a norm of the stream, and makes up for its smaller mean square."""
        if self.hidden == self.arch.hidden:
            return weights
        return self.widened(weights.astype(np.float32) * np.float32(math.sqrt(self.arch.hidden / self.hidden)))

    def vectors(self, layer: Layer, vectors: Arrays) -> Arrays:
        """Pads those of a layer's vectors that read the stream, or are added to it."""
        reading = [name for name, vector in layer.declared_vectors.items() if vector.reads_input]
        added = [matrix.bias.name for matrix in layer.matrices.values() if matrix.bias and matrix.writes_stream]
        padded = {name: self.widened(vectors[name]) for name in (*reading, *added)}
        return vectors | padded | {norm.name: self.norm(vectors[norm.name]) for norm in layer.norms}


def _needs_separate_projections(layer: Layer) -> bool:
    """Says whether attention has padded rows. exllamav3's fused projections would not trim them, but take no bias."""
    op = layer.attention
    return isinstance(op, Attention) and any(matrix.rows % EXL3_BLOCK for matrix in op.readers)


def _layer_tensors(
    arch: Architecture, number: int, matrices: Mapping[str, MixedMatrix], vectors: Arrays, naming: Naming
) -> Arrays:
    layer = arch.declarations[number]
    vectors = _Stream(arch).vectors(layer, vectors)
    biases = {matrix.bias.name for matrix in layer.matrices.values() if matrix.bias}
    values: Arrays = {}
    for name, tensor in tensor_names.block(arch, number, exl3_layout.layout(layer), naming).items():
        module = name.removesuffix(".weight")
        if (first := tensor.holds[0]) in matrices:
            parts = [packed for weight in tensor.holds if (packed := matrices[weight].expert(tensor.expert or 0))]
            values |= _matrix_tensors(module, parts, tensor.groups)
            if layer.matrices[first].computes is Computes.KEYS and _needs_separate_projections(layer):
                values.setdefault(f"{module}.bias", np.zeros_like(values[f"{module}.svh"]))
            continue
        held = [vectors[weight] if tensor.expert is None else vectors[weight][tensor.expert] for weight in tensor.holds]
        if first in biases:
            bias = tensor_names.join_rows(held, tensor.groups)
            values[name] = _half(np.pad(bias, (0, -len(bias) % EXL3_BLOCK)), name)
        else:  # Only a vector that has a tensor to itself is ever widened.
            values[name] = held[0] if held[0].shape != layer.vectors[first] else tensor.join(held)
    return values


def _end_tensors(model: artifact.PackedModel, naming: Naming) -> Arrays:
    """Returns the embedding, which exllamav3 keeps in the host's memory, the final norm and any head."""
    tables, vectors, _ = model.ends()
    stream = _Stream(model.arch)
    values: Arrays = {}
    for name, tensor in tensor_names.ends(dataclasses.replace(model.arch, tied="head" not in tables), naming).items():
        if (table := tables.get(tensor.holds[0])) is None:
            values[name] = stream.norm(vectors[tensor.holds[0]])
        elif isinstance(table, kernels.Packed):
            values |= _matrix_tensors(name.removesuffix(".weight"), [table])
        else:
            values[name] = stream.widened(table[0])
    return values


def _check_formats(model: artifact.PackedModel) -> None:
    """Raises `DamagedError` unless the manifest gives every matrix a format that exllamav3 loads it in."""
    formats = model.formats
    matrices = [pair for block in formats.blocks for pair in block.items()]
    for name, experts in matrices + ([("head", (formats.tables,))] if formats.tables else []):
        if len(set(experts)) > 1 or not experts[0] or experts[0].code != exl3_layout.code(model.arch, name):
            raise DamagedError(f"The manifest gives {name!r} a format that exllamav3 does not have")


def _use(context: int) -> tuple[str, str]:
    """Returns the card's language and code. With several cards, exllamav3 fills one after another."""
    lines = [
        "from exllamav3 import Cache, Config, Generator, Model, Tokenizer",
        "",
        'config = Config.from_directory(".")',
        "model = Model.from_config(config)",
        f"cache = Cache(model, max_num_tokens={kernels.round_up(context, _PAGE)}, max_batch_size=1)",
        "model.load()",
        "generator = Generator(model=model, cache=cache, tokenizer=Tokenizer.from_config(config))",
        'print(generator.generate("The capital of France is", max_new_tokens=32, add_bos=True))',
    ]
    return "python", "\n".join(lines)


def _description(model: artifact.PackedModel, carried_names: Sequence[str]) -> list[str]:
    """Returns the card's sentences on what the export holds."""
    head = model.formats.tables
    stream = _Stream(model.arch)
    about = [
        f"The blocks' matrices are in EXL3 with the `mul1` codebook, for exllamav3 {VERSION}.",
        f"The head has {head.bits if head else 16} bits, and the embedding 16.",
    ]
    if stream.settings:
        about.append(f"Channels of zeros widen the residual stream from {model.arch.hidden} to {stream.hidden}.")
    about += card.of_carried(carried_names)
    if stream.settings and carried_names:
        about.append(note := "The other towers and any MTP head do not fit the widened residual stream.")
        progress.say(note)
    return about


def export(folder: Path, destination: Path, report: card.Report | None = None) -> None:
    """Exports the artifact in `folder`, which must have been made for exllamav3."""
    model = artifact.load(folder)
    arch = model.arch
    native.checked_recipe(folder, arch, RUNTIMES[EXLLAMA])
    config = source.read_json(folder / source.CONFIG)
    model_class = exl3_limits.checked_class(config)
    _check_formats(model)
    naming = exl3_layout.naming(model_class, pretrained.naming(folder))
    others = carried.for_export(folder, np.dtype(jnp.bfloat16))

    def shard(layer: int) -> Arrays:
        if layer == arch.layers:
            return _end_tensors(model, naming)
        return _layer_tensors(arch, layer, *model.block(layer), naming)

    weights_by_rate = collections.Counter[str]()
    block_bytes = 0
    for format, rows, columns in model.matrix_formats():
        assert format
        weights_by_rate[f"{format.bits}-bit EXL3"] += rows * columns
        block_bytes += exl3_layout.nbytes(format, rows, columns)
    head = model.formats.tables
    quantization = {
        "quant_method": "exl3",
        "version": VERSION,
        "bits": round(arch.bits_per_weight(block_bytes), 2),
        "head_bits": head.bits if head else 16,
        "codebook": "mul1",
    }
    settings = exl3_layout.settings(arch, config) | _Stream(arch).settings
    settings |= {"architectures": [model_class], "quantization_config": quantization}
    settings["tie_word_embeddings"] = arch.tied and not head
    use = _use(card.context(report, exl3_limits.longest_context(arch) or arch.rope.context))
    differences = list(exl3_limits.differences(arch))
    model_card = card.text(report, "exllamav3", _description(model, list(others)), use, weights_by_rate, differences)
    table_bytes = sum(arch.table_bytes(head).values()) * _Stream(arch).hidden // arch.hidden
    nbytes = block_bytes + table_bytes + 4 * arch.vector_parameters
    pretrained.write(folder, destination, shard, arch.layers + 1, nbytes, settings, model_card, others)
