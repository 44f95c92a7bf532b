"""Reads what is to be published, and makes its pages anew. Only its JSON is taken, so a stranger's page never is."""

import dataclasses
import zipfile
from collections.abc import Sequence
from pathlib import Path

from harness import replicate
from harness.errors import InputError
from harness.publish import entries
from harness.report import REPORT, Section, as_json, page, reading, tables, tabulate
from harness.report.folder import PAGE
from harness.study import RUNS
from harness.study import page as study_page


@dataclasses.dataclass(frozen=True)
class Folder:
    """A report's or a replication's, ready to be written."""

    file: str
    document: Section
    html: str
    tabulated: Sequence[tables.Table] = ()
    runs: dict[str, "Folder"] = dataclasses.field(default_factory=dict)

    def write(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        (path / self.file).write_text(as_json(self.document), encoding="utf-8")
        (path / PAGE).write_text(self.html, encoding="utf-8")
        if self.tabulated:
            tables.write(path, self.tabulated)
        for name, run in self.runs.items():
            run.write(path / RUNS / name)
        if self.runs and self.file == REPORT:
            with zipfile.ZipFile(path / "reports.zip", "w", zipfile.ZIP_DEFLATED) as bundle:
                for file in sorted(path.rglob(REPORT)):
                    bundle.write(file, file.relative_to(path))


def is_replication(path: Path) -> bool:
    return (path / replicate.REPLICATION).is_file() if path.is_dir() else path.name.startswith("replication")


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _run(report: Section) -> Folder:
    return Folder(REPORT, report, page.render(report), tabulate.of_report(report))


def _runs_of(study: Section, path: Path) -> dict[str, Section]:
    found = replicate.runs.read(study, _folder_of(path))
    for run in found.values():
        if run.sha256 != run.named_sha256:
            raise InputError(
                f"{run.path} is not the report that its study names. Run the study again, to bring it in step."
            )
    return {name: run.report for name, run in found.items()}


def report(path: Path, found: Section, version: int, authors: Sequence[str]) -> tuple[entries.Entry, Folder]:
    """`found` is what `path` holds."""
    runs = _runs_of(found, path) if reading.is_study(found) else {}
    name = path.stem if path.is_file() and path.name != REPORT else _folder_of(path).resolve().name
    with reading.examining(path):
        entry = entries.entry(version, name, found, runs, authors)
        if not reading.is_study(found):
            return entry, _run(found)
        inside = {run: _run(its) for run, its in runs.items()}
        return entry, Folder(REPORT, found, study_page.render(found), study_page.tabulated(found), inside)


def replication(path: Path) -> Folder:
    """With those of its runs, if it is a study's."""

    def one(path: Path, runs: dict[str, Folder]) -> Folder:
        found = replicate.read(path)
        return Folder(replicate.REPLICATION, found, replicate.render(found), runs=runs)

    inside = sorted(_folder_of(path).glob(f"{RUNS}/*/{replicate.REPLICATION}"))
    return one(path, {file.parent.name: one(file, {}) for file in inside})
