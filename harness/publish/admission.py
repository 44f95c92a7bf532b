"""Checks what is to be published, and makes its pages anew. Only JSON is taken in, and never a stranger's page."""

import dataclasses
import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from harness import replicate
from harness.common.errors import InputError
from harness.compare import flow as compare_flow
from harness.compare import page as comparison_page
from harness.compare import result as comparison_result
from harness.publish import comparison_checks, early_reports, entries
from harness.publish.comparison_checks import is_comparison
from harness.replicate.result import Check
from harness.report import REPORT, SAMPLES, AnySection, Section, as_json, private_text, reading, samples
from harness.report.folder import PAGE
from harness.report.pages import page, tables, tabulate
from harness.report.pages.place import LINEAGE, InStudy, Place, read_lineage
from harness.report.schema import validation
from harness.report.schema.run import MeasuredReport, RunReport
from harness.report.schema.study import StudyReport
from harness.study import RUNS
from harness.study import page as study_page
from harness.workspace import outputs, store

BUNDLE = "reports.zip"
_MOST_NAMED = 3


@dataclasses.dataclass(frozen=True)
class Folder:
    """A report's or a replication's folder on the site, ready to be written."""

    file: str
    document: AnySection
    html: str
    tabulated: Sequence[tables.ReportTable] = ()
    runs: dict[str, "Folder"] = dataclasses.field(default_factory=dict)
    samples: str | None = None  # The text of a `samples.json`, if it is to be published.

    def write(self, path: Path) -> None:
        """Writes the JSON, the page and the tables into `path`, and any runs' folders inside it."""
        outputs.write(path, {self.file: as_json(self.document), PAGE: self.html})
        if self.tabulated:
            tables.write(path, self.tabulated)
        for name, run in self.runs.items():
            run.write(path / RUNS / name)
        self.write_inputs(path)

    def write_inputs(self, path: Path) -> None:
        """Writes the samples, and a study's bundle of all that replicating it needs, beside the written reports."""
        if self.samples:
            outputs.write(path, {SAMPLES: self.samples})
        if self.runs and self.file == REPORT:
            for name, run in self.runs.items():
                run.write_inputs(path / RUNS / name)
            with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as bundle:
                inside = (path / RUNS / name / file for name in self.runs for file in (REPORT, SAMPLES))
                for file in (path / REPORT, *filter(Path.is_file, inside)):
                    bundle.write(file, file.relative_to(path))
            outputs.write(path, {BUNDLE: content.getvalue()})


def is_replication(path: Path) -> bool:
    """Tells a replication's file or folder from a report's, by name."""
    return (path / replicate.REPLICATION).is_file() if path.is_dir() else path.name.startswith("replication")


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _refuse_contradictions(path: Path, checks: Sequence[Check]) -> None:
    if wrong := [check for check in checks if check.agrees is False]:
        lines = (
            f"\n  {check.name}: reported {check.reported}, but should be {check.found}" for check in wrong[:_MOST_NAMED]
        )
        raise InputError(
            f"{path} contradicts its own scores or hashes, so it is not published. Use the file that harness wrote, "
            f"or repeat the run.{''.join(lines)}"
        )


def _run(path: Path, report: RunReport, with_samples: bool, in_study: InStudy | None = None) -> Folder:
    """Checks a run's report, and returns the folder of its public copy. `path` is its file."""
    with reading.blame_report(path):
        _refuse_contradictions(path, early_reports.applicable_checks(report, replicate.consistency.of_run(report)))
        copy, taken = private_text.withhold(cast(MeasuredReport, report))  # A planned one has no text to lose.
        text = _samples_text(path, taken or samples.in_report(copy)) if with_samples and _lacks_samples(copy) else None
        place = Place(
            in_study=in_study, on_site=True, lineage=read_lineage(path.parent) if path.name == REPORT else None
        )
        return Folder(REPORT, copy, page.render(copy, place=place), tabulate.of_report(copy), samples=text)


def _lacks_samples(report: RunReport) -> bool:
    return not all(sample.windows for sample in samples.in_report(report).values())


def _samples_text(path: Path, named: samples.Samples) -> str:
    complete = samples.with_tokens(named, path)
    if not all(sample.windows and store.array_digest(sample.tokens()) == sample.sha256 for sample in complete.values()):
        raise InputError(f"{path} has no {SAMPLES} of its own beside it. Restore that file, or leave out --samples.")
    return samples.as_text(complete)


