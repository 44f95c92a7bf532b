"""Models with true widths and random weights: a checkpoint of one layer, and a whole packed one."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from harness.models import architecture, artifact, source, tensors
from harness.models.architecture import Architecture
from harness.models.families import FAMILIES
from harness.models.mixed import Mixed, distinct
from harness.quantities import MIB
from harness_kernels import samples

_SHARD_BYTES = 512 * MIB


def one_layer(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with one layer, and only enough tokens to span the residual stream."""
    arch = architecture.from_config(config)
    cut = {"num_hidden_layers": 1, "vocab_size": min(arch.vocabulary, 2 * arch.hidden), "dtype": "bfloat16"}
    return {key: value for key, value in config.items() if key != "layer_types"} | cut


def _deviation(arch: Architecture, name: str, columns: int) -> float:
    """Such that the embedding, attention and the MLP each have a like part in the layer's output."""
    gains = {"o": 1 / arch.residual_scale, "down": math.sqrt(arch.active_experts or 1) / arch.residual_scale}
    return 1 / arch.embedding_scale if name == "embedding" else gains.get(name, 1) / math.sqrt(columns)


def write(folder: Path, config: Mapping[str, Any], seed: int) -> None:
    """`config` is from `one_layer`."""
    arch, rng = architecture.from_config(config), np.random.default_rng(seed)
    wanted = tensors.ends(arch) | tensors.block(arch, FAMILIES[arch.family].layouts[0], 0)
    weight_map: dict[str, str] = {}
    shard: dict[str, np.ndarray] = {}
    for number, (name, tensor) in enumerate(wanted.items(), 1):
        if tensor.holds[0].endswith("norm"):
            values = np.ones(tensor.shape, np.float32)
        else:
            values = rng.standard_normal(tensor.shape, np.float32)
            values *= _deviation(arch, tensor.holds[0], tensor.shape[-1])
        shard[name] = values.astype(jnp.bfloat16)
        if number == len(wanted) or sum(array.nbytes for array in shard.values()) >= _SHARD_BYTES:
            safetensors.numpy.save_file(shard, folder / (file := f"model-{number}.safetensors"))
            weight_map |= dict.fromkeys(shard, file)
            shard.clear()
    (folder / source.INDEX).write_text(json.dumps({"weight_map": weight_map}))
    (folder / source.CONFIG).write_text(json.dumps(config))


def packed(arch: Architecture, formats: artifact.Formats) -> artifact.PackedModel:
    """It runs as fast as a real model in these formats, and says nothing."""

    def block(layer: int) -> dict[str, np.ndarray]:
        rng, weights = np.random.default_rng(layer), dict[str, Any]()
        for name, (_, rows, columns) in arch.matrices.items():
            own = formats.blocks[layer][name]
            stacks = {f: samples.stack(f, rows, columns, own.count(f), int(rng.integers(2**32))) for f in distinct(own)}
            weights[name] = Mixed(own, stacks)
        for name, shape in arch.vectors.items():
            weights[name] = ("norm" in name) + rng.standard_normal(shape, np.float32) / 10
        return artifact.flatten(weights)

    def ends() -> dict[str, np.ndarray]:
        assert formats.tables is not None
        shape = arch.vocabulary, arch.hidden
        tables = {name: samples.stack(formats.tables, *shape, seed=i) for i, name in enumerate(arch.tables)}
        return artifact.flatten({**tables, "norm": np.ones(arch.hidden, np.float32)})

    return artifact.PackedModel(arch, formats, block, ends)
