# /// script
# requires-python = ">=3.11"
# dependencies = ["hqq==0.2.8.post1", "torch==2.13.0", "transformers==5.27.1"]
# ///
"""HQQ under Protocol W. It needs no calibration."""

import argparse
from importlib.metadata import version

import protocol
import torch
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear
from transformers import PreTrainedModel


def compress(args: argparse.Namespace, model: PreTrainedModel) -> dict[str, protocol.Stored]:
    config = BaseQuantizeConfig(nbits=args.bits, group_size=args.group)
    stored = {}
    for name, layer in protocol.linears(model, args.group).items():
        # Scales and zero points are stored in the compute type.
        packed = HQQLinear(layer, config, compute_dtype=torch.float16, device="cpu")
        size = packed.W_q.nbytes + packed.meta["scale"].nbytes + packed.meta["zero"].nbytes
        stored[name] = protocol.Stored(packed.dequantize(), 8 * size)
    return stored


if __name__ == "__main__":
    protocol.run("HQQ", version("hqq"), protocol.parser(__doc__, calibrated=False).parse_args(), compress)
