"""The `harness` command: finds the subcommands, runs one, and turns its failure into an exit status."""

import argparse
import importlib
import io
import os
import pkgutil
import sqlite3
import sys
from collections.abc import Sequence

from harness import commands, progress
from harness.errors import FaultError, InputError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="harness", description="Fits a language model to your hardware.")
    group = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        sub = group.add_parser(found.name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        sub.set_defaults(action=module.main, without_torch=False)
        module.declare(sub)
    return parser


def _import_transformers_without_torch() -> None:
    """It imports torch wherever that is installed. A tokenizer needs none of it, and it takes 2 s and 200 MiB."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]  # Python's way to say that a module is absent.
        importlib.import_module("transformers").AutoTokenizer  # noqa: B018
        del sys.modules["torch"]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 a failure, 2 bad input or an impossible budget."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would warn that torch is missing.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model can write what the locale cannot spell.
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and "overrides" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides = rest
    if argv is None and arguments.without_torch:  # The process is ours alone.
        _import_transformers_without_torch()
    try:
        arguments.action(arguments)
    except InputError as error:
        progress.say(f"error: {error}")
        return 2
    except FaultError as error:
        progress.say(f"error: {error}")
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would fail again.
        return 1
    except (OSError, sqlite3.Error) as error:
        progress.say(f"error: {error}. Finished work is kept: mend this, then repeat the command.")
        return 1
    except KeyboardInterrupt:
        progress.say("Interrupted. Finished work is kept: repeat the command to go on.")
        return 130
    return 0
