"""The KV cache, which has one layout for every back end.

Positions come in pages of 16. Within a page of keys they are the innermost axis, so that a vector lane is one
position while scoring and one channel while mixing values, and neither step has to sum across lanes.

bfloat16 is held as its bits, in uint16: to update a bfloat16 array, XLA's CPU compiler converts all of it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

PAGE = 16
CACHE_HEAD_AXIS = 2  # Of both arrays. A cache that is split along it is a cache for those heads.


class Cache(NamedTuple):
    """Keys and values of every layer. The layout is private to this package."""

    keys: jax.Array  # [layers, batch, kv_heads, pages, head_dim, 16]
    values: jax.Array  # [layers, batch, kv_heads, pages, 16, head_dim]

    @property
    def capacity(self) -> int:
        return self.keys.shape[3] * PAGE

    def check(self, batch: int, kv_heads: int, head_dim: int) -> None:
        """Raises `ValueError` unless this is a cache for keys and values of that shape."""
        outer = (len(self.keys), batch, kv_heads, self.capacity // PAGE)
        if (self.keys.shape, self.values.shape) != ((*outer, head_dim, PAGE), (*outer, PAGE, head_dim)):
            raise ValueError(f"the cache was not made for batch {batch} and {kv_heads} KV heads of size {head_dim}")


def empty_cache(
    layers: int,
    batch: int,
    capacity: int,
    kv_heads: int,
    head_dim: int,
    dtype: jax.typing.DTypeLike = jnp.bfloat16,
    sharding: jax.sharding.Sharding | None = None,
) -> Cache:
    """Room for `capacity` positions, a multiple of 16, in bfloat16 or float32."""
    if capacity <= 0 or capacity % PAGE:
        raise ValueError(f"capacity must be a positive multiple of {PAGE}, not {capacity}")
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float32):
        raise ValueError(f"a cache holds bfloat16 or float32, not {jnp.dtype(dtype)}")
    stored = jnp.uint16 if jnp.dtype(dtype) == jnp.bfloat16 else jnp.float32
    outer = (layers, batch, kv_heads, capacity // PAGE)
    return Cache(
        *(jnp.zeros((*outer, *page), stored, device=sharding) for page in ((head_dim, PAGE), (PAGE, head_dim)))
    )


def encode(values: jax.Array, stored: jax.typing.DTypeLike) -> jax.Array:
    return values.astype(jnp.bfloat16).view(jnp.uint16) if stored == jnp.uint16 else values


def decode(stored: jax.Array) -> jax.Array:
    return (stored.astype(jnp.uint32) << 16).view(jnp.float32) if stored.dtype == jnp.uint16 else stored
