"""A target confines the plan, the recipes, the search and the allocator, so that an export loses nothing."""

import json
import runpy
import shutil
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
import safetensors
import tiny
from target_runs import arch_of, flags, kl_in_transformers, planned, run_and_export

from harness import cli
from harness.common.errors import InputError
from harness.compress import recipe, targets
from harness.compress.allocation import solvers, units
from harness.compress.sensitivity import fisher
from harness.evolve import edits
from harness.evolve.recipes import trials
from harness.evolve.recipes.review import Reviewer
from harness.export import card
from harness.models import families
from harness.plan import runtimes
from harness.plan.memory import Limits
from harness.report import summary
from harness.storage import artifact
from harness.study import child
from harness.workspace import store

ROOT = Path(__file__).parents[2]
LARGE = ROOT / "specs/qwen235b_dualA100_vllm.py"
PUBLISHED = runpy.run_path(str(ROOT / "benchmarks/published_models.py"))["MODELS"]
SHIPPED = [path.stem for path in (ROOT / "harness/compress/recipes").iterdir()]


def test_a_folded_run_for_vllm_has_its_reported_kl_and_size_in_transformers(spec_path, llama, tmp_path):
    settings = {"target": "vllm", "budget__bits_per_weight": 6.5, "search__start": "quarot"}
    report = run_and_export(spec_path, tmp_path, "compressed-tensors", **settings)
    assert report["method"]["recipe"]["fold"]
    assert kl_in_transformers(llama, tmp_path / "out", spec_path) == pytest.approx(report["quality"]["kl"], rel=0.005)
    assert report["quality"]["kl"] < 0.1  # A rotation that the tables lacked would ruin both alike.
    shards = (safetensors.deserialize(path.read_bytes()) for path in (tmp_path / "out").glob("*.safetensors"))
    endings = ("_proj.weight_packed", "_proj.weight_scale")
    stored = sum(len(t["data"]) for shard in shards for name, t in shard if name.endswith(endings))
    assert arch_of("llama").bits_per_weight(stored) == report["size"]["bits_per_weight"]
    assert f"{report['quality']['kl']:.4f}" in (tmp_path / "out" / card.NAME).read_text()


