"""Lays codes and scales out in ggml's blocks. The `gguf` package can only round floats, and only to some types."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from harness.export.native import BlockMatrix, CodedMatrix
from harness_kernels import ggml


class _Blocks(NamedTuple):
    """The numbers of some blocks, as `harness_kernels.ggml` defines them. Each is [blocks, numbers of a block]."""

    codes: np.ndarray
    multiples: np.ndarray
    minimums: np.ndarray
    scales: np.ndarray  # float16


def _pack_bits(values: np.ndarray, bits: int, run: int, shift: int = 0) -> np.ndarray:
    """Packs `bits` bits of each value, from `shift` up. A byte holds values that lie `run` apart, the first lowest."""
    fields = ((values >> shift).astype(np.uint8) & 2**bits - 1).reshape(len(values), -1, 8 // bits, run)
    return np.bitwise_or.reduce(fields << np.arange(0, 8, bits, dtype=np.uint8)[:, None], 2).reshape(len(values), -1)


def _bytes(values: np.ndarray) -> np.ndarray:
    """Returns each value's lowest byte."""
    return values.astype(np.uint8)


def _signs_and_multiple(signs: np.ndarray, multiples: np.ndarray) -> np.ndarray:
    """Returns a word for each group: four codes' seven sign bits, and then the multiple."""
    fields = np.dstack([signs.reshape(*multiples.shape, 4), multiples]).astype(np.uint32)
    return np.bitwise_or.reduce(fields << np.arange(0, 32, 7, dtype=np.uint32), 2).astype("<u4")


def _two_points(codes: np.ndarray, bits: int) -> np.ndarray:
    """Returns the numbers of each code's two points of four weights, side by side."""
    return (np.dstack([codes, codes >> bits]) & 2**bits - 1).reshape(len(codes), -1)


def _iq2_xxs(b: _Blocks) -> list[np.ndarray]:
    words = np.dstack([_bytes(b.codes).view("<u4"), _signs_and_multiple(b.codes >> 8, b.multiples)])
    return [b.scales, words.reshape(len(words), -1)]


def _iq2_s(b: _Blocks) -> list[np.ndarray]:
    return [
        b.scales,
        _bytes(b.codes),
        _bytes(b.codes >> 10),
        _pack_bits(b.codes, 2, 1, 8),
        _pack_bits(b.multiples, 4, 1),
    ]


def _iq3_s(b: _Blocks) -> list[np.ndarray]:
    points = _two_points(b.codes, 9)
    return [b.scales, _bytes(points), _pack_bits(points, 1, 1, 8), _bytes(b.codes >> 18), _pack_bits(b.multiples, 4, 1)]


def _q3_k(b: _Blocks) -> list[np.ndarray]:
    multiples = b.multiples + 32
    codes = [_pack_bits(b.codes, 1, 32, 2), _pack_bits(b.codes, 2, 32)]
    return [*codes, _pack_bits(multiples, 4, 8), _pack_bits(multiples, 2, 4, 4), b.scales]


def _six_bit_pairs(b: _Blocks) -> np.ndarray:
    """Packs eight multiples and minimums. The first four of each have a byte, with the top bits of the others."""
    firsts = [part[:, :4] | part[:, 4:] >> 4 << 6 for part in (b.multiples, b.minimums)]
    return _bytes(np.hstack([*firsts, b.multiples[:, 4:] & 15 | b.minimums[:, 4:] << 4]))


def _iq4_xs(b: _Blocks) -> list[np.ndarray]:
    multiples = b.multiples + 32
    return [b.scales, _pack_bits(multiples, 2, 1, 4), _pack_bits(multiples, 4, 1), _pack_bits(b.codes, 4, 16)]


_LAYOUTS: Mapping[str, Callable[[_Blocks], list[np.ndarray]]] = {
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": lambda b: [b.scales, b.codes.astype("<u2"), _pack_bits(b.multiples, 4, 1)],
    "IQ2_S": _iq2_s,
    "Q2_K": lambda b: [_bytes(b.multiples | b.minimums << 4), _pack_bits(b.codes, 2, 32), b.scales],
    "IQ3_XXS": lambda b: [b.scales, _bytes(_two_points(b.codes, 8)), _signs_and_multiple(b.codes >> 16, b.multiples)],
    "IQ3_S": _iq3_s,
    "Q3_K": _q3_k,
    "IQ4_XS": _iq4_xs,
    "IQ4_NL": lambda b: [b.scales, _pack_bits(b.codes, 4, 16)],
    "Q4_K": lambda b: [b.scales, _six_bit_pairs(b), _pack_bits(b.codes, 4, 32)],
    "Q5_0": lambda b: [b.scales, _pack_bits(b.codes, 1, 1, 4), _pack_bits(b.codes, 4, 16)],
    "Q5_K": lambda b: [b.scales, _six_bit_pairs(b), _pack_bits(b.codes, 1, 32, 4), _pack_bits(b.codes, 4, 32)],
    "Q6_K": lambda b: [_pack_bits(b.codes, 4, 64), _pack_bits(b.codes, 2, 32, 4), _bytes(b.multiples), b.scales],
    "Q8_0": lambda b: [b.scales, _bytes(b.codes) - np.uint8(127)],
}


def _lay_out(name: str, rows: int, blocks: _Blocks) -> np.ndarray:
    parts = _LAYOUTS[name](_Blocks(*map(np.ascontiguousarray, blocks._replace(scales=blocks.scales.astype("<f2")))))
    return np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in parts]).reshape(rows, -1)


def encode_blocks(matrix: BlockMatrix) -> np.ndarray:
    """Returns a matrix that has a block type as ggml's blocks, [rows, bytes]."""
    arrays = matrix.codes, matrix.multiples, matrix.minimums, matrix.scales
    return _lay_out(matrix.kind.name, len(matrix.codes), _Blocks(*(a.reshape(-1, a.shape[2]) for a in arrays)))


def encode(matrix: CodedMatrix) -> np.ndarray:
    """Returns a matrix of levels and scales as ggml's blocks, [rows, bytes].

    A block's scale is the greatest common divisor of those of its groups, so nothing is rounded.
    """
    scheme = matrix.scheme
    scales = matrix.scales.reshape(-1, scheme.block // scheme.group)
    multiples = np.ones(scales.shape, np.int64)
    if scheme.multiples:
        steps = (scales.astype(np.float64) / scheme.finest).astype(np.int64)
        divisor = np.maximum(np.gcd.reduce(steps, 1, keepdims=True), 1)
        kind = ggml.TYPES[scheme.name]
        multiples = (steps // divisor).repeat(scheme.group // kind.group, 1)
        # With a minimum that has the same multiple, the levels keep their place around zero.
        scales = divisor * scheme.finest * np.array([1, -scheme.levels[0]][: kind.block_scales])
    blocks = _Blocks(matrix.codes.reshape(-1, scheme.block), multiples, multiples, scales)
    return _lay_out(scheme.name, len(matrix.codes), blocks)
