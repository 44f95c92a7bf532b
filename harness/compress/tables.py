"""Packs the embedding and the head."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.compress import quantize, sizes
from harness.compress.profile import Sample
from harness.models import artifact
from harness.models.checkpoint import Checkpoint
from harness.workspace.arrays import Arrays

_ROWS = 8192  # At a time, to bound memory. A multiple of the tile.


def _pack_table(table: np.ndarray, bits: int, sample: Sample | None) -> kernels.Packed:
    """All parts get the same statistics, and so the same multipliers."""
    steps, rms, moment = sizes.QUICK_STEPS, np.ones(table.shape[1], np.float32), quantize.white_noise(table.shape[1])
    if sample:
        steps, rms, moment = sizes.TABLE_STEPS, sample.column_rms, sample.moment
    parts = [
        quantize.pack(steps, solution)
        for i in range(0, len(table), _ROWS)
        for solution in quantize.solve(steps, table[i : i + _ROWS], rms, moment, [bits], 0)
    ]
    words, scales = (np.concatenate([getattr(part, field) for part in parts], axis=1) for field in ("words", "scales"))
    return dataclasses.replace(parts[0], words=words, scales=scales, rows=len(table))  # type: ignore[arg-type]


def pack_ends(checkpoint: Checkpoint, bits: int, samples: Mapping[str, list[Sample]] | None = None) -> Arrays:
    """With the profile's samples, errors are steered away from the directions that the head's inputs take."""
    weights: dict[str, kernels.Packed | np.ndarray] = {}
    for name, value in checkpoint.ends_arrays().items():
        if name not in checkpoint.arch.tables:
            weights[name] = value
        elif bits == 16:
            weights[name] = value if value.itemsize == 2 else value.astype(jnp.bfloat16)
        else:
            weights[name] = _pack_table(value[0], bits, samples[name][0] if samples else None)
    return artifact.flatten(weights)
