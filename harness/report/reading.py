"""Reads a `report.json`, which may come from anyone."""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, cast

from harness.common.errors import InputError
from harness.common.quantities import MIB, format_size
from harness.report import MALFORMED, REPORT, AnySection, Section
from harness.report.schema import validation
from harness.report.schema.run import MeasuredReport, PlannedReport, RunReport
from harness.report.schema.study import StudyReport
from harness.report.sections import FORMAT_VERSION

LARGEST_FILE = 64 * MIB
_DEEPEST = 32
_FOLDER_NAME = re.compile(r"[^\W_][\w.,=+@-]{0,199}")

# The parts that no command computes with: a page shows them, or says that they are missing or malformed.
_ONLY_SHOWN = (
    *("environment", "notes", "goal", "rehearsal", "speed.variants", "method.swaps", "method.split"),
    *(f"search.{key}" for key in ("proposers", "llm", "subgoals", "operators", "predictions", "story", "graph")),
    *("search.spend", "search.cache"),
)
_ONLY_SHOWN_OF_STUDY = ("status", "name", "about", "environment", "left_out", "plan")
WITHOUT_SCORES = ("model", "plan", "data", "method", "profile", "search")  # Publishing tolerates faults in these.


def read(path: Path) -> Section:
    """Returns the JSON of a run's or a study's report, given its file or its folder.

    Only its outline is checked. `validate_run` and `validate_study` check the rest, and give it its type.
    """
    report = read_document(path, REPORT, FORMAT_VERSION)
    if is_study(report):
        _check_runs(report.get("runs"), path)
    elif report.get("status") not in ("measured", "planned") or not isinstance(report.get("spec"), dict):
        raise InputError(f"{path} is not a report: it lacks a status or a spec. Name the {REPORT} of a run or a study.")
    return report


def validate_run(report: Section, path: Path, tolerated: Collection[str] = ()) -> RunReport:
    """Returns a run's report as it is, or raises an `InputError` that names a key which is missing or malformed.

    Args:
        report: as `read` gives it.
        path: where it was read from.
        tolerated: sections that may be missing or malformed, beside those that are only shown.
    """
    _validate(
        report, path, PlannedReport if report["status"] == "planned" else MeasuredReport, (*_ONLY_SHOWN, *tolerated)
    )
    return cast(RunReport, report)


def validate_study(report: Section, path: Path) -> StudyReport:
    """Returns a study's report as it is, or raises an `InputError` that names a key which is missing or malformed."""
    _validate(report, path, StudyReport, _ONLY_SHOWN_OF_STUDY)
    return cast(StudyReport, report)


def _validate(report: Section, path: Path, kind: type, tolerated: Collection[str]) -> None:
    if problem := validation.first_problem(report, kind, tolerated):
        raise _invalid(path, problem)


def _invalid(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is not a valid report ({printable(cause)}). Use the file that harness wrote.")


def is_study(report: AnySection) -> bool:
    return report.get("kind") == "study"


def digest(report: AnySection) -> str:
    """Returns the SHA-256 of a report's canonical JSON, in which spacing, encoding and key order do not count."""
    plain = json.loads(json.dumps(report))  # As it would be read: with lists for tuples, and text for keys.
    return hashlib.sha256(json.dumps(plain, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@contextlib.contextmanager
def blame_report(path: Path) -> Iterator[None]:
    """Turns an error in its block into an `InputError` that says the report is not valid.

    It is for quick work on a report's values, where an absurd one is the likely cause of any error.
    """
    try:
        yield
    except MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise _invalid(path, cause) from None


def printable(text: object, most: int = 300) -> str:
    """Returns a stranger's text fit for a terminal: without control characters, and at most `most` long."""
    whole = "".join(letter if letter.isprintable() else "?" for letter in str(text)[: most + 1])
    return whole if len(whole) <= most else whole[: most - 3] + "..."


def read_json(path: Path, name: str) -> Any:
    """Returns the JSON in a stranger's file, if it is of a safe size and can be written again. `name` is its kind."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}. Name a {name}, or the folder that holds one.")
    if path.stat().st_size > LARGEST_FILE:
        raise InputError(f"{path} is larger than {format_size(LARGEST_FILE)}, which is the limit for a {name}.")
    try:
        document = json.loads(
            path.read_bytes(), object_pairs_hook=_reject_duplicate_keys
        )  # It knows UTF-8 and UTF-16 BOMs.
        _check_values(document)
    except (OSError, ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} cannot be read as a {name} ({cause}). Use the file that harness wrote.") from None
    return document


def read_document(path: Path, name: str, newest: int) -> Section:
    """Returns the JSON object in a file, or in a folder's file `name`, if its format is from 1 to `newest`."""
    path = path / name if path.is_dir() else path
    document = read_json(path, name)
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} has no format_version, so it is not a {name} that harness wrote.")
    if version > newest:
        raise InputError(f"{path} has format version {version}, and this harness reads up to {newest}. Upgrade it.")
    return document


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> Section:
    """Builds an object, or raises if a key comes twice: other programs might show the value that this one drops."""
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return members


def _check_values(value: Any, depth: int = 0) -> None:
    """Raises for JSON that is nested too deeply, or holds a string or a number that cannot be written again."""
    if depth > _DEEPEST:
        raise RecursionError
    if isinstance(value, dict | list):
        for part in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_values(part, depth + 1)
    elif isinstance(value, str):
        value.encode()  # JSON can spell half a surrogate pair, which cannot be written or printed.
    elif value is not None and not (abs(value) < 2**64 if isinstance(value, int) else math.isfinite(value)):
        raise ValueError("it holds NaN, or a number that is too large")


def _check_runs(runs: Any, path: Path) -> None:
    """Raises unless a study's runs have distinct names that are safe as names of folders."""
    if not isinstance(runs, list) or not all(isinstance(run, dict) for run in runs):
        raise InputError(f"{path} is a study's report, but has no list of runs.")
    names = [run.get("name") for run in runs]
    for name in names:
        if not isinstance(name, str) or not _FOLDER_NAME.fullmatch(name):
            raise InputError(f"{path} names a run {name!r:.80}. A name has only letters, digits and any of ._,=+@-")
    if len(set(names)) < len(names):
        raise InputError(f"{path} names a run twice. Use the file that harness wrote.")
