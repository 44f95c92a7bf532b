"""Does a study's runs in turn, and writes its folder: `runs/NAME/`, `report.json`, `index.html` and `tables/`."""

import collections
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

from harness.common import progress
from harness.common.errors import FaultError, InputError
from harness.pipeline import flow, planning, preflight
from harness.report import REPORT, Section, as_json, claims, folder, privacy, reading, record, sections, summary
from harness.report.pages import tables
from harness.report.schema.run import RunReport
from harness.report.schema.study import FinishedRun, LeftOutRun, RunSettings, StudyReport
from harness.spec.grid import StudyGrid, StudyRun
from harness.spec.schema import PAPER_CLAIMS, Spec
from harness.study import RUNS, child, comparing, forecast, page
from harness.workspace import outputs, store
from harness.workspace.arrays import retry_on_corruption


def run(study: StudyGrid, out: Path, workspace_root: Path) -> StudyReport:
    """Does a study and returns its report. A run that fails does not stop the others, and raises at the end."""
    _check(out, workspace_root)
    planned = forecast.plans(study, workspace_root)
    plan = forecast.section(study, planned)
    if not plan["result_fits"]:
        raise InputError(f"No run of the study fits. {summary.refusal(plan)}")
    progress.say(forecast.text(plan))
    possible = {run.name: run.spec for run in study.picked if planned[run.name].deployment.fits}
    if error := child.attempt(functools.partial(_check_inputs, possible, out, workspace_root)):
        raise error
    (out / RUNS).mkdir(parents=True, exist_ok=True)
    (out / folder.STUDY_MARKER).write_text(f"{sections.FORMAT_VERSION}\n{study.name}\n", encoding="utf-8")
    reports = _finished_before(study, out)
    errors = {}
    for number, (name, spec) in enumerate(possible.items(), 1):
        progress.say(f"\nRun {number} of {len(possible)}: {name}")
        if error := child.attempt(functools.partial(flow.run, spec, out / RUNS / name, workspace_root)):
            progress.say(f"error: {error}")
            errors[name] = error
        else:
            reports[name] = _read_run(out / RUNS / name)
    _write(out, report := _report(study, _public_plan(study, plan, (out, workspace_root)), reports))
    if errors:
        kind = InputError if all(isinstance(error, InputError) for error in errors.values()) else FaultError
        causes = "".join(f"\n  {name}: {error}" for name, error in errors.items())
        raise kind(f"These runs failed, and {out / folder.PAGE} lacks them. Mend this, and repeat the command:{causes}")
    return report


def _check(out: Path, workspace_root: Path) -> None:
    folder.check_marked(out, folder.STUDY_MARKER, "study")
    if (out / REPORT).exists():
        reading.read(out)  # It refuses a newer format.
    preflight.check_folders(out, workspace_root)


def _check_inputs(specs: Mapping[str, Spec], out: Path, workspace_root: Path) -> None:
    """Checks every run's inputs, so that the last run's bad input shows before the first one starts."""
    for name, spec in specs.items():
        try:
            planned = planning.plan(spec)
            folder.check(out / RUNS / name, planned=bool(planned.cost.missing))
            if not planned.cost.missing:
                planned = preflight.with_texts_at_hand(planned)
                preflight.check_inputs(planned, out / RUNS / name, workspace_root)
                with store.open_workspace(workspace_root) as workspace:
                    retry_on_corruption(functools.partial(preflight.check_texts, planned, workspace))
        except InputError as error:
            raise InputError(f"In the study's run {name}: {error}") from None


def _read_run(run_folder: Path) -> RunReport:
    """Reads a report that this study wrote itself, and which therefore needs no validation."""
    return cast(RunReport, reading.read(run_folder))


