"""The plain XLA version."""

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from harness_kernels.attend.cache import PAGE, Cache, decode, encode

_SHORTEST_CHUNK = 128
_MOST_CHUNKS = 8  # Each is compiled apart, and eight already skip 7/8 of the masked half.
_PAGES_PER_STEP = 16
_MASKED = float(jnp.finfo(jnp.float32).min)  # Finite, so that a step in which a query sees nothing makes no NaN.


def _by_kv_head(q: jax.Array, kv_heads: int) -> jax.Array:
    """[batch, t, heads, head_dim] -> [batch, kv_heads, t * group, head_dim]"""
    batch, t, _, head_dim = q.shape
    return q.reshape(batch, t, kv_heads, -1).swapaxes(1, 2).reshape(batch, kv_heads, -1, head_dim)


def _by_position(mixed: jax.Array, t: int) -> jax.Array:
    """The inverse of `_by_kv_head`."""
    batch, kv_heads, _, head_dim = mixed.shape
    return mixed.reshape(batch, kv_heads, t, -1).swapaxes(1, 2).reshape(batch, t, -1, head_dim)


def _visible(queries: jax.Array, keys: jax.Array, window: jax.Array) -> jax.Array:
    distance = queries[:, None] - keys
    return (distance >= 0) & (distance < window)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, window: jax.Array) -> jax.Array:
    t, kv_heads = k.shape[1:3]
    group = q.shape[2] // kv_heads
    q, k, v = _by_kv_head(q, kv_heads), k.transpose(0, 2, 3, 1), v.swapaxes(1, 2)
    size = max(_SHORTEST_CHUNK, -(-t // _MOST_CHUNKS))
    chunks = []
    for begin in range(0, t, size):
        end = min(begin + size, t)
        scores = jnp.matmul(q[:, :, begin * group : end * group], k[..., :end], precision="highest")
        visible = _visible(jnp.arange(begin * group, end * group) // group, jnp.arange(end), window)
        scores = jnp.where(visible, scores, _MASKED)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        chunks.append(jnp.matmul(weights, v[:, :, :end], precision="highest") / weights.sum(-1, keepdims=True))
    return _by_position(jnp.concatenate(chunks, 2), t)


def _pages(array: jax.Array, layer: jax.Array, first: jax.Array, count: int) -> jax.Array:
    """Some of a layer's pages, in the cache's own order in memory.

    Left to choose, XLA's GPU compiler transposes the whole cache at each step to suit what reads these few pages.
    """
    pages = jax.lax.dynamic_slice(array, (layer, 0, 0, first, 0, 0), (1, *array.shape[1:3], count, *array.shape[4:]))
    return with_layout_constraint(pages, Layout(major_to_minor=tuple(range(array.ndim))))


def _write(array: jax.Array, new: jax.Array, layer: jax.Array, start: jax.Array, *, transposed: bool) -> jax.Array:
    """Rewrites the pages that `new` [batch, t, kv_heads, head_dim] falls on. Positions past the end are dropped."""
    batch, t, kv_heads, head_dim = new.shape
    pages = min((t + 2 * PAGE - 2) // PAGE, array.shape[3])
    first = jnp.minimum(start // PAGE, array.shape[3] - pages)
    source = first * PAGE + jnp.arange(pages * PAGE) - start
    fresh = ((source >= 0) & (source < t)).reshape(pages, PAGE, 1)
    update = jnp.take(encode(new, array.dtype).swapaxes(1, 2), source, axis=2, mode="clip")
    update = update.reshape(1, batch, kv_heads, pages, PAGE, head_dim)
    if transposed:
        fresh, update = fresh.mT, update.mT
    update = jnp.where(fresh, update, _pages(array, layer, first, pages))
    return jax.lax.dynamic_update_slice(array, update, (layer, 0, 0, first, 0, 0))


def cached_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, window: jax.Array, cache: Cache, layer: jax.Array, start: jax.Array
) -> tuple[jax.Array, Cache]:
    batch, t, kv_heads, head_dim = k.shape
    cache = Cache(
        _write(cache.keys, k, layer, start, transposed=True), _write(cache.values, v, layer, start, transposed=False)
    )
    queries = _by_kv_head(q, kv_heads)
    positions = start + jnp.arange(queries.shape[2]) // (q.shape[2] // kv_heads)
    pages = min(_PAGES_PER_STEP, cache.capacity // PAGE)
    span = pages * PAGE

    def read(array: jax.Array, first: jax.Array) -> jax.Array:
        return decode(_pages(array, layer, first // PAGE, pages)[0])

    def step(i: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        old_peak, total, mixed = state
        first = jnp.minimum(i * span, cache.capacity - span)  # The last step may overlap the one before.
        keys = read(cache.keys, first).swapaxes(2, 3).reshape(batch, kv_heads, head_dim, span)
        values = read(cache.values, first).reshape(batch, kv_heads, span, head_dim)
        held = first + jnp.arange(span)
        visible = _visible(positions, held, window) & (held >= i * span)
        scores = jnp.where(visible, jnp.matmul(queries, keys, precision="highest"), _MASKED)
        peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.where(visible, jnp.exp(scores - peak), 0), jnp.exp(old_peak - peak)
        total = total * decay + weights.sum(-1, keepdims=True)
        return peak, total, mixed * decay + jnp.matmul(weights, values, precision="highest")

    begin, end = jnp.maximum(start + 1 - window, 0), jnp.minimum(start + t, cache.capacity)
    zeros = jnp.zeros_like(queries[..., :1])
    initial = (zeros + _MASKED, zeros, jnp.zeros_like(queries))
    _, total, mixed = jax.lax.fori_loop(begin // span, -(-end // span), step, initial)
    return _by_position(mixed / jnp.where(total == 0, 1, total), t), cache
