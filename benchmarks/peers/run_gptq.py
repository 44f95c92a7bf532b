# /// script
# requires-python = ">=3.11"
# dependencies = ["llmcompressor==0.15.0", "compressed-tensors==0.20.1", "torch==2.13.0", "transformers==5.21.0"]
# ///
"""llm-compressor's GPTQ under Protocol W, with asymmetric integer groups."""

import argparse
from importlib.metadata import version

import protocol
import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from transformers import AutoTokenizer, PreTrainedModel


def pack(layer: torch.nn.Linear) -> protocol.Stored:
    """Takes a quantized layer through the tool's packed format."""
    state = {key: getattr(layer, key).data for key in ("weight", "weight_scale", "weight_zero_point")}
    packed = PackedQuantizationCompressor.compress(state, layer.quantization_scheme)
    # Scales have the model's type, which is float32 here only for the CPU's sake: a checkpoint's have 16 bits.
    packed["weight_scale"] = packed["weight_scale"].half()
    bits = 8 * sum(tensor.nbytes for tensor in packed.values())
    packed["weight_scale"] = packed["weight_scale"].float()
    return protocol.Stored(PackedQuantizationCompressor.decompress(packed, layer.quantization_scheme)["weight"], bits)


def compress(args: argparse.Namespace, model: PreTrainedModel) -> dict[str, protocol.Stored]:
    # Importing llmcompressor writes to standard output, so it waits until that is redirected.
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    layers = protocol.linears(model, args.group)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = protocol.calibration(args, tokenizer)
    weights = QuantizationArgs(num_bits=args.bits, type="int", symmetric=False, strategy="group", group_size=args.group)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=GPTQModifier(config_groups={"blocks": scheme}, ignore=["lm_head"]),
        dataset=Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()}),
        num_calibration_samples=len(rows),
        shuffle_calibration_samples=False,
    )
    return {name: pack(layer) for name, layer in layers.items()}


if __name__ == "__main__":
    protocol.run("llm-compressor GPTQ", version("llmcompressor"), protocol.parser(__doc__).parse_args(), compress)
