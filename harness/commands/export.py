"""Write a run's model in another tool's format."""

import argparse

from harness import commands


def declare(parser: argparse.ArgumentParser) -> None:
    commands.take_run(parser)
    parser.add_argument("destination", type=commands.path, metavar="DEST", help="a new or empty folder")
    parser.add_argument("--format", choices=["hf"], default="hf", help="hf: a dequantized transformers folder")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="default: %(default)s"
    )


def main(arguments: argparse.Namespace) -> None:
    from harness.export import hf
    from harness.models import artifact

    hf.export(artifact.find(arguments.run), arguments.destination, arguments.dtype)
    print(f"Wrote {arguments.destination}")
