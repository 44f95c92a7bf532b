# /// script
# requires-python = ">=3.11"
# dependencies = ["auto-round==0.16.1", "torch==2.13.0", "transformers==5.27.1"]
# ///
"""AutoRound under Protocol W, with asymmetric integer groups."""

import argparse
from importlib.metadata import version

import protocol
import torch
from auto_round import AutoRound
from transformers import AutoTokenizer, PreTrainedModel


def decode(layer: torch.nn.Linear, bits: int) -> protocol.Stored:
    """Rebuilds a tuned layer from what a packed file holds: codes and zero points of `bits` bits, and scales."""
    scale, zero = layer.scale.float()[..., None], layer.zp.float()[..., None].round().clamp(0, 2**bits - 1)
    groups = layer.weight.data.view(*layer.scale.shape, -1)
    codes = (groups / scale + zero).round().clamp(0, 2**bits - 1)
    values = ((codes - zero) * scale).flatten(1)
    torch.testing.assert_close(values, layer.weight.data)
    return protocol.Stored(values, bits * (codes.numel() + zero.numel()) + 8 * layer.scale.nbytes)


def compress(args: argparse.Namespace, model: PreTrainedModel) -> dict[str, protocol.Stored]:
    names = list(protocol.linears(model, args.group))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = protocol.calibration(args, tokenizer)
    tuned, _ = AutoRound(
        model,
        tokenizer,
        scheme={"bits": args.bits, "group_size": args.group, "sym": False, "data_type": "int", "act_bits": 16},
        dataset=list(rows.split(1)),
        nsamples=len(rows),
        seqlen=args.window,
        iters=args.steps,
        batch_size=args.batch,
        device_map="cpu",
        amp=False,  # Otherwise it tunes in bfloat16 on some CPUs and in float32 on others.
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
    ).quantize()
    return {name: decode(tuned.get_submodule(name.removesuffix(".weight")), args.bits) for name in names}


if __name__ == "__main__":
    parser = protocol.parser(__doc__)
    parser.add_argument("--steps", type=protocol.positive, default=50, help="steps a block; AutoRound's default is 200")
    parser.add_argument("--batch", type=protocol.positive, default=4, help="windows a step; AutoRound's default is 8")
    protocol.run("AutoRound", version("auto-round"), parser.parse_args(), compress)
