"""Each family's exports against gguf's reader, the real llama.cpp, transformers and compressed-tensors."""

import copy
import functools
import json
import shutil

import foreign
import gguf
import llama_cpp_tools
import numpy as np
import pytest
import safetensors
import stored_types
import tiny

import harness_kernels as kernels
from harness import cli
from harness.compress import embeddings, quantize, recipe, sizes, targets
from harness.compress.operators import Grid, Native, Nearest, PlainHadamard, Scale
from harness.evaluate.evaluator import Evaluator
from harness.export import card, ggml_blocks, native
from harness.models.families import FAMILIES
from harness.models.mixed_matrix import Formats, MixedMatrix
from harness.peers import opening
from harness.pipeline import save_artifact
from harness.plan import runtimes
from harness.plan.runtimes import SCHEMES
from harness.runtime import stream
from harness.storage import artifact, seal
from harness.storage.checkpoint import Checkpoint

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.3}
DEEPSEEK_YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1 + n / 4 for n in range(9)], "long_factor": [5.0] * 9}
SHORT = {"original_max_position_embeddings": 64, "rope_theta": 1e3}
CHANGES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3 | SHORT}
    | {"max_position_embeddings": 256},
    "mistral": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e3}},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": YARN | SHORT},
    "qwen3_moe": {"norm_topk_prob": True, "head_dim": 24, "moe_intermediate_size": 200},
    "granitemoe": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5}
    | {"attention_multiplier": 0.1, "logits_scaling": 2.0},
}
# Sizes that are whole groups of columns, and patterns of layers that llama.cpp has.
LINEAR = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
ALTERNATING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 7}
for _family, _changes in {
    "gemma3_text": ALTERNATING | {"query_pre_attn_scalar": 32},
    "gemma4_text": {"head_dim": 32, "global_head_dim": 64, "hidden_size_per_layer_input": 32},
    "gemma4_unified_text": {"head_dim": 32, "global_head_dim": 64},
    "gpt_oss": {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "max_position_embeddings": 131_072},
    "deepseek_v3": {"q_lora_rank": 64, "rope_scaling": DEEPSEEK_YARN | SHORT},
    "glm4_moe": {"attention_bias": True},
    "minimax_m2": {},
    "ministral3": {"sliding_window": None},
    "olmo2": {},
    "olmo3": ALTERNATING,
    "phi3": {"sliding_window": None, "rope_scaling": LONGROPE, "original_max_position_embeddings": 512},
    "qwen2_moe": {"use_sliding_window": False, "mlp_only_layers": []},
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR,
    "qwen3_next": LINEAR | {"mlp_only_layers": []},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False, "mlp_bias": False},
}.items():
    CHANGES[_family] = tiny.options(_family) | {"attention_bias": _family == "gpt_oss"} | _changes
VLLM_ALONE = {"granitemoe": "block_sparse_moe.experts", "gemma4_text": "experts"}  # With their experts' module.
# Between them they have each kind of tensor. The other families run with `-m exhaustive`.
USUAL = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3_moe",
    "mixtral",
    "granitemoe",
    "gemma4_text",
    "qwen3_5_text",
    "deepseek_v3",
)
ROUNDED_SCALES = 0.005  # The gated matrix absorbs multipliers, and its scales are rounded to bfloat16 again.
TOOL_USE = "{{ tools | tojson }}"
TEXT = tiny.text(40, seed=3) + " Ünï, 2024!\n\nit's"


