"""Tiny checkpoints as models are published: wrapped with a vision tower, in FP8, in MXFP4 or in packed integers."""

import shutil

import foreign
import tiny
import torch
import transformers

VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGE_TOKEN = tiny.VOCABULARY - 1
_WRAPPERS = {
    "gemma3": {"text_config": {"sliding_window": 7, "sliding_window_pattern": 2}, "mm_tokens_per_image": 4},
    "mistral3": {"text_config": {"tie_word_embeddings": False}, "tie_word_embeddings": False},
    "gemma4": {
        "text_config": tiny.EXTRAS["gemma4_text"] | {"pad_token_id": 0},
        "vision_config": {"num_key_value_heads": 2, "head_dim": 8},
    },
    "qwen3_5_moe": {
        "text_config": tiny.EXTRAS["qwen3_5_moe_text"],
        "vision_config": {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
    },
}


def save_wrapped(folder, model_type, text=None, **saving):
    """Saves a multimodal model with transformers, and returns it. `text` changes its language model's config."""
    torch.manual_seed(0)
    settings = _WRAPPERS[model_type]
    towers = {
        "text_config": tiny.SHAPES | foreign.SHAPES | settings["text_config"] | (text or {}),
        "vision_config": VISION | {"image_size": 8, "patch_size": 4} | settings.get("vision_config", {}),
    }
    config = transformers.AutoConfig.for_model(model_type, **settings | towers, image_token_index=IMAGE_TOKEN)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.1)
    model.save_pretrained(folder, **saving)
    tiny.save_tokenizer(folder)
    (folder / "preprocessor_config.json").write_text('{"size": {"height": 8, "width": 8}}')
    return model


def is_projection(name):
    return "_proj" in name and name.endswith(".weight") and "multi_modal" not in name and "vision" not in name


def write_fp8(original, folder, block=(16, 32), chosen=is_projection, **settings):
    """Stores matrices in FP8, with a scale for each `block`. A size of None spans the matrix."""

    def quantize(tensors):
        for name in list(filter(chosen, tensors)):
            rows, columns = tensors[name].shape
            height, width = block[0] or rows, block[1] or columns
            blocks = tensors[name].float().reshape(rows // height, height, columns // width, width)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (blocks / scales).reshape(rows, columns).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()

    shutil.copytree(original, folder)
    foreign.edit_tensors(folder, quantize)
    settings |= {"quant_method": "fp8", "weight_block_size": block if all(block) else None}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return folder


def save_mxfp4(folder):
    """Saves a gpt-oss with random experts in MXFP4. Returns the same model as transformers decodes it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    oracle = tiny.model("gpt_oss", **foreign.SHAPES)
    random = torch.Generator().manual_seed(0)

    def quantize(tensors):
        for name, stack in oracle.named_parameters():
            if stack.ndim == 3:
                groups = len(stack), stack.shape[2], stack.shape[1] // 32
                blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=random)
                scales = torch.randint(120, 124, groups, dtype=torch.uint8, generator=random)
                del tensors[name]
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                stack.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    oracle.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    foreign.edit_tensors(folder, quantize)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return oracle


def write_integers(original, folder, **weights):
    """Packs integers with compressed-tensors, with scales that bfloat16 holds. Returns that package's decoding."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    arguments = QuantizationArgs(**{"num_bits": 4, "strategy": "group", "group_size": 32} | weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    foreign.write_compressed_tensors(original, folder, {"all": scheme})
    foreign.edit_tensors(folder, lambda t: t.update({n: t[n].bfloat16().float() for n in t if n.endswith("_scale")}))
    return foreign.load(folder)
