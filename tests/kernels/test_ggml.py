"""The lattice search against brute force, and the matmul with ggml's block types against a dense one."""

import functools
import itertools

import jax
import numpy as np
import pytest
import tiny

import harness_kernels as kernels
from harness_kernels import Format, ggml, samples, slicing
from harness_kernels.lattice import cpu, reference
from harness_kernels.product import cpu_ggml

from .backends import needs_cpu

LATTICES = [name for name, kind in ggml.TYPES.items() if kind.points]
BUILDS = [pytest.param(lanes, marks=needs_cpu) for lanes in (16, 8, 4)]


def least_error(target, weights, kind):
    """Tries every point with every pattern of signs."""
    signs = np.array(list(itertools.product((1, -1), repeat=kind.point_size)))
    is_odd = signs.prod(1) < 0
    by_parity = []
    for part in np.split(np.arange(8), 8 // kind.point_size):
        errors = (signs[:, None] * kind.table - target[part]) ** 2 @ weights[part]
        by_parity.append([errors[~is_odd].min(), errors[is_odd].min()])
    parities = itertools.product((0, 1), repeat=len(by_parity))
    allowed = (each for each in parities if not (kind.even_signs and sum(each) % 2))
    return min(sum(part[parity] for part, parity in zip(by_parity, each, strict=True)) for each in allowed)


@functools.cache
def lattice_case(name):
    kind, rng = ggml.TYPES[name], np.random.default_rng(0)
    targets = (rng.normal(size=(8, 19)) * kind.table.mean()).astype(np.float32)
    targets[:, 0] = 0
    targets[3, 1] *= 30
    weights = rng.lognormal(size=8).astype(np.float32)
    return targets, weights, [least_error(target, weights, kind) for target in targets.T]


@pytest.mark.parametrize("lanes", [None, *BUILDS])
@pytest.mark.parametrize("name", tiny.sampled(LATTICES, ("IQ2_XS", "IQ2_S", "IQ3_XXS")))
def test_the_search_finds_the_nearest_point(name, lanes):
    kind = ggml.TYPES[name]
    targets, weights, least = lattice_case(name)
    search = functools.partial(cpu.nearest_points, lanes=lanes) if lanes else reference.nearest_points
    codes, values = jax.jit(search, static_argnums=2)(targets, weights, kind)
    np.testing.assert_allclose(weights @ (np.asarray(values) - targets) ** 2, least, rtol=1e-3)
    np.testing.assert_array_equal(jax.jit(kind.values)(codes[None]), values)
    assert codes.min() >= 0 and codes.max() < 2**kind.code_bits


@pytest.mark.parametrize("name", ["IQ2_XS", "IQ3_XXS"])
def test_targets_that_are_not_finite_get_some_code(name):
    kind = ggml.TYPES[name]
    targets = np.resize(np.array([np.nan, np.inf, -np.inf, 1e30, 1], np.float32), (8, 11))
    codes, values = kernels.nearest_points(targets, np.ones(8), kind)
    np.testing.assert_array_equal(jax.jit(kind.values)(codes[None]), values)


def test_a_type_without_a_lattice_or_with_other_bits_is_refused():
    with pytest.raises(ValueError, match="expected a lattice"):
        kernels.nearest_points(np.zeros((8, 1)), np.ones(8), ggml.TYPES["Q2_K"])
    with pytest.raises(ValueError, match="IQ2_S has 2 bits"):
        Format(3, code="IQ2_S")


@pytest.mark.parametrize("name", tiny.sampled(list(ggml.TYPES), ("IQ2_XS", "IQ3_S", "IQ4_XS", "Q4_K")))
def test_every_build_multiplies_as_the_dense_matrix_does(name):
    stack = samples.stack(Format(ggml.TYPES[name].bits, code=name, scaled=True), 21, 512, 2)
    x = np.random.default_rng(0).normal(size=(3, 9, 512)).astype(np.float32)
    index = np.array([1, -1, 0], np.int32)
    expected = np.stack([x[b] @ np.asarray(kernels.dequantize(stack, i)).T * (i >= 0) for b, i in enumerate(index)])
    matmuls = [kernels.matmul]
    if kernels.default_backend() == "cpu":
        matmuls += [functools.partial(cpu_ggml.matmul, lanes=lanes) for lanes in (8, 4)]
    for matmul in matmuls:
        np.testing.assert_allclose(jax.jit(matmul)(x, stack, index), expected, atol=1e-5 * np.abs(expected).max())


def test_a_gpus_back_end_takes_them_through_xla_and_a_window_is_whole_blocks():
    stack = jax.device_put(samples.stack(Format(4, code="Q4_K"), 32, 512))
    dense = np.asarray(kernels.dequantize(stack))
    x = np.random.default_rng(0).normal(size=(1, 2, 512)).astype(np.float32)
    backend = "xla" if kernels.triton_missing() else "interpret"
    (y,) = kernels.matmuls(x, [kernels.MixedStacks((stack,))], np.zeros(1, np.int32), backend=backend)
    np.testing.assert_allclose(y, x @ dense.T, atol=1e-4)
    np.testing.assert_array_equal(kernels.dequantize(slicing.window(stack, "columns", 256, 256)), dense[:, 256:])
    with pytest.raises(ValueError, match="multiples of 256"):
        slicing.window(stack, "columns", 128, 128)
