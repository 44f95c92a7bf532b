"""Each operator, on the property that defines it."""

import numpy as np
import pydantic
import pytest

import harness_kernels as kernels
from harness.compress import quantize
from harness.compress.operators import Gptq, Grid, Hadamard, Nearest, Scale, Shrink
from harness.compress.recipe import Steps, shipped

ROWS, COLUMNS = 48, 200
RNG = np.random.default_rng(0)
WEIGHT = RNG.normal(size=(ROWS, COLUMNS)).astype(np.float32)
MIXING = (RNG.normal(size=(COLUMNS, COLUMNS)) / np.arange(1, COLUMNS + 1)[:, None]).astype(np.float32)
CORRELATED = RNG.normal(size=(4000, COLUMNS)).astype(np.float32) @ MIXING
WHITE = RNG.normal(size=(4000, COLUMNS)).astype(np.float32)
FULL = shipped("default").down.root


def rounded(operators, weight=WEIGHT, inputs=WHITE, bits=3):
    moment = quantize.Moment(inputs.T @ inputs, len(inputs))
    return np.asarray(kernels.dequantize(quantize.quantize(Steps.of(operators), weight, moment, bits, 0)[0]))


def error(operators, weight=WEIGHT, inputs=WHITE, bits=3, scored_on=None):
    """The output's squared error, as a share of its square."""
    x = inputs if scored_on is None else scored_on
    return np.mean((x @ (rounded(operators, weight, inputs, bits) - weight).T) ** 2) / np.mean((x @ weight.T) ** 2)


@pytest.mark.parametrize(("bits", "optimum"), [(2, 0.1188), (3, 0.03744), (4, 0.01154)])
def test_clip_search_reaches_the_best_uniform_quantizer_of_a_gaussian(bits, optimum):
    weight = np.random.default_rng(1).normal(size=(32, 2048)).astype(np.float32)
    packed, _ = quantize.quantize(Steps.of([Grid(), Nearest()]), weight, None, bits, 0)
    assert np.mean((kernels.dequantize(packed) - weight) ** 2) == pytest.approx(optimum, rel=0.04)


@pytest.mark.parametrize("bits", kernels.WIDTHS)
def test_without_clipping_no_weight_moves_much_over_half_a_step(bits):
    result = rounded([Grid(group=128, symmetric=False, clip="none"), Nearest()], bits=bits)
    for group in (slice(0, 128), slice(128, COLUMNS)):
        step = np.ptp(WEIGHT[:, group], axis=1, keepdims=True) / (2**bits - 1)
        # A scale is a bfloat16, so the outermost level can be off by 2^-8 of its value.
        assert (np.abs(result - WEIGHT)[:, group] <= step / 2 + np.abs(WEIGHT).max() / 256).all()


def test_gptq_trades_weight_error_for_output_error():
    gptq, nearest = [Grid(), Gptq()], [Grid(), Nearest()]
    assert error(gptq, inputs=CORRELATED) < 0.3 * error(nearest, inputs=CORRELATED)
    assert error(gptq, inputs=CORRELATED, scored_on=WHITE) > error(nearest, inputs=CORRELATED, scored_on=WHITE)


def test_gptq_equals_the_column_by_column_update_through_the_inverse_hessian():
    weight, hessian = WEIGHT[:, :64].astype(np.float64), (CORRELATED.T @ CORRELATED)[:64, :64]
    steps, moment = Steps.of([Grid(), Gptq(ordered=False)]), quantize.Moment(hessian, 4000)
    solution = quantize.solve(steps, WEIGHT[:, :64], np.ones(64), moment, np.full(ROWS, 4), 0)
    scales, codes = np.asarray(solution.levels.scales)[:, 0], np.empty((ROWS, 64))
    damped = hessian / np.diag(hessian).mean() + 0.01 * np.eye(64)
    for k in range(64):
        codes[:, k] = np.clip(np.round(weight[:, k] / scales + 7.5), 0, 15)
        inverse = np.linalg.inv(damped[k:, k:])
        weight[:, k:] -= np.outer(weight[:, k] - scales * (codes[:, k] - 7.5), inverse[0] / inverse[0, 0])
    assert (codes == np.asarray(solution.codes)).mean() > 0.98