def pack(root, target, table_bits=16, steps=(), widths=None, numbers="integers"):
    """Makes of `root/original` an artifact with channel scales and mixed widths, and its dequantized export.

    `steps` take the place of AWQ's operators, and `widths` gives each layer's bits by class.
    """
    checkpoint = Checkpoint(root / "original")
    arch, blocks, formats = checkpoint.arch, [], []
    runtimes.check(target, arch)
    changes = {"numbers": numbers} | (dict.fromkeys(recipe.CLASSES, recipe.Steps.of(steps)) if steps else {})
    confined = targets.confined(recipe.shipped("awq").model_copy(update=changes), arch, target)
    for layer in range(arch.layers):
        weights = checkpoint.block_arrays(layer)
        matrices = arch.declarations[layer].matrices
        for name, matrix in matrices.items():
            columns = matrix.columns
            moment = quantize.HessianStats(np.diag(np.geomspace(0.3, 3, columns, dtype=np.float32)), columns)
            usual = {"o": 5, "qkv": 4 + 4 * (layer % 2)}
            bits = (widths[layer] if widths else usual).get(matrix.role, 4)
            steps = confined.fitted(arch, name)
            weights[name] = MixedMatrix.of([quantize.quantize(steps, w, moment, bits, 0)[0] for w in weights[name]])
        blocks.append(artifact.flatten(weights))
        formats.append({name: weights[name].formats for name in matrices})
    steps = sizes.table_steps(arch, target)
    ends = functools.partial(embeddings.pack_ends, checkpoint, table_bits, None, steps)
    model = artifact.PackedModel(
        arch, Formats(tuple(formats), sizes.table_format(table_bits, steps)), blocks.__getitem__, ends
    )
    (root / "artifact").mkdir()
    about = {"recipe": confined.model_dump(mode="json"), "naming": checkpoint.naming}
    if checkpoint.carried:
        about["carried_sha256"] = save_artifact._write_carried(checkpoint, root / "artifact")
    model.save(root / "artifact", checkpoint.support_files, about)
    assert cli.main(["export", str(root), str(root / "hf")]) == 0
    return root


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Packs a family's tiny model for a target, once."""

    @functools.cache
    def make(family, target, **changes):
        root = tmp_path_factory.mktemp(family)
        original = tiny.save(root / "original", family, **copy.deepcopy(CHANGES.get(family, {})) | changes)
        if family == "mistral":
            (original / "additional_chat_templates").mkdir()
            (original / "additional_chat_templates/tool_use.jinja").write_text(TOOL_USE)
            tiny.edit_json(original / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
        return pack(root, target, 16 if target == "vllm" or family == "mistral" else 8)

    return make


def exported(run, destination, format):
    assert cli.main(["export", str(run), str(destination), "--format", format]) == 0
    return destination


# The modules that vLLM joins. It needs one scheme for all the parts, whether or not the checkpoint has each. Only a
# `q_proj` may stand alone, in a layer that reuses another's keys and values.
FUSED_IN_VLLM = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
]


def assert_modules_are_matched(folder):
    """Checks that each packed module is in one group, with those that vLLM joins it to, and any other is ignored."""
    from compressed_tensors.utils.match import match_name

    config = json.loads((folder / "config.json").read_text())["quantization_config"]

    def schemes(module):
        groups = config["config_groups"].values()
        return [group["weights"] for group in groups if any(match_name(module, t) for t in group["targets"])]

    for path in folder.glob("*.safetensors"):
        for name, tensor in safetensors.deserialize(path.read_bytes()):
            module, _, kind = name.rpartition(".")
            parent, _, last = module.rpartition(".")
            is_ignored = any(match_name(module, pattern) for pattern in config["ignore"])
            if kind == "weight_scale" and last != "embed_tokens":
                assert len(schemes(module)) == 1 and not is_ignored, module
                for parts in (parts for parts in FUSED_IN_VLLM if last in parts and last != "q_proj"):
                    assert all(schemes(f"{parent}.{part}") == schemes(module) for part in parts), module
            elif kind == "weight" and len(tensor["shape"]) == 2 and not last.startswith("embed_tokens"):
                assert is_ignored or tensor["dtype"] == "F8_E4M3", module


def usual_error(logits, expected):
    """The upper quartile of the tokens' relative errors. Any rounding sends a few tokens to other experts."""
    return np.quantile(np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1), 0.75)


