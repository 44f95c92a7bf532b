"""What the site's index says of one published report: its rows in the leaderboard, its claims and its citation."""

import datetime
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self, cast

from harness.common.errors import InputError
from harness.compare.flow import RESULT
from harness.publish import rows
from harness.publish.rows import Identified, Line, Row, Stored
from harness.report import MALFORMED, REPORT, AnySection, Section, as_json, reading
from harness.report.pages import tables, wording
from harness.report.schema.run import RunReport
from harness.study import RUNS
from harness.workspace import files

ID_LENGTH = 16  # Of the SHA-256, in hexadecimal digits.


class ClaimVerdict(Stored):
    """A tested claim, as the index lists it."""

    name: Line
    verdict: str
    scope: Line
    own: bool = False  # True if it is the spec's own, and not the paper's.


class Versions(NamedTuple):
    """A report as it was given, and the copy on the site, which lacks any text of a private model."""

    given: AnySection
    copy: AnySection

    def digests(self) -> Section:
        """Returns the hash of the given report, and that of the copy if it differs."""
        given, copy = map(reading.digest, self)
        return {"sha256": given, "copy_sha256": None if copy == given else copy}


class Entry(Identified):
    """A published report's `entry.json`. It is written when the report is first published, and only gains authors."""

    format_version: int
    name: Line
    title: Line
    authors: tuple[Line, ...]
    published: datetime.date
    rows: tuple[Row, ...]  # Of its runs.
    verdicts: tuple[ClaimVerdict, ...]

    # Entries of 0.1.0 lack the rest.
    kind: Literal["run", "study", "comparison"] | None = None
    compared: tuple[Row, ...] = ()  # Of its runs' peers, or of a comparison's models.
    file_sha256: str | None = None  # Of the bytes that a reader downloads.

    @property
    def id(self) -> str:
        return self.sha256[:ID_LENGTH]

    @property
    def file(self) -> str:
        """The name of its JSON file."""
        return RESULT if self.kind == "comparison" else REPORT

    def with_authors(self, authors: Sequence[str]) -> Self:
        """Returns the entry with those of the authors added that it lacks."""
        names = filter(None, (*self.authors, *map(tables.one_line, authors)))
        return self.model_copy(update={"authors": tuple(dict.fromkeys(names))})

    def citation(self, address: str | None) -> str:
        """Returns the BibTeX entry. `address` is that of the report's page."""
        note = f"SHA-256 of {self.file}: {self.file_sha256}"
        fields = {
            "title": f"{{{tables.in_latex(self.title)}}}",
            "author": " and ".join(map(tables.in_latex, self.authors)),
            "year": str(self.published.year),
            "date": self.published.isoformat(),
            "howpublished": "A report by harness",
            "url": address,
            "note": note if self.file_sha256 else f"SHA-256 of its canonical JSON: {self.digests[-1]}",
        }
        lines = "".join(f"  {key} = {{{value}}},\n" for key, value in fields.items() if value)
        return f"@misc{{harness-{self.id},\n{lines}}}\n"


def of_report(version: int, name: str, versions: Versions, runs: Mapping[str, Versions]) -> Entry:
    """Returns the entry of a run's report, or of a study's with its `runs`."""

    def rows_of(name: str, path: str, run: Versions) -> list[Row]:
        return rows.of_run(cast(RunReport, run.copy), {"name": name, "path": path, **run.digests()})

    report = versions.copy
    if reading.is_study(report):
        name = report["name"]
        listed = [row for run_name, run in runs.items() for row in rows_of(run_name, f"{RUNS}/{run_name}/", run)]
        title = f"{name}: a study of {wording.counted(len(runs), 'run')}"
    else:
        listed = rows_of(name, "", versions)
        title = f"{name}: {listed[0].model} at {listed[0].bits_per_weight:.2f} bits per weight"
    title += ", planned" if report["status"] == "planned" else ""
    return _new(version, versions, {"name": name, "title": title, **_contents(report, listed)})


def of_comparison(version: int, name: str, comparison: AnySection) -> Entry:
    """Returns the entry of what `harness compare` wrote."""
    versions = Versions(comparison, comparison)
    compared = rows.of_comparison(comparison, versions.digests())
    title = f"{name}: {wording.counted(len(compared), 'compression')} of {compared[0].model}"
    contents = {"kind": "comparison", "rows": (), "compared": compared, "verdicts": ()}
    return _new(version, versions, {"name": name, "title": title, **contents})


def completed(entry: Entry, folder: Path) -> Entry:
    """Returns an entry of 0.1.0 with what it lacks read from the reports in its folder, if those are intact."""
    if entry.kind:
        return entry

    def read(path: str, owner: Identified) -> Section:
        if reading.digest(report := reading.read(folder / path)) not in owner.digests:
            raise ValueError("It is not the report that was published.")
        return report

    try:
        listed = []
        for row in entry.rows:
            place = row.model_dump(include={"name", "path", "sha256", "copy_sha256"})
            listed += rows.of_run(cast(RunReport, read(row.path, row)), place)
        added = _contents(read("", entry), listed) | {"file_sha256": files.file_digest(folder / REPORT)}
        return Entry.model_validate(dict(entry) | added)
    except (InputError, *MALFORMED):
        return entry


def _contents(report: AnySection, listed: Sequence[Row]) -> Section:
    return {
        "kind": "study" if reading.is_study(report) else "run",
        "rows": [row for row in listed if row.is_run],
        "compared": [row for row in listed if not row.is_run],
        "verdicts": [claim for claim in report["claims"] if claim["verdict"] != "not tested"],
    }


def _new(version: int, versions: Versions, contents: Section) -> Entry:
    return Entry(
        format_version=version,
        **versions.digests(),
        **contents,
        file_sha256=hashlib.sha256(as_json(versions.copy).encode()).hexdigest(),
        authors=(),
        published=datetime.date.today(),
    )
