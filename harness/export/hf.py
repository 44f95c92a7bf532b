"""A dequantized folder that transformers loads like the original."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import harness_kernels as kernels
from harness import progress
from harness.errors import InputError
from harness.models import artifact, rotation, source, tensors
from harness.models.families import FAMILIES
from harness.models.mixed import Mixed
from harness.plan import cost
from harness.workspace import files

Weight = Mixed | kernels.Packed | np.ndarray


def _floats(weight: Weight, dtype: np.dtype) -> np.ndarray:
    if isinstance(weight, kernels.Packed):
        weight = Mixed.of([weight])
    if isinstance(weight, Mixed):
        return np.stack([np.asarray(weight.dequantize(e)).astype(dtype) for e in range(len(weight.formats))])
    return weight.astype(dtype)


def export(folder: Path, destination: Path, dtype_name: str) -> None:
    """Writes one shard for each layer, so that only one is in memory at a time. Only float32 is exact."""
    staging = destination / ".export"  # Inside, because the folder may be a mount or the working directory.
    if destination.exists() and (
        not destination.is_dir() or any(staging.name not in path.name for path in destination.iterdir())
    ):
        raise InputError(f"{destination} already holds something. Name a new or empty folder.")
    model, dtype = artifact.load(folder), jnp.dtype(dtype_name)
    arch, shards = model.arch, model.arch.layers + 1
    cost.check_disk({destination: arch.parameters * dtype.itemsize})
    with files.building(staging) as partial:
        shard_of: dict[str, str] = {}
        tables, norm, signs = model.ends()
        for layer in progress.track(range(shards), "Exporting"):
            weights: dict[str, Weight]
            if layer < arch.layers:
                matrices, vectors = model.block(layer)
                weights, names = {**matrices, **vectors}, tensors.block(arch, FAMILIES[arch.family].layouts[0], layer)
            else:
                weights, names = {**tables, "norm": norm}, tensors.ends(arch)
            shard = f"model-{layer + 1:05d}-of-{shards:05d}.safetensors"
            if signs is not None:
                exact = {name: _floats(weight, np.dtype(np.float32)) for name, weight in weights.items()}
                weights = dict(rotation.turn_weights(exact, signs, back=True))
            values = tensors.scatter(names, {name: _floats(weight, dtype) for name, weight in weights.items()})
            safetensors.numpy.save_file(values, partial / shard, metadata={"format": "pt"})
            shutil.copymode(folder / artifact.MANIFEST, partial / shard)  # safetensors leaves it private.
            shard_of |= dict.fromkeys(values, shard)
        index = {"metadata": {"total_size": arch.parameters * dtype.itemsize}, "weight_map": shard_of}
        (partial / source.INDEX).write_text(json.dumps(index, indent=2))
        for name in source.SUPPORT_FILES:
            if (folder / name).exists():
                shutil.copyfile(folder / name, partial / name)
        config = source.read_json(folder / source.CONFIG) | {"dtype": dtype_name, "torch_dtype": dtype_name}
        (partial / source.CONFIG).write_text(json.dumps(config, indent=2))
    for path in sorted(staging.iterdir(), key=lambda path: path.name == source.CONFIG):  # Nothing loads without it.
        path.rename(destination / path.name)
    staging.rmdir()
    if model.codec:
        progress.say("The packed KV cache is left out: transformers will use its own, unpacked one.")
