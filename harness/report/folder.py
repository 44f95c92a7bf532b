"""Checks and writes a run's folder: `artifact/`, `report.json`, `index.html` and `tables/`. Others are left alone."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.common import progress
from harness.common.errors import InputError
from harness.report import ANSWERS, MALFORMED, REPORT, SAMPLES, Section, as_json, reading
from harness.report.pages import page, tables, tabulate
from harness.report.pages.place import InStudy, Place, read_lineage
from harness.report.schema.run import RunReport
from harness.report.sections import FORMAT_VERSION
from harness.storage import artifact, seal
from harness.workspace import files, outputs
from harness.workspace.outputs import EARLIER

PAGE = "index.html"
TRY = "try.json"  # What `harness try` writes, given the same `--out` as a run.
ARTIFACT = "artifact"
_MARKER = ".harness-run"
STUDY_MARKER = ".harness-study"  # Its lines are the format's version and the study's name.
_LOCK = ".harness-lock"
_NAME_LENGTH = 12  # Of a digest that names something in `earlier/`.


def check_marked(out: Path, marker: str, kind: str) -> None:
    """Raises unless the folder is absent, empty, or has the file that marks it as of this kind."""
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not (out / marker).is_file())):
        raise InputError(f"{out} holds something that is not a {kind}. Name a new or empty folder in --out.")


def check(out: Path, *, planned: bool) -> None:
    """Raises unless the run may write here."""
    if not (out.is_dir() and {path.name for path in out.iterdir()} == {TRY, outputs.LEDGER}):
        check_marked(out, _MARKER, "run")
    versions = (
        ("a run", _read_json(out / _MARKER), FORMAT_VERSION),
        ("a report", _field(out / REPORT, "format_version"), FORMAT_VERSION),
        ("an artifact", _field(out / ARTIFACT / artifact.MANIFEST, "format_version"), artifact.FORMAT_VERSION),
    )
    for what, version, newest in versions:
        if isinstance(version, int) and version > newest:
            raise InputError(f"{out} holds {what} of format version {version}. Upgrade harness, or name another --out.")
    if planned and (out / ARTIFACT).exists():
        raise InputError(f"{out} holds a measured run, and this one can only be planned. Name another --out.")


def _read_json(path: Path) -> Any:
    """Returns a file's JSON, or None if it is absent or damaged: a run then writes it anew."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return None


def _field(path: Path, key: str) -> Any:
    return document.get(key) if isinstance(document := _read_json(path), dict) else None


@contextlib.contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Marks the folder as a run's, and keeps other runs out of it meanwhile."""
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).write_text(f"{FORMAT_VERSION}\n")
    with files.locked(out / _LOCK, lambda: progress.say(f"Another run is writing to {out}; waiting for it.")):
        yield


def report_of(artifact_folder: Path) -> Section | None:
    """Returns the report beside an artifact if it was measured on that very artifact, and else says why not."""
    if not (path := seal.report_path(artifact_folder)):
        return None
    report = reading.read(path)
    checked = artifact.check(artifact_folder)
    if not checked.digest or seal.reported_digest(path) != checked.digest:
        progress.say(f"{path} describes another artifact than {artifact_folder}, so its figures are left out.")
    elif checked.edited:
        progress.say(
            f"{path} was measured before the edit of {', '.join(checked.edited)}, so its figures are left out."
        )
    else:
        return report
    return None


def samples_of(report: Path) -> Path:
    """Returns where the private samples of a report's file lie, in a run's folder or in its `earlier/`."""
    return report.with_name(SAMPLES) if report.name == REPORT else report.with_suffix(f".{SAMPLES}")


def earlier_artifact(out: Path, digest: str | None) -> Path:
    """Returns the place in `earlier/` for a replaced artifact: beside its report, if that is there."""
    reports = (
        path for path in sorted(out.glob(f"{EARLIER}/*.json")) if digest and seal.reported_digest(path) == digest
    )
    return next(reports, out / EARLIER / (digest or "unknown")[:_NAME_LENGTH]).with_suffix(f".{ARTIFACT}")


def keep_report(out: Path) -> None:
    """Moves a folder's report, with its private samples and answers, to `earlier/`."""
    if not (path := out / REPORT).is_file():
        return
    destination = out / EARLIER / f"{files.file_digest(path)[:_NAME_LENGTH]}.json"
    if outputs.is_unchanged(out, SAMPLES):
        _keep_once(out / SAMPLES, samples_of(destination))
    if outputs.is_unchanged(out, ANSWERS):
        _keep_once(out / ANSWERS, destination.with_suffix(f".{ANSWERS}"))
    progress.say(f"The earlier report is kept as {_keep_once(path, destination)}.")


def _keep_once(path: Path, wanted: Path) -> Path:
    """Moves a file to `wanted`, or to a free name beside it if that holds something else. Returns where."""
    if wanted.is_file() and files.file_digest(wanted) == files.file_digest(path):
        return path.replace(wanted)
    return outputs.move_to_free_name(path, wanted)


def retract(out: Path, *, unless_of: str) -> None:
    """Withdraws the report, with its page and tables, unless it describes the artifact that has this digest."""
    if not (out / REPORT).is_file() or seal.reported_digest(out / REPORT) == unless_of:
        return
    _list_tables(out)
    keep_report(out)
    outputs.remove(out, (PAGE, tables.FOLDER))
    if (out / PAGE).exists():
        outputs.set_aside(out, PAGE)


def _list_tables(out: Path) -> None:
    """Lists in the ledger the tables of a release that kept no ledger, by drawing them again from their report."""
    if (out / REPORT).is_file() and not (out / outputs.LEDGER).exists():
        with contextlib.suppress(*MALFORMED):
            tables.write(out, tabulate.of_report(_read_json(out / REPORT)))


def place_of(out: Path) -> Place:
    """Returns what lies in and around a run's folder."""
    study = out.absolute().parent.parent
    in_study = None
    if out.absolute().parent.name == "runs" and (marker := study / STUDY_MARKER).is_file():
        _, _, name = marker.read_text(encoding="utf-8", errors="replace").partition("\n")
        in_study = InStudy(name.strip() or study.name, out.name)
    return Place(in_study=in_study, has_artifact=(out / ARTIFACT).is_dir(), lineage=read_lineage(out))


def write(out: Path, report: RunReport, beside: Mapping[str, str] = {}) -> None:
    """Writes a report, its page and its tables. A report that says anything else moves to `earlier/` first.

    Args:
        out: the run's folder.
        report: the new report.
        beside: the text of private files that belong with it, by name. Only their owner may read them.
    """
    report = json.loads(text := as_json(report))
    html = page.render(report, strict=True, place=place_of(out))
    _list_tables(out)
    if not _repeats(out, report):
        keep_report(out)
    outputs.write(out, {**beside, REPORT: text, PAGE: html}, replacing=[SAMPLES, ANSWERS])
    for name in beside:
        (out / name).chmod(0o600)
    tables.write(out, tabulate.of_report(report, strict=True))


def _repeats(out: Path, report: RunReport) -> bool:
    """Whether the folder's report is this one, but for the account of how much of the search was reused."""
    stored = _read_json(out / REPORT)
    if stored == report:
        return True
    return outputs.is_unchanged(out, REPORT) and {**stored, "search": None} == {**report, "search": None}
