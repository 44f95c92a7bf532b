"""The 16-bit number format of cached keys and values: square-law companding, with a scale for each head's vector.

    x[i] = code[i] * abs(code[i]) * scale

Codes are int16. `scale` is a power of two, and the low four bits of the first two codes hold its float32 exponent, so
a vector takes exactly two bytes a channel. All zeros stand for a vector of zeros, and an exponent of 255 for NaNs.

Why not bfloat16: models such as Qwen2.5 have key channels in the hundreds, of which attention reads only the small
part that varies from token to token. bfloat16 rounds those to whole numbers. This format keeps about 14 bits of a
vector's largest channel, and is about as exact as bfloat16 for a channel that is 10,000 times smaller.

`kernels/cpu/companding.h` is the same in C++, to the bit.
"""

import jax
import jax.numpy as jnp

LARGEST_CODE = 32767
_MANTISSA_BITS = 23
_NOT_FINITE = 255  # As an exponent.
_HEADROOM = 29  # The scale is this many octaves below the largest channel, whose code is then under 2 ** 15.
_NIBBLE = 16


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return (exponent << _MANTISSA_BITS).view(jnp.float32)


def encode(vectors: jax.Array) -> jax.Array:
    """float32 [..., head_dim] -> int16 codes of the same shape."""
    peak = (vectors.view(jnp.int32) & 0x7FFFFFFF).max(-1, keepdims=True) >> _MANTISSA_BITS
    finite = peak != _NOT_FINITE
    exponent = jnp.where(finite, jnp.maximum(peak - _HEADROOM, 1), _NOT_FINITE)
    scaled = jnp.where(finite, vectors * _power_of_two(254 - exponent), 0)
    roots = jnp.copysign(jnp.sqrt(jnp.abs(scaled)), scaled)

    channel = jnp.arange(vectors.shape[-1])
    step = jnp.where(channel < 2, _NIBBLE, 1)
    low_bits = jnp.select([channel == 0, channel == 1], [exponent % _NIBBLE, exponent // _NIBBLE], 0)
    most = LARGEST_CODE // step
    steps = jnp.clip(jnp.round((roots - low_bits) * (1 / step)), -most, most).astype(jnp.int32)
    return (steps * step + low_bits).astype(jnp.int16)


def decode(codes: jax.Array, axis: int = -1) -> jax.Array:
    """int16 codes, with the channels along `axis` -> float32."""
    low, high = (jax.lax.index_in_dim(codes, channel, axis).astype(jnp.int32) & _NIBBLE - 1 for channel in range(2))
    exponent = high * _NIBBLE + low
    roots = codes.astype(jnp.float32)
    return roots * jnp.abs(roots) * jnp.where(exponent == _NOT_FINITE, jnp.nan, _power_of_two(exponent))
