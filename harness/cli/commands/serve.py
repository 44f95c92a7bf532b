"""Serve a run's packed model with OpenAI's API, tool calls included."""

import argparse
import contextlib
import os

from harness.cli import commands
from harness.cli.commands import at_least, generate
from harness.common import progress
from harness.common.addresses import is_loopback
from harness.common.errors import InputError

_KEY = "HARNESS_API_KEY"
_MOST_SLOTS = 64


def declare(parser: argparse.ArgumentParser) -> None:
    commands.take_run(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s, for this machine only")
    parser.add_argument("--port", type=at_least(int, 0), default=8000, help="default: %(default)s; 0 takes a free one")
    parser.add_argument("--name", help="the model's id; default: the name of RUN")
    parser.add_argument(
        "--batch", type=at_least(int, 1), default=8, metavar="N", help="replies written at once; default: %(default)s"
    )
    parser.add_argument(
        "--context",
        type=at_least(int, 2),
        metavar="N",
        help="of prompt and reply; default: 4096, if it fits",
    )
    parser.add_argument("--no-reuse", action="store_true", help="read each prompt whole, even if a cache has its start")
    parser.add_argument(
        "--neutral-sampling", action="store_true", help="sample at temperature 1 by default, not as the model says"
    )
    generate.take_speculation(parser)
    parser.epilog = f"If {_KEY} is set, clients must send it as their key."
    parser.set_defaults(without_torch=True, generates=True)


def main(arguments: argparse.Namespace) -> None:
    from harness.serve import app, model, server

    key = os.environ[_KEY].strip() if _KEY in os.environ else None
    if key is not None and not (key and key.isascii() and key.isprintable()):
        raise InputError(f"{_KEY} is empty, or not printable ASCII. Set it to a key, or unset it to serve without one.")
    if arguments.batch > _MOST_SLOTS:
        raise InputError(f"--batch can be {_MOST_SLOTS} at most. Further requests wait their turn.")
    if arguments.port > 65535:
        raise InputError("--port can be 65535 at most.")
    with server.bind(arguments.host, arguments.port) as listener:
        local = is_loopback(listener.getsockname()[0])
        if not local and not key:
            progress.say(f"Anyone who can reach this address can use the model. Set {_KEY} to require a key.")
        loaded = model.load(
            arguments.run,
            slots=arguments.batch,
            context=arguments.context,
            reuse=not arguments.no_reuse,
            model_sampling=not arguments.neutral_sampling,
            draft=arguments.draft,
            speculate=arguments.speculate,
        )
        loaded.compile()
        name = arguments.name or arguments.run.resolve().name
        progress.say(f"Serving {name!r} to {arguments.batch} at a time, with a context of {loaded.context} tokens.")
        if defaults := ", ".join(f"{key} {value}" for key, value in loaded.sampling_defaults.items()):
            progress.say(f"The model's sampling defaults apply: {defaults}.")
        progress.say(model.describe_memory(loaded))
        print(server.url(listener), flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.server(app.application(loaded, name, key=key, local=local)).run([listener])
