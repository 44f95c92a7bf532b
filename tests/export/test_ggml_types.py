"""Rounding to ggml's block types, with the `gguf` package as the decoder."""

import dataclasses
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny
from target_runs import arch_of, planned, run_and_export

import harness_kernels as kernels
from harness import cli
from harness.compress import quantize, targets
from harness.compress.operators import GgmlTypes, Gptq, Native, Nearest
from harness.compress.operators.base import Importance
from harness.compress.recipe import Steps
from harness.compress.tuning.gains import BlockGains
from harness.export import ggml_blocks, native
from harness.models.mixed_matrix import MixedMatrix
from harness.plan.runtimes import BLOCK_SCHEMES
from harness.replicate import rebuild
from harness.report.record import Blueprint
from harness_kernels import ggml, samples

ROWS, COLUMNS = 64, 512
RNG = np.random.default_rng(0)
WEIGHT = RNG.normal(0, 0.02, (ROWS, COLUMNS)).astype(np.float32)
_MIXING = (RNG.normal(size=(COLUMNS, 48)) / 3).astype(np.float32)
_SIZES = RNG.lognormal(0, 0.5, COLUMNS).astype(np.float32)
HESSIAN = (_MIXING @ _MIXING.T + np.eye(COLUMNS, dtype=np.float32)) * _SIZES * _SIZES[:, None]
WHITE = quantize.white_noise(COLUMNS)


def rounded(name, weight=WEIGHT, moment=WHITE, rounding=None, importance=None, **settings):
    steps = Steps.of([GgmlTypes(schemes=(name,), **settings), rounding or Gptq()])
    return quantize.quantize(steps, weight, moment, ggml.TYPES[name].rate, 0, importance)[0]


def decoded(packed):
    blocks = ggml_blocks.encode_blocks(native.unpack_blocks(packed, ROWS))
    assert blocks.nbytes == BLOCK_SCHEMES[packed.format.code].nbytes(ROWS, COLUMNS)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[packed.format.code])


def output_error(packed, fisher=None):
    error = np.asarray(kernels.dequantize(packed)) - WEIGHT
    return np.sum((error if fisher is None else fisher @ error) * (error @ HESSIAN))


@pytest.mark.parametrize("name", ggml.TYPES)
def test_any_codes_stand_for_the_same_weights_in_a_gguf(name):
    packed = samples.stack(BLOCK_SCHEMES[name].format, ROWS, COLUMNS)
    if name == "Q8_0":  # Its last code is never written.
        packed = dataclasses.replace(packed, words=packed.words & np.uint32(0xFEFEFEFE))
    np.testing.assert_array_equal(decoded(packed), kernels.dequantize(packed))


@pytest.mark.parametrize("name", tiny.sampled(list(ggml.TYPES), ("IQ2_S", "Q2_K")))
def test_rounding_is_near_the_bound_at_any_magnitude(name):
    weight = WEIGHT.copy()
    weight[:6] *= np.array([0, 1e-30, 1e-6, 1e30, 1e4, 1], np.float32)[:, None]
    weight[5] += 0.1  # A minimum cannot raise the levels.
    packed = rounded(name, weight)
    values = decoded(packed)
    np.testing.assert_array_equal(values, kernels.dequantize(packed))
    assert np.isfinite(values).all() and np.abs(values[:3]).max() < 1e-5
    errors = np.sum((values - weight)[4:] ** 2, 1) / np.sum(weight[4:] ** 2, 1)
    kind = ggml.TYPES[name]
    bound = 4.0**-kind.rate  # No code does better on Gaussian weights.
    assert errors[2:].mean() < bound * (2.3 if name.startswith("IQ") else 4 if name == "Q8_0" else 2.8)
    assert errors.max() < 8 * bound


@pytest.mark.parametrize("name", ["IQ2_S", "Q2_K"])
def test_feedback_trades_weight_error_for_output_error(name):
    moment = quantize.HessianStats(HESSIAN, COLUMNS)
    fed_back, nearest = rounded(name, moment=moment), rounded(name, moment=None, rounding=Nearest())
    assert output_error(fed_back) < 0.4 * output_error(nearest)
    assert np.linalg.norm(decoded(fed_back) - WEIGHT) > np.linalg.norm(decoded(nearest) - WEIGHT)


@pytest.mark.exhaustive
def test_searching_the_sub_scales_beats_the_first_guess_and_fixed_scales():
    moment = quantize.HessianStats(HESSIAN, COLUMNS)
    searched = output_error(rounded("Q2_K", moment=moment))
    assert searched < 0.8 * output_error(rounded("Q2_K", moment=moment, clip="none"))
    fixed, _ = quantize.quantize(Steps.of([Native(schemes=("Q2_K",), clip="outputs"), Gptq()]), WEIGHT, moment, 2, 0)
    assert searched < 0.8 * output_error(fixed)


