"""Rounding to EXL3: feedback along both axes, and what it makes of the padding."""

import jax
import numpy as np
import pytest

import harness_kernels as kernels
from harness.compress import quantize
from harness.compress.operators import Hadamard, Nearest, RowHadamard, feedback, tile_feedback
from harness.compress.operators.base import Importance
from harness.compress.operators.exl3 import Exl3, Exl3Padding, TileGptq, Tiles
from harness.compress.recipe import Steps


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def correlated(size, seed):
    factors = normal(size, size // 8, seed=seed)
    return factors @ factors.T + np.eye(size, dtype=np.float32)


def steps_with(rounding, code="exl3"):
    return Steps.of([Exl3Padding(), Hadamard(block=128), RowHadamard(), Exl3(code=code), rounding])


@pytest.mark.parametrize(("rows", "columns"), [pytest.param(48, 64, marks=pytest.mark.exhaustive), (64, 32)])
def test_anti_diagonals_give_the_codes_of_one_tile_after_another(rows, columns):
    order = np.arange(columns).reshape(-1, 16)[::-1].ravel()
    lower, _ = feedback.coupling(correlated(columns, 1), order, 0.01, 16)
    bands = feedback.coupling(correlated(rows, 2), np.arange(rows), 0.01, 16)[0].T.reshape(-1, 16, rows)
    alphabet = Tiles(np.repeat(np.linspace(1, 1.3, rows // 16, dtype=np.float32), 16), 3)
    weight = normal(rows, columns)
    serial = feedback.round_columns(weight, order, lower, bands, 16, alphabet)
    np.testing.assert_array_equal(tile_feedback.round_matrix(weight, order, lower, bands, alphabet).codes, serial.codes)


def test_feedback_lowers_the_error_of_the_outputs_and_raises_that_of_the_weights():
    weight = normal(128, 128)
    hessian = correlated(128, 1)
    moment = quantize.HessianStats(hessian, 1000)
    plain, fed = (
        np.asarray(kernels.dequantize(quantize.quantize(steps_with(rounding), weight, moment, 2.5, 0)[0])) - weight
        for rounding in (Nearest(), TileGptq())
    )
    assert (plain**2).mean() == pytest.approx(1.12 * 4**-2.5, rel=0.05)
    assert (fed**2).mean() > (plain**2).mean()
    assert (fed @ hessian * fed).sum() < 0.4 * (plain @ hessian * plain).sum()


@pytest.mark.parametrize("outputs", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_padding_takes_as_much_of_the_error_as_the_proxy_is_told(outputs):
    weight = normal(224, 128)
    rounding = TileGptq(outputs=outputs)
    steps = steps_with(rounding, "exl3_spread_rows")
    importance = Importance(np.ones(224, np.float32), np.zeros((224, 0), np.float32))
    posed = quantize.pose(weight, quantize.column_rms(weight), quantize.white_noise(128), 0, importance)
    ((solution,),) = quantize.solve_all(posed, [steps], [3])
    error = np.asarray(quantize.error(solution))
    stored = jax.device_get(kernels.dequantize(quantize.pack(steps, solution)))
    np.testing.assert_allclose(stored - weight, error, atol=1e-4)
    predicted = rounding.left_by_padding(steps.format(3), 224)
    assert (error**2).mean() == pytest.approx(predicted * 1.14 * 4**-3, rel=0.08)
    assert predicted < 0.7 if outputs else predicted == 224 / 256
