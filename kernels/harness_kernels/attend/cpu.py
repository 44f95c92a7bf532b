"""The C++ version. `lanes` is as for the product."""

import jax
import numpy as np

from harness_kernels import native
from harness_kernels.attend.cache import Cache


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, window: jax.Array, *, lanes: int = 16) -> jax.Array:
    return native.kernel("harness_attention", _like(q))(q, k, v, window, lanes=np.int64(lanes))


def cached_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    window: jax.Array,
    cache: Cache,
    layer: jax.Array,
    start: jax.Array,
    *,
    lanes: int = 16,
) -> tuple[jax.Array, Cache]:
    kernel = native.kernel("harness_cached_attention", [_like(a) for a in (q, *cache)], aliases={4: 1, 5: 2})
    mixed, keys, values = kernel(q, k, v, window, *cache, layer, start, lanes=np.int64(lanes))
    return mixed, Cache(keys, values)
