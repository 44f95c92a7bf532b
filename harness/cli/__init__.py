"""The `harness` command: finds the subcommands, runs one, and turns its failure into an exit status."""

import _thread
import argparse
import importlib
import io
import os
import pkgutil
import re
import signal
import sys
import threading
from collections.abc import Sequence

from harness.cli import commands
from harness.common import cpus, huge_pages, imports
from harness.common.errors import InputError, explained

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")  # A message may quote a stranger's file.
_interrupted = threading.Event()


def _parser(command: str | None = None) -> argparse.ArgumentParser:
    """Builds the parser. Given a command, it imports only that one, so the others' packages need not be installed."""
    names = [info.name for info in pkgutil.iter_modules(commands.__path__)]
    parser = argparse.ArgumentParser(prog="harness", description="Fits a language model to your hardware.")
    group = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in [command] if command in names else names:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        sub = group.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        sub.set_defaults(action=module.main, without_torch=False, generates=False)
        module.declare(sub)
    return parser


def _heed_interrupts() -> None:
    """Makes sure that Ctrl-C is noticed.

    Libraries turn a `KeyboardInterrupt` into errors of their own, and Python drops one that lands in a finalizer.
    """

    def interrupt(*_: object) -> None:
        _interrupted.set()
        raise KeyboardInterrupt

    def retry_dropped(what: "sys.UnraisableHookArgs") -> None:
        if what.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, _thread.interrupt_main).start()
        else:
            sys.__unraisablehook__(what)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A job in the background ignores it.
        signal.signal(signal.SIGINT, interrupt)
        sys.unraisablehook = retry_dropped


def _run_command(argv: Sequence[str] | None) -> None:
    parser = _parser(next(iter(sys.argv[1:] if argv is None else argv), None))
    arguments, rest = parser.parse_known_args(argv)
    if rest and "overrides" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides = rest
    if argv is None:
        if arguments.without_torch:
            imports.do_without_torch()
        if arguments.generates:
            with imports.uncollected(freeze=True):
                importlib.import_module("harness.serve.model")
    arguments.action(arguments)


def _say(message: str) -> None:
    """Prints to standard error without `progress`, whose own library may be the one that is missing."""
    print(_CONTROL_CHARACTERS.sub("", message), file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 a failure, 2 bad input or an impossible budget, 130 interrupted."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would warn that torch is missing.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model can write what the locale cannot spell.
    if argv is None:  # The process is ours alone.
        huge_pages.restart_with_them()
        cpus.limit_threads()
        _heed_interrupts()
    try:
        _run_command(argv)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would fail again.
        return 1
    except (KeyboardInterrupt, Exception) as error:
        if isinstance(error, KeyboardInterrupt) or _interrupted.is_set():
            _say("Interrupted. Finished work is kept: repeat the command to go on.")
            return 130
        if not (known := explained(error)):
            raise
        _say(f"error: {known}")
        return 2 if isinstance(known, InputError) else 1
    return 0
