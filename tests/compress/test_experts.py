"""What is particular to a mixture: saliency, a width for each expert, pruning, protection and routing."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from tiny import MLP

from harness.compress import batching, moe_correction, quantize
from harness.compress.allocation import solvers, units
from harness.compress.blockwise import quantize_blocks
from harness.compress.calibration import hessians
from harness.compress.compressed import Compressed
from harness.compress.operators import Correct, Pool
from harness.compress.recipe import Recipe, Steps, shipped
from harness.compress.sensitivity import saliency
from harness.data import mixture, prompts
from harness.evolve import diagnosis
from harness.evolve.graph import knowledge
from harness.evolve.recipes import trials
from harness.evolve.recipes.review import Reviewer
from harness.evolve.recipes.search import RecipeSearch
from harness.export import hf
from harness.report import experts as experts_section
from harness.runtime import stream
from harness.spec import loading
from harness.storage import artifact
from harness.storage.checkpoint import Checkpoint

PLAIN = shipped("fast")
SALIENT = PLAIN.model_copy(update={"expert_allocation": True})
PRUNING = SALIENT.model_copy(update={"expert_pruning": True})
LOUD, IDLE = 1, 2


def make_uneven(model):
    model.model.layers[0].mlp.experts.down_proj[LOUD] *= 6
    model.model.layers[1].mlp.experts.down_proj[IDLE] *= 0.003


@pytest.fixture(scope="module")
def uneven(shared_bench):
    return shared_bench("qwen3_moe", make_uneven)


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def routes_in_transformers(folder, tokens):
    """For each layer: the experts' inputs, and each token's gates and experts."""
    import torch
    import transformers

    model, seen = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, x, y: seen.append([a.numpy() for a in (x[0], *y[1:])]))
    tiny.logits(model, tokens)
    return seen


def test_an_experts_hessian_counts_its_own_tokens_by_their_squared_gates(moe):
    checkpoint, tokens = Checkpoint(moe), tiny.tokens(4, 64)
    x, gates, chosen = routes_in_transformers(moe, tokens)[0]
    layer = checkpoint.layer(0)
    inputs = hessians.trace(layer, stream.embed(checkpoint.ends(), tokens))
    for expert, moment in hessians.by_expert(layer, layer.declaration.inputs["gate_up"][0], inputs, 64, pool=True):
        weighted = x * (gates * (chosen == expert)).sum(1, keepdims=True)
        np.testing.assert_allclose(moment.hessian, weighted.T @ weighted, atol=2e-3)
        np.testing.assert_allclose(moment.pooled, x.T @ x, atol=2e-2)
        assert moment.tokens == (chosen == expert).sum()


def test_pooling_helps_an_expert_with_few_tokens():
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(32, 128)), rng.normal(size=(2000, 128)) @ rng.normal(size=(128, 128))
    moment, plain = quantize.HessianStats(x[:12].T @ x[:12], 12, pooled=x.T @ x), shipped("gptq").down

    def loss(steps):
        (solution,) = quantize.solve(steps, weight, quantize.column_rms(weight), moment, [3], 0)
        return np.mean((x @ np.asarray(quantize.error(solution)).T) ** 2)

    assert loss(Steps.of([*plain.root, Pool()])) < 0.7 * loss(plain)


def test_the_predicted_cost_of_pruning_is_that_of_silencing_the_expert_in_transformers(uneven):
    import torch

    job, model = uneven.job, tiny.model("qwen3_moe")
    with torch.no_grad():
        make_uneven(model)
        original = log_softmax(tiny.logits(model, job.search))
        model.model.layers[1].mlp.experts.down_proj[IDLE] = 0
    kl = (np.exp(original) * (original - log_softmax(tiny.logits(model, job.search)))).sum(-1).mean()
    assert uneven.proxy.profile.experts.removal[1, IDLE] == pytest.approx(kl, rel=0.3)


@pytest.mark.parametrize("seed", range(10))
def test_bundles_are_dropped_whole_and_the_gap_holds_against_brute_force(seed):
    rng, bundles = np.random.default_rng(seed), np.array([[1, 2], [3, 4]])
    losses = rng.lognormal(0, 1, (5, 1)) * [1, 0.25, 0.06, rng.uniform(1, 3)]
    costs, budget = np.tile([2, 3, 4, 0], (1, 5, 1)), np.array([rng.integers(7, 16)])

    def allowed(choice):
        whole = choice[0] != 3 and all((choice[a] == 3) == (choice[b] == 3) for a, b in bundles)
        return whole and solvers.chosen(costs, choice).sum() <= budget[0]

    choices = filter(allowed, map(np.array, itertools.product(range(4), repeat=5)))
    best = min(solvers.chosen(losses, choice).sum() for choice in choices)
    choice, gap = solvers.knapsack(losses, costs, budget, bundles)
    assert allowed(choice)
    assert solvers.chosen(losses, choice).sum() <= best * (1 + gap) + 1e-9


def test_bits_follow_saliency_and_an_idle_expert_is_pruned(uneven):
    salient, pruning = (uneven.allocate(recipe, 5) for recipe in (SALIENT, PRUNING))
    down = salient.of_matrix(salient.bits, "down")
    assert (down[0].argmax(), down[1, IDLE]) == (LOUD, 2)
    for matrix in MLP:
        assert np.argwhere(pruning.of_matrix(pruning.bits, matrix) == 0).tolist() == [[1, IDLE]]
    assert pruning.stored_bytes <= uneven.limits(5).block_bytes
    assert uneven.kl(PRUNING, 5) < uneven.kl(SALIENT, 5) < 0.9 * uneven.kl(PLAIN, 5)


def test_an_expert_that_the_kinds_of_text_call_is_not_pruned_however_little_it_adds(uneven):
    job = uneven.job
    kinds = {"calibration_kinds": ("chat",) * len(job.calibration), "search_kinds": ("code",) * len(job.search)}
    known = type(uneven)(dataclasses.replace(job, **kinds))
    assert (uneven.allocate(PRUNING, 5).bits == 0).any() and known.allocate(PRUNING, 5).bits.all()


def test_an_expert_is_relied_on_if_a_rare_kind_or_one_passage_uses_it():
    # Of 10 experts, 7 is called only by the one window of tools, 8 by one language of 20, and 9 hardly at all.
    chosen = np.tile(np.arange(200) % 7, (61, 1))
    chosen[0, ::25], chosen[1, :10], chosen[:, -1] = 7, 8, 9
    shares = saliency.gate_shares(chosen.reshape(-1, 2), np.ones((6100, 2)), windows=61, experts=10)
    assert saliency.relied_on(shares, ["tools"] + ["languages"] * 20 + ["prose"] * 40).tolist() == [True] * 9 + [False]
    assert not saliency.relied_on(shares, ["prose"] * 61)[7]


def test_the_languages_that_drafts_leave_out_also_protect_their_experts(uneven, monkeypatch):
    seen = []
    relied_on = saliency.relied_on
    monkeypatch.setattr(saliency, "relied_on", lambda shares, kinds: seen.append(kinds) or relied_on(shares, kinds))
    kinds = {"calibration_kinds": ("chat", "languages") * 12, "search_kinds": ("code",) * len(uneven.job.search)}
    job = dataclasses.replace(uneven.job, calibration=tiny.tokens(24, 64, seed=3), **kinds)
    type(uneven)(job)
    assert job.brief().calibration_kinds.count("languages") == 8
    assert [layer.count("languages") for layer in seen] == [12] * job.arch.layers


def test_a_screening_sample_of_the_search_text_has_every_kind(uneven):
    model = uneven.pack(PLAIN, 4)
    job = dataclasses.replace(uneven.job, search_kinds=tuple(slot.kind for slot in mixture.slots(16)))
    assert len(model.search_kl("", 4)) == 4
    assert len(Compressed(job, uneven.proxy.profile, model.allocation).search_kl("", 4)) == len(prompts.KINDS)


def test_a_huge_expert_is_found_and_spared(uneven):
    assert np.argwhere(uneven.proxy.profile.experts.huge).tolist() == [[0, LOUD]]
    plain, spared = (uneven.allocate(SALIENT.model_copy(update={"expert_protection": on}), 4.5) for on in (False, True))
    assert all(spared.of_matrix(spared.bits, m)[0, LOUD] > plain.of_matrix(plain.bits, m)[0, LOUD] for m in MLP)


def test_the_manual_design_gives_busier_experts_no_fewer_bits(uneven):
    allocation = uneven.allocate(shipped("gptq-by-frequency"), 5.5)
    bits = sum(allocation.of_matrix(allocation.bits, matrix) for matrix in MLP)
    by_load = bits.flat[np.argsort(uneven.proxy.profile.experts.tokens, axis=None)]
    assert (np.diff(by_load) >= 0).all()
    assert by_load[0] < by_load[-1]


def test_mixed_and_pruned_experts_run_on_the_kernels_as_in_transformers(uneven, tmp_path):
    one, job = uneven.pack(PRUNING, 5), uneven.job
    (folder := tmp_path / "artifact").mkdir()
    one.model().save(folder, job.checkpoint.support_files, {})
    hf.export(folder, tmp_path / "exported", "float32")
    loaded, tokens = artifact.load(folder), job.search[:4]
    assert all(len(set(block["up"])) > 1 for block in loaded.formats.blocks)
    decoder = loaded.decoder()
    for part in (tokens, tokens[:1, :1]):  # Sorted into tiles, and token by token.
        expected = tiny.logits(tmp_path / "exported", part)
        np.testing.assert_allclose(decoder.ends.logits(decoder(part)[0]), expected, atol=0.06)

    theirs, ours = (routes_in_transformers(f, tokens) for f in (job.checkpoint.folder, tmp_path / "exported"))
    shared = [
        np.mean([len({*a} & {*b}) / 2 for a, b in zip(t[2], o[2], strict=True)])
        for t, o in zip(theirs, ours, strict=True)
    ]
    section = experts_section.section(one, job.evaluator.routing_by_window(one.key, loaded, tokens))
    assert section["routing_agreement_by_layer"] == pytest.approx(shared, abs=0.005)
    assert section["pruned"] == [[1, IDLE]]
    counts = [
        np.bincount(chosen.ravel()).tolist()
        for *_, chosen in routes_in_transformers(job.checkpoint.folder, job.calibration)
    ]
    assert section["coverage"]["tokens"] == counts


def test_aligned_routers_agree_more_with_the_original(uneven):
    job = dataclasses.replace(uneven.job, calibration=tiny.tokens(64, 64, seed=3))

    def agreement(aligned):
        recipe = shipped("rtn").model_copy(update={"router_alignment": aligned})
        quantize_blocks([one := Compressed(job, uneven.proxy.profile, uneven.allocate(recipe, 3.2))])
        return np.mean(job.evaluator.routing_agreement(one.key, one.model(), job.search))

    assert agreement(True) > agreement(False)


def test_the_experts_shared_correction_is_the_regression_of_the_originals_inputs_on_ours(uneven):
    layer, rng = uneven.job.checkpoint.layer(1), np.random.default_rng(0)
    hidden = uneven.job.arch.hidden
    theirs = rng.normal(size=(8192, hidden)) * np.geomspace(0.1, 3, hidden) @ np.linalg.qr(rng.random((hidden,) * 2))[0]
    ours = theirs + 0.5 * rng.normal(size=theirs.shape)
    correct = Correct(pooled=True, shared=True)
    found = moe_correction.input_map(layer, layer.declaration.moe, correct, np.float32(ours), np.float32(theirs - ours))
    best = np.linalg.lstsq(ours, theirs)[0].T
    errors = [np.square(ours @ matrix.T - theirs).mean() for matrix in (best, found, np.eye(hidden))]
    assert errors[1] < 1.05 * errors[0] < 0.7 * errors[2]


def test_a_shared_correction_lowers_the_error_of_the_experts(uneven):
    job = dataclasses.replace(uneven.job, calibration=tiny.tokens(64, 64, seed=3))
    plain = shipped("rtn")

    def kl(recipe):
        quantize_blocks([one := Compressed(job, uneven.proxy.profile, uneven.allocate(recipe, 3.2))])
        return one.search_kl("").mean()

    shared = Steps.of([*plain.gate_up.root, Correct(pooled=True, shared=True)])
    assert kl(plain.model_copy(update={"gate_up": shared})) < kl(plain)


def test_a_lone_window_is_traced_as_transformers_runs_each_of_its_tokens_alone(uneven):
    import torch
    import transformers

    checkpoint, tokens = uneven.job.checkpoint, tiny.tokens(2, 64)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    with torch.no_grad():
        after_first_layer = [
            model(torch.tensor(part), output_hidden_states=True).hidden_states[1].flatten(0, 1)
            for part in (tokens[:1], tokens[1, :, None])
        ]
    layer = checkpoint.layer(0).with_lone_windows(1)
    traced = hessians.trace(layer, stream.embed(checkpoint.ends(), tokens), [hessians.OUTPUT])[hessians.OUTPUT]
    np.testing.assert_allclose(traced, torch.cat(after_first_layer), atol=1e-3 * traced.std())


def test_first_tokens_lower_the_error_at_a_sequences_start(uneven):
    starts = tiny.tokens(64, 1, seed=5)

    def output(ends, layers):
        return stream.run(ends, layers, starts, "")["states"]

    def error(first_tokens):
        recipe = shipped("qep").model_copy(update={"first_tokens": first_tokens})
        quantize_blocks([one := Compressed(uneven.job, uneven.proxy.profile, uneven.allocate(recipe, 3.2))])
        packed, original = one.model(), uneven.job.checkpoint
        return np.square(output(packed.bound_ends(), packed.layer) - output(original.ends(), original.layer)).mean()

    assert error(True) < error(False)


def test_the_engine_finds_the_mixtures_operators(uneven, spec_path, monkeypatch):
    spec = loading.load(Path(spec_path), ["--config.search.proposers=graph"])
    search = RecipeSearch(spec, uneven.job.workspace, uneven.proxy, PLAIN, uneven.limits(5), knowledge.shipped())
    search.run(12)
    best = search.history.candidates[search.finalists()[0].number]
    assert best.recipe.expert_allocation
    assert any(candidate.recipe and candidate.recipe.expert_pruning for candidate in search.candidates)
    assert any(link.fault == "starved-experts" for candidate in search.candidates for link in candidate.chain)
    monkeypatch.setattr(diagnosis, "of_packed", lambda *_: {})  # The faults that any model can have.
    trials.winner(search, uneven.job, uneven.proxy, best, 1)
    assert search.candidates[-1].chain[0].fault in ("routing-flips", "huge-experts")


def test_expert_options_that_do_nothing_make_no_new_recipe(uneven):
    reviewer = Reviewer(uneven.job.arch, uneven.limits(5)).knowing([PLAIN, shipped("rtn")])
    assert "repeats" in reviewer.objection(PLAIN.model_copy(update={"expert_pruning": True}))
    assert "repeats" in reviewer.objection(shipped("rtn").model_copy(update={"expert_allocation": True}))
    assert reviewer.objection(SALIENT) is None


def test_experts_rounded_side_by_side_as_on_a_gpu_are_as_good(uneven, workspace, monkeypatch):
    one = uneven.pack(shipped("moe-salient-aq"), 5)
    shutil.copytree(uneven.job.workspace.root / "entries", workspace.root / "entries", dirs_exist_ok=True)
    for key in one.blocks:
        workspace.drop(key)
    monkeypatch.setattr(batching, "device_lanes", lambda most: 3)
    quantize_blocks([in_lanes := dataclasses.replace(one, job=dataclasses.replace(one.job, workspace=workspace))])
    assert in_lanes.search_kl("").mean() == pytest.approx(one.search_kl("").mean(), rel=0.2)


def test_the_first_edition_of_the_recipe_is_the_winner_of_its_published_lineage():
    lineage = json.loads((Path(__file__).parents[2] / "reports/granite_moe/lineage.json").read_text())
    assert Recipe.model_validate(lineage["recipe"]) == shipped("moe-salient-aq-0.1")


@pytest.mark.parametrize(("loud", "expected"), [([5, 23], 6), ([1, 2, 3], 4), ([23], 0)])
def test_sinks_form_up_to_the_last_huge_expert_of_the_first_half(uneven, loud, expected):
    peak = np.ones((24, 32))
    peak[loud, 4] = 1000
    experts = dataclasses.replace(uneven.proxy.profile.experts, peak=peak)
    assert experts.forms_sinks.tolist() == [layer < expected for layer in range(24)]


def test_an_idle_expert_is_kept_where_it_may_make_the_attention_sink(uneven, monkeypatch):
    def idle_bits(recipe, bits):
        allocation = uneven.allocate(recipe, bits)
        return allocation.of_matrix(allocation.bits, "down")[1, IDLE]

    fragile = units.of(uneven.proxy.profile, PRUNING).is_fragile
    assert fragile[0].all() and fragile[1].tolist() == [name not in MLP for name, _ in uneven.job.arch.slots]
    assert idle_bits(PRUNING, 5) == 0
    monkeypatch.setattr(saliency.Experts, "forms_sinks", np.array([True, True]))
    assert idle_bits(PRUNING, 5) == 2
