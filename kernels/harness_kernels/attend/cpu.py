"""The C++ version. `portable` runs the code for CPUs without AVX2, whatever this one has."""

import jax

from harness_kernels import native
from harness_kernels.attend.cache import Cache


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, window: jax.Array, *, portable: bool = False) -> jax.Array:
    return native.kernel("harness_attention", _like(q))(q, k, v, window, portable=portable)


def cached_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    window: jax.Array,
    cache: Cache,
    layer: jax.Array,
    start: jax.Array,
    *,
    portable: bool = False,
) -> tuple[jax.Array, Cache]:
    kernel = native.kernel("harness_cached_attention", [_like(a) for a in (q, *cache)], aliases={4: 1, 5: 2})
    mixed, keys, values = kernel(q, k, v, window, *cache, layer, start, portable=portable)
    return mixed, Cache(keys, values)
