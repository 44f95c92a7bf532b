"""A run's folder: `artifact/`, `report.json`, `index.html` and `tables/`. Any other folder is left alone."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import progress
from harness.errors import InputError
from harness.models import artifact
from harness.report import REPORT, Section, as_json, page, tables, tabulate
from harness.report.sections import FORMAT_VERSION
from harness.workspace import files

PAGE = "index.html"
ARTIFACT = "artifact"
EARLIER = "earlier"
_MARKER = ".harness-run"
_LOCK = ".harness-lock"


def check_marked(out: Path, marker: str, kind: str) -> None:
    """Raises unless the folder is absent, empty, or has the file that marks it as of this kind."""
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not (out / marker).is_file())):
        raise InputError(f"{out} holds something that is not a {kind}. Name a new or empty folder in --out.")


def check(out: Path, *, planned: bool) -> None:
    """Raises unless the run may write here."""
    check_marked(out, _MARKER, "run")
    versions = (
        ("a run", _stored(out / _MARKER), FORMAT_VERSION),
        ("a report", _field(out / REPORT, "format_version"), FORMAT_VERSION),
        ("an artifact", _field(out / ARTIFACT / artifact.MANIFEST, "format_version"), artifact.FORMAT_VERSION),
    )
    for what, version, newest in versions:
        if isinstance(version, int) and version > newest:
            raise InputError(f"{out} holds {what} of format version {version}. Upgrade harness, or name another --out.")
    if planned and (out / ARTIFACT).exists():
        raise InputError(f"{out} holds a measured run, and this one can only be planned. Name another --out.")


def _stored(path: Path) -> Any:
    """None if the file is absent or damaged: a run then writes it anew."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return None


def _field(path: Path, key: str) -> Any:
    return found.get(key) if isinstance(found := _stored(path), dict) else None


@contextlib.contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Marks the folder as a run's, and keeps other runs out of it meanwhile."""
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).write_text(f"{FORMAT_VERSION}\n")
    with files.locked(out / _LOCK, lambda: progress.say(f"Another run is writing to {out}; waiting for it.")):
        yield


def _keep_report(out: Path) -> None:
    """Before another takes its place. `harness replicate` can rebuild the artifact from it."""
    if (out / REPORT).is_file():
        (out / EARLIER).mkdir(exist_ok=True)
        (out / REPORT).replace(out / EARLIER / f"{files.file_digest(out / REPORT)[:12]}.json")


def retract(out: Path) -> None:
    """Withdraws a report whose artifact is about to be replaced."""
    _keep_report(out)
    (out / PAGE).unlink(missing_ok=True)
    files.remove(out / tables.FOLDER)


def write(out: Path, report: Section) -> None:
    report = json.loads(text := as_json(report))
    html = page.render(report, strict=True)
    if any(_field(out / REPORT, key) != report.get(key) for key in ("spec", "model", "data")):
        _keep_report(out)
    files.write_text(out / REPORT, text)
    files.write_text(out / PAGE, html)
    tables.write(out, tabulate.of_report(report, strict=True))