def test_several_targets_share_a_profile_and_export_their_tuned_weights(spec_path, llama, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(child, "attempt", lambda work: work() and None)  # A process for each would compile again.
    untuned = {"like": "rtn", "with": [{"op": "scale"}]}
    tuning = {"passes": 2, "rate": 0.005}
    (tmp_path / "untuned.json").write_text(json.dumps(untuned))
    (tmp_path / "tuned.json").write_text(json.dumps(untuned | {"block_tuning": tuning, "distillation": tuning}))
    settings = {"target": "vllm,llama.cpp", "budget__bits_per_weight": 5.0}
    settings |= {"search__start": tmp_path / "tuned.json", "evaluation__baselines": tmp_path / "untuned.json"}
    places = ["--out", str(tmp_path / "study"), "--workspace", str(tmp_path / "workspace")]
    with mock.patch.object(fisher, "at_output", wraps=fisher.at_output) as starts_backwards:
        assert cli.main(["run", spec_path, *places, *flags(**settings)]) == 0
    assert starts_backwards.call_count == 1
    said = capfd.readouterr()
    assert "--format gguf" in said.out and "--format compressed-tensors" in said.out

    runs = {target: tmp_path / "study/runs" / target for target in ("vllm", "llama.cpp")}
    reports = {target: json.loads((run / "report.json").read_text()) for target, run in runs.items()}
    assert all(report["quality"]["kl"] < report["baselines"][0]["kl"] for report in reports.values())
    assert cli.main(["export", str(runs["vllm"]), str(tmp_path / "vllm"), "--format", "compressed-tensors"]) == 0
    kl = kl_in_transformers(llama, tmp_path / "vllm", spec_path)
    assert kl == pytest.approx(reports["vllm"]["quality"]["kl"], rel=0.02)  # It rounds the folded scales again.
    assert cli.main(["export", str(runs["llama.cpp"]), str(tmp_path / "model.gguf"), "--format", "gguf"]) == 0
    o = next(t for t in gguf.GGUFReader(tmp_path / "model.gguf").tensors if t.name == "blk.0.attn_output.weight")
    measured = artifact.load(artifact.find(runs["llama.cpp"])).block(0)[0]["o"].dequantize(0)
    np.testing.assert_array_equal(gguf.dequantize(o.data, o.tensor_type), measured)


@pytest.mark.exhaustive
def test_a_search_for_llama_cpp_keeps_to_its_types_and_counts_its_bytes(spec_path, tmp_path):
    search = {"search__evaluations": 4, "search__proposers": "graph,random", "search__finalists": 1}
    settings = {"target": "llama.cpp", "budget__bits_per_weight": 5.4, "evaluation__baselines": "rtn"}
    report = run_and_export(spec_path, tmp_path, "gguf", **settings, **search)
    assert report["search"]["evaluations"] == 4
    assert report["plan"]["runtimes"] == ["harness", "llama.cpp"]
    tensors = gguf.GGUFReader(tmp_path / "out/model.gguf").tensors
    matrices = [tensor for tensor in tensors if tensor.name.startswith("blk.") and len(tensor.shape) > 1]
    assert len({tensor.tensor_type for tensor in matrices}) > 1
    bits = arch_of("llama").bits_per_weight(sum(int(tensor.n_bytes) for tensor in matrices))
    assert 5.3 < bits == report["size"]["bits_per_weight"] <= 5.4
    assert report["quality"]["kl"] < report["baselines"][0]["kl"]


@pytest.mark.parametrize("target", ["vllm", "llama.cpp"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_every_shipped_recipe_and_every_edit_stays_within_the_target(target, family):
    arch = arch_of(family, tie_word_embeddings=True)
    reviewer = Reviewer(arch, Limits(block_bytes=10**9, table_bits=16, table_widths=(16,)))
    for name in SHIPPED:
        own = targets.confined(recipe.shipped(name), arch, target)
        assert reviewer.objection(own) is None
        assert not (own.fold or own.expert_allocation)
        for matrix in arch.matrices:
            format = own.fitted(arch, matrix).format(4)
            assert (format.row_hadamard, format.outliers, format.rank) == (1, 0, 0)
            is_routed = bool(arch.matrices[matrix].experts)
            assert (format.hadamard > 1) == ((name, target) == ("vllm-hadamard", "vllm") and not is_routed)
            assert not format.scaled or not (matrix == "o" or (is_routed and (matrix, target) != ("down", "llama.cpp")))
    plain = targets.confined(recipe.shipped("rtn"), arch, target)
    children = [edits.apply(plain.qkv, move) for move in reviewer.moves(plain, "qkv", plain.qkv, {})]
    assert {step.op for steps in children for step in steps.root} >= {"scale", "gptq", "sinks", "clip"}
    assert not any(reviewer.objection(plain.model_copy(update={"qkv": steps})) for steps in children)
    assert "cannot load" in reviewer.objection(plain.model_copy(update={"o": recipe.shipped("fast").o}))


def test_a_recipe_for_harness_has_the_key_that_it_had_without_a_target():
    own = recipe.shipped("default-0.1")
    later = ("target", "numbers", "kept", "block_hook", "model_hook", "half_bits", "low_bits", "salient_rows")
    fields = {name: value for name, value in own if name not in (*later, "first_tokens")}
    assert store.key("recipe", 1, own) == store.key("recipe", 1, fields)
    confined = targets.confined(own, arch_of("llama"), "vllm")
    assert recipe.Recipe.model_validate_json(confined.model_dump_json()) == confined


def test_fused_matrices_share_the_option_that_is_best_for_them_together():
    arch = arch_of("mixtral")
    leaders = units.leaders(arch, targets.confined(recipe.shipped("default"), arch, "vllm"))
    losses = np.random.default_rng(0).lognormal(size=(14, 1)) * [16, 4, 1]
    costs = np.tile([1, 2, 3], (1, 14, 1))
    choice, _ = solvers.tied(solvers.knapsack, leaders)(losses, costs, np.array([29]))
    by_layer = choice.reshape(2, 7)
    assert (by_layer[:, :3] == by_layer[:, :1]).all()
    assert len(np.unique(by_layer[:, 4:])) == 1
    assert len(np.unique(choice)) > 1
    assert solvers.chosen(costs, choice).sum() <= 29


@pytest.mark.parametrize(("devices", "group"), [(2, 128), (8, 64), (16, 32)])
def test_no_group_reaches_across_vllms_shards(devices, group):
    plan = planned(LARGE, hardware__count=devices)
    for matrix in ("gate", "up", "down"):  # An expert has 1,536 inner columns.
        assert plan.start.fitted(plan.deployment.arch, matrix).format(4).group == group


def test_the_large_spec_fills_the_share_of_the_cards_that_vllm_takes():
    section = planned(LARGE).section
    assert section["fits"]
    assert 0.8 * 80 * 2**30 < section["device_bytes"][0] <= 0.9 * 80 * 2**30
    assert section["bits_by_class"]["experts"] == pytest.approx(4.5)
    assert section["embedding_bits"] == section["kv_bits"] == 16
    assert "harness, vllm, transformers" in summary.of_plan(section)


def test_a_budget_below_the_runtimes_narrowest_type_names_the_nearest():
    assert planned(LARGE, budget__bits_per_weight=3.9).section["nearest"] == ["c.budget.bits_per_weight = 4.13"]


def test_the_plan_names_vllms_kernels_and_keeps_to_marlins_widths_for_speed():
    def notes(**overrides):
        return " ".join(planned(LARGE, search__start="default", **overrides).section["notes"])

    assert "experts of int2, int3, int5, int6, int7 on Humming; experts of int4, int8 on Marlin" in notes()
    assert "linear layers of int4, int8 on Machete" in notes(hardware__device="h100")
    assert "Humming" not in notes(objectives="decode_speed")
    assert "int3" in notes(objectives="decode_speed", budget__bits_per_weight=3.5)


def test_floats_are_for_vllm_and_rotations_for_one_card():
    with pytest.raises(InputError, match=r"fp8.*c\.target"):
        planned(LARGE, search__start="vllm-fp8", target="harness")
    assert planned(LARGE, search__start="vllm-nvfp4").section["bits_by_class"]["experts"] == pytest.approx(4.5)
    assert planned(LARGE, search__start="vllm-hadamard", hardware__count=1).section["runtimes"] == ["harness", "vllm"]
    assert any("plain_hadamard" in note for note in planned(LARGE, search__start="vllm-hadamard").section["notes"])


def test_vllms_tables_are_packed_on_request_unless_they_are_tied():
    packed = planned(LARGE, budget__embedding_bits=4, budget__bits_per_weight=4.2).section
    assert (packed["embedding_bits"], packed["runtimes"]) == (4, ["harness", "vllm"])
    assert planned(LARGE, budget__embedding_bits=8).section["embedding_bits"] == 16
    assert not runtimes.RUNTIMES["vllm"].packs_tables(arch_of("llama", tie_word_embeddings=True), 4)


def test_no_rotation_is_folded_under_a_vision_tower(spec_path, tmp_path):
    config = {"model_type": "mistral3", "text_config": tiny.SHAPES | {"sliding_window": None}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert not planned(spec_path, model__source=tmp_path, target="vllm", search__start="quarot").start.fold


@pytest.mark.parametrize(
    ("target", "has_tower", "folds"), [("vllm", True, False), ("vllm", False, True), ("harness", True, True)]
)
def test_no_trial_folds_one_there_either(target, has_tower, folds):
    view = mock.MagicMock()
    parent = recipe.shipped("portable").model_copy(update={"target": target, "fold": False})
    assert any(child.fold for child in trials._trial_recipes(view, parent, False, has_tower)) == folds


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"budget__kv_bits": 4}, "c.budget.kv_bits"),
        ({"hardware__count": 3}, "c.hardware.count"),
    ],
)
def test_what_the_runtime_cannot_do_is_refused_while_planning(overrides, named):
    with pytest.raises(InputError, match=named):
        planned(LARGE, **overrides)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("qwen3_moe", {}, "norm_topk_prob"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("llama", {"hidden_size": 80}, "hidden size"),
        ("qwen3_next", {}, "linear_key_head_dim"),
        ("gpt_oss", {"swiglu_limit": 1.0}, "swiglu_limit"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("olmo3", {"layer_types": ["full_attention", "sliding_attention"]}, "irregular layer_types"),
    ],
)
def test_a_model_that_llama_cpp_would_compute_otherwise_is_refused(family, changes, named):
    with pytest.raises(InputError, match=f"{named}.*c.target"):
        runtimes.check("llama.cpp", arch_of(family, **changes))