def _runs_of(study: StudyReport, path: Path) -> dict[str, replicate.runs.ReplicatedRun]:
    runs = replicate.runs.read(study, _folder_of(path), reading.WITHOUT_SCORES)
    for run in runs.values():
        if run.sha256 != run.named_sha256:
            raise InputError(
                f"{run.path} is not the report that its study names. Run the study again, to bring it in step."
            )
    return runs


def read(path: Path) -> Section:
    """Returns the JSON of a run, a study or a comparison, given its file or its folder."""
    if path.is_dir() and not (path / REPORT).exists() and (path / compare_flow.RESULT).is_file():
        path /= compare_flow.RESULT
    if path.is_file() and is_comparison(reading.read_json(path, REPORT)):
        return reading.read_document(path, compare_flow.RESULT, compare_flow.FORMAT_VERSION)
    return reading.read(path)


def lineages(path: Path, document: Section) -> dict[str, str]:
    """Returns the text of each lineage that lies beside a run's `report.json`, by its path in the report's folder."""
    if is_comparison(document) or (path.is_file() and path.name != REPORT):
        return {}
    folders = [f"{RUNS}/{run['name']}/" for run in document["runs"]] if reading.is_study(document) else [""]
    texts = {}
    for name in (folder + LINEAGE for folder in folders):
        if (file := _folder_of(path) / name).is_file():
            if not isinstance(lineage := reading.read_json(file, LINEAGE), dict):
                raise InputError(f"{file} is not a lineage, which is a JSON object. Restore it, or move it away.")
            texts[name] = as_json(lineage)
    return texts


def _comparison(path: Path, document: Section) -> Folder:
    """Checks what `harness compare` wrote, and returns its folder. It holds no text that a model wrote."""
    if problem := validation.first_problem(document, comparison_checks.Comparison):
        raise InputError(
            f"{path} is not a valid comparison ({reading.printable(problem)}). Use the file that harness compare wrote."
        )
    with reading.blame_report(path):
        _refuse_contradictions(path, list(comparison_checks.against_scores(document)))
        tabulated = comparison_result.tables(document)
        return Folder(compare_flow.RESULT, document, comparison_page.render(document), tabulated)


def report(path: Path, document: Section, version: int, with_samples: bool) -> tuple[entries.Entry, Folder]:
    """Checks a run's report, a study's or a comparison, as `read` gives it, and returns its entry and its folder."""
    has_own_name = path.is_file() and path.name not in (REPORT, compare_flow.RESULT)
    name = path.stem if has_own_name else _folder_of(path).resolve().name
    if is_comparison(document):
        folder = _comparison(path, document)
        with reading.blame_report(path):
            return entries.of_comparison(version, name, document), folder
    if not reading.is_study(document):
        file = path / REPORT if path.is_dir() else path
        folder = _run(file, reading.validate_run(document, file, reading.WITHOUT_SCORES), with_samples)
        with reading.blame_report(path):
            return entries.of_report(version, name, entries.Versions(document, folder.document), {}), folder
    study = reading.validate_study(document, path)
    runs = _runs_of(study, path)
    folders = {
        run_name: _run(run.path, run.report, with_samples, InStudy(study.get("name", name), run_name))
        for run_name, run in runs.items()
    }
    with reading.blame_report(path):
        reports = {run_name: run.report for run_name, run in runs.items()}
        _refuse_contradictions(path, replicate.consistency.of_study(study, reports))
        copy: StudyReport = {
            **study,
            "runs": [{**run, "report_sha256": reading.digest(folders[run["name"]].document)} for run in study["runs"]],
        }
        versions = {run_name: entries.Versions(reports[run_name], folders[run_name].document) for run_name in runs}
        entry = entries.of_report(version, name, entries.Versions(study, copy), versions)
        html = study_page.render(copy, place=Place(on_site=True))
        return entry, Folder(REPORT, copy, html, study_page.all_tables(copy), folders)


def replication(path: Path) -> Folder:
    """Reads a replication and returns its folder, with those of its runs if it is a study's."""

    def folder(path: Path, runs: dict[str, Folder]) -> Folder:
        document = replicate.read(path)
        return Folder(replicate.REPLICATION, document, replicate.render(document), runs=runs)

    inside = sorted(_folder_of(path).glob(f"{RUNS}/*/{replicate.REPLICATION}"))
    return folder(path, {file.parent.name: folder(file, {}) for file in inside})
