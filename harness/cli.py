"""The `harness` command. Heavy libraries are imported by the commands that need them."""

import argparse
import importlib
import io
import json
import math
import os
import sqlite3
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from harness import progress, spec_file
from harness.errors import FaultError, InputError

_OVERRIDES = "Any key of the spec can be overridden: --config.budget.bits_per_weight=3.3"
_WORKSPACE = Path("harness-workspace")

Number = TypeVar("Number", int, float)


def _run(arguments: argparse.Namespace) -> None:
    spec = spec_file.load(arguments.spec, arguments.overrides)
    from harness import pipeline
    from harness.report import folder, summary

    out = arguments.out or Path("runs") / arguments.spec.stem
    report = pipeline.run(spec, out, arguments.workspace)
    print(f"\n{summary.of_report(report)}\n\nThe report is {out / folder.PAGE}")


def _plan(arguments: argparse.Namespace) -> None:
    spec = spec_file.load(arguments.spec, arguments.overrides)
    from harness import planning
    from harness.report import summary

    plan = planning.plan(spec).with_stored_rates(arguments.workspace).section
    print(json.dumps(plan, indent=2) if arguments.json else summary.of_plan(plan))
    if not plan["fits"]:
        raise InputError(summary.refusal(plan))


def _generate(arguments: argparse.Namespace) -> None:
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


def _bench(arguments: argparse.Namespace) -> None:
    from harness.bench import command, kernels, text

    options = {"evaluations": arguments.search, "rounds": arguments.rounds, "llama_bench": arguments.llama_bench}
    result = command.run(arguments.run, arguments.workspace, ggufs=arguments.gguf, **options)
    describe = text.of_model if arguments.run else text.of_kernels
    print(json.dumps(result, indent=2) if arguments.json else describe(result))
    if not arguments.run and (failures := kernels.failures(result)):
        raise FaultError(f"{len(failures)} of the kernels failed on this machine. Do not trust its results.")


def _export(arguments: argparse.Namespace) -> None:
    from harness.export import hf
    from harness.models import artifact

    hf.export(artifact.find(arguments.run), arguments.destination, arguments.dtype)
    print(f"Wrote {arguments.destination}")


def _status(arguments: argparse.Namespace) -> None:
    from harness.evolve import status

    found = status.of(arguments.workspace or _WORKSPACE, arguments.search)
    print(json.dumps(found, indent=2) if arguments.json else status.text(found))


def _graph(arguments: argparse.Namespace) -> None:
    from harness.evolve import queries

    print(queries.answer(arguments.workspace, arguments.knowledge, arguments.question, arguments.graphml))


def _at_least(kind: Callable[[str], Number], least: int) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return kind(text)

    return number


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="harness", description="Fits a language model to your hardware.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Callable[[argparse.Namespace], None], help: str, first: str) -> argparse.ArgumentParser:
        epilog = _OVERRIDES if first == "spec" else None
        sub = commands.add_parser(action.__name__[1:], help=help, description=help, epilog=epilog, allow_abbrev=False)
        if first == "--workspace":
            sub.add_argument(first, type=_path, metavar="DIR", help=f"default: {_WORKSPACE}")
        else:
            what = "a Python file that defines get_config()" if first == "spec" else "the folder of a finished run"
            count = "?" if action is _bench else None
            sub.add_argument(first, type=_path, nargs=count, metavar=first.upper(), help=what)
        sub.set_defaults(action=action)
        return sub

    run = command(_run, "Compress, measure and report. It resumes by itself.", "spec")
    run.add_argument("--out", type=_path, metavar="RUN", help="default: runs/<the spec's name>")

    plan = command(_plan, "Say what fits, how fast it would be and what a run costs. It reads no weights.", "spec")
    plan.add_argument("--json", action="store_true", help="print the plan as JSON")

    generate = command(_generate, "Stream text from a run's packed model.", "run")
    generate.add_argument("--prompt", required=True, metavar="TEXT")
    generate.add_argument("--chat", action="store_true", help="send the prompt through the chat template")
    generate.add_argument("--max-tokens", type=_at_least(int, 1), default=128, metavar="N", help="default: %(default)s")
    generate.add_argument(
        "--temperature", type=_at_least(float, 0), default=0.0, metavar="T", help="default: 0, greedy"
    )
    generate.add_argument("--seed", type=_at_least(int, 0), default=0, metavar="N", help="default: %(default)s")

    bench = command(_bench, "Check and time the kernels on random weights, or time a run's model.", "run")
    bench.add_argument("--json", action="store_true", help="print the result as JSON")
    bench.add_argument("--rounds", type=_at_least(int, 1), default=5, metavar="N", help="default: %(default)s")
    bench.add_argument(
        "--search", type=_at_least(int, 0), default=0, metavar="N", help="first try N variants of each main product"
    )
    bench.add_argument("--llama-bench", type=_path, metavar="PROGRAM", help="llama.cpp's, to time beside the model")
    bench.add_argument(
        "--gguf", type=_path, action="append", default=[], metavar="FILE", help="what it times; repeatable"
    )
    for sub in (run, plan, bench):
        sub.add_argument("--workspace", type=_path, default=_WORKSPACE, metavar="DIR", help="default: %(default)s")

    export = command(_export, "Write a run's model in another tool's format.", "run")
    export.add_argument("destination", type=_path, metavar="DEST", help="a new or empty folder")
    export.add_argument("--format", choices=["hf"], default="hf", help="hf: a dequantized transformers folder")
    export.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="default: %(default)s"
    )

    status = command(_status, "Show a search's tasks, spend and bottleneck, even while it runs.", "--workspace")
    status.add_argument("search", nargs="?", metavar="SEARCH", help="the start of its name; default: the latest")
    status.add_argument("--json", action="store_true", help="print the status as JSON")

    graph = command(_graph, "Query the knowledge graph, or export it.", "--workspace")
    graph.add_argument("question", nargs="*", metavar="QUESTION", help="lineage X, fixes FAULT or show X")
    graph.add_argument("--knowledge", type=_path, metavar="FILE", help="your own additions to the graph")
    graph.add_argument("--graphml", type=_path, metavar="FILE", help="write the graph, or the answer's part of it")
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
    if rest and "spec" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides = rest
    if argv is None and arguments.action is _generate:  # The process is ours alone.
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