def assert_same_in_transformers(packed_folder, dequantized_folder, tokens, loader=None):
    import transformers

    loader = loader or transformers.AutoModelForCausalLM
    model, oracle = (loader.from_pretrained(f, dtype="float32") for f in (packed_folder, dequantized_folder))
    for name, parameter in oracle.named_parameters():
        if ".experts." in name:  # It unpacks them to bfloat16.
            parameter.data = parameter.data.bfloat16().float()
            model.get_parameter(name).data = model.get_parameter(name).data.float()
    assert usual_error(tiny.logits(model, tokens), tiny.logits(oracle, tokens)) < ROUNDED_SCALES


def in_llama_cpp(path, text):
    """Its tokens and logits."""
    path.with_suffix(".txt").write_bytes(text.encode())
    files = ["--model", path, "--binary-file", path.with_suffix(".txt"), "--output", path.with_suffix(".out")]
    llama_cpp_tools.run("llama-results", *files, "--threads", "1", "--ctx-size", "256")
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path.with_suffix(".out")).tensors}
    return found["tokens"].tolist(), found["logits"].reshape(len(found["tokens"]), -1)


@pytest.mark.parametrize(
    "name",
    tiny.sampled(
        [name for name in SCHEMES if name in gguf.GGMLQuantizationType.__members__], ("Q2_K", "Q6_K", "IQ4_NL")
    ),
)
def test_ggml_blocks_hold_exactly_what_the_artifact_does(name):
    scheme, rng = SCHEMES[name], np.random.default_rng(0)
    weight = rng.normal(size=(16, 512)) * np.repeat(rng.lognormal(0, 0.5, (16, 16)), 32, 1)
    weight[:5] *= np.array([0, 1e-30, 1e-8, 1e-4, 1e3])[:, None]
    stored, _ = quantize.quantize(recipe.Steps.of([Native(schemes=(name,)), Nearest()]), weight, None, 2, 0)
    blocks = ggml_blocks.encode(native.unpack(scheme, stored, 16, 512))
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(values, kernels.dequantize(stored))
    assert blocks.nbytes == scheme.nbytes(16, 512)
    errors = np.linalg.norm(values - weight, axis=1)[4:] / np.linalg.norm(weight, axis=1)[4:]
    assert errors.max() < 1.7 * 2.0**-scheme.bits
    x = rng.normal(size=(1, 3, 512)).astype(np.float32)  # The kernels must take negative scales too.
    products, expected = kernels.matmul(x, stored, np.zeros(1, np.int32))[0, :, 5:], x[0] @ values[5:].T
    assert np.linalg.norm(products - expected) < 0.01 * np.linalg.norm(expected)


@llama_cpp_tools.needed
@pytest.mark.parametrize(
    "family",  # The next test has Granite's MoE.
    tiny.sampled([name for name, family in FAMILIES.items() if family.gguf], set(USUAL) - {"granitemoe"}),
)
def test_llama_cpp_gives_the_same_tokens_and_logits(family, packed, tmp_path):
    import transformers

    run = packed(family, "llama.cpp")
    tokens, logits = in_llama_cpp(exported(run, tmp_path / "tiny.gguf", "gguf"), TEXT)
    assert tokens == transformers.AutoTokenizer.from_pretrained(run / "hf")(TEXT).input_ids
    assert usual_error(logits, tiny.logits(run / "hf", [tokens])[0]) < 0.04  # It rounds activations to 8 bits.


