"""A packed cache's codec as it is stored."""

from typing import Any

import numpy as np

import harness_kernels as kernels
from harness.models.architecture import Architecture
from harness.workspace import arrays
from harness.workspace.arrays import Arrays
from harness_kernels.kv import fields
from harness_kernels.kv.format import Coder

SIDES = ("keys", "values")


def flatten(codec: kernels.Codec) -> Arrays:
    coders = zip(SIDES, codec.sides, strict=True)
    parts = {f"{side}.{name}": array for side, coder in coders for name, array in coder._asdict().items()}
    return {name: np.asarray(array) for name, array in (parts | {"rows": codec.rows}).items() if array.size}


def restore(arch: Architecture, format: kernels.CacheFormat, stored: Arrays) -> kernels.Codec:
    """Raises `ValueError`, `TypeError` or `LookupError` if the arrays are not those of a codec for this model."""
    none = {"basis": np.zeros((arch.layers, arch.kv_heads, 0, 0), np.uint16)}
    sides: list[dict[str, Any]] = [none | arrays.select(stored, side) for side in SIDES]
    keys, values = (Coder(**parts) for parts in sides)
    if keys.fields.shape != (arch.layers, arch.kv_heads, 3, arch.head_dim):
        raise ValueError("the cache's codec is for another model")
    return fields.codec(format, keys, values, stored["rows"], arch.rope.usual_frequencies(arch.head_dim))
