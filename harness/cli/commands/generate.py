"""Stream text from a run's packed model."""

import argparse

from harness.cli import commands
from harness.cli.commands import at_least


def take_sampling(parser: argparse.ArgumentParser, max_tokens: int, temperature: float | None) -> None:
    """Adds the flags that `generate` and `chat` share. A `temperature` of None leaves the default to the model."""
    parser.add_argument(
        "--max-tokens", type=at_least(int, 1), default=max_tokens, metavar="N", help="of a reply; default: %(default)s"
    )
    default = "the model's own, or else 0" if temperature is None else f"{temperature:g}"
    parser.add_argument(
        "--temperature",
        type=at_least(float, 0),
        default=temperature,
        metavar="T",
        help=f"0 is greedy; default: {default}",
    )
    parser.add_argument("--seed", type=at_least(int, 0), default=0, metavar="N", help="default: %(default)s")


def take_speculation(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `generate`, `chat` and `serve` share."""
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--draft", type=commands.path, metavar="RUN", help="a smaller model's run, which guesses the next tokens"
    )
    either.add_argument("--no-speculation", dest="speculate", action="store_false", help="decode one token a step")


def declare(parser: argparse.ArgumentParser) -> None:
    commands.take_run(parser)
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument("--chat", action="store_true", help="send the prompt through the chat template")
    take_sampling(parser, max_tokens=128, temperature=0.0)
    take_speculation(parser)
    parser.set_defaults(without_torch=True, generates=True)


def main(arguments: argparse.Namespace) -> None:
    from harness.serve import terminal
    from harness.serve.generation_request import GenerationRequest
    from harness.serve.model import StoredModel
    from harness.serve.prompts import TooLongError
    from harness.serve.sampling import Sampling

    stored = StoredModel(arguments.run, draft=arguments.draft, speculate=arguments.speculate)
    text = terminal.well_formed(arguments.prompt)
    encoder = stored.encoder
    prompt = encoder.chat([{"role": "user", "content": text}]) if arguments.chat else encoder.plain(text)
    if (limit := min(arguments.max_tokens, encoder.context - len(prompt))) < 1:
        raise TooLongError(encoder.context, len(prompt))
    sampling = Sampling(temperature=arguments.temperature, seed=(arguments.seed,))
    layout = encoder.reply_layout(prompt) if arguments.chat else None
    generation = GenerationRequest(
        prompt=prompt, limit=limit, sampling=sampling, layout=layout, continues=not arguments.chat
    )
    printer = terminal.ReplyPrinter()
    for event in stored.load(slots=1, context=len(prompt) + limit).engine().stream(generation):
        printer.add(event)
    printer.end()
