"""Faults that users of other compressors have hit. Those of these kinds are tested beside their subjects:

shapes that groups do not divide   every test on `tiny`'s widths of 96 and 200
shards that groups do not divide   models/test_partition.py, and below
death in mid-run                   test_faults.py
too little text                    test_inputs.py, test_data.py
a kernel right for one setting     kernels/test_matmul.py
time-outs, a useless LLM           evolve/test_llm_proposer.py
a budget that buys nothing         test_run.py
"""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import tiny

import harness_kernels as kernels
from harness import cli
from harness.compress import quantize, targets
from harness.compress.kv_cache.fitting import Fit
from harness.compress.kv_cache.profile import Moments
from harness.compress.kv_cache.recipe import Side
from harness.compress.recipe import _SHIPPED, shipped_file
from harness.pipeline import planning
from harness.spec import loading
from harness.storage import artifact
from harness.storage.checkpoint import Checkpoint
from harness.workspace import arrays


def run(spec_path, folder, *overrides):
    folders = ["--out", str(folder / "run"), "--workspace", str(folder / "workspace")]
    return cli.main(["run", spec_path, *folders, *(f"--config.{one}" for one in overrides)])


def finished(spec_path, folder, *overrides):
    """The report. Every number that the run stored is finite."""
    assert run(spec_path, folder, *overrides) == 0
    for pattern in ("run/artifact/**/arrays.json", "workspace/entries/block/*/arrays.json"):
        for index in folder.glob(pattern):
            assert all(np.isfinite(a.astype(np.float32)).all() for a in arrays.read(index.parent).values()), index
    return json.loads((folder / "run" / "report.json").read_text(), parse_constant=pytest.fail)


def afflict(model):
    """Whole groups of dead inputs, and of weights that are tiny or zero."""
    first, second = model.model.layers
    first.input_layernorm.weight[:64] = 0
    first.mlp.up_proj.weight[:128] = 0  # And so 128 inputs of `down`.
    second.self_attn.o_proj.weight[:16] *= 1e-29
    second.mlp.down_proj.weight[:, :128] *= 1e-29
    second.mlp.gate_proj.weight[:, :64] *= 1e-7
    model.model.embed_tokens.weight[-1] *= 1e-29
    model.lm_head.weight[-2:] = 0


def test_every_shipped_recipe_bears_dead_inputs_and_extreme_magnitudes(spec_path, tmp_path):
    names = sorted(path.stem for path in (Path(cli.__file__).parents[1] / "compress" / "recipes").iterdir())
    # Other tests run these.
    left_out = ("default", "tuned", "evolved", "long-start", "q-enhance", "gptq-by-profile")
    names = [name for name in names if name not in left_out and not name.startswith(("gguf", "portable", "vllm"))]
    names = [name for name in names if not name.endswith("-0.1")]
    more = [f"model.source={tiny.save(tmp_path / 'model', 'llama', afflict)}", "search.swaps=2", "workload.context=128"]
    report = finished(spec_path, tmp_path, f"evaluation.baselines={','.join(names)}", *more)
    kl = {baseline["name"]: baseline["kl"] for baseline in report["baselines"]}
    assert list(kl) == names
    for name in names:  # `moe-salient-aq` is the default's equal, and its first tokens add a quarter to this text.
        assert report["quality"]["kl"] < (1.3 if name == "moe-salient-aq" else 1.1) * kl[name]
    assert 0.5 < report["method"]["predicted_kl"] / report["quality"]["kl"] < 2
    assert all(kl[name] < kl["rtn"] for name in ("gptq", "qep", "quip", "qtip", "yaqa", "fast", "moe-salient-aq"))
    assert all(baseline["bits_per_weight"] <= 4.3 for baseline in report["baselines"])
    assert len(report["method"]["swaps"]) in (2, 3)  # If both help, they are also tried together.
    assert report["data"]["calibration"]["generated_tokens"] + report["data"]["search"]["generated_tokens"] == 2 * 64

    options, widths, method = report["profile"]["options"], report["profile"]["widths"], report["method"]
    assert list(options["q"]) == ["own", "grid", "table", "sparse"]
    chosen = [
        (options[matrix][variant], layer, widths.index(method["bits"][matrix][layer]))
        for matrix, variants in method["variants"].items()
        for layer, variant in enumerate(variants)
    ]
    predicted = sum(option["kl"][layer][at] for option, layer, at in chosen) + report["profile"]["embedding_kl"][-1]
    assert predicted == pytest.approx(method["predicted_kl"], rel=0.01)


