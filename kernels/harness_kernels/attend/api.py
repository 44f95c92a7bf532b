"""The public attention functions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from harness_kernels.backends import Backend


class Cache(NamedTuple):
    """Keys and values of every layer. The layout is private to this package."""

    keys: jax.Array
    values: jax.Array


def empty_cache(
    layers: int, batch: int, capacity: int, kv_heads: int, head_dim: int, dtype: jax.typing.DTypeLike = jnp.bfloat16
) -> Cache:
    """Room for `capacity` positions, in bfloat16 or float32."""
    shape = (layers, batch, capacity, kv_heads, head_dim)
    return Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, start: jax.Array | int, window: jax.Array) -> jax.Array:
    b, t, h, d = q.shape
    scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(b, t, k.shape[2], -1, d), k, precision="highest")
    distance = (start + jnp.arange(t))[:, None] - jnp.arange(k.shape[1])
    weights = jax.nn.softmax(jnp.where((distance >= 0) & (distance < window), scores, -jnp.inf))
    return jnp.einsum("bkgts,bskd->btkgd", weights, v, precision="highest").reshape(b, t, h, d)


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, window: jax.Array, *, backend: Backend | None = None
) -> jax.Array:
    """Causal attention over whole sequences. The "xla" back end is differentiable.

    Args:
        q: float32 [batch, t, heads, head_dim], already scaled.
        k, v: float32 [batch, t, kv_heads, head_dim].
        window: int32 scalar; a query sees this many positions, its own included.
        backend: one that is named runs or raises; None takes the fastest here.
    """
    return _attend(q, k, v, 0, window)


def cached_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    window: jax.Array,
    cache: Cache,
    layer: jax.Array,
    start: jax.Array,
    *,
    backend: Backend | None = None,
) -> tuple[jax.Array, Cache]:
    """Writes `k` and `v` at positions `start...` of one layer, in place, then attends to that layer's cache."""
    at = (layer, 0, start, 0, 0)
    cache = Cache(*(jax.lax.dynamic_update_slice(c, n[None].astype(c.dtype), at) for c, n in zip(cache, (k, v), strict=True)))
    keys, values = (c[layer].astype(jnp.float32) for c in cache)
    return _attend(q, keys, values, start, window), cache
