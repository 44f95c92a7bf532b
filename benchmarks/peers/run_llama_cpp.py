# /// script
# requires-python = ">=3.11"
# dependencies = ["gguf==0.19.0", "sentencepiece==0.2.1", "torch==2.13.0", "transformers==5.27.1"]
# ///
"""llama.cpp's quantizer under Protocol W, with an importance matrix."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import protocol
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from transformers import AutoTokenizer, PreTrainedModel

# For each matrix of a block, the GGUF tensors whose rows make it up.
TENSORS = {
    "q_proj": ["attn_q"],
    "k_proj": ["attn_k"],
    "v_proj": ["attn_v"],
    "o_proj": ["attn_output"],
    "gate_proj": ["ffn_gate"],
    "up_proj": ["ffn_up"],
    "down_proj": ["ffn_down"],
    "experts.gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"],
    "experts.down_proj": ["ffn_down_exps"],
}
# The converter interleaves the halves of each query and key head for these architectures.
INTERLEAVED = ("llama", "granite", "granitemoe")
# The converter's names for the 16-bit types. A checkpoint in any other type is converted to f32.
OUTTYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def call(*command: object) -> None:
    if status := subprocess.run([str(word) for word in command], check=False).returncode:
        sys.exit(f"{command[0]} {command[1]} ... ended with status {status}.")


def read(path: Path, model: PreTrainedModel) -> Iterator[tuple[str, protocol.Stored]]:
    """Decodes a GGUF file's block matrices, one at a time, into transformers' names and layout."""
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    interleaved = reader.fields["general.architecture"].contents() in INTERLEAVED
    heads = {"q_proj": model.config.num_attention_heads, "k_proj": model.config.num_key_value_heads}
    for name in protocol.matrices(model):
        match = re.fullmatch(r"model\.layers\.(\d+)\.\w+\.(.+?)(?:\.weight)?", name)
        if not match or match[2] not in TENSORS:
            sys.exit(f"This script does not know the GGUF name of {name}.")
        block, kind = match.groups()
        parts = [tensors[f"blk.{block}.{part}.weight"] for part in TENSORS[kind]]
        values = torch.cat([torch.tensor(gguf.dequantize(part.data, part.tensor_type)) for part in parts], dim=-2)
        if interleaved and kind in heads:
            values = values.unflatten(0, (heads[kind], -1, 2)).transpose(1, 2).flatten(0, 2)
        yield name, protocol.Stored(values.float(), 8 * sum(int(part.n_bytes) for part in parts))


def compress(args: argparse.Namespace, model: PreTrainedModel) -> dict[str, protocol.Stored]:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = protocol.calibration(args, tokenizer)
    source = args.model
    if not Path(source).is_dir():
        commit = Path(hf_hub_download(source, "config.json")).parent.name  # The one that transformers has loaded.
        wanted = ["*.json", "*.safetensors", "*.model", "*.txt"]
        source = snapshot_download(source, revision=commit, allow_patterns=wanted)
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        exact, text, imatrix, quantized = (Path(folder, n) for n in ("in.gguf", "text", "imatrix.gguf", "out.gguf"))
        outtype = OUTTYPES.get(protocol.checkpoint_dtype(args.model), "f32")
        call(sys.executable, args.converter, source, "--outtype", outtype, "--outfile", exact)
        for name, matrix in read(exact, model):
            if not torch.equal(matrix.values, model.get_parameter(name)):
                sys.exit(f"The converter changes {name} in a way that this script does not undo.")
        model.to("meta")  # From here on only its names are read.

        # llama-imatrix tokenizes for itself, and tokens can merge at the seams. Two spare windows keep the count of
        # chunks whole, and above its minimum.
        spared = torch.cat([rows, rows[:1], rows[:1]])
        if starts := len(protocol.prompt_start(tokenizer)):
            spared[:, 0] = spared[:, 1]  # It puts BOS before the text, and in place of each chunk's first token.
        text.write_text(tokenizer.decode(spared.flatten()[starts:]), "utf-8")
        options = ["--ctx-size", args.window, "--chunks", len(rows), "--threads", threads, "--no-ppl"]
        call(args.binaries / "llama-imatrix", "--model", exact, "--file", text, "--output", imatrix, *options)
        call(args.binaries / "llama-quantize", "--imatrix", imatrix, exact, quantized, args.type, threads)
        if args.gguf:
            shutil.copyfile(quantized, args.gguf)
        return dict(read(quantized, model))


if __name__ == "__main__":
    parser = protocol.parser(__doc__, grouped=False)
    parser.add_argument("binaries", type=protocol.existing, help="the folder of llama-imatrix and llama-quantize")
    parser.add_argument("converter", type=protocol.existing, help="convert_hf_to_gguf.py, in llama.cpp's tree")
    parser.add_argument("--type", default="IQ4_XS", help="a type of llama-quantize, such as Q4_0")
    parser.add_argument("--gguf", type=Path, help="a new file in which to keep the quantized model, to time it")
    args = parser.parse_args()
    if args.gguf and (args.gguf.exists() or not args.gguf.parent.is_dir()):
        parser.error(f"{args.gguf} must be a new file in a folder that exists")
    args.binaries = args.binaries.resolve()  # A bare "." would turn into a search of PATH.
    for program in ("llama-imatrix", "llama-quantize"):
        if not (args.binaries / program).is_file():
            parser.error(f"{args.binaries} has no {program}")
    banner = subprocess.run([args.binaries / "llama-imatrix", "--version"], capture_output=True, text=True, check=True)
    build = re.search(r"version: (.+)", banner.stdout + banner.stderr)
    protocol.run("llama.cpp", build[1] if build else "unknown", args, compress, args.type)
