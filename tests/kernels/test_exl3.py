"""EXL3's code against an independent decoder, and its encoders against each other and against brute force."""

import itertools
import math

import exl3_oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import harness_kernels as kernels
from harness_kernels import EXL3_RATES, samples, slicing
from harness_kernels.exl3 import code, encoder

VALUES = exl3_oracle.codebook()
search = jax.jit(encoder.best_path, static_argnames=("bits", "backend", "lanes"))
encode = jax.jit(encoder.encode, static_argnames=("bits", "backend"))


def exl3(bits, code="exl3"):
    return kernels.Format(bits, hadamard=128, scaled=True, code=code, row_hadamard=128)


def normal(*shape):
    return 0.9 * np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def errors(targets, windows):
    return ((targets - VALUES[np.asarray(windows)]) ** 2).reshape(len(targets), -1).sum(1)


def test_values_are_those_of_the_mul1_codebook():
    np.testing.assert_array_equal(code.values(), VALUES)


@pytest.mark.parametrize("bits", tiny.sampled(EXL3_RATES, (1, 2.5, 3, 8)))
def test_words_hold_the_windows_that_exllamav3_reads(bits):
    words = samples.stack(exl3(bits), 128, 128).words[0, :2]
    expected = np.zeros((2, 8, 16, 16), int)
    inputs, outputs = np.transpose(exl3_oracle.PLACES)
    expected[:, :, outputs, inputs] = exl3_oracle.windows(words.reshape(2, 8, -1).view(np.int16))
    windows = jax.jit(code.from_words, static_argnums=1)(words, bits)
    np.testing.assert_array_equal(windows, expected.swapaxes(1, 2).reshape(32, 128))
    np.testing.assert_array_equal(jax.jit(code.to_words, static_argnums=1)(windows, bits), words)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize(("bits", "length"), [(1, 30), (2.5, 12), (4, 6), (8, 2)])
def test_the_search_finds_what_brute_force_does(bits, length, backend):
    """Every ring with one seam is tried: the seam fixes its last bits, and the others are free."""
    widths = [math.floor(bits), math.ceil(bits)] * (length // 2)
    state_bits = 16 - widths[0]
    free = sum(widths) - state_bits
    targets = normal(4, length)
    seams = np.random.default_rng(1).integers(2**state_bits, size=4)
    least = []
    for target, seam in zip(targets, seams.tolist(), strict=True):
        strings = (seam << free | np.arange(2**free, dtype=np.int64)) << state_bits | seam
        rings = np.stack([strings >> sum(widths) - end & 0xFFFF for end in itertools.accumulate(widths)], 1)
        least.append(((target - VALUES[rings]) ** 2).sum(1).min())
    if (bits, backend) == (8, "cpu"):  # Its fixed point is for errors far smaller than so short a ring leaves.
        targets = VALUES[np.asarray(search(targets, bits, seams, backend="xla"))].astype(np.float32)
        least = np.zeros(4)
    windows = search(targets, bits, seams, backend=backend)
    np.testing.assert_array_equal(code.closed(windows, bits), windows)
    np.testing.assert_allclose(errors(targets, windows), least, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize("bits", tiny.sampled(EXL3_RATES, (3.5, 4, 6)))
def test_every_build_finds_one_path_and_it_is_as_good_as_that_of_floats(bits):
    targets = normal(3, 64)
    free = np.full(3, kernels.ANY_STATE)
    windows, *others = (search(targets, bits, free, backend="cpu", lanes=lanes) for lanes in (16, 8, 4))
    for other in others:
        np.testing.assert_array_equal(other, windows)
    in_floats = errors(targets, search(targets, bits, free, backend="xla")).sum()
    assert in_floats * 0.9999 <= errors(targets, windows).sum() <= in_floats * 1.01


@pytest.mark.parametrize("bits", tiny.sampled((1.5, 3, 5), (3,)))
def test_tiles_come_near_the_rate_distortion_bound(bits):
    tiles = normal(12, 16, 16)
    assert 1 < errors(tiles, encode(tiles, bits)).sum() / (tiles**2).sum() * 4**bits < 1.35


def test_xla_searches_lanes_in_parts_and_skips_what_is_not_wanted(monkeypatch):
    monkeypatch.setattr(encoder, "paths_at_once", lambda bits: 4)
    targets = normal(3, 3, 10)
    free = jnp.full(3, kernels.ANY_STATE)
    wanted = jnp.array([True, False, True])
    found = jax.vmap(lambda part: encoder.best_path(part, 3, free, wanted, backend="xla"))(targets)
    expected = [search(part, 3, free, wanted, backend="cpu") for part in targets]
    assert not np.any(found[:, 1]) and not np.any(np.array(expected)[:, 1])
    np.testing.assert_allclose(errors(targets, found), errors(targets, expected), rtol=0.01)


@pytest.mark.parametrize("bits", tiny.sampled((2, 8), (8,)))
def test_wild_targets_still_give_rings(bits):
    tiles = np.random.default_rng(0).choice(np.float32([np.nan, np.inf, -1e30, 3, 0]), (2, 16, 16))
    matrix = code.from_tiles(encode(tiles, bits)[None])
    np.testing.assert_array_equal(code.from_words(code.to_words(matrix, bits), bits), matrix)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="must be one of"):
        encoder.best_path(normal(1, 4), 4.5, np.zeros(1, int))
    with pytest.raises(ValueError, match="even n"):
        encoder.best_path(normal(1, 5), 4, np.zeros(1, int))
    with pytest.raises(Exception, match="out of range"):
        jax.block_until_ready(encoder.best_path(normal(1, 4), 4, np.array([4096]), backend="cpu"))
    with pytest.raises(ValueError, match="bits of EXL3"):
        exl3(4.5)
    with pytest.raises(ValueError, match="rotations of 128"):
        kernels.Format(3, code="exl3")


@pytest.mark.parametrize(
    ("format", "axis"), [(exl3(2.5, "exl3_spread_rows"), "columns"), (exl3(3, "exl3_spread_columns"), "rows")]
)
def test_a_matmul_and_its_shards_are_those_of_the_dequantized_matrix(format, axis):
    stack = samples.stack(format, 200, 150, 2)
    x = normal(2, 3, 150)
    dense = np.asarray(kernels.dequantize(stack, 1))
    index = np.array([1, -1])
    matmul = jax.jit(kernels.matmul)
    np.testing.assert_allclose(matmul(x, stack, index), [x[0] @ dense.T, np.zeros((3, 200))], atol=1e-4)
    second = np.asarray(kernels.dequantize(slicing.window(stack, axis, 128, 128), 1))
    found, expected = (second[:72], dense[128:]) if axis == "rows" else (second[:, :22], dense[:, 128:])
    np.testing.assert_allclose(found, expected, atol=1e-5)
