"""A dequantized folder that transformers loads like the original."""

import dataclasses
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.common import progress
from harness.export import card, pretrained
from harness.models import families, rotation
from harness.models.mixed_matrix import MixedMatrix
from harness.storage import artifact, carried, source, tensor_names
from harness.workspace.arrays import Arrays

Weight = MixedMatrix | kernels.Packed | np.ndarray


def _dequantize(weight: Weight, dtype: np.dtype) -> np.ndarray:
    if isinstance(weight, kernels.Packed):
        weight = MixedMatrix.of([weight])
    if isinstance(weight, MixedMatrix):
        return np.stack([np.asarray(weight.dequantize(e)).astype(dtype) for e in range(len(weight.formats))])
    return weight.astype(dtype)


def export(folder: Path, destination: Path, dtype_name: str, report: card.Report | None = None) -> None:
    """Exports the artifact in `folder` with its weights dequantized to `dtype_name`. Only float32 is exact."""
    model = artifact.load(folder)
    dtype = jnp.dtype(dtype_name)
    arch = model.arch
    tables, end_vectors, signs = model.ends()
    naming = pretrained.naming(folder)
    others = carried.for_export(folder, dtype)

    def shard(layer: int) -> Arrays:
        weights: dict[str, Weight]
        if layer < arch.layers:
            matrices, vectors = model.block(layer)
            weights = {**matrices, **vectors}
            names = tensor_names.block(arch, layer, naming=naming)
        else:
            weights = {**tables, **end_vectors}
            for name, residual in model.residuals().items():
                weights[name] = refined = _dequantize(tables[name], np.dtype(np.float32))
                refined[0, residual.tokens] += np.asarray(kernels.dequantize(residual.rows))
            names = tensor_names.ends(dataclasses.replace(arch, tied="head" not in tables), naming)
        if signs is not None and layer < arch.layers:
            exact = {name: _dequantize(weight, np.dtype(np.float32)) for name, weight in weights.items()}
            weights = dict(rotation.rotate_weights(arch.declarations[layer], exact, signs, back=True))
        types = {
            name: np.dtype(np.float32) if tensor.float32 else dtype
            for tensor in names.values()
            for name in tensor.holds
        }
        return tensor_names.scatter(names, {name: _dequantize(weight, types[name]) for name, weight in weights.items()})

    about = [f"The packed weights are written out as {dtype_name}, so this folder saves no memory."]
    if dtype_name != "float32":
        about.append("Rounding to that type adds to the measured loss.")
    if model.codec:
        about.append(note := "The packed KV cache is left out: transformers will use its own, unpacked one.")
        progress.say(note)
    about += card.of_carried(others)
    is_multimodal = families.wrapper_of(source.read_json(folder / source.CONFIG))
    use = card.in_transformers("AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM")
    model_card = card.text(report, "transformers", about, use)
    settings: dict[str, object] = {"dtype": dtype_name, "torch_dtype": dtype_name}
    nbytes = arch.parameters * dtype.itemsize
    if arch.tied and "head" in tables:  # It was packed apart from the embedding.
        settings["tie_word_embeddings"] = False
        nbytes += arch.vocabulary * arch.hidden * dtype.itemsize
    pretrained.write(folder, destination, shard, arch.layers + 1, nbytes, settings, model_card, others)
