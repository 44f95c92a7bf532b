"""Score a run's packed model on tasks of lm-evaluation-harness."""

import argparse
import importlib.util
import json
import sys

from harness import commands
from harness.errors import InputError


def declare(parser: argparse.ArgumentParser) -> None:
    commands.take_run(parser)
    parser.usage = "%(prog)s RUN --tasks TASK [other flags of `lm-eval run`]"
    parser.epilog = "For example: harness score runs/quickstart --tasks hellaswag gsm8k --limit 100 --batch_size 8"
    parser.set_defaults(overrides=())


def main(arguments: argparse.Namespace) -> None:
    """lm-eval has no way to find a model outside its own package, so its command line runs in this process."""
    if not importlib.util.find_spec("lm_eval"):
        raise InputError("This needs lm-evaluation-harness. Install harness's extra: pip install '.[lm-eval]'")
    from harness.models import artifact

    artifact.find(arguments.run)  # Before lm-eval spends its time on starting.
    if not any(flag.startswith(("--task", "-t", "--config", "-C")) for flag in arguments.overrides):
        raise InputError("Name what to score with --tasks. `lm-eval ls tasks` lists them.")

    from lm_eval.__main__ import cli_evaluate

    import harness.lm_eval_model  # noqa: F401

    own, model = sys.argv, ["--model", "harness", "--model_args", json.dumps({"run": str(arguments.run)})]
    sys.argv = ["lm-eval", "run", *model, *arguments.overrides]
    try:
        cli_evaluate()
    except ValueError as error:  # As for a task that it does not have.
        raise InputError(f"lm-eval stopped: {error}") from None
    finally:
        sys.argv = own
