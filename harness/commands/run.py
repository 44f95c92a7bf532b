"""Compress, measure and report. It resumes by itself."""

import argparse
from pathlib import Path

from harness import commands, spec_file, sweeps


def declare(parser: argparse.ArgumentParser) -> None:
    commands.take_spec(parser)
    parser.add_argument("--out", type=commands.path, metavar="RUN", help="default: runs/<the spec's name>")
    commands.take_workspace(parser)


def main(arguments: argparse.Namespace) -> None:
    spec = spec_file.load_any(arguments.spec, arguments.overrides)
    from harness import pipeline
    from harness.report import folder, summary
    from harness.study import page, running

    out = arguments.out or Path("runs") / arguments.spec.stem
    if isinstance(spec, sweeps.Study):
        text = page.summary(running.run(spec, out, arguments.workspace))
    else:
        text = summary.of_report(pipeline.run(spec, out, arguments.workspace))
    print(f"\n{text}\n\nThe report is {out / folder.PAGE}")
