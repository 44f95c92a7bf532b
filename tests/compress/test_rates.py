"""A trellis's half bits and its rates under 2 bits, from the allocation to a replicated run."""

import json
import types
from pathlib import Path

import numpy as np
import pytest

import harness_kernels as kernels
from harness import cli
from harness.compress import quantize, sizes, targets
from harness.compress.allocation.bit_allocation import allocate_bits, fits
from harness.compress.recipe import shipped
from harness.compress.sensitivity.distortion import ProbeSampling
from harness.models import families
from harness.pipeline import planning
from harness.plan import device_memory
from harness.plan.memory import Limits
from harness.report.record import Blueprint
from harness.spec import loading

WHOLE = shipped("default-0.1").draft().model_copy(update={"alternatives": ()})
HALF = WHOLE.model_copy(update={"half_bits": True})
ALL = HALF.model_copy(update={"low_bits": True})
SHAPES = {"num_hidden_layers": 24, "hidden_size": 512, "intermediate_size": 1024, "vocab_size": 512}
ARCH = families.from_config({"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2} | SHAPES)


def limits(bits):
    return Limits(block_bytes=int(bits * ARCH.block_weights / 8), table_bits=16, table_widths=(16,))


def allocate(recipe, bits, spread=1.0):
    """Allocates for a made-up profile, whose distortion curves are ideal."""
    sensitivity = np.random.default_rng(0).lognormal(0, spread, (*ARCH.present.shape, 1))
    sensitivity *= np.prod(list(ARCH.shapes.values()), axis=1)[:, None] / ARCH.block_weights

    def losses(recipe, variant):
        widths = [recipe.fitted(ARCH, matrix, variant).widths(recipe.widths) for matrix in ARCH.matrices]
        return sensitivity * 4.0 ** -np.array(widths)

    profile = types.SimpleNamespace(arch=ARCH, experts=None, growth=None)
    proxy = types.SimpleNamespace(profile=profile, losses=losses, table_losses=lambda _: {16: 0.0})
    allocation = allocate_bits(proxy, recipe, limits(bits))
    assert allocation.stored_bytes == device_memory.blocks(ARCH, 1, allocation.formats.blocks)
    assert allocation.stored_bytes <= limits(bits).block_bytes
    assert allocation.predicted_kl == pytest.approx((sensitivity[..., 0] * 4.0**-allocation.bits).sum())
    return allocation


def test_half_bits_save_what_finer_steps_should():
    # Rates that miss their best by a uniform error of half a step at most cost sinh(x) / x, with x = step * log(2).
    whole, half = (allocate(recipe, 3.8) for recipe in (WHOLE, HALF))
    expected = (np.sinh(np.log(2) / 2) * 2) / np.sinh(np.log(2))
    assert half.predicted_kl / whole.predicted_kl == pytest.approx(expected, abs=0.015)


def test_a_budget_under_2_bits_needs_low_bits():
    assert not fits(ARCH, HALF, limits(1.8)) and fits(ARCH, ALL, limits(1.8))
    assert {1, 1.5, 2, 2.5} <= set(allocate(ALL, 1.8).bits.flat)
    assert allocate(ALL, 2.1).predicted_kl < 0.9 * allocate(HALF, 2.1).predicted_kl


def test_attention_goes_under_2_bits_last():
    attention = ARCH.columns_where(lambda matrix: matrix.is_attention)
    bits = allocate(ALL, 1.9, spread=0.5).bits
    assert bits[:, attention].min() == 2 and bits[:, ~attention].min() < 2
    assert allocate(ALL, 1.1).bits[:, attention].min() == 1


def test_half_bits_give_way_where_a_matrix_would_have_more_formats_than_a_launch_takes():
    allocation = allocate(ALL, 4, spread=2.5)
    for name in ARCH.matrices:
        used = set(allocation.of_matrix(allocation.bits, name).flat)
        assert len(used) <= 7 or not any(bits % 1 for bits in used)
    assert (allocation.bits % 1).any()
    assert allocation.predicted_kl < allocate(WHOLE, 4, spread=2.5).predicted_kl


def test_other_codebooks_keep_to_whole_bits():
    mixed = ALL.model_copy(update={"down": shipped("fast").down, "alternatives": ("grid",)})
    allocation = allocate(mixed, 2.6)
    assert set(allocation.of_matrix(allocation.bits, "down").flat) <= set(kernels.WIDTHS)
    assert (allocation.bits % 1).any()
    assert targets.confined(ALL, ARCH, "vllm") == targets.confined(WHOLE, ARCH, "vllm")


def test_whole_bits_keep_their_keys_and_a_record_keeps_half_bits():
    assert not {"half_bits", "low_bits"} & WHOLE.model_dump().keys()
    allocation = allocate(ALL, 2.2)
    assert {repr(each.bits) for each in allocation.treatments(0)} <= {"1", "1.5", "2", "2.5", "3", "3.5", "4"}
    blueprint = Blueprint.of(types.SimpleNamespace(allocation=allocation, cache=None))
    blueprint = Blueprint.model_validate_json(blueprint.model_dump_json())
    assert blueprint.recipe == ALL
    np.testing.assert_array_equal(blueprint.tables()[0], allocation.bits)
    for word in ("nan", "2.", "1e9", "9" * 400):
        with pytest.raises(ValueError, match="number of bits"):
            blueprint.model_copy(update={"options": [word]}).tables()


def test_the_plan_says_when_low_bits_would_meet_a_budget(spec_path, tmp_path):
    (path := tmp_path / "low.json").write_text('{"like": "default", "low_bits": true}')

    def plan(bits, start):
        overrides = [f"--config.budget.bits_per_weight={bits}", f"--config.search.start={start}"]
        return planning.plan(loading.load(Path(spec_path), overrides)).section

    def is_hinted(section):
        return any("low_bits" in note for note in section["notes"])

    refused, low, hopeless = plan(1.9, "default"), plan(1.9, path), plan(0.9, "default")
    assert not refused["fits"] and is_hinted(refused) and not is_hinted(hopeless)
    assert low["fits"] and not is_hinted(low) and low["bits_per_weight"] == pytest.approx(1.9, abs=1e-3)


@pytest.mark.exhaustive
def test_the_proxy_predicts_the_rates_that_it_does_not_try(bench):
    proxy = bench.proxy.sampled(ProbeSampling(widths=(2, 3)))
    column = list(bench.job.arch.matrices).index("down")
    predicted = proxy.losses(ALL)[0, column]
    np.testing.assert_allclose(predicted[np.isin(ALL.widths, kernels.WIDTHS)], proxy.losses(WHOLE)[0, column])
    costs = []
    for sample in proxy.profile.samples["down"]:
        solutions = quantize.solve(ALL.down, sample.rows, sample.column_rms, sample.moment, ALL.widths[:5], 0)
        errors = np.array([kernels.dequantize(quantize.pack(ALL.down, each)) for each in solutions]) - sample.rows
        costs.append(np.einsum("bri,ij,brj->b", errors, sample.curvature, errors) / sample.sensitivity[1])
    measured = np.mean(costs, axis=0)
    np.testing.assert_allclose(predicted[:5] / predicted[2], measured / measured[2], rtol=0.06)


@pytest.mark.exhaustive
def test_an_moe_runs_under_2_bits_and_is_replicated(spec_path, moe, tmp_path):
    recipe = {"like": "qtip", "allocation": "profile", "expert_allocation": True, "half_bits": True, "low_bits": True}
    (start := tmp_path / "low.json").write_text(json.dumps(recipe))
    least = sizes.totals(arch := families.from_config(json.loads((moe / "config.json").read_text())), shipped("qtip"))
    budget = round(arch.bits_per_weight(least[0]) - 0.2, 2)
    overrides = f"model.source={moe}", f"search.start={start}", f"budget.bits_per_weight={budget}"
    workspace = "--workspace", str(tmp_path / "workspace")
    flags = (f"--config.{each}" for each in overrides)
    assert cli.main(["run", spec_path, "--out", str(tmp_path / "run"), *workspace, *flags]) == 0
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert budget - 0.05 < report["size"]["bits_per_weight"] <= budget
    assert 1.5 in np.ravel(list(report["experts"]["bits"].values()))
    assert report["profile"]["widths"] == [1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, 6, 7, 8]
    texts = (f"--config.data.{role}={Path(spec_path).with_name(role)}.txt" for role in ("calibration", "evaluation"))
    places = "--out", str(tmp_path / "replica"), *workspace, f"--config.model.source={moe}", *texts
    assert cli.main(["replicate", str(tmp_path / "run"), *places]) == 0
