"""Reads what is to be published, and makes its pages anew. Only its JSON is taken, so a stranger's page never is."""

import contextlib
import dataclasses
import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from harness import replicate
from harness.errors import InputError
from harness.publish import entries
from harness.report import REPORT, Section, page, reading, tables, tabulate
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
        (path / self.file).write_text(json.dumps(self.document, indent=1) + "\n", encoding="utf-8")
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


@contextlib.contextmanager
def _drawing(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, jinja2.TemplateError) as error:
        cause = tables.one_line(f"{type(error).__name__}: {error}")[:200]
        raise InputError(f"{path} is not a whole report ({cause}). Use the file that harness wrote.") from None


def _run(report: Section) -> Folder:
    return Folder(REPORT, report, page.render(report), tabulate.of_report(report))


def _runs_of(study: Section, path: Path) -> dict[str, Section]:
    found = {}
    for run in study["runs"]:
        found[run["name"]] = reading.read(its := _folder_of(path) / RUNS / run["name"])
        if reading.digest(found[run["name"]]) != run.get("report_sha256"):
            raise InputError(f"{its} is not the report that its study names. Run the study again, to bring it in step.")
    return found


def report(path: Path, found: Section, version: int, authors: Sequence[str]) -> tuple[entries.Entry, Folder]:
    """`found` is what `path` holds."""
    runs = _runs_of(found, path) if reading.is_study(found) else {}
    name = path.stem if path.is_file() and path.name != REPORT else _folder_of(path).resolve().name
    with _drawing(path):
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
