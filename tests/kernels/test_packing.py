import jax
import numpy as np
import pytest
import scipy.linalg

from harness_kernels import Format, dequantize, hadamard, take_rows

from .dense_oracle import Matrix, random_stack

FORMATS = [
    Format(2, 32, symmetric=False),
    Format(3, 64, hadamard=16, scaled=True),
    Format(4),
    Format(5, 128, symmetric=False, hadamard=256),
    Format(6, 256, scaled=True),
    Format(7, 32),
    Format(8, 0, symmetric=False),
]


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: f"{format.bits} bits")
def test_packing_follows_the_documented_layout_and_can_be_undone(format):
    matrix = Matrix(np.random.default_rng(0), format, 21, 170)
    packed = matrix.packed_by_the_library()
    jax.tree.map(np.testing.assert_array_equal, packed, matrix.packed_by_the_book())
    assert sum(array.nbytes for array in packed.arrays().values()) == format.nbytes(21, 170)
    np.testing.assert_allclose(dequantize(packed), matrix.dense, atol=1e-5)


@pytest.mark.parametrize("format", FORMATS[:2], ids=lambda format: f"{format.bits} bits")
def test_rows_are_looked_up(format):
    stack, dense = random_stack(np.random.default_rng(0), format, 21, 170)
    rows = np.array([20, 0, 16, 15, 0])
    np.testing.assert_allclose(jax.jit(take_rows)(stack, rows), dense[0, rows], atol=1e-5)


def test_dequantize_picks_from_the_stack():
    stack, dense = random_stack(np.random.default_rng(0), FORMATS[1], 5, 40, count=3)
    np.testing.assert_allclose(dequantize(stack, 2), dense[2], atol=1e-5)


def test_size_counts_padding_scales_zeros_and_multipliers():
    assert Format(4, 64).nbytes(16, 64) == 16 * (32 + 2)
    assert Format(3, 128, symmetric=False, scaled=True).nbytes(17, 130, 5) == 5 * (32 * (60 + 2 * 3) + 160 * 2)


@pytest.mark.parametrize("block", [1, 2, 64, 512])
def test_hadamard_is_sylvesters(block):
    x = np.random.default_rng(0).standard_normal((3, 1024), np.float32)
    expected = (x.reshape(-1, block) @ scipy.linalg.hadamard(block) / np.sqrt(block)).reshape(x.shape)
    np.testing.assert_allclose(jax.jit(hadamard, static_argnums=1)(x, block), expected, atol=1e-5)


@pytest.mark.parametrize("fields", [{"bits": 1}, {"bits": 9}, {"group": 16}, {"group": 96}, {"hadamard": 24}])
def test_impossible_formats_are_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Format(**{"bits": 4, **fields})