@pytest.mark.parametrize(
    ("remedy", "plain"),
    [
        ([Scale(activation=0.25, weight=0), Grid(group=32, clip="none")], Grid(group=32, clip="none")),
        ([Grid(group=32, clip="outputs")], Grid(group=32, clip="weights")),
    ],
)
def test_loud_channels_are_protected(remedy, plain):
    loud = WHITE * np.where(np.arange(COLUMNS) % 50 == 0, 30, 1).astype(np.float32)
    assert error([*remedy, Nearest()], inputs=loud) < 0.7 * error([plain, Nearest()], inputs=loud)


def test_rotation_tames_heavy_tails():
    heavy = np.random.default_rng(2).standard_t(2.5, (ROWS, COLUMNS)).astype(np.float32)
    assert error([Hadamard(), Grid(), Nearest()], heavy) < 0.7 * error([Grid(), Nearest()], heavy)


def test_shrinking_helps_when_tokens_are_few():
    few, raw = WHITE[:150], [Grid(), Gptq(damping=0.001)]
    assert error([Shrink(strength=1), *raw], inputs=few, scored_on=WHITE) < 0.7 * error(
        raw, inputs=few, scored_on=WHITE
    )


def test_transforms_cancel_and_the_proxy_sees_the_packed_matrix():
    steps, moment = Steps.of(FULL), quantize.Moment(CORRELATED.T @ CORRELATED, 4000)
    solution = quantize.solve(steps, WEIGHT, quantize.column_rms(WEIGHT), moment, np.full(ROWS, 8), 0)
    restored = quantize.restore(steps, solution, COLUMNS)
    np.testing.assert_allclose(restored, kernels.dequantize(quantize.pack(steps, solution, 8, COLUMNS)), atol=1e-5)
    assert np.mean((restored - WEIGHT) ** 2) < 2e-3


@pytest.mark.parametrize("name", ["rtn", "gptq", "default"])
class TestHardCases:
    def test_one_repeated_input(self, name):
        same = np.tile(WHITE[:1], (500, 1))
        assert error(shipped(name).down.root, inputs=same, scored_on=WHITE) < 0.5

    def test_dead_inputs(self, name):
        dead = CORRELATED * (np.arange(COLUMNS) >= 128)
        assert error(shipped(name).down.root, inputs=dead) <= error(shipped("rtn").down.root, inputs=dead)

    def test_extreme_magnitudes(self, name):
        sizes = np.resize(np.array([1e-30, 1e-8, 1, 1e8], np.float32), (ROWS, 1))
        result = rounded(shipped(name).down.root, WEIGHT * sizes)
        assert (np.mean((result / sizes - WEIGHT) ** 2, axis=1) < 0.1).all()

    def test_zeros(self, name):
        assert np.abs(rounded(shipped(name).down.root, 0 * WEIGHT, 0 * WHITE)).max() < 1e-30


def test_a_hessian_that_will_not_factor_is_worked_around_and_reported():
    steps = Steps.of([Grid(), Gptq(damping=1e-4)])
    for lowest, expected in ((-0.005, "more damping"), (-50.0, "to the nearest")):
        hessian = np.diag(np.r_[lowest, np.ones(COLUMNS - 1)]).astype(np.float32)
        packed, note = quantize.quantize(steps, WEIGHT, quantize.Moment(hessian, 1), 4, 0)
        assert expected in note
        assert np.mean((kernels.dequantize(packed) - WEIGHT) ** 2) < 0.02


@pytest.mark.parametrize(
    "names", [["grid"], ["gptq", "grid"], ["grid", "nearest", "gptq"], ["hadamard", "scale", "grid", "gptq"]]
)
def test_steps_that_make_no_sense_are_refused(names):
    with pytest.raises(pydantic.ValidationError):
        Steps.model_validate([{"op": name} for name in names])