@llama_cpp_tools.needed
@pytest.mark.parametrize(
    ("family", "numbers", "types"),
    [
        ("granitemoe", "all_types", ("IQ2_S",)),
        pytest.param("granitemoe", "all_types", runtimes.BLOCK_TYPES["all_types"][:8], marks=pytest.mark.exhaustive),
        pytest.param("llama", "k_types", runtimes.BLOCK_TYPES["k_types"], marks=pytest.mark.exhaustive),
        pytest.param("qwen3_5_text", "all_types", ("IQ3_XXS",), marks=pytest.mark.exhaustive),
    ],
)
def test_llama_cpp_runs_the_lattice_and_k_types(family, numbers, types, tmp_path):
    shapes = {"hidden_size": 256, "intermediate_size": 256}
    if family == "qwen3_5_text":  # Its output matrix has its columns reordered, in whole super-blocks.
        shapes |= {"linear_key_head_dim": 256, "linear_value_head_dim": 256, "head_dim": 64}
    tiny.save(tmp_path / "original", family, **copy.deepcopy(CHANGES[family]) | shapes)
    rates = [kernels.ggml.TYPES[name].rate for name in np.resize(types, 8)]
    widths = [dict(zip(recipe.CLASSES, rates[first : first + 4], strict=True)) for first in (0, 4, 0)]
    run = pack(tmp_path, "llama.cpp", 8, widths=widths, numbers=numbers)
    path = exported(run, tmp_path / "tiny.gguf", "gguf")
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} >= set(types)
    tokens, logits = in_llama_cpp(path, TEXT)
    assert usual_error(logits, tiny.logits(run / "hf", [tokens])[0]) < 0.08  # Its activations' blocks are longer here.


def test_a_gguf_has_the_weights_the_template_and_a_card(packed, tmp_path):
    run = packed("mixtral", "llama.cpp")
    reader = gguf.GGUFReader(exported(run, tmp_path / "out", "gguf") / "model.gguf")
    theirs = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    ours = Checkpoint(run / "hf").block_arrays(1)
    np.testing.assert_array_equal(theirs["blk.1.ffn_gate_exps.weight"], np.pad(ours["gate"], ((0, 0), (0, 24), (0, 0))))
    through = (
        theirs["blk.1.ffn_down_exps.weight"] @ theirs["blk.1.ffn_up_exps.weight"]
    )  # The second has the multipliers.
    expected = ours["down"] @ ours["up"]
    np.testing.assert_allclose(through, expected, atol=1e-3 * np.abs(expected).max())
    absorbed = theirs["blk.1.attn_v.weight"] * theirs["blk.1.attn_norm.weight"]
    np.testing.assert_allclose(absorbed, ours["v"][0] * ours["attention_norm"], rtol=1e-6)
    assert reader.fields["tokenizer.chat_template"].contents() == (run / "hf/chat_template.jinja").read_text()
    assert reader.fields["tokenizer.ggml.token_type"].contents(0) == gguf.TokenType.CONTROL
    assert "| IQ4_NL |" in (tmp_path / "out" / card.NAME).read_text()


