"""The public attention functions. Every back end but "cpu" runs the XLA version."""

import jax
import jax.numpy as jnp

from harness_kernels.attend import cpu, reference
from harness_kernels.attend.cache import Cache
from harness_kernels.backends import Backend, choose_backend


def checked(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    alike = q.ndim == k.ndim == 4 and k.shape == v.shape == (*q.shape[:2], k.shape[2], q.shape[3])
    if not alike or not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ValueError(
            "expected q [batch, t, heads, head_dim] and k, v [batch, t, a divisor of heads, head_dim], "
            f"not {q.shape}, {k.shape} and {v.shape}"
        )
    return jnp.asarray(q, jnp.float32), jnp.asarray(k, jnp.float32), jnp.asarray(v, jnp.float32)


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, window: jax.Array, *, backend: Backend | None = None
) -> jax.Array:
    """Causal attention over whole sequences. The "xla" back end is differentiable.

    Args:
        q: float32 [batch, t, heads, head_dim], already scaled.
        k, v: float32 [batch, t, kv_heads, head_dim].
        window: int32 scalar from 1; a query sees this many positions, its own included.
        backend: one that is named runs or raises; None takes the fastest here.
    """
    version = cpu if choose_backend(backend) == "cpu" else reference
    return version.attention(*checked(q, k, v), jnp.asarray(window, jnp.int32))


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
    """Writes `k` and `v` at positions `start...` of one layer, then attends to that layer's cache.

    The write is in place if the cache is a loop's carry or a donated argument. Positions past the capacity are
    dropped, and their queries see only what the cache holds. The other arguments are as for `attention`.
    """
    q, k, v = checked(q, k, v)
    cache.check(batch=k.shape[0], kv_heads=k.shape[2], head_dim=k.shape[3])
    window, layer, start = (jnp.asarray(scalar, jnp.int32) for scalar in (window, layer, start))
    version = cpu if choose_backend(backend) == "cpu" else reference
    return version.cached_attention(q, k, v, window, cache, layer, start)
