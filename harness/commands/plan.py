"""Say what fits, how fast it would be and what a run costs. It reads no weights."""

import argparse
import json

from harness import commands, spec_file
from harness.errors import InputError


def declare(parser: argparse.ArgumentParser) -> None:
    commands.take_spec(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    commands.take_workspace(parser)


def main(arguments: argparse.Namespace) -> None:
    spec = spec_file.load(arguments.spec, arguments.overrides)
    from harness import planning
    from harness.report import summary

    plan = planning.plan(spec).with_stored_rates(arguments.workspace).section
    print(json.dumps(plan, indent=2) if arguments.json else summary.of_plan(plan))
    if not plan["fits"]:
        raise InputError(summary.refusal(plan))
