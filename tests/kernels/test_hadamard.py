import functools

import hypothesis
import jax
import numpy as np
import pytest
import scipy.linalg
from hypothesis import strategies as st

from harness_kernels import hadamard, memory
from harness_kernels.rotate import cpu

from .backends import PALLAS, each, needs_cpu


def dense(x, block):
    return (x.reshape(-1, block) @ scipy.linalg.hadamard(block) / np.sqrt(block)).reshape(x.shape)


@pytest.mark.parametrize("backend", each(["cpu", "xla", PALLAS]))
@hypothesis.settings(max_examples=8)
@hypothesis.given(st.integers(0, 10), st.integers(1, 3), st.integers(1, 5), st.sampled_from([0, -1]))
def test_every_back_end_matches_the_dense_matrix(backend, power, blocks, others, axis):
    x = np.random.default_rng(0).standard_normal((others, blocks << power), np.float32)
    run = jax.jit(functools.partial(hadamard, block=2**power, axis=axis, backend=backend))
    np.testing.assert_allclose(run(x.T).T if axis == 0 else run(x), dense(x, 2**power), atol=1e-5)


@needs_cpu
@pytest.mark.parametrize("lanes", [16, 8, 4])
def test_every_build_at_every_block(lanes):
    x = np.random.default_rng(0).standard_normal(2048, np.float32)
    for block in 2 ** np.arange(1, 12):
        np.testing.assert_allclose(cpu.hadamard(x, int(block), lanes=lanes), dense(x, block), atol=1e-5)


@pytest.mark.parametrize("block", [0, 3, 16])
def test_a_block_that_does_not_fit_is_refused(block):
    with pytest.raises(ValueError, match="power of two that divides 24"):
        hadamard(np.ones((2, 24)), block)


def test_the_bandwidth_is_measured_by_passes_that_read_every_word():
    words = np.random.default_rng(0).integers(2**32, size=37 * memory.UNIT, dtype=np.uint32)
    for way, moves in memory.passes():  # A CPU sums the words, and a GPU writes their complement.
        np.testing.assert_array_equal(way(words), words.sum(dtype=np.uint32) if moves == 1 else ~words)
