"""Runs for exllamav3, and their exports as an independent decoder and transformers see them."""

import copy
import dataclasses
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import exl3_oracle
import numpy as np
import pytest
import stored_types
import tiny
from target_runs import arch_of, kl_in_transformers, planned, run_and_export

import harness
from harness import cli
from harness.common.errors import InputError
from harness.compress import embeddings, exl3_steps, recipe, sizes, targets
from harness.compress.allocation import units
from harness.models import families
from harness.models.mixed_matrix import Formats, MixedMatrix
from harness.pipeline import other_runtime, save_artifact
from harness.plan import exl3_limits, runtimes
from harness.runtime import stream
from harness.storage import artifact, exl3_layout
from harness.storage.checkpoint import Checkpoint
from harness_kernels import samples

from ..models import mesh_child

TARGET = "exllamav3"
WHOLE_BLOCKS = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
LINEAR = WHOLE_BLOCKS | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "mlp_only_layers": []}
LINEAR_ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 2e5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
PLAIN_GEMMA4 = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
ONE_GROUP = {"n_group": 1, "topk_group": 1}
CHANGES = {
    "llama": {"hidden_size": 160, "tie_word_embeddings": True},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "smollm3": {"use_sliding_window": False},
    "gpt_oss": {"hidden_size": 160, "swiglu_alpha": 1.702},
    "deepseek_v3": ONE_GROUP,
    "glm4_moe": ONE_GROUP,
    "gemma3_text": WHOLE_BLOCKS,
    "olmo3": WHOLE_BLOCKS,
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR,
    "qwen3_next": LINEAR,
}
PLAIN_FAMILIES = [family for family, name in exl3_layout.CLASSES.items() if name]


def random_artifact(root, head_bits=16, shards=1):
    """Makes an artifact of `root/original` whose matrices have random codes, which needs no encoder."""
    checkpoint = Checkpoint(root / "original", shards)
    arch = checkpoint.arch
    confined = targets.named("default", arch, TARGET)
    blocks, formats = [], []
    for layer, declaration in enumerate(arch.declarations):
        weights = checkpoint.block_arrays(layer)
        for seed, (name, matrix) in enumerate(declaration.matrices.items()):
            format = confined.fitted(arch, name).format(2.5 if matrix.is_attention else 4)
            stack = samples.stack(format, matrix.rows, matrix.columns, matrix.count, seed)
            stack = dataclasses.replace(stack, scales=stack.scales[:, ::8].repeat(8, 1))  # One for each block of rows.
            for first, *others in exl3_layout.joined(arch):
                if name in others:
                    stack = dataclasses.replace(stack, multipliers=weights[first].stacks[format].multipliers)
            weights[name] = MixedMatrix((format,) * matrix.count, {format: stack})
        blocks.append(artifact.flatten(weights))
        formats.append({name: weights[name].formats for name in declaration.matrices})
    steps = sizes.table_steps(arch, TARGET)
    ends = embeddings.pack_ends(checkpoint, head_bits, None, steps)
    tables = sizes.table_format(head_bits, steps)
    model = artifact.PackedModel(arch, Formats(tuple(formats), tables), blocks.__getitem__, lambda: ends)
    (root / "artifact").mkdir()
    about = {"recipe": confined.model_dump(mode="json"), "naming": checkpoint.naming}
    if checkpoint.carried:
        about["carried_sha256"] = save_artifact._write_carried(checkpoint, root / "artifact")
    model.save(root / "artifact", checkpoint.support_files, about)
    return model


def save_original(root, family):
    return tiny.save(root / "original", family, **copy.deepcopy(tiny.options(family)) | CHANGES.get(family, {}))


def exported(root, format="exl3"):
    assert cli.main(["export", str(root), str(root / format), "--format", format]) == 0
    return root / format


