"""Does a study's runs in turn, and writes its folder: `runs/NAME/`, `report.json`, `index.html` and `tables/`."""

import functools
import json
import operator
from collections.abc import Mapping
from pathlib import Path

from harness import pipeline, planning, preflight, progress
from harness.errors import FaultError, InputError
from harness.report import REPORT, Section, folder, privacy, reading, record, sections, summary, tables
from harness.spec import Spec
from harness.study import RUNS, child, comparing, forecast, page
from harness.sweeps import Run, Study
from harness.workspace import files

_MARKER = ".harness-study"


def run(study: Study, out: Path, workspace_root: Path) -> Section:
    """Returns the study's report. A run that fails does not stop the others: its error is raised at the end."""
    _check(out, workspace_root)
    planned = forecast.plans(study, workspace_root)
    plan = forecast.section(study, planned)
    if not plan["fits"]:
        raise InputError(f"No run of the study fits. {summary.refusal(plan)}")
    progress.say(forecast.text(plan))
    possible = {run.name: run.spec for run in study.runs if planned[run.name].deployment.fits}
    if error := child.attempt(functools.partial(_check_inputs, possible, out, workspace_root)):
        raise error
    (out / RUNS).mkdir(parents=True, exist_ok=True)
    (out / _MARKER).write_text(f"{sections.FORMAT_VERSION}\n")
    reports, errors = {}, {}
    for number, (name, spec) in enumerate(possible.items(), 1):
        progress.say(f"\nRun {number} of {len(possible)}: {name}")
        if error := child.attempt(functools.partial(pipeline.run, spec, out / RUNS / name, workspace_root)):
            progress.say(f"error: {error}")
            errors[name] = error
        else:
            reports[name] = reading.read(out / RUNS / name)
    report = privacy.scrubbed(_report(study, plan, reports), study.runs[0].spec, (out, workspace_root))
    _write(out, report)
    if errors:
        kind = InputError if all(isinstance(error, InputError) for error in errors.values()) else FaultError
        causes = "".join(f"\n  {name}: {error}" for name, error in errors.items())
        raise kind(f"These runs failed, and {out / folder.PAGE} lacks them. Mend this, and repeat the command:{causes}")
    return report


def _check(out: Path, workspace_root: Path) -> None:
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not (out / _MARKER).is_file())):
        raise InputError(f"{out} holds something that is not a study. Name a new or empty folder in --out.")
    if (out / REPORT).exists():
        reading.read(out)  # It refuses a newer format.
    if out.resolve().is_relative_to(workspace_root.resolve()) or workspace_root.resolve().is_relative_to(out.resolve()):
        raise InputError("--out and --workspace must be separate folders, with neither inside the other.")


def _check_inputs(specs: Mapping[str, Spec], out: Path, workspace_root: Path) -> None:
    """So that the last run's bad input shows before the first one starts."""
    for name, spec in specs.items():
        try:
            planned = planning.plan(spec)
            folder.check(out / RUNS / name, planned=bool(planned.cost.missing))
            if not planned.cost.missing:
                preflight.check_inputs(preflight.with_texts_at_hand(planned), out / RUNS / name, workspace_root)
        except InputError as error:
            raise InputError(f"In the study's run {name}: {error}") from None


def _entry(run: Run) -> Section:
    public = sections.head(run.spec, "planned")["spec"]
    settings = {key: functools.reduce(operator.getitem, key.split("."), public) for key in run.swept}
    return {"name": run.name, "arm": run.arm, "about": run.about, "settings": settings}


def _report(study: Study, plan: Section, reports: Mapping[str, Section]) -> Section:
    runs, left_out = [], []
    for run, its_plan in zip(study.runs, plan["runs"], strict=True):
        if run.name in reports:
            runs.append(_entry(run) | {"report_sha256": reading.digest(reports[run.name])})
        else:  # An error's message may name the user's files.
            left_out.append(_entry(run) | {"reason": "It failed." if its_plan["fits"] else summary.refusal(its_plan)})
    return {
        "format_version": sections.FORMAT_VERSION,
        "kind": "study",
        "status": "measured" if any(one["status"] == "measured" for one in reports.values()) else "planned",
        "name": study.name,
        "about": study.about,
        "environment": record.environment(),
        "declared": [claim.model_dump() for claim in study.claims],
        "runs": runs,
        "left_out": left_out,
        **comparing.figures(runs, study.claims, reports),
        "plan": plan,
    }


def _write(out: Path, report: Section) -> None:
    html = page.render(report)
    files.write_text(out / REPORT, json.dumps(report, indent=1, allow_nan=False) + "\n")
    files.write_text(out / folder.PAGE, html)
    tables.write(out, page.tabulated(report))
