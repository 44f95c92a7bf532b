"""Rounding by anti-diagonals agrees with rounding one column and one band after another."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import harness_kernels as kernels
from harness.compress import quantize
from harness.compress.operators import feedback, wavefront
from harness.compress.operators.base import Importance
from harness.compress.operators.trellis import Paths
from harness.compress.recipe import Steps
from harness.plan.gpu import Schedule

ROWS, COLUMNS = 320, 64  # Two chunks of columns; a whole segment of rows and a short one.


def steps(*names, **settings):
    return Steps.model_validate([*({"op": name} for name in names), {"op": "gptq", **settings}])


@functools.cache
def problem():
    """Returns weights, their inputs' moment and their outputs' importance, with strong correlations on both sides."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(512, COLUMNS)) + rng.normal(size=(512, 8)) @ rng.normal(size=(8, COLUMNS))
    importance = Importance(np.ones(ROWS, np.float32), rng.normal(size=(ROWS, 48)).astype(np.float32))
    moment = quantize.HessianStats((inputs.T @ inputs).astype(np.float32), len(inputs))
    return rng.normal(size=(ROWS, COLUMNS)).astype(np.float32), moment, importance


def solve_both_ways(monkeypatch, operators, moment):
    """Returns the solutions of the serial order and of the wavefront."""
    weight, _, importance = problem()
    posed, solutions = quantize.pose(weight, quantize.column_rms(weight), moment, 0, importance), []
    for by_tiles in (False, True):
        monkeypatch.setattr(wavefront, "suits_device", lambda by_tiles=by_tiles: by_tiles)
        solutions += quantize.solve_all(posed, [operators], [3])[0]
    return solutions


def share_of_equal_codes(serial, tiled):
    """Sums in another order may tip a tie, and with it the codes that follow."""
    return np.mean(serial.rounded.codes == tiled.rounded.codes)


def loss(solution):
    (_, moment, (diagonal, factors)), error = problem(), np.asarray(quantize.error(solution), np.float64)
    return ((np.diag(diagonal) + factors @ factors.T) @ error @ moment.hessian * error).sum()


@pytest.mark.parametrize(
    "operators",
    [steps("grid", outputs=True), steps("sparse", "table", broad=True, block=4)],
    ids=["grid", "sparse table"],
)
def test_a_scalar_codebook_gets_the_same_codes(monkeypatch, operators):
    assert share_of_equal_codes(*solve_both_ways(monkeypatch, operators, problem()[1])) > 0.99


@pytest.mark.parametrize(
    "settings",
    [pytest.param({"outputs": True}, marks=pytest.mark.exhaustive), {"broad": True, "block": 4}],
    ids=["narrow", "broad"],
)
def test_a_trellis_differs_only_in_what_its_lookahead_sees_of_the_latest_columns(monkeypatch, settings):
    operators = steps("trellis", **settings)
    assert share_of_equal_codes(*solve_both_ways(monkeypatch, operators, quantize.white_noise(COLUMNS))) > 0.98

    serial, tiled = solve_both_ways(monkeypatch, operators, problem()[1])
    assert share_of_equal_codes(serial, tiled) < 0.9
    assert loss(tiled) < 1.15 * loss(serial)  # With so few columns, the latest ones carry much of the feedback.
    stored = kernels.dequantize(quantize.pack(operators, tiled))  # Packing keeps only each window's low bits.
    np.testing.assert_allclose(stored - problem()[0], quantize.error(tiled), atol=1e-4)


def serial_steps(jaxpr):
    """Counts the steps of a program's innermost loops. A branch, or a loop of unknown length, would stall a GPU."""
    total = 0
    for equation in jaxpr.eqns:
        assert equation.primitive.name not in ("while", "cond")
        if equation.primitive.name == "scan":
            total += equation.params["length"] * max(serial_steps(equation.params["jaxpr"]), 1)
        elif equation.primitive.name == "jit":
            total += serial_steps(equation.params["jaxpr"])
    return total


@pytest.mark.parametrize(
    ("rows", "columns", "block", "band"), [(8192, 4096, 1, 16), (576, 1536, 4, 64), (1536, 4096, 4, None)]
)
def test_the_plan_counts_the_steps_of_the_program(monkeypatch, rows, columns, block, band):
    monkeypatch.setattr(kernels, "best_path", lambda targets, *_: targets.astype(np.int32))  # It is one launch.
    round_matrix = (wavefront.round_tiles if band else feedback.round_columns).__wrapped__

    def program(weight, lower, bands):
        return round_matrix(weight, jnp.arange(columns), lower, bands, block, Paths(weight[:, 0], jnp.int32(4)))

    shapes = (rows, columns), (columns, columns), band and (rows // band, band, rows)
    jaxpr = jax.make_jaxpr(program)(*(shape and jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    assert serial_steps(jaxpr) == Schedule(block, band).serial_steps(rows, columns)