@pytest.mark.parametrize("name", PUBLISHED)
def test_llama_cpp_takes_published_models(name):
    assert runtimes.RUNTIMES["llama.cpp"].objection(families.from_config(PUBLISHED[name].config)) is None


@pytest.mark.parametrize(
    ("family", "shards", "named"),
    [
        ("gpt_oss", 1, "experts of the family gpt_oss"),
        ("deepseek_v3", 1, "matrix q has 48 columns"),
        ("qwen3_5_text", 4, "2 KV heads do not divide among 4 devices"),
        ("qwen3_5_text", 2, "matrix linear_o has 48 columns on each of 2 devices"),
    ],
)
def test_a_model_that_vllm_cannot_load_is_refused(family, shards, named):
    with pytest.raises(InputError, match=f"{named}.*c.target"):
        runtimes.check("vllm", arch_of(family, shards))


@pytest.mark.parametrize(
    ("target", "settings", "named"), [("llama.cpp", '{"top_p": 90}', "bad top_p"), ("harness", "{", "not valid JSON")]
)
def test_bad_generation_settings_stop_a_run_at_its_start(target, settings, named, spec_path, llama, tmp_path, capsys):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "generation_config.json").write_text(settings)
    places = ["--out", str(tmp_path / "run"), "--workspace", str(tmp_path / "workspace")]
    overrides = flags(model__source=model, target=target, budget__bits_per_weight=6.5)
    assert cli.main(["run", spec_path, *places, *overrides]) == 2
    assert named in " ".join(capsys.readouterr().err.split()) and not (tmp_path / "run/artifact").exists()


def test_llama_cpp_is_not_planned_beyond_a_sliding_window(spec_path, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.SHAPES | {"model_type": "mistral", "sliding_window": 100}))
    settings = {"model__source": tmp_path, "target": "llama.cpp"}
    assert planned(spec_path, workload__context=100, **settings).section["context"] == 100
    with pytest.raises(InputError, match="up to 100 tokens"):
        planned(spec_path, workload__context=101, **settings)


def test_markup_in_a_name_stays_text_in_the_card():
    import huggingface_hub

    report = json.loads((ROOT / "reports/quickstart/report.json").read_text())
    assert (
        huggingface_hub.ModelCard(card.text(report, "gguf", [], ("sh", ""))).data.base_model
        == report["spec"]["model"]["source"]
    )
    report["spec"]["model"]["source"] = report["data"]["evaluation"]["name"] = "<img src=x>\n---\n[a](b)|"
    text = card.text(report, "gguf", [], ("sh", ""))
    assert not any(markup in text for markup in ("<img", "[a]", "base_model"))
    assert text.splitlines().count("---") == 2