def test_rows_make_up_for_one_another_under_the_outputs_fisher():
    moment = quantize.HessianStats(HESSIAN, COLUMNS)
    rng = np.random.default_rng(1)
    importance = Importance(rng.uniform(0.5, 2, ROWS).astype(np.float32), rng.normal(size=(ROWS, 4)).astype(np.float32))
    fisher = np.diag(importance.diagonal) + importance.factors @ importance.factors.T
    both_sides = rounded("IQ2_S", moment=moment, rounding=Gptq(outputs=True), importance=importance)
    np.testing.assert_array_equal(decoded(both_sides), kernels.dequantize(both_sides))
    assert output_error(both_sides, fisher) < 0.7 * output_error(rounded("IQ2_S", moment=moment), fisher)


def test_a_batch_as_a_gpu_runs_it_rounds_as_well(monkeypatch):
    steps = Steps.of([GgmlTypes(schemes=("IQ2_XS",)), Gptq()])
    tasks = [quantize.QuantizeTask(steps, WEIGHT, quantize.HessianStats(HESSIAN, COLUMNS), 2.3125, 0)] * 2
    alone = output_error(quantize.fill(tasks[:1])[0][0])
    search = kernels.nearest_points
    monkeypatch.setattr(kernels, "nearest_points", lambda *arguments: search(*arguments, backend="xla"))
    for packed, _ in quantize.fill(tasks, lanes=2):
        assert output_error(packed) == pytest.approx(alone, rel=0.03)


def test_tuning_moves_each_rows_scales_and_minimums():
    arch = arch_of("llama", intermediate_size=COLUMNS)
    matrix = MixedMatrix.of([samples.stack(BLOCK_SCHEMES["Q2_K"].format, ROWS, COLUMNS)])
    gains = BlockGains.of(targets.named("default", arch, "llama.cpp"), arch, 0, {"down": matrix})
    assert gains.movable()["down"]["rows"] == 1
    logs = np.linspace(-0.1, 0.1, ROWS, dtype=np.float32)
    tuned = gains.applied({"down": {"rows": logs[None], "columns": np.zeros((1, COLUMNS))}})["down"].expert(0)
    expected = decoded(matrix.expert(0)) * np.exp(logs)[:, None]
    np.testing.assert_allclose(decoded(tuned), expected, atol=2e-3 * np.abs(expected).max())


def test_rows_that_are_no_whole_blocks_get_other_types_and_a_record_counts_both():
    arch = arch_of("llama", intermediate_size=256)
    recipe = targets.named("default", arch, "llama.cpp")
    assert recipe.fitted(arch, "q").codebook.schemes == ("IQ4_NL", "Q5_0", "Q8_0")
    assert recipe.fitted(arch, "down").format(2.3125).code == "IQ2_XS"
    options = " ".join("2.3125" if name == "down" else "5" for name in arch.matrices)
    blueprint = Blueprint(recipe=recipe, options=[options] * arch.layers, table_bits=8, cache=None)
    rates = {name: 2.3125 if name == "down" else 5.5 for name in arch.matrices}
    expected = sum(rates[name] * count for name, count in arch.weight_counts.items()) / 8
    assert rebuild.to_allocation(arch, None, blueprint).stored_bytes == expected


def test_the_plan_reaches_down_to_the_smallest_type_that_the_recipe_allows(spec_path, tmp_path):
    config = tiny.SHAPES | {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "k.json").write_text('{"like": "gguf", "numbers": "k_types"}')
    settings = {"model__source": tmp_path, "target": "llama.cpp", "budget__bits_per_weight": 2.0}
    assert planned(spec_path, **settings).section["nearest"] == ["c.budget.bits_per_weight = 2.07"]
    without_lattices = planned(spec_path, search__start=tmp_path / "k.json", **settings)
    assert without_lattices.section["nearest"] == ["c.budget.bits_per_weight = 2.63"]


@pytest.mark.exhaustive
def test_a_run_under_three_bits_has_its_reported_size_and_kl_as_a_gguf(spec_path, tmp_path, capsys):
    shapes = {"hidden_size": 256, "intermediate_size": 256}
    model = tiny.save(tmp_path / "model", "granitemoe", **shapes)
    settings = {"model__source": model, "target": "llama.cpp", "budget__bits_per_weight": 2.9}
    report = run_and_export(spec_path, tmp_path, "gguf", **settings)
    tensors = gguf.GGUFReader(tmp_path / "out/model.gguf").tensors
    matrices = [t for t in tensors if t.name.startswith("blk.") and t.tensor_type != gguf.GGMLQuantizationType.F32]
    assert len({t.tensor_type.name for t in matrices if t.tensor_type.name.startswith(("IQ2", "IQ3"))}) > 1
    bits = arch_of("granitemoe", **shapes).bits_per_weight(sum(int(tensor.n_bytes) for tensor in matrices))
    assert 2.85 < bits == report["size"]["bits_per_weight"] <= 2.9
    compared = ["compare", str(model), str(tmp_path / "run"), str(tmp_path / "out/model.gguf"), "--json"]
    text = ["--text", str(Path(spec_path).with_name("evaluation.txt")), "--window", "64", "--windows", "4"]
    capsys.readouterr()
    assert cli.main([*compared, *text, "--workspace", str(tmp_path / "workspace")]) == 0
    ours, exported = json.loads(capsys.readouterr().out)["models"]
    assert exported["kl"] == pytest.approx(ours["kl"], rel=0.02)
    assert cli.main(["generate", str(tmp_path / "run"), "the", "--max-tokens", "3"]) == 0
