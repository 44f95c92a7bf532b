"""A run's folder: `artifact/`, `report.json`, `index.html` and `tables/`. Any other folder is left alone."""

import json
from pathlib import Path

from harness.errors import InputError
from harness.report import REPORT, Section, as_json, page, tables, tabulate
from harness.report.sections import FORMAT_VERSION
from harness.workspace import files

PAGE = "index.html"
ARTIFACT = "artifact"
_MARKER = ".harness-run"


def check_marked(out: Path, marker: str, kind: str) -> None:
    """Raises unless the folder is absent, empty, or has the file that marks it as of this kind."""
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not (out / marker).is_file())):
        raise InputError(f"{out} holds something that is not a {kind}. Name a new or empty folder in --out.")


def check(out: Path, *, planned: bool) -> None:
    """Raises unless the run may write here."""
    check_marked(out, _MARKER, "run")
    if (out / _MARKER).exists() and (version := (out / _MARKER).read_text().strip()) not in ("", str(FORMAT_VERSION)):
        raise InputError(f"{out} holds a run of format version {version}. Upgrade harness, or name another --out.")
    if planned and (out / ARTIFACT).exists():
        raise InputError(f"{out} holds a measured run, and this one can only be planned. Name another --out.")


def claim(out: Path) -> None:
    """Marks the folder as a run's."""
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).write_text(f"{FORMAT_VERSION}\n")


def retract(out: Path) -> None:
    """Removes a report whose artifact is about to be replaced."""
    for name in (PAGE, REPORT):
        (out / name).unlink(missing_ok=True)
    files.remove(out / tables.FOLDER)


def write(out: Path, report: Section) -> None:
    report = json.loads(text := as_json(report))
    html = page.render(report, strict=True)
    claim(out)
    files.write_text(out / REPORT, text)
    files.write_text(out / PAGE, html)
    tables.write(out, tabulate.of_report(report, strict=True))