@pytest.mark.parametrize("family", tiny.sampled(PLAIN_FAMILIES, ("mixtral",)))
def test_each_familys_decoded_export_gives_the_artifacts_logits_in_transformers(family, tmp_path):
    save_original(tmp_path, family)
    model = random_artifact(tmp_path)
    tokens = tiny.tokens(1, 12)
    ends = model.bound_ends()
    states = stream.embed(ends, tokens)
    for layer in range(model.arch.layers):
        states = stream.advance(model.layer(layer), states)
    expected = np.asarray(ends.logits(states))
    found = tiny.logits(exl3_oracle.to_transformers(exported(tmp_path), tmp_path / "decoded"), tokens)
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.exhaustive
def test_shards_that_end_within_blocks_give_the_logits_of_the_decoded_export(tmp_path):
    shapes = {"hidden_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 96}
    tiny.save(tmp_path / "original", "mixtral", intermediate_size=320, **shapes)
    random_artifact(tmp_path, head_bits=3, shards=2)
    np.save(tmp_path / "tokens.npy", tokens := tiny.tokens(2, 12))
    child = subprocess.run([sys.executable, mesh_child.__file__, tmp_path], capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr[-4000:]
    found = np.load(tmp_path / "results.npz")
    expected = tiny.logits(exl3_oracle.to_transformers(exported(tmp_path), tmp_path / "decoded"), tokens)
    assert found["devices"] == 2
    np.testing.assert_allclose(found["logits"], expected[:, mesh_child.PROMPT - 1 :], atol=0.04)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("wrapper", "text", "prefix", "head"),
    [
        ("gemma3", WHOLE_BLOCKS, "language_model.model", "language_model.lm_head"),
        ("mistral3", WHOLE_BLOCKS, "language_model.model", "language_model.lm_head"),
        ("gemma4", {"hidden_size": 128} | PLAIN_GEMMA4, "model.language_model", "lm_head"),
        ("qwen3_5_moe", LINEAR, "model.language_model", "lm_head"),
    ],
)
def test_a_wrapped_model_has_exllamav3s_names_and_keeps_its_towers(wrapper, text, prefix, head, tmp_path):
    stored_types.save_wrapped(tmp_path / "original", wrapper, text)
    runtimes.check(TARGET, random_artifact(tmp_path, head_bits=3).arch)
    stored = exl3_oracle.tensors(exported(tmp_path))
    wanted = {f"{prefix}.embed_tokens.weight", f"{prefix}.layers.1.self_attn.q_proj.trellis", f"{head}.trellis"}
    towers = set(Checkpoint(tmp_path / "original").carried)
    assert towers and stored.keys() > wanted | towers
    config = json.loads((tmp_path / "exl3/config.json").read_text())
    assert config["architectures"][0].endswith("ForConditionalGeneration") and not config["tie_word_embeddings"]
    assert wrapper != "gemma3" or config["layer_types"] == ["sliding_attention", "full_attention"]


@pytest.mark.parametrize(
    ("family", "saved", "needed"),
    [
        ("qwen3_moe", {"num_local_experts": 4}, {"num_experts": 4}),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 32}}}, {"num_global_key_value_heads": 2}),
        ("qwen3_next", {"layer_types": ["linear_attention", "full_attention"]}, {"full_attention_interval": 2}),
        (
            "olmo3",
            {"rope_parameters": {"full_attention": LINEAR_ROPE, "sliding_attention": {"rope_theta": 2e5}}},
            {"rope_theta": 2e5, "rope_scaling": LINEAR_ROPE},
        ),
    ],
)
def test_a_config_gains_the_older_keys_that_exllamav3_reads(family, saved, needed):
    config = {"model_type": family} | tiny.SHAPES | tiny.EXTRAS.get(family, {}) | saved
    assert exl3_layout.settings(families.from_config(config), config).items() >= needed.items()


@pytest.mark.parametrize(
    ("family", "saved", "gain"),
    [
        ("qwen3", {"rope_scaling": YARN}, 1 + 0.1 * math.log(4)),
        ("llama", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}, 1),
        ("olmo3", {"rope_parameters": {"full_attention": YARN}}, 1 + 0.1 * math.log(4)),
    ],
)
def test_yarn_is_restated_for_a_reader_that_takes_its_factor_from_the_lengths(family, saved, gain):
    config = {"model_type": family} | tiny.SHAPES | saved | {"max_position_embeddings": 40}
    arch = families.from_config(config)
    restated = config | exl3_layout.settings(arch, config)
    scaling = restated.get("rope_scaling") or restated["rope_parameters"]
    assert restated["max_position_embeddings"] / scaling["original_max_position_embeddings"] == 4
    assert scaling["attention_factor"] == pytest.approx(gain)
    found, expected = (a.rope.rotary(16, np.arange(40), 40) for a in (families.from_config(restated), arch))
    np.testing.assert_array_equal(found.sin, expected.sin)