@pytest.mark.parametrize(
    "family", tiny.sampled([name for name in FAMILIES if name not in ("gpt_oss", *VLLM_ALONE)], USUAL)
)
def test_transformers_loads_compressed_tensors(family, packed, tmp_path):
    run, tokens = packed(family, "vllm"), tiny.tokens(2, 48)
    out = exported(run, tmp_path / "out", "compressed-tensors")
    groups = json.loads((out / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert {group["weights"]["num_bits"] for group in groups} == {4, 5, 8}
    assert "and in transformers" in (out / card.NAME).read_text()
    assert_modules_are_matched(out)
    assert_same_in_transformers(out, run / "hf", tokens)


def stored_bytes(folder):
    """The bytes of the blocks' codes and scales."""
    tensors = (pair for path in folder.glob("*.safetensors") for pair in safetensors.deserialize(path.read_bytes()))
    endings = ("_proj.weight", "_proj.weight_packed", "_proj.weight_scale")
    return sum(len(tensor["data"]) for name, tensor in tensors if name.endswith(endings))


def unpacked(folder, module, target):
    """A module's weight as compressed-tensors decodes it, by the one group that matches `target`."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import match_name
    from safetensors.torch import load_file

    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    (scheme,) = (s for s in config.config_groups.values() if any(match_name(target, t) for t in s.targets))
    stored = (pair for path in folder.glob("*.safetensors") for pair in load_file(path).items())
    tensors = {key.removeprefix(f"{module}."): value for key, value in stored if key.startswith(f"{module}.")}
    tensors["weight_scale"] = tensors["weight_scale"].float()
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"].float().numpy()


def test_compressed_tensors_unpacks_the_embedding_and_the_head(tmp_path):
    tiny.save(tmp_path / "original", "llama")
    out = exported(pack(tmp_path, "vllm", 4), tmp_path / "out", "compressed-tensors")
    assert_modules_are_matched(out)
    expected = Checkpoint(tmp_path / "hf").ends_arrays()
    np.testing.assert_array_equal(unpacked(out, "model.embed_tokens", "Embedding"), expected["embedding"][0])
    np.testing.assert_array_equal(unpacked(out, "lm_head", "lm_head"), expected["head"][0])
    assert "transformers cannot load a packed embedding" in (out / card.NAME).read_text()


@pytest.mark.parametrize("group", tiny.sampled([0, 32], [32]))
def test_transformers_loads_every_width(group, tmp_path):
    tiny.save(tmp_path / "original", "llama")
    widths = [{"qkv": 2, "o": 3, "gate_up": 5, "down": 6}, {"qkv": 7, "o": 8, "gate_up": 4, "down": 3}]
    run = pack(tmp_path, "vllm", steps=[Grid(group=group), Nearest()], widths=widths)
    out = exported(run, tmp_path / "out", "compressed-tensors")
    assert_modules_are_matched(out)
    tokens = tiny.tokens(2, 24)
    assert usual_error(tiny.logits(out, tokens), tiny.logits(run / "hf", tokens)) < 1e-4
    model = native.NativeModel(run / "artifact", runtimes.RUNTIMES["vllm"])
    planned = (scheme.nbytes(*model.arch.shapes[name][1:]) for block in model.schemes for name, scheme in block.items())
    assert stored_bytes(out) == sum(planned)
    assert "vllm serve . --max-model-len 2048\n" in (out / card.NAME).read_text()


def test_compressed_tensors_undoes_the_rotations_of_matrices_without_a_bias(tmp_path):
    import transformers
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    tiny.save(tmp_path / "original", "qwen2", intermediate_size=250)
    run = pack(tmp_path, "vllm", steps=[Scale(), PlainHadamard(), Grid(group=0), Nearest()])
    out = exported(run, tmp_path / "out", "compressed-tensors")
    described = json.loads((out / "config.json").read_text())["quantization_config"]["transform_config"]
    rotated = {
        (target.rpartition(".")[2], group["head_dim"])
        for group in described["config_groups"].values()
        for target in group["apply"][0]["targets"]
    }
    assert rotated == {("o_proj", 32), ("gate_proj", 32), ("up_proj", 32), ("down_proj", 256)}
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(out, dtype="float32"), tiny.tokens(2, 24)
    expected = tiny.logits(run / "hf", tokens)
    assert usual_error(tiny.logits(model, tokens), expected) > 0.5  # As the card warns.
    apply_transform_config(model, TransformConfig.model_validate(described))
    assert usual_error(tiny.logits(model, tokens), expected) < ROUNDED_SCALES
    assert usual_error(expected, tiny.logits(run / "original", tokens)) < 0.5
    assert "apply_transform_config" in (out / card.NAME).read_text()


def test_compressed_tensors_unpacks_nvfp4_experts(tmp_path):
    tiny.save(tmp_path / "original", "qwen3_moe")
    out = exported(pack(tmp_path, "vllm", numbers="nvfp4"), tmp_path / "out", "compressed-tensors")
    module, expected = "model.layers.0.mlp.experts.3.up_proj", Checkpoint(tmp_path / "hf").block_arrays(0)["up"][3]
    np.testing.assert_array_equal(unpacked(out, module, module)[: len(expected)], expected)
    assert "transformers ignores the global scales" in (out / card.NAME).read_text()


@pytest.mark.parametrize(
    ("numbers", "format", "family"),
    [
        ("fp8", "float-quantized", "llama"),
        ("nvfp4", "mixed-precision", "llama"),
        pytest.param("fp8", "float-quantized", "qwen3_moe", marks=pytest.mark.exhaustive),
    ],
)
def test_transformers_loads_floats(numbers, format, family, tmp_path):
    import torch
    import transformers

    tiny.save(tmp_path / "original", family)
    run = pack(tmp_path, "vllm", steps=[Grid(), Nearest()], numbers=numbers)
    out = exported(run, tmp_path / "out", "compressed-tensors")
    assert_modules_are_matched(out)
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    assert config["format"] == format
    tokens = tiny.tokens(2, 24)
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype="bfloat16")
    logits = model(torch.tensor(tokens).long()).logits.detach().float().numpy()
    assert usual_error(logits, tiny.logits(run / "hf", tokens)) < 0.15  # Activations are rounded, to FP8 at the worst.
    name = "model.layers.0.self_attn.k_proj.weight"
    exact, original = (Checkpoint(run / folder).block_arrays(0)["k"][0] for folder in ("hf", "original"))
    np.testing.assert_allclose(model.get_parameter(name).detach().float().numpy(), exact, rtol=2**-8)
    assert np.linalg.norm(exact - original) < {"fp8": 0.03, "nvfp4": 0.11}[numbers] * np.linalg.norm(original)
    with safetensors.safe_open(next(out.glob("model-00001-*")), "pt") as shard:
        joined = [f"model.layers.0.self_attn.{part}_proj.weight_global_scale" for part in "qkv"]
        assert numbers == "fp8" or len({shard.get_tensor(name).item() for name in joined}) == 1


@pytest.mark.parametrize("wrapper", tiny.sampled(["gemma3", "gemma4", "qwen3_5_moe"], ["gemma3"]))
def test_a_wrapped_model_keeps_its_towers_and_its_mtp_head_unpacked(wrapper, tmp_path):
    import torch
    import transformers

    stored_types.save_wrapped(tmp_path / "original", wrapper)
    draft = {f"mtp.layers.0.{name}.weight": torch.ones(3, 2) for name in ("self_attn.q_proj", "mlp.experts.0.up_proj")}
    foreign.edit_tensors(tmp_path / "original", lambda tensors: tensors.update(draft))
    out = exported(pack(tmp_path, "vllm"), tmp_path / "out", "compressed-tensors")
    assert_modules_are_matched(out)
    tokens = tiny.tokens(2, 24) % stored_types.IMAGE_TOKEN
    assert_same_in_transformers(out, tmp_path / "hf", tokens, transformers.AutoModelForImageTextToText)
    assert draft.keys() < json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].keys()


@pytest.mark.exhaustive
def test_transformers_loads_a_dense_gemma_4(packed, tmp_path):
    run, tokens = packed("gemma4_text", "vllm", enable_moe_block=False), tiny.tokens(2, 48)
    out = exported(run, tmp_path / "out", "compressed-tensors")
    assert_modules_are_matched(out)
    assert_same_in_transformers(out, run / "hf", tokens)


@pytest.mark.parametrize("family", tiny.sampled(["llama", "qwen2", "granitemoe"], ["llama", "granitemoe"]))
@pytest.mark.parametrize(("target", "format"), [("llama.cpp", "gguf"), ("vllm", "compressed-tensors")])
def test_an_export_is_read_back_as_a_peer(family, target, format, packed, tmp_path, workspace):
    run = packed(family, target)
    evaluator = Evaluator.of(workspace, Checkpoint(run / "original"))
    (peer,) = opening.open_all([str(exported(run, tmp_path / "out", format))], evaluator.checkpoint.arch)
    opening.check_ancestry([peer], evaluator)
    assert peer.model.arch.mlp > evaluator.checkpoint.arch.mlp  # It is padded.
    assert not any("differs" in note for note in peer.notes)
    tokens, ends = tiny.tokens(1, 32), peer.model.ends()
    logits = ends.logits(stream.run(ends, peer.model.layer, tokens, "")["states"])
    assert usual_error(np.asarray(logits), tiny.logits(run / "hf", tokens)) < 0.03


@pytest.mark.parametrize("family", tiny.sampled(VLLM_ALONE, ["granitemoe"]))
def test_compressed_tensors_unpacks_the_experts_that_transformers_cannot(family, packed, tmp_path):
    run = packed(family, "vllm")
    out, module = exported(run, tmp_path / "out", "compressed-tensors"), f"model.layers.0.{VLLM_ALONE[family]}.3"
    assert_modules_are_matched(out)
    ours = Checkpoint(run / "hf").block_arrays(0)
    for matrix in ("gate", "up", "down"):
        name, expected = f"{module}.{matrix}_proj", ours[matrix][3]
        np.testing.assert_array_equal(unpacked(out, name, name)[: len(expected), : expected.shape[1]], expected)
    assert "transformers cannot read" in (out / card.NAME).read_text()


@pytest.mark.parametrize(
    ("target", "format", "needed"), [("vllm", "gguf", "llama.cpp"), ("llama.cpp", "compressed-tensors", "vllm")]
)
def test_a_run_for_another_runtime_is_refused_before_writing(target, format, needed, packed, tmp_path, capsys):
    assert cli.main(["export", str(packed("mixtral", target)), str(tmp_path / "out"), "--format", format]) == 2
    assert f'c.target = "{needed}"' in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("taken", ["tiny.gguf", "tiny.md"])
def test_no_file_is_overwritten(taken, packed, tmp_path):
    (tmp_path / taken).write_text("mine")
    for destination in (tmp_path, tmp_path / "tiny.gguf"):
        assert cli.main(["export", str(packed("mixtral", "llama.cpp")), str(destination), "--format", "gguf"]) == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {taken: "mine"}


def test_files_as_windows_saves_them_give_the_same_gguf(packed, tmp_path):
    run = packed("mixtral", "llama.cpp")
    folder = shutil.copytree(run / "artifact", tmp_path / "artifact")
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    seal.write(folder)
    clean, saved = (exported(one, tmp_path / f"{i}.gguf", "gguf").read_bytes() for i, one in enumerate((run, folder)))
    assert saved == clean


@pytest.mark.parametrize(("target", "format"), [("vllm", "hf"), ("vllm", "compressed-tensors"), ("llama.cpp", "gguf")])
def test_templates_and_a_mislabelled_tokenizer_reach_every_export(target, format, packed, tmp_path):
    import transformers

    out = exported(packed("mistral", target), tmp_path / "out", format)
    if format == "gguf":
        assert gguf.GGUFReader(out / "model.gguf").fields["tokenizer.chat_template.tool_use"].contents() == TOOL_USE
    else:
        assert transformers.AutoTokenizer.from_pretrained(out).chat_template["tool_use"] == TOOL_USE
        assert json.loads((out / "tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_transformers_stops_a_folder_export_where_harness_does(name, packed, tmp_path):
    import transformers

    folder = shutil.copytree(packed("llama", "vllm") / "artifact", tmp_path / "artifact")
    if name == "config.json":
        (folder / "generation_config.json").unlink()
    tiny.edit_json(folder / name, eos_token_id=7)  # The tokenizer's is 0.
    seal.write(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(exported(folder, tmp_path / "out", "hf"))
    assert model.generation_config.eos_token_id == [7, 0]


def test_a_gguf_has_llama_3s_own_context_limit(packed, tmp_path):
    fields = gguf.GGUFReader(exported(packed("llama", "llama.cpp"), tmp_path / "tiny.gguf", "gguf")).fields
    assert fields["llama.context_length"].contents() == 256
