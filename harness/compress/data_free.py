"""Packs the embedding and the head, and makes quick 8-bit copies of whole models. Neither needs any text."""

import dataclasses

import jax
import numpy as np

import harness_kernels as kernels
from harness import progress
from harness.compress import quantize
from harness.compress.recipe import data_free_steps
from harness.compress.sizes import table_format
from harness.models import artifact
from harness.models.checkpoint import Checkpoint
from harness.models.decoder import Decoder
from harness.workspace.arrays import Arrays

_ROWS = 8192  # At a time, to bound memory. A multiple of the tile.


def _pack_table(table: np.ndarray, bits: int) -> kernels.Packed:
    parts = [
        quantize.quantize(data_free_steps(bits), table[i : i + _ROWS], None, bits, 0)[0]
        for i in range(0, len(table), _ROWS)
    ]
    words, scales = (np.concatenate([getattr(part, field) for part in parts], axis=1) for field in ("words", "scales"))
    return dataclasses.replace(parts[0], words=words, scales=scales, rows=len(table))  # type: ignore[arg-type]


def pack_ends(checkpoint: Checkpoint, bits: int) -> Arrays:
    weights: dict[str, kernels.Packed | np.ndarray] = {}
    for name, value in checkpoint.ends_arrays().items():
        if name not in checkpoint.arch.tables:
            weights[name] = value
        elif bits == 16:
            weights[name] = value if value.itemsize == 2 else value.astype(jax.numpy.bfloat16)
        else:
            weights[name] = _pack_table(value[0], bits)
    return artifact.flatten(weights)


def eight_bit_decoder(checkpoint: Checkpoint, title: str) -> Decoder:
    """A near copy that is a quarter of the size of float32, and faster: for writing text, not for measuring."""
    arch, steps, blocks = checkpoint.arch, data_free_steps(8), []
    for layer in progress.track(range(arch.layers), title):
        weights: dict[str, kernels.Packed | np.ndarray] = {}
        for name, value in checkpoint.block_arrays(layer).items():
            is_matrix = name in arch.matrices
            weights[name] = (
                quantize.join([quantize.quantize(steps, w, None, 8, 0)[0] for w in value]) if is_matrix else value
            )
        blocks.append(artifact.flatten(weights))
    formats = artifact.Formats((dict.fromkeys(arch.matrices, steps.format(8)),) * arch.layers, table_format(8))
    return artifact.PackedModel(arch, formats, blocks.__getitem__, lambda: pack_ends(checkpoint, 8)).decoder()
