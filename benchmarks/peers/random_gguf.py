# /// script
# requires-python = ">=3.11"
# dependencies = ["gguf==0.19.0"]
# ///
"""A GGUF file with the types that llama-quantize would choose and random codes, for timing alone."""

import argparse
import re
import subprocess
from pathlib import Path

import gguf
import numpy as np

QUANTIZED = re.compile(r"\] (\S+) +- \[.*-> .* MiB \((\w+)\)")  # A tensor's line in the dry run's log.
SCALE = np.array([2**-14], np.float16).view(np.uint8)  # Random scales would overflow.
# Where a block has its float16 scales, in bytes.
SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
SCALES_AT |= dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"), (0,))


def random_codes(shape: tuple[int, ...], kind: gguf.GGMLQuantizationType, rng: np.random.Generator) -> np.ndarray:
    codes = rng.integers(256, size=gguf.quant_shape_to_byte_shape(shape, kind), dtype=np.uint8)
    blocks = codes.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    for place in SCALES_AT[kind.name]:
        blocks[:, place : place + len(SCALE)] = SCALE
    return codes


def write(program: Path, source: Path, out: Path, mix: str) -> None:
    log = subprocess.run([program, "--dry-run", source, mix], capture_output=True, text=True, check=True).stderr
    kinds = {name: gguf.GGMLQuantizationType[kind.upper()] for name, kind in QUANTIZED.findall(log)}
    if not kinds:
        raise SystemExit(f"The dry run of {program} names no quantized tensor.")
    reader, rng = gguf.GGUFReader(source), np.random.default_rng(0)
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in ("general.architecture", "general.file_type"):
            writer.add_key_value(name, field.contents(), *field.types)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{mix}"])
    for tensor in reader.tensors:
        kind, shape = kinds.get(tensor.name), tuple(reversed(tensor.shape.tolist()))
        data = random_codes(shape, kind, rng) if kind else tensor.data
        writer.add_tensor(tensor.name, data, raw_dtype=kind or tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="llama-quantize")
    parser.add_argument("source", type=Path, help="the model as a GGUF file of floats")
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", default="IQ2_M", choices=("IQ2_M", "IQ3_XXS", "Q4_0"))
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists")
    write(args.program.resolve(), args.source, args.out, args.type)
