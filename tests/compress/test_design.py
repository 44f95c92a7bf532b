"""Options, budgets and floors, and the measurements that refine the solver's answer."""

import dataclasses

import numpy as np
import pytest
import tiny
from tiny import ATTENTION, MATRICES

import harness_kernels as kernels
from harness.compress import quantize, sizes
from harness.compress.allocation import building
from harness.compress.allocation.bit_allocation import allocate_bits
from harness.compress.operators import Grid, Hadamard, LowRank, Nearest, Outliers, RowHadamard, Scale, Trellis
from harness.compress.recipe import Steps, shipped
from harness.compress.sensitivity.proxy import Proxy
from harness.compress.tuning.gains import with_gains
from harness.evolve import swaps
from harness.models.mixed_matrix import MixedMatrix

FAST = shipped("fast")


def test_sparsity_is_chosen_only_where_it_saves_bytes(bench, make_bench, tmp_path):
    def prune(model):
        for layer in model.model.layers:
            fours = layer.mlp.up_proj.weight.view(-1, 4)
            fours.scatter_(1, fours.abs().argsort(1)[:, :2], 0)

    recipe = FAST.model_copy(update={"alternatives": ("sparse",)})
    assert (bench.allocate(recipe, 5).variants == "own").all()
    pruned = make_bench(tiny.save(tmp_path / "model", "llama", prune))
    np.testing.assert_array_equal(pruned.allocate(recipe, 5).variants == "sparse", [np.array(MATRICES) == "up"] * 2)
    assert pruned.kl(recipe, 5) < pruned.kl(FAST, 5)


def test_tables_trade_bytes_with_the_blocks(bench):
    fixed, free = (bench.pack(FAST, 2.6, table_bits=8, table_widths=widths) for widths in ((8,), kernels.WIDTHS))
    assert free.allocation.table_bits < 8
    room = bench.limits(2.6).block_bytes + 2 * sizes.table(bench.job.arch, 8)
    assert free.allocation.stored_bytes + 2 * sizes.table(bench.job.arch, free.allocation.table_bits) <= room
    assert free.search_kl("").mean() < 0.7 * fixed.search_kl("").mean()


def test_a_floor_on_speed_moves_bits_to_the_experts(make_bench, moe):
    bench = make_bench(moe)
    attention = [matrix in ATTENTION for matrix, _ in bench.job.arch.slots]
    free, head = bench.allocate(FAST, 5), sizes.table(bench.job.arch, 16)
    quick = bench.allocate(FAST, 5, step_bytes=head + int(0.9 * free.bytes_per_token))
    assert quick.bytes_per_token <= 0.9 * free.bytes_per_token
    assert quick.stored_bytes <= bench.limits(5).block_bytes
    assert quick.bits[:, attention].sum() / free.bits[:, attention].sum() < quick.bits.sum() / free.bits.sum()


def test_a_floor_on_speed_gives_the_matrices_that_matter_least_the_quicker_codebook(bench):
    recipe = shipped("default").model_copy(update={"alternatives": ("grid",)})
    free = bench.allocate(recipe, 3.5)
    quick = bench.allocate(recipe, 3.5, step_bytes=int(0.85 * free.step_bytes))
    assert (set(free.variants.flat), set(quick.variants.flat)) == ({"own"}, {"own", "grid"})
    assert quick.step_bytes <= 0.85 * free.step_bytes
    assert quick.stored_bytes <= bench.limits(3.5).block_bytes


def misled(bench, factors):
    sensitivity = bench.proxy.profile.sensitivity * np.asarray(factors)[..., None]
    return Proxy(bench.job.workspace, dataclasses.replace(bench.proxy.profile, sensitivity=sensitivity), 0)


def test_a_floor_on_quality_holds_when_measured_even_if_the_profile_is_hopeful(bench):
    one = building.build(bench.job, misled(bench, 0.4), FAST, bench.limits(9, kl=0.01), 1.0)
    assert 0.007 < one.search_kl("").mean() <= 0.01


def test_swaps_undo_a_bias_of_the_profile_within_the_budget(bench):
    proxy, limits = misled(bench, np.where(np.isin(MATRICES, ATTENTION), 0.1, 1)), bench.limits(4.5)
    emphasis, tried = swaps.swap(bench.job, proxy, FAST, limits, 2)
    assert [(swap.name, swap.kept) for swap in tried] == [("to attention", True), ("from attention", False)]
    before, after = building.drafts(bench.job, proxy, [allocate_bits(proxy, FAST, limits, e) for e in (1.0, emphasis)])
    assert after.allocation.stored_bytes <= limits.block_bytes
    assert after.search_kl("").mean() / before.search_kl("").mean() == pytest.approx(1 + tried[0].kl_change)


@pytest.mark.parametrize(
    "operators", [[Outliers(), Scale(), Grid(group=32), LowRank()], [Hadamard(), RowHadamard(), Trellis()]]
)
def test_gains_are_stored_in_the_same_format(operators):
    rng = np.random.default_rng(0)
    packed, _ = quantize.quantize(Steps.of([*operators, Nearest()]), rng.normal(size=(41, 200)), None, 3, 0)
    gains = {"rows": rng.normal(0, 0.3, (1, 41)), "columns": rng.normal(0, 0.3, (1, 200))}
    expected = np.exp(gains["rows"].T + gains["columns"]) * kernels.dequantize(packed)
    tuned = with_gains(MixedMatrix.of([packed]), gains).expert(0)
    tuned.check()
    np.testing.assert_allclose(kernels.dequantize(tuned), expected, rtol=0.02, atol=0.02)


def test_broad_feedback_is_packed_only_where_the_profile_has_measured_it(bench):
    evolved = shipped("evolved")
    unweighted = evolved.model_copy(update={"down": Steps.of(evolved.down.without(RowHadamard)), "alternatives": ()})
    broad = {t.matrix: t.steps.rounding.broad for t in bench.allocate(unweighted, 3.5).treatments(0)}
    assert (broad["up"], broad["down"]) == (True, False)
