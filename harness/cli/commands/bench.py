"""Check and time the kernels on random weights, or time a run's model."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from harness.cli import commands
from harness.cli.commands import at_least, path
from harness.common.errors import FaultError, InputError

_PROGRAM = "--llama-bench"
_FILE = "--gguf"


class _InOrder(argparse.Action):
    """Collects several options in one list of (flag, value), since their order matters."""

    def __call__(self, _: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, *__: object) -> None:  # type: ignore[override]
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), (self.option_strings[0], value)])


def _paired(given: Sequence[tuple[str, Path]]) -> list[tuple[Path, Path]]:
    """Pairs each GGUF file with the program before it, or with the first if there is none before it."""
    programs = [value for flag, value in given if flag == _PROGRAM]
    program, pairs = next(iter(programs), None), []
    for flag, value in given:
        if flag == _PROGRAM:
            program = value
        elif program:
            pairs.append((program, value))
    if given and (not pairs or set(programs) != {program for program, _ in pairs}):
        raise InputError(f"To time a peer beside a model, give all of RUN, {_PROGRAM} PROGRAM and then {_FILE} FILE.")
    return pairs


def declare(parser: argparse.ArgumentParser) -> None:
    commands.take_run(parser, "?")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--rounds", type=at_least(int, 1), default=5, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--search", type=at_least(int, 0), default=0, metavar="N", help="first try N variants of each main product"
    )
    parser.add_argument("--context", type=at_least(int, 1), metavar="N", help="time decoding at the end of N tokens")
    parser.add_argument(
        "--beside", type=path, action="append", default=[], metavar="RUN", help="another run to time; repeatable"
    )
    for flag, metavar, meaning in (
        (_PROGRAM, "PROGRAM", "llama.cpp's or ik_llama.cpp's, to time beside the model; repeatable"),
        (_FILE, "FILE", "what the program before it times; repeatable"),
    ):
        parser.add_argument(flag, type=path, action=_InOrder, dest="peers", default=[], metavar=metavar, help=meaning)
    commands.take_workspace(parser)


def main(arguments: argparse.Namespace) -> None:
    from harness.bench import command, kernels, text

    options = {"evaluations": arguments.search, "rounds": arguments.rounds, "context": arguments.context}
    peer_files = _paired(arguments.peers)
    result = command.run(arguments.run, arguments.workspace, peer_files=peer_files, beside=arguments.beside, **options)
    describe = text.of_model if arguments.run else text.of_kernels
    print(json.dumps(result, indent=2) if arguments.json else describe(result))
    if not arguments.run and (failures := kernels.failures(result)):
        raise FaultError(f"{len(failures)} of the kernels failed on this machine. Do not trust its results.")