@pytest.mark.exhaustive
def test_transformers_reads_the_tokenizer_of_a_llama_whose_heads_do_not_divide_its_widened_stream(tmp_path):
    import transformers

    shapes = {"hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 1}
    original = tiny.save(tmp_path / "original", "llama", **shapes)
    random_artifact(tmp_path)
    found, expected = map(transformers.AutoTokenizer.from_pretrained, (exported(tmp_path), original))
    assert found(tiny.text(40)).input_ids == expected(tiny.text(40)).input_ids
    assert json.loads((tmp_path / "exl3/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


def test_what_exllamav3_computes_otherwise_is_said():
    factors = {"rope_type": "longrope", "short_factor": [1.0], "long_factor": [2.0]}
    phi = arch_of("phi3", rope_scaling=factors, original_max_position_embeddings=32, sliding_window=64)
    window, rope = exl3_limits.differences(phi)
    assert "beyond 64 tokens" in window and "only beyond 32 tokens" in rope
    assert not list(exl3_limits.differences(arch_of("llama")))


@pytest.mark.exhaustive
def test_a_tied_head_is_packed_apart_in_strips_and_padded_projections_are_kept_from_fusing(tmp_path, monkeypatch):
    monkeypatch.setattr(embeddings, "_ROWS", 128)
    tiny.save(tmp_path / "original", "llama", tie_word_embeddings=True)
    random_artifact(tmp_path, head_bits=4)
    decoded_tables = exl3_oracle.decoded(exported(tmp_path))
    head, embedding = (decoded_tables[f"{name}.weight"] for name in ("lm_head", "model.embed_tokens"))
    assert np.linalg.norm(head[: len(embedding)] - embedding) < 0.1 * np.linalg.norm(embedding)
    stored = exl3_oracle.tensors(tmp_path / "exl3")
    assert stored["lm_head.trellis"].shape == (128 // 16, 384 // 16, 4 * 16)
    assert stored["model.embed_tokens.weight"].shape == (tiny.VOCABULARY, 128)
    assert not stored["model.layers.0.self_attn.k_proj.bias"].any()
    for folder in (tmp_path / "exl3", exported(tmp_path, "hf")):
        assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is False
    tokens = tiny.tokens(1, 12)
    decoded = tiny.logits(exl3_oracle.to_transformers(tmp_path / "exl3", tmp_path / "decoded"), tokens)
    np.testing.assert_allclose(decoded, tiny.logits(tmp_path / "hf", tokens), atol=0.01)


def test_a_run_has_its_reported_kl_in_an_independent_decoder(spec_path, tmp_path):
    original = tiny.save(tmp_path / "original", "llama", num_hidden_layers=1, intermediate_size=128, **WHOLE_BLOCKS)
    settings = {"model__source": original, "search__start": "gptq", "budget__embedding_bits": 16}
    report = run_and_export(spec_path, tmp_path, "exl3", target=TARGET, **settings)
    decoded = exl3_oracle.to_transformers(tmp_path / "out", tmp_path / "decoded")
    assert kl_in_transformers(original, decoded, spec_path) == pytest.approx(report["quality"]["kl"], rel=0.005)
    assert report["quality"]["kl"] < 0.1


@pytest.mark.exhaustive
def test_a_distilled_run_has_its_reported_kl_and_size_and_generates(spec_path, llama, tmp_path, capsys):
    distilling = recipe.shipped_file("default") | {"distillation": {"passes": 1, "rate": 0.003}}
    (tmp_path / "distilled.json").write_text(json.dumps(distilling))
    settings = {"budget__bits_per_weight": 6.5, "workload__context": 1000, "search__start": tmp_path / "distilled.json"}
    report = run_and_export(spec_path, tmp_path, "exl3", target=TARGET, **settings)
    decoded = exl3_oracle.to_transformers(tmp_path / "out", tmp_path / "decoded")
    assert kl_in_transformers(llama, decoded, spec_path) == pytest.approx(report["quality"]["kl"], rel=0.005)

    stored = exl3_oracle.tensors(tmp_path / "out")
    nbytes = sum(a.nbytes for name, a in stored.items() if ".layers." in name and name.endswith(exl3_oracle.PARTS))
    assert 8 * nbytes / arch_of("llama").block_weights == pytest.approx(report["size"]["bits_per_weight"])
    assert 6.3 < report["size"]["bits_per_weight"] <= 6.5
    card = (tmp_path / "out/README.md").read_text()
    compile(re.search("```python\n(.*?)```", card, re.DOTALL)[1], "card", "exec")
    assert "max_num_tokens=1024" in card

    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokens = tokenizer("the a of").input_ids
    prompt_length = len(tokens)
    for _ in range(3):
        tokens.append(int(tiny.logits(decoded, [tokens])[0, -1].argmax()))
    assert harness.load(tmp_path / "run").generate("the a of", max_tokens=3) == tokenizer.decode(tokens[prompt_length:])

    capsys.readouterr()
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "other"), "--format", "gguf"]) != 0
    assert "--format exl3" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_searched_and_tuned_hybrid_moe_keeps_one_set_of_multipliers_in_each_tensor(spec_path, tmp_path):
    changes = LINEAR | {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "num_experts": 2,
        "num_experts_per_tok": 1,
    }
    original = tiny.save(tmp_path / "original", "qwen3_next", **changes)
    tuning = {"block_tuning": {"passes": 1, "rate": 0.01}, "distillation": {"passes": 1, "rate": 0.003}}
    (tmp_path / "tuned.json").write_text(json.dumps(recipe.shipped_file("default") | tuning))
    settings = {"model__source": original, "budget__bits_per_weight": 4.5, "search__start": tmp_path / "tuned.json"}
    settings |= {"search__evaluations": 2, "search__finalists": 1, "search__trials": 0}
    report = run_and_export(spec_path, tmp_path, "exl3", target=TARGET, **settings)
    decoded = exl3_oracle.to_transformers(tmp_path / "out", tmp_path / "decoded")
    assert kl_in_transformers(original, decoded, spec_path) == pytest.approx(report["quality"]["kl"], rel=0.02)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("granite", {}, "does not load the family granite"),
        ("qwen2_moe", {}, "does not load the family qwen2_moe"),
        ("deepseek_v3", {}, "n_group = 3"),
        ("qwen3_moe", {}, "norm_topk_prob = false"),
        ("gemma3_text", {}, "hidden size that is no multiple of 128"),
        ("qwen3_next", {"hidden_size": 128}, "whole blocks of 128 rows"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
    ],
)
def test_what_exllamav3_cannot_run_is_refused(family, changes, words):
    with pytest.raises(InputError, match=f"exllamav3 cannot run this model packed: .*{words}"):
        runtimes.check(TARGET, arch_of(family, **changes))