def _finished_before(study: StudyGrid, out: Path) -> dict[str, RunReport]:
    """Returns the stored reports of the runs that are not picked, so that a study can be done in parts."""
    present = (run for run in study.runs if not run.is_picked and (out / RUNS / run.name / REPORT).is_file())
    stored = ((run, _read_run(out / RUNS / run.name)) for run in present)
    return {run.name: report for run, report in stored if _is_of_spec(report, run.spec)}


def _is_of_spec(report: RunReport, spec: Spec) -> bool:
    """Whether a stored run was made from this spec.

    An older run lacks the newer keys of `evaluation`. The paper's claims were once the default, so they may differ.
    """
    wanted = sections.public_spec(spec)
    stored = report["spec"]
    if isinstance(stored.get("evaluation"), dict):
        stored = stored | {"evaluation": wanted["evaluation"] | stored["evaluation"]}
    return stored in (wanted, wanted | {"claims": wanted["claims"] or list(PAPER_CLAIMS)})


def _public_plan(study: StudyGrid, plan: Section, folders: Sequence[Path]) -> Section:
    """Returns the plan without secrets or paths. Runs' names stay: they hold none, and links depend on them."""
    each = zip(study.picked, plan["runs"], strict=True)
    runs = [privacy.scrub(run_plan, run.spec, folders) | {"name": run.name} for run, run_plan in each]
    return privacy.scrub(plan, study.picked[0].spec, folders) | {"runs": runs, "tests": plan["tests"]}


def _entries(runs: Sequence[StudyRun]) -> Iterator[RunSettings]:
    """Yields each run's settings as the report shows them.

    A report names a file without its folder. Where that would make two values alike, the later gets a number.
    """
    alike = collections.defaultdict[tuple[str, str], list[object]](list)
    for run in runs:
        public = sections.public_spec(run.spec)
        settings = {}
        for key in run.swept:
            value = operator.attrgetter(key)(run.spec)
            shown = comparing.value_of(key, public)
            if value not in (values := alike[key, str(shown)]):
                values.append(value)
            settings[key] = f"{shown} ({place + 1})" if (place := values.index(value)) else shown
        yield {"name": run.name, "arm": run.arm, "about": run.about, "settings": settings}


def _reason(plan: Section | None) -> str:
    """Says why a run has no report. An error's own message is not used, as it may name the user's files."""
    if plan is None:
        return "It has not been run: c.study.only picked others."
    return "It failed." if plan["result_fits"] else summary.refusal(plan)


def _report(study: StudyGrid, plan: Section, reports: Mapping[str, RunReport]) -> StudyReport:
    runs: list[FinishedRun] = []
    left_out: list[LeftOutRun] = []
    plans = {run["name"]: run for run in plan["runs"]}
    for run, entry in zip(study.runs, _entries(study.runs), strict=True):
        if entry["name"] in reports:
            runs.append({**entry, "report_sha256": reading.digest(reports[entry["name"]])})
        else:
            untested = privacy.scrub({"claims": claims.untested(run.spec.claims)}, run.spec, ())["claims"]
            left_out.append({**entry, "reason": _reason(plans.get(entry["name"])), "claims": untested})
    return {
        "format_version": sections.FORMAT_VERSION,
        "kind": "study",
        "status": "measured" if any(report["status"] == "measured" for report in reports.values()) else "planned",
        "name": study.name,
        "about": study.about,
        "environment": record.environment(),
        "declared": [claim.model_dump() for claim in study.claims],
        "runs": runs,
        "left_out": left_out,
        **comparing.figures(runs, study.claims, reports),
        "plan": plan,
    }


def _write(out: Path, report: StudyReport) -> None:
    """Writes the study's files. An earlier report moves to `earlier/`, unless this one has all of its runs."""
    html = page.render(report)
    if (out / REPORT).is_file() and any(run not in report["runs"] for run in reading.read(out).get("runs", ())):
        folder.keep_report(out)
    outputs.write(out, {REPORT: as_json(report), folder.PAGE: html})
    tables.write(out, page.all_tables(report))
