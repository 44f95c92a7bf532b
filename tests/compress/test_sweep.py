"""The profile and the sweep on whole tiny models."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny

import harness_kernels as kernels
from harness.compress import moments, profile, sizes, sweep
from harness.compress.proxy import Proxy
from harness.compress.recipe import shipped
from harness.errors import InputError
from harness.evaluate.judge import Judge
from harness.models import stream
from harness.models.architecture import MATRICES
from harness.models.checkpoint import Checkpoint


def log_softmax(logits):
    return np.asarray(jax.nn.log_softmax(logits), np.float64)


def test_moments_are_those_of_the_inputs_that_transformers_gives_each_matrix(llama):
    model, tokens, seen = tiny.model("llama"), tiny.tokens(9, 64), {}
    layer = model.model.layers[0]
    modules = {
        "qkv": layer.self_attn.k_proj,
        "o": layer.self_attn.o_proj,
        "gate_up": layer.mlp.up_proj,
        "down": layer.mlp.down_proj,
    }
    for name, module in modules.items():
        module.register_forward_pre_hook(lambda _, x, name=name: seen.update({name: x[0].flatten(0, 1).numpy()}))
    tiny.logits(model, tokens)
    checkpoint = Checkpoint(llama)
    block = checkpoint.block(0)
    found = list(moments.moments(block, moments.trace(block, stream.embed(checkpoint.ends(), tokens))[1]))
    assert [tensors for tensors, _, _ in found] == list(modules)
    for tensors, _, moment in found:
        np.testing.assert_allclose(moment.hessian, seen[tensors].T @ seen[tensors], atol=0.02)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_sensitivities_predict_the_kl_of_noise_added_in_transformers(workspace, make_job, tmp_path, family):
    import torch

    changes = {"num_experts_per_tok": 4, "attention_multiplier": 0.2} if family == "granitemoe" else {}
    job = make_job(workspace, tiny.save(tmp_path / "model", family, **changes))
    sensitivity = dict(zip(MATRICES, profile.build(job).sensitivity[:, :, 0].T, strict=True))
    original = log_softmax(tiny.logits(job.checkpoint.folder, job.search))
    for layer, matrix, pattern in [
        (0, "q", "q_proj"),
        (0, "v", "v_proj"),
        (1, "o", "o_proj"),
        (0, "down", "down_proj"),
    ]:
        model = tiny.model(family, **changes)
        (weight,) = (p for name, p in model.named_parameters() if f"layers.{layer}." in name and pattern in name)
        with torch.no_grad():
            weight += 0.01 * torch.randn_like(weight) * weight.square().mean(-1, keepdim=True).sqrt()
        kl = (np.exp(original) * (original - log_softmax(tiny.logits(model, job.search)))).sum(-1).mean()
        assert kl == pytest.approx(sensitivity[matrix][layer] * 0.01**2, rel=0.3)


def test_designs_fit_and_measure_as_predicted(workspace, make_job, llama):
    job = make_job(workspace, llama)
    proxy, budget = Proxy(workspace, profile.build(job), 0), sizes.totals(job.arch, shipped("rtn"))[3]
    packed = {
        name: sweep.Compressed(job, proxy.design(shipped(name), budget), 16) for name in ("rtn", "gptq", "default")
    }
    sweep.sweep(job, list(packed.values()))
    judge, kl = Judge(workspace, job.checkpoint, job.model), {}
    for name, one in packed.items():
        matrices = [one.model().block(layer)[0] for layer in range(job.arch.layers)]
        assert sum(array.nbytes for array in jax.tree.leaves(matrices)) == one.design.stored_bytes <= budget
        kl[name] = np.mean(judge.score(one.key, one.model(), job.search, name)["kl"])
        assert kl[name] == pytest.approx(one.design.predicted_kl, rel=0.3)
    assert set(packed["gptq"].design.bits.flat) == {5}
    assert len(set(packed["default"].design.bits.flat)) > 1
    assert kl["default"] < min(kl["gptq"], kl["rtn"])

    other_text = dataclasses.replace(packed["gptq"], job=dataclasses.replace(job, calibration=job.search))
    assert not any(map(workspace.has, other_text.blocks))


def test_an_expert_that_is_never_reached_is_still_compressed(workspace, make_job, tmp_path):
    def starve(model):
        model.model.embed_tokens.weight[:, 0] = 50
        for layer in model.model.layers:
            layer.mlp.gate.weight[3, 0] = -50

    job = make_job(workspace, tiny.save(tmp_path / "model", "qwen3_moe", starve))
    recipe = shipped("default")
    one = sweep.Compressed(
        job, Proxy(workspace, profile.build(job), 0).design(recipe, sizes.totals(job.arch, recipe)[-1]), 8
    )
    sweep.sweep(job, [one])
    original, restored = job.checkpoint.block_arrays(1)["up"][3], kernels.dequantize(one.model().block(1)[0]["up"], 3)
    assert np.mean((restored - original) ** 2) < 0.01 * np.mean(original**2)
    assert "never reached an expert" in one.notes()[0]


def test_a_dead_matrix_does_not_mislead_the_other_layers(workspace, make_job, tmp_path):
    job = make_job(
        workspace, tiny.save(tmp_path / "model", "llama", lambda m: m.model.layers[1].mlp.down_proj.weight.zero_())
    )
    recipe, mlp = shipped("default"), [MATRICES.index(name) for name in ("gate", "up", "down")]
    design = Proxy(workspace, profile.build(job), 0).design(recipe, sizes.totals(job.arch, recipe)[1])
    assert (design.bits[0, mlp] >= 3).all()
    assert (design.bits[1, mlp] == 2).all()


def test_statistics_that_overflow_are_refused(workspace, make_job, tmp_path):
    def unbalance(model):
        model.model.layers[0].mlp.up_proj.weight[0] *= 1e19
        model.model.layers[0].mlp.down_proj.weight[:, 0] *= 1e-19

    with pytest.raises(InputError, match="too large for float32"):
        profile.build(make_job(workspace, tiny.save(tmp_path / "model", "llama", unbalance)))
