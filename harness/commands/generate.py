"""Stream text from a run's packed model."""

import argparse

from harness import commands, progress
from harness.commands import at_least
from harness.errors import InputError


def declare(parser: argparse.ArgumentParser) -> None:
    commands.take_run(parser)
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument("--chat", action="store_true", help="send the prompt through the chat template")
    parser.add_argument("--max-tokens", type=at_least(int, 1), default=128, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=at_least(float, 0), default=0.0, metavar="T", help="default: 0, greedy")
    parser.add_argument("--seed", type=at_least(int, 0), default=0, metavar="N", help="default: %(default)s")
    parser.set_defaults(without_torch=True)


def main(arguments: argparse.Namespace) -> None:
    import harness_kernels as kernels
    from harness import compiling
    from harness.models import artifact, generation
    from harness.models.tokenizer import Tokenizer
    from harness.plan import local, machine, memory

    folder = artifact.find(arguments.run)
    model, tokenizer = artifact.load(folder), Tokenizer(folder)
    text = arguments.prompt.encode(errors="replace").decode()
    if arguments.chat:
        prompt = tokenizer.encode_chat([{"role": "user", "content": text}])
    else:
        prompt = tokenizer.encode(text, special_tokens=True) or [tokenizer.start_token]
    if max(prompt, default=0) >= model.arch.vocabulary:
        raise InputError(f"The model has no token {tokenizer.decode([max(prompt)], special_tokens=True)!r}. Remove it.")
    if (room := model.arch.rope.context - len(prompt)) < 1:
        raise InputError(
            f"The prompt has {len(prompt)} tokens, and the model's context is {model.arch.rope.context}. Shorten it."
        )
    limit, formats = min(arguments.max_tokens, room), model.formats
    cards, positions = machine.here().cards, len(prompt) + limit
    local.start_jax(memory.serving_bytes(model.arch, formats.blocks, formats.tables, cards, positions, model.codec))
    if reason := kernels.fallback_reason():
        progress.say(reason)
    options = {"stop": tokenizer.stop_tokens, "temperature": arguments.temperature, "seed": arguments.seed}
    decoder = compiling.bound(model.decoder(), compiling.reported(arguments.run))
    tokens = generation.generate(decoder, prompt, limit=limit, **options)
    for piece in tokenizer.stream(prompt, tokens):
        print(piece, end="", flush=True)
    print()
