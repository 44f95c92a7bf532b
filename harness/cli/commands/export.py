"""Write a run's model in another tool's format."""

import argparse

from harness.cli import commands
from harness.common.errors import InputError


def declare(parser: argparse.ArgumentParser) -> None:
    commands.take_run(parser)
    parser.add_argument(
        "destination", type=commands.path, metavar="DEST", help="a new or empty folder; for gguf, or a new .gguf file"
    )
    parser.add_argument(
        "--format",
        choices=["hf", "compressed-tensors", "gguf", "exl3"],
        default="hf",
        help="hf, the default: a dequantized transformers folder, of any run. compressed-tensors: of a run with "
        'c.target = "vllm". gguf: of one with c.target = "llama.cpp". exl3: of one with c.target = "exllamav3"',
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="for hf; default: float32")


def main(arguments: argparse.Namespace) -> None:
    from harness.export import compressed_tensors, exl3, hf
    from harness.report.folder import report_of
    from harness.storage import artifact

    if arguments.dtype and arguments.format != "hf":
        raise InputError(f"--dtype is for --format hf. Leave it out: {arguments.format} keeps the weights packed.")
    folder = artifact.find(arguments.run)
    report = report_of(folder)
    if arguments.format == "hf":
        hf.export(folder, arguments.destination, arguments.dtype or "float32", report)
    elif arguments.format == "compressed-tensors":
        compressed_tensors.export(folder, arguments.destination, report)
    elif arguments.format == "exl3":
        exl3.export(folder, arguments.destination, report)
    else:
        from harness.export import gguf_file  # Only this format needs the gguf package.

        gguf_file.export(folder, arguments.destination, report)
    print(f"Wrote {arguments.destination}")
