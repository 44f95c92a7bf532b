"""The C++ version. `lanes` is as for the product."""

import dataclasses
from typing import get_args

import jax
import numpy as np

from harness_kernels import native
from harness_kernels.kv.format import Codec, PackedCache, Scaling


def describe(codec: Codec, cache: PackedCache) -> tuple[list[jax.Array], np.ndarray]:
    """The arrays that a kernel only reads, and the numbers that say how. kv_call.cc takes them in this order."""
    format = codec.format
    scalings = map(get_args(Scaling).index, format.scalings)
    numbers = [*scalings, format.group, format.page, format.sinks, format.recent, format.span, cache.capacity]
    return [codec.rows, cache.turns, *codec.keys, *codec.values], np.array(numbers, np.int64)


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    window: jax.Array,
    codec: Codec,
    cache: PackedCache,
    layer: jax.Array,
    start: jax.Array,
    count: jax.Array,
    *,
    lanes: int = 16,
) -> tuple[jax.Array, PackedCache]:
    arrays, format = describe(codec, cache)
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (q, cache.words, cache.exact)]
    mixed, words, exact = native.kernel("harness_packed_attention", results, aliases={4: 1, 5: 2})(
        q, k, v, window, cache.words, cache.exact, layer, start, count, *arrays, format=format, lanes=np.int64(lanes)
    )
    return mixed, dataclasses.replace(cache, words=words, exact=exact)
