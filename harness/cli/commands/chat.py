"""Talk with a run's packed model in the terminal."""

import argparse

from harness.cli import commands
from harness.cli.commands import at_least, generate


def declare(parser: argparse.ArgumentParser) -> None:
    commands.take_run(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt; default: the chat template's own")
    generate.take_sampling(parser, max_tokens=1024, temperature=None)
    parser.add_argument(
        "--context", type=at_least(int, 2), metavar="N", help="tokens that are remembered; default: 4096, if it fits"
    )
    generate.take_speculation(parser)
    parser.epilog = "With piped input, each line is a message, and standard output has only the replies."
    parser.set_defaults(without_torch=True, generates=True)


def main(arguments: argparse.Namespace) -> None:
    from harness.serve import chat

    chat.run(
        arguments.run,
        system=arguments.system,
        context=arguments.context,
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        seed=arguments.seed,
        draft=arguments.draft,
        speculate=arguments.speculate,
    )
