"""Random packed matrices beside the float64 matrices that they stand for, worked out from the raw codes."""

import jax
import ml_dtypes
import numpy as np
import scipy.linalg

from harness_kernels import Format, Packed, pack


def _bfloat16(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float64)


def _pack_by_the_book(codes, bits):
    """The layout as formats.py words it, one code at a time: [rows, padded] -> [rows, chunks * bits]."""
    chunks = codes.reshape(len(codes), -1, 32).astype(np.uint32)
    words, done = np.zeros((*chunks.shape[:2], bits), np.uint32), 0
    for width in (w for w in (8, 4, 2, 1) if bits & w):
        for column in range(32):
            pair, half = divmod(column, 2)
            field = (chunks[..., column] >> done) % 2**width
            words[..., done + pair * width // 16] |= field << (pair * width % 16 + 16 * half)
        done += width
    return words.reshape(len(codes), -1)


def _tiles(array, dtype):
    padded = np.pad(array, ((0, -len(array) % 16), (0, 0)))
    return padded.reshape(-1, 16, array.shape[1]).swapaxes(1, 2)[None].astype(dtype)


class Matrix:
    """One matrix, with every stored number drawn at random unless it is given."""

    def __init__(self, rng, format: Format, rows, columns, *, code=None, zero_byte=None):
        self.format, self.rows, self.columns = format, rows, columns
        padded = columns + -columns % 32
        group = format.group or padded
        per_group = (rows, -(-padded // group))
        self.codes = rng.integers(2**format.bits, size=(rows, padded))
        self.zero_bytes = rng.integers(256, size=per_group)
        if code is not None:
            self.codes[:] = code
        if zero_byte is not None:
            self.zero_bytes[:] = zero_byte
        self.scales = _bfloat16(rng.uniform(0.5, 2, per_group) * rng.choice([-1, 1], per_group) / 2**format.bits)
        self.zeros = None if format.symmetric else self.zero_bytes / 2 ** (8 - format.bits)
        self.multipliers = _bfloat16(rng.uniform(0.5, 2, padded)) if format.scaled else None

        owner = np.arange(padded) // group
        zero = (2**format.bits - 1) / 2 if format.symmetric else self.zeros[:, owner]
        dense = self.scales[:, owner] * (self.codes - zero)
        block = np.gcd(format.hadamard, padded)
        dense = (dense.reshape(-1, block) @ scipy.linalg.hadamard(block) / np.sqrt(block)).reshape(rows, padded)
        self.dense = (dense * self.multipliers if format.scaled else dense)[:, :columns]

    def packed_by_the_book(self) -> Packed:
        return Packed(
            words=_tiles(_pack_by_the_book(self.codes, self.format.bits), np.uint32),
            scales=_tiles(self.scales, ml_dtypes.bfloat16),
            zeros=None if self.zeros is None else _tiles(self.zero_bytes, np.uint8),
            multipliers=None if self.multipliers is None else self.multipliers[None].astype(ml_dtypes.bfloat16),
            format=self.format,
            rows=self.rows,
            columns=self.columns,
        )

    def packed_by_the_library(self) -> Packed:
        return pack(self.codes, self.scales, self.zeros, self.multipliers, format=self.format, columns=self.columns)


def random_stack(rng, format, rows, columns, count=1, **fixed) -> tuple[Packed, np.ndarray]:
    """A packed stack, and its float64 values [count, rows, columns]."""
    matrices = [Matrix(rng, format, rows, columns, **fixed) for _ in range(count)]
    stack = jax.tree.map(lambda *arrays: np.concatenate(arrays), *(m.packed_by_the_book() for m in matrices))
    return stack, np.stack([m.dense for m in matrices])