def test_a_family_that_exllamav3_has_only_in_its_wrapper_is_refused_without_it():
    text = {"model_type": "gemma4_text"} | tiny.SHAPES | tiny.EXTRAS["gemma4_text"] | {"hidden_size": 128}
    wrapped = {"model_type": "gemma4", "text_config": text}
    assert other_runtime.exl3_notes(wrapped, families.from_config(wrapped))
    with pytest.raises(InputError, match="does not load the model_type gemma4_text"):
        other_runtime.exl3_notes(text, families.from_config(text))


@pytest.mark.parametrize("name", ["default", "rtn", "evolved", "moe-salient-aq", "sparsegpt", "quarot"])
def test_any_recipe_is_confined_to_the_format_and_no_file_names_its_operators(name):
    arch = arch_of("mixtral")
    confined = targets.named(name, arch, TARGET)
    assert targets.confined(confined, arch, TARGET) == confined
    assert all(confined.fitted(arch, m).format(bits).is_exl3 for m in arch.matrices for bits in confined.widths)
    gate, up, down = (units.leaders(arch, confined)[list(arch.matrices).index(name)] for name in tiny.MLP)
    assert gate == up != down
    with pytest.raises(ValueError, match="cannot name the operators of EXL3"):
        recipe.Recipe(**dict(confined) | {"o": recipe.Steps.of(exl3_steps.of_head(arch))})


def test_the_plan_counts_the_padding_and_the_encoders_time(spec_path):
    native, exl3 = (planned(spec_path, target=target, budget__bits_per_weight=6.5) for target in ("harness", TARGET))
    padded = [(128, 128)] * 4 + [(256, 128)] * 3
    assert exl3.deployment.footprint.least == 2 * sum(r * c * 2 // 8 + 2 * (r + c) + 4 for r, c in padded)
    share = 2 * sum(map(math.prod, padded)) / exl3.deployment.arch.block_weights - 1
    assert any(f"adds {share:.1%}" in note for note in exl3.adjustments)
    assert exl3.cost.seconds > native.cost.seconds


def test_the_plan_gives_each_card_whole_blocks():
    large = Path(__file__).parents[2] / "specs/qwen235b_dualA100_exl3.py"
    four, eight = (planned(large, hardware__count=n, budget__bits_per_weight=4).section for n in (4, 8))
    # A card holds 384 of an expert's 1,536 rows, or the two blocks that its 192 reach into. The cache does not shrink.
    assert 256 / 384 < eight["device_bytes"][0] / four["device_bytes"][0] < 0.75