@pytest.mark.parametrize("target", ["harness", "vllm", "llama.cpp"])
def test_one_matrix_with_each_affliction_is_no_worse_than_plain_rounding(llama, target):
    rng, arch = np.random.default_rng(0), Checkpoint(llama).arch
    arch = dataclasses.replace(arch, hidden=512)
    weight, inputs = rng.normal(0, 0.1, (32, 512)).astype("f"), rng.normal(size=(2048, 512)).astype("f")
    healthy = weight.copy()
    inputs += inputs[:, :1]
    inputs[:, 256:384] = 0
    weight[:8, :256] *= 1e-29
    weight[8:16, :256] *= 1e-7
    weight[16] *= 1e-29
    weight[17] = 0
    one_word = np.tile(inputs[:1], (2048, 1))

    def error(recipe, weight, inputs, scored_on):
        steps = targets.named(recipe, arch, target).fitted(arch, "q")
        packed, note = quantize.quantize(steps, weight, quantize.HessianStats(inputs.T @ inputs, len(inputs)), 4, 0)
        assert all(np.isfinite(np.asarray(leaf, np.float32)).all() for leaf in jax.tree.leaves(packed))
        return np.sum(np.float64(scored_on @ (np.asarray(kernels.dequantize(packed)) - weight).T) ** 2), note

    def first_group(array, factor):
        return array * np.where(np.arange(512) < 128, factor, 1).astype("f")

    for its_weight, its_inputs in ((weight, inputs), (weight, one_word), (1e-29 * weight, inputs)):
        (ours, note), (plain, _) = (error(name, its_weight, its_inputs, its_inputs) for name in ("default", "rtn"))
        assert ours <= plain and "out of scale" not in str(note)
    assert error("default", weight, 0 * inputs, inputs)[0] < 1.5 * error("rtn", weight, inputs, inputs)[0]
    for on_weights, on_inputs in ((100, 0), (100, 0.01), (1e4, 1e-4), (0, 1000), (1e-8, 1e4)) * (target == "harness"):
        its_weight, its_inputs = first_group(healthy, on_weights), first_group(inputs, on_inputs)
        (ours, note), (plain, _) = (error(name, its_weight, its_inputs, its_inputs) for name in ("default", "rtn"))
        assert ours <= plain and (on_inputs < 1e4 or "out of scale" in note), (on_weights, on_inputs)


@pytest.mark.parametrize("basis", ["none", "rotation", "principal"])
@pytest.mark.parametrize("constant", [4, 64])
def test_constant_channels_of_the_cache_get_a_finite_codec(basis, constant):
    keys = np.random.default_rng(0).normal(size=(1024, 64)).astype("f")
    keys[:, :constant] = 100 + 10 * keys[0, :constant]
    mean, second = np.float64(keys.mean(0)), np.float64(keys.T @ keys / len(keys))
    fit = Fit.of(Side(basis=basis), Moments(mean, second - np.outer(mean, mean), np.eye(64)))
    assert (fit.costs > 0).all() and np.isfinite([fit.spread, fit.costs]).all()
    assert fit.basis is None or np.isfinite(fit.basis).all()


def test_an_unreached_expert_is_stored_and_reported_and_the_router_is_left_alone(spec_path, tmp_path):
    def starve(model):
        model.model.embed_tokens.weight[:, 0] = 50
        for layer in model.model.layers:
            layer.mlp.gate.weight[3, 0] = -50

    model = tiny.save(tmp_path / "model", "qwen3_moe", starve)
    report = finished(spec_path, tmp_path, f"model.source={model}", "search.start=gptq", "data.generated_windows=0")
    assert [layer[3] for layer in report["experts"]["coverage"]["tokens"]] == [0, 0]
    assert any("never reached an expert" in note for note in report["notes"])
    (matrices, vectors), original = (
        artifact.load(tmp_path / "run" / "artifact").block(1),
        Checkpoint(model).block_arrays(1),
    )
    assert np.mean((matrices["gate"].dequantize(3) - original["gate"][3]) ** 2) < 0.1 * original["gate"].var()
    np.testing.assert_array_equal(vectors["router"], original["router"])


@pytest.mark.parametrize("rule", ["*gate*", "gate", "router", "mlp"])
def test_a_recipes_rule_that_names_no_class_is_refused_while_planning(spec_path, tmp_path, monkeypatch, capsys, rule):
    monkeypatch.setattr("harness.compress.recipe._SHIPPED", shutil.copytree(_SHIPPED, tmp_path / "recipes"))
    plan = ["plan", spec_path, "--workspace", str(tmp_path / "workspace"), "--config.search.start=mine"]
    for key, status in (("gate_up", 0), (rule, 2)):
        mine = {"like": "rtn", key: shipped_file("gptq")["all"]}
        (tmp_path / "recipes" / "mine.json").write_text(json.dumps(mine))
        assert cli.main(plan) == status
    assert f"The recipe mine.json is not valid ({rule}" in capsys.readouterr().err


def test_groups_that_shards_would_cut_are_settled_while_planning(spec_path, llama, tmp_path):
    shutil.copy(llama / "config.json", tmp_path)
    tiny.edit_json(tmp_path / "config.json", hidden_size=384, intermediate_size=384, head_dim=96)
    overrides = [f"model.source={tmp_path}", "hardware.device=a100-80gb", "hardware.count=2", "search.start=gptq"]
    plan = planning.plan(loading.load(Path(spec_path), [f"--config.{one}" for one in overrides]))
    groups = {name: plan.start.fitted(plan.deployment.arch, name).format(4).group for name in ("up", "down", "o")}
    assert plan.deployment.fits and groups == {"up": 128, "down": 64, "o": 64}


def _truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def _spoil(path):
    tensors = safetensors.numpy.load_file(path)
    tensors["model.layers.1.mlp.down_proj.weight"][5, 7] = np.nan
    safetensors.numpy.save_file(tensors, path)


@pytest.mark.parametrize(("damage", "named"), [(_truncate, "model.safetensors"), (_spoil, "layers.1.mlp.down_proj")])
def test_a_damaged_checkpoint_is_named_before_any_layer_is_worked_on(spec_path, llama, tmp_path, capsys, damage, named):
    damage(shutil.copytree(llama, tmp_path / "model") / "model.safetensors")
    assert run(spec_path, tmp_path, f"model.source={tmp_path / 'model'}") == 2
    assert named in capsys.readouterr().err
    assert {path.name for path in tmp_path.glob("workspace/entries/*")} <= {"tokens"}
