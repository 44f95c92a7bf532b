"""Where exllamav3 looks for a model's weights, and what that means for how they are packed."""

import functools
from collections.abc import Mapping
from typing import Any

from harness.models import families
from harness.models.architecture import UNLIMITED, Architecture
from harness.models.sublayers import Attention, Layer
from harness.models.weights import Layout
from harness.models.wrappers import BESIDE_TOWERS, NESTED, Naming
from harness.storage import gguf_layout
from harness_kernels import EXL3_BLOCK, Format, formats

# By family, the class in `architectures` under which exllamav3 loads it. Gemma 4 has only that of its wrapper.
CLASSES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma4_text": None,
    "gemma4_unified_text": None,
    "glm4_moe": "Glm4MoeForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "llama": "LlamaForCausalLM",
    "minimax_m2": "MiniMaxM2ForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "olmo3": "Olmo3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}
WRAPPER_CLASSES = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}
# The classes that do not follow the checkpoint's naming. Plain Gemma 3 joins an empty prefix to its names with a dot.
_NAMINGS = {
    "Gemma3ForCausalLM": Naming(".model.", ".lm_head.weight"),
    "Gemma3ForConditionalGeneration": NESTED,
    **{name: BESIDE_TOWERS for name in [*CLASSES.values(), *WRAPPER_CLASSES.values()] if name and "Qwen3_5" in name},
    **{name: BESIDE_TOWERS for name in WRAPPER_CLASSES.values() if "Gemma4" in name},
}
# Tensors that it looks for under another name, or under one for each of their matrices.
_RENAMED = {
    "block_sparse_moe.e_score_correction_bias": ("block_sparse_moe.gate.e_score_correction_bias",),
    "self_attn.qkv_proj.weight": ("self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"),
    "mlp.gate_up_proj.weight": ("mlp.gate_proj.weight", "mlp.up_proj.weight"),
}


def class_of(config: Mapping[str, Any]) -> str | None:
    """Returns the class under which exllamav3 loads a model with this `config.json`, or None if it has none."""
    if wrapper := families.wrapper_of(config):
        return WRAPPER_CLASSES.get(wrapper.model_type)
    return CLASSES.get(families.text_config(config)["model_type"])


def naming(model_class: str, original: Naming) -> Naming:
    """Returns where one of exllamav3's classes looks for the language model, given where its checkpoint had it."""
    return _NAMINGS.get(model_class, original)


def layout(layer: Layer) -> Layout:
    """Returns a layer's tensors. Each expert has its own, and so has each of Phi's matrices."""
    tensors = dict(layer.separate_layout)
    for tensor in sorted(_RENAMED.keys() & tensors.keys()):
        tensors |= {name: (weight,) for name, weight in zip(_RENAMED[tensor], tensors.pop(tensor), strict=True)}
    return tensors


def attention_interval(arch: Architecture) -> int | None:
    """Returns the n for which exactly every nth layer has full attention and the others a linear one, or None."""
    return gguf_layout.period([isinstance(layer.attention, Attention) for layer in arch.declarations])


def settings(arch: Architecture, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of the language model's config that exllamav3 needs, and transformers 5 saves in other forms."""
    needed: dict[str, Any] = {}
    if arch.experts and arch.family.startswith("qwen"):
        needed["num_experts"] = arch.experts
    if arch.family == "qwen3_next":
        needed["full_attention_interval"] = attention_interval(arch)
    if arch.family == "gemma3_text":  # In a multimodal model's config, it looks for these outside `text_config`.
        needed["layer_types"] = ["sliding_attention" if size < UNLIMITED else "full_attention" for size in arch.windows]
    if arch.family.startswith("gemma4"):
        full = arch.declarations[-1].attention  # The last layer never has a window.
        assert isinstance(full, Attention)
        needed |= {"global_head_dim": full.head_dim, "num_global_key_value_heads": full.kv_heads}
    return needed | _rope_settings(arch, families.text_config(config))


def _rope_settings(arch: Architecture, text: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of a language model's config with which exllamav3 computes its RoPE as transformers does."""
    rope = arch.rope
    key = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    scaling = text.get(key) or {}
    needed: dict[str, Any] = {}
    if arch.family in ("gemma3_text", "olmo3"):  # It does not read their settings by layer type.
        key, scaling = "rope_scaling", scaling if key == "rope_scaling" else scaling.get("full_attention") or {}
        needed = {"rope_theta": rope.rope_theta} | ({key: scaling} if scaling else {})
    if rope.rope_type == "yarn":  # It takes the factor from the two lengths, and has rules of its own for the gain.
        stated = rope.model_dump(exclude_defaults=True, exclude={"max_position_embeddings"})
        needed[key] = scaling | stated | {"factor": rope.stretch, "attention_factor": rope.gain()}
        needed["max_position_embeddings"] = round(rope.original_max_position_embeddings * rope.stretch)
    return needed


@functools.lru_cache(maxsize=16)
def joined(arch: Architecture) -> tuple[tuple[str, ...], ...]:
    """Returns the groups of matrices that lie in one tensor. They share a rate, and their inputs' multipliers."""
    held = (holds for layer in arch.layer_kinds for holds in layout(layer).values())
    return tuple(dict.fromkeys(holds for holds in held if len(holds) > 1 and holds[0] in arch.matrices))


def code(arch: Architecture, matrix: str) -> formats.Exl3Code:
    """Returns the code of a matrix, or of the head. It spreads any padding of the residual stream."""
    declared = arch.matrices.get(matrix)
    if not arch.hidden % EXL3_BLOCK or (declared and declared.latent):
        return "exl3"
    return "exl3_spread_rows" if declared and declared.writes_stream else "exl3_spread_columns"


def nbytes(format: Format, rows: int, columns: int, count: int = 1) -> int:
    """Counts the bytes of exported matrices: the padded codes, a float16 for each row and column, and a marker."""
    rows, columns = format.padded("rows", rows), format.padded("columns", columns)
    return count * (int(rows * columns * format.bits) // 8 + 2 * (rows + columns) + 4)
