"""Every back end of the trellis encoder finds the best path."""

import functools

import jax
import numpy as np
import pytest

from harness_kernels import ANY_STATE, WIDTHS, best_path, trellis
from harness_kernels.encode import cpu

from .backends import PALLAS, each, needs_cpu

ENCODERS = {
    **{name: jax.jit(functools.partial(best_path, backend=name)) for name in ("cpu", "xla", PALLAS)},
    "avx2": jax.jit(functools.partial(cpu.best_path, lanes=8)),
    "portable": jax.jit(functools.partial(cpu.best_path, lanes=4)),
}
N = 40  # All searches have one shape, so that each back end compiles once.
LENGTHS = np.int32([N, N, N, 33, 17, 16, 7, 6])
FREE = np.full(len(LENGTHS), ANY_STATE, np.int32)
WINDOWS = np.arange(4096)


@functools.cache
def values(bits):
    return np.asarray(trellis.values(), np.float64)[WIDTHS.index(bits)]


def problem(bits):
    """Gaussian targets with one beyond all values, and every mix of free and fixed ends."""
    rng = np.random.default_rng(bits)
    targets = rng.normal(0, trellis.CONSTANTS[bits].unit, (len(LENGTHS), N)).astype(np.float32)
    targets[1, 20] = 600
    first, last = rng.integers(4096 >> bits, size=(2, len(LENGTHS)), dtype=np.int32)
    first[[0, 1, 4]] = last[[0, 2, 6]] = ANY_STATE
    return targets, first, last


def least_error(targets, bits, first, last):
    """In float64, forwards and over whole windows, where the encoders go backwards over states."""
    before, after = WINDOWS % (4096 >> bits), WINDOWS >> bits
    errors = np.where((first == ANY_STATE) | (before == first), (targets[0] - values(bits)) ** 2, np.inf)
    for target in targets[1:]:
        errors = errors.reshape(-1, 2**bits).min(1)[before] + (target - values(bits)) ** 2
    return errors[(last == ANY_STATE) | (after == last)].min()


def check_path(windows, bits, length):
    assert ((windows >= 0) & (windows < 4096)).all()
    np.testing.assert_array_equal(windows[: length - 1] >> bits, windows[1:length] % (4096 >> bits))
    assert not windows[length:].any()


@pytest.mark.parametrize("name", each(ENCODERS))
def test_paths_are_the_best_that_obey_their_ends_and_lengths(name):
    for bits in WIDTHS:
        targets, firsts, lasts = problem(bits)
        paths = np.asarray(ENCODERS[name](targets, bits, LENGTHS, firsts, lasts))
        for row, path, length, first, last in zip(targets, paths, LENGTHS, firsts, lasts, strict=True):
            check_path(path, bits, length)
            assert first in (ANY_STATE, path[0] % (4096 >> bits))
            assert last in (ANY_STATE, path[length - 1] >> bits)
            error = ((row - values(bits)[path])[:length] ** 2).sum()
            assert error == pytest.approx(least_error(row[:length], bits, first, last), rel=1e-5), bits


@needs_cpu
def test_avx512_finds_the_paths_of_avx2():
    """Without AVX-512 both are the same build."""
    for bits in WIDTHS:
        targets, first, last = problem(bits)
        arguments = targets, bits, LENGTHS, first, last
        np.testing.assert_array_equal(ENCODERS["cpu"](*arguments), ENCODERS["avx2"](*arguments))


def test_the_oracle_agrees_with_trying_every_string():
    targets, strings = problem(2)[0][0, :4], np.arange(1 << 18)
    errors = sum((target - values(2)[strings >> 2 * n & 4095]) ** 2 for n, target in enumerate(targets))
    assert least_error(targets, 2, ANY_STATE, ANY_STATE) == pytest.approx(errors.min())
    assert least_error(targets, 2, ANY_STATE, 77) == pytest.approx(errors[strings >> 8 == 77].min())
    assert least_error(targets, 2, 5, ANY_STATE) == pytest.approx(errors[strings % 1024 == 5].min())


@pytest.mark.parametrize("name", each(ENCODERS))
def test_targets_that_are_not_finite_spoil_only_their_own_path(name):
    for bits in WIDTHS:
        targets, first, last = problem(bits)
        clean = np.asarray(ENCODERS[name](targets, bits, LENGTHS, first, last))
        targets[0], targets[1, 9], targets[2, -1], targets[3, 0], targets[4] = np.nan, -np.nan, np.inf, -np.inf, 3e38
        targets[5, LENGTHS[5] :] = np.nan
        paths = np.asarray(ENCODERS[name](targets, bits, LENGTHS, first, last))
        for path, length in zip(paths, LENGTHS, strict=True):
            check_path(path, bits, length)
        np.testing.assert_array_equal(paths[5:], clean[5:])


@pytest.mark.parametrize("backend", each(["cpu", PALLAS]))
def test_an_empty_batch(backend):
    assert best_path(np.zeros((0, N)), 3, LENGTHS[:0], FREE[:0], FREE[:0], backend=backend).shape == (0, N)


GOOD = {"targets": np.zeros((len(LENGTHS), N)), "bits": 3, "lengths": LENGTHS, "first": FREE, "last": FREE}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"targets": np.zeros(N)}, "expected targets"),
        ({"last": FREE[1:]}, "expected targets"),
        ({"bits": 1}, "bits must be"),
        ({"bits": np.int32([3])}, "bits must be"),
        ({"backend": "cuda"}, "unknown back end"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        best_path(**GOOD | changes)


@needs_cpu
@pytest.mark.parametrize(
    "changes",
    [{"bits": 9}, {"lengths": LENGTHS + 1}, {"lengths": -LENGTHS}, {"first": FREE + 513}, {"last": FREE + 513}],
)
def test_the_cpu_refuses_traced_values_out_of_range(changes):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="best_path: "):
        ENCODERS["cpu"](*(GOOD | changes).values()).block_until_ready()
