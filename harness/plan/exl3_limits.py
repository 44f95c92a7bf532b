"""The models that exllamav3 1.7 cannot compute, going by the source of its loader and its modules."""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.common.errors import InputError
from harness.models.architecture import UNLIMITED, Architecture
from harness.models.sublayers import Attention, LatentAttention
from harness.models.sublayers.feed_forward import ClampedSwiglu
from harness.storage import exl3_layout
from harness_kernels import EXL3_BLOCK

_GEMMAS = ("gemma3_text", "gemma4_text", "gemma4_unified_text")
_WITH_WINDOWS = (*_GEMMAS, "gpt_oss", "olmo3")
_WITH_DENSE_LAYERS = ("deepseek_v3", "glm4_moe")
_SWIGLU_ALPHA = 1.702
_GEMMA_LOCAL_BASE = 1e4


def _can_pad_stream(arch: Architecture) -> bool:
    """Says whether zeros can widen the residual stream, with no other change than to the norms that read it."""
    return (
        not arch.norm_offset
        and arch.embedding_scale == 1
        and all(isinstance(layer.attention, Attention | LatentAttention) for layer in arch.layer_kinds)
        and not any(sublayer.is_normed_after for layer in arch.layer_kinds for sublayer in layer.sublayers)
    )


def _unsupported_shapes(arch: Architecture) -> Iterator[str]:
    if arch.hidden % EXL3_BLOCK and not _can_pad_stream(arch):
        yield f"a hidden size that is no multiple of {EXL3_BLOCK}"
    for names in exl3_layout.joined(arch):
        if any(arch.matrices[name].rows // getattr(names, "groups", 1) % EXL3_BLOCK for name in names):
            yield f"heads that do not fill whole blocks of {EXL3_BLOCK} rows, where several matrices share a tensor"
    if arch.per_layer_embedding:
        yield "hidden_size_per_layer_input"
    if arch.kv_reusing_layers:
        yield "num_kv_shared_layers"


def _unsupported_maths(arch: Architecture) -> Iterator[str]:
    if arch.activation != ("gelu_pytorch_tanh" if arch.family in _GEMMAS else "silu"):
        yield f"the activation {arch.activation}"
    if any(rope and rope.rope_type == "dynamic" for rope in arch.ropes):
        yield "the dynamic scaling of RoPE"
    if arch.family.startswith("gemma4") and any(rope and rope.rope_type == "yarn" for rope in arch.ropes):
        yield "the yarn scaling of RoPE"
    if any(isinstance(op := layer.attention, LatentAttention) and not op.is_interleaved for layer in arch.layer_kinds):
        yield "rope_interleave = false"
    local_base = {"gemma3_text": _GEMMA_LOCAL_BASE, "olmo3": arch.rope.rope_theta}.get(arch.family)
    if local_base and any(
        rope and (rope.rope_type, rope.rope_theta) != ("default", local_base) for rope in arch.other_ropes
    ):
        yield "another RoPE in the sliding layers than the published one"
    if arch.family == "qwen3_next" and not exl3_layout.attention_interval(arch):
        yield "irregular layer_types"
    if arch.family == "smollm3" and min(arch.windows) < UNLIMITED:
        yield "layers with a sliding window"
    if moe := arch.layer_kinds[0].moe:
        if not arch.routing.normalize:
            yield "norm_topk_prob = false"
        if arch.routing.groups > 1:
            yield f"n_group = {arch.routing.groups}"
        if arch.dense_layers and arch.family not in _WITH_DENSE_LAYERS:
            yield "layers without experts"
        if isinstance(moe.activation, ClampedSwiglu) and moe.activation.alpha != _SWIGLU_ALPHA:
            yield "a swiglu_alpha of its own"


def objection(arch: Architecture) -> str | None:
    """Returns why exllamav3 cannot run a model, or None if it can."""
    if arch.family not in exl3_layout.CLASSES:
        return f"it does not load the family {arch.family}"
    setting = next((setting for check in (_unsupported_shapes, _unsupported_maths) for setting in check(arch)), None)
    return setting and f"its config has {setting}, which exllamav3 does not take in the family {arch.family}"


def checked_class(config: Mapping[str, Any]) -> str:
    """Returns `exl3_layout.class_of`. Raises `InputError` if there is none, as for some wrappers of a family."""
    if model_class := exl3_layout.class_of(config):
        return model_class
    raise InputError(
        f"exllamav3 cannot run this model packed: it does not load the model_type {config.get('model_type')}. "
        'Set c.target = "harness".'
    )


def longest_context(arch: Architecture) -> int | None:
    """Returns the context at which the model starts to need a sliding window that exllamav3 ignores."""
    limit = UNLIMITED if arch.family in _WITH_WINDOWS else min(arch.windows)
    return limit if limit < arch.rope.context else None


def differences(arch: Architecture) -> Iterator[str]:
    """Says where exllamav3 runs a model, but not quite as transformers does."""
    if limit := longest_context(arch):
        yield f"exllamav3 ignores the sliding window, so it differs beyond {limit} tokens."
    if arch.family == "olmo3" and min(arch.windows) < arch.rope.context:
        yield "exllamav3's sliding window is one token wider."
    original = arch.rope.original_max_position_embeddings
    if arch.rope.rope_type == "longrope" and arch.rope.max_position_embeddings > original:
        yield f"exllamav3 always uses LongRoPE's long factors, which the original uses only beyond {original} tokens."
