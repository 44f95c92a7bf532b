"""The packed cache in NumPy, a token at a time and in float64, from the description in kv/format.py."""

import ml_dtypes
import numpy as np


def floats(bits):
    return np.asarray(bits).astype(np.uint16).view(ml_dtypes.bfloat16).astype(np.float64)


def as_exact(x):
    """What a 16-bit cache holds of [..., head_dim], from the description in attend/companding.py."""
    x = np.asarray(x, np.float32)
    exponent = np.frexp(np.abs(x).max(-1, keepdims=True))[1] - 30
    roots = np.copysign(np.sqrt(np.abs(np.ldexp(x, -exponent))), x)
    codes = np.clip(np.round(roots), -32767, 32767).astype(np.float64)
    nibbles = np.concatenate(np.divmod(exponent + 127, 16)[::-1], axis=-1).astype(np.float32)
    codes[..., :2] = np.clip(np.round((roots[..., :2] - nibbles) / 16), -2047, 2047) * 16 + nibbles
    return np.ldexp(codes * np.abs(codes), exponent)


def turn(x, angles):
    first, second = np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def stored(codec, cache, layer, side):
    """What the words stand for: [batch, tokens, heads, head_dim]."""
    format, coder, words = codec.format, codec.sides[side], np.asarray(cache.words).astype(np.int64)
    pages, all_rows = format.pages(cache.capacity), np.asarray(codec.rows).ravel()
    first, rows, (batch, heads) = (
        all_rows[: 2 * layer + side].sum() * pages,
        all_rows[2 * layer + side],
        words.shape[:2],
    )
    dim = coder.fields.shape[-1]
    x, channel = np.zeros((batch, pages * format.page, heads, dim)), np.arange(dim)
    for b, head, position in np.ndindex(batch, heads, pages * format.page):
        mean, spread, linear, cubic, _ = floats(coder.channels[layer, head])
        row, shift, width = np.asarray(coder.fields[layer, head]).astype(np.int64)
        number, lane = divmod(position, format.page)
        page = words[b, head, first + number * rows :][:rows]
        u = (page[row, lane] >> shift & 2**width - 1) - (2**width - 1) / 2
        if format.scalings[side] == "norm":
            octave, quarter = divmod(page[0, lane] >> 27, 4)
            scale, zero = 2.0 ** (octave - 4) * (1 + quarter / 4), 0
        else:
            size = format.group if format.scalings[side] == "token" else format.page
            ranges = page[rows - -(-dim // size) :]
            pairs = ranges[channel // size, lane if format.scalings[side] == "token" else channel % size]
            scale, zero = floats(pairs >> 16), floats(pairs & 0xFFFF)
        y = (u * (linear + cubic * u * u) * scale + zero) * spread
        y = (y @ floats(coder.basis[layer, head]) if coder.basis.size else y) + mean
        if format.span and not side:
            y = turn(y, position // format.span * format.span * np.asarray(codec.frequencies, np.float64))
        x[b, position, head] = y
    return x


def attention(q, k, v, window, codec, cache, layer):
    """Of a whole sequence, given the cache that it has left."""
    format, group, mixed = codec.format, q.shape[2] // k.shape[2], np.zeros(q.shape)
    packed = [stored(codec, cache, layer, side) for side in range(2)]
    for position in range(q.shape[1]):
        end = max(position + 1 - format.recent, 0) // format.page * format.page
        keys, values = as_exact(k[:, : position + 1]), as_exact(v[:, : position + 1])
        keys[:, format.sinks : end], values[:, format.sinks : end] = (x[:, format.sinks : end] for x in packed)
        keys, values = (x[:, -window:].repeat(group, axis=2) for x in (keys, values))
        scores = np.einsum("bhd,bthd->bht", q[:, position], keys)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed[:, position] = np.einsum("bht,bthd->bhd", weights / weights.sum(-1, keepdims=True), values)
    return mixed
