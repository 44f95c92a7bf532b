"""The site's folder, which is also its only record. Publishing adds to it, and removes nothing."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import filelock
import pydantic

from harness import replicate
from harness.common import progress
from harness.common.errors import InputError
from harness.publish import admission, index
from harness.publish.entries import ID_LENGTH, Entry, completed
from harness.publish.index import REPLICATIONS, REPORTS, Replication, Settings
from harness.replicate.result import problem
from harness.report import MALFORMED, REPORT, private_text, reading
from harness.report.folder import PAGE
from harness.workspace import files, outputs

FORMAT_VERSION = 1
_SETTINGS = "site.json"
_ENTRY = "entry.json"
_ID = "[0-9a-f]" * ID_LENGTH  # As a glob. Other folders are the user's.

Stored = TypeVar("Stored", Settings, Entry)


def publish(
    paths: Sequence[Path],
    site: Path,
    *,
    title: str | None,
    url: str | None,
    authors: Sequence[str],
    with_samples: bool = False,
) -> list[Path]:
    """Adds reports, comparisons and replications to a site, all or none, and returns each one's page."""
    _check(site)
    _settings(site, title, url)
    known = {digest: entry for entry in _entries(site) for digest in entry.digests}
    new = dict[Path, admission.Folder]()
    entries = dict[Path, Entry]()
    pages = dict[Path, Path]()
    lineages = dict[Path, dict[str, str]]()  # For every report that is named, by its place on the site.
    for path in progress.track([path for path in paths if not admission.is_replication(path)], "Making pages"):
        digest = reading.digest(document := admission.read(path))
        if digest not in known or with_samples:
            entry, folder = admission.report(path, document, FORMAT_VERSION, with_samples)
            entry = known.setdefault(digest, entry)
            known |= dict.fromkeys(entry.digests, entry)
            new[site / REPORTS / entry.id], entries[site / REPORTS / entry.id] = folder, entry
        pages[path] = site / REPORTS / known[digest].id
        lineages[pages[path]] = admission.lineages(path, document) | lineages.get(pages[path], {})
    replicable = (one for entry in known.values() if entry.kind != "comparison" for one in (entry, *entry.rows))
    published = {digest for one in replicable for digest in one.digests}
    for path in filter(admission.is_replication, paths):
        folder = admission.replication(path)
        if folder.document["report_sha256"] not in published:
            raise InputError(f"{path} replicates a report that is not on the site. Name that report too.")
        pages[path] = site / REPLICATIONS / reading.digest(folder.document)[:ID_LENGTH]
        new[pages[path]] = folder

    site.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(site / ".lock"):
        settings = _settings(site, title, url)
        files.write_text(site / _SETTINGS, settings.model_dump_json(indent=1) + "\n")
        for place, folder in new.items():
            if place.exists():
                if with_samples:
                    folder.write_inputs(place)
                continue
            with outputs.staging(place.parent) as building:
                folder.write(building)
                if place in entries:
                    outputs.write(building, {_ENTRY: entries[place].model_dump_json(indent=1) + "\n"})
                building.rename(place)
        for place, texts in lineages.items():
            _add_to(place, authors, texts)
        listed = [completed(entry, site / REPORTS / entry.id) for entry in _entries(site)]
        index.write(site, settings, listed, _replications(site))
    _warn_of_samples(site, listed)
    return [pages[path] / PAGE for path in paths]


def _add_to(place: Path, authors: Sequence[str], lineages: Mapping[str, str]) -> None:
    """Gives a report on the site the authors and the lineages that it lacks."""
    entry = _read(Entry, place / _ENTRY)
    if (credited := entry.with_authors(authors)) != entry:
        files.write_text(place / _ENTRY, credited.model_dump_json(indent=1) + "\n")
    if lacking := {name: text for name, text in lineages.items() if not (place / name).exists()}:
        outputs.write(place, lacking)


def _warn_of_samples(site: Path, entries: list[Entry]) -> None:
    """Names the reports in which an earlier version of harness published a local model's samples."""
    for entry in entries:
        place = site / REPORTS / entry.id
        paths = (place / row.path / REPORT for row in entry.rows if row.status == "measured")
        if any(map(_holds_local_samples, paths)):
            progress.say(
                f"Warning: {place} holds text that a local model wrote, which may quote its training data. To withdraw "
                "that text, delete the folder and publish the report again. Its address stays the same."
            )


def _holds_local_samples(path: Path) -> bool:
    """Whether a report on the site holds a local model's samples. One that cannot be read must not stop others."""
    try:
        return private_text.holds_local_samples(reading.read(path))
    except (InputError, *MALFORMED):
        return False


def _check(site: Path) -> None:
    """Raises if the folder holds something else. Hidden files do not count, so a new clone can become a site."""
    if site.exists() and not (site / _SETTINGS).is_file() and (not site.is_dir() or any(site.glob("[!.]*"))):
        raise InputError(f"{site} holds something that is not a site. Name a new or empty folder in --site.")


def _read(kind: type[Stored], path: Path) -> Stored:
    try:
        return kind.model_validate(reading.read_document(path, path.name, FORMAT_VERSION))
    except pydantic.ValidationError as error:
        raise InputError(
            f"{path} is damaged, or harness did not write it ({problem(error)}). Restore it, or name another --site."
        ) from None


def _settings(site: Path, title: str | None, url: str | None) -> Settings:
    """Returns the site's settings. Those that are not given stay as they were."""
    stored = (
        _read(Settings, site / _SETTINGS) if (site / _SETTINGS).exists() else Settings(format_version=FORMAT_VERSION)
    )
    try:
        return Settings(format_version=FORMAT_VERSION, title=title or stored.title, url=url or stored.url)
    except pydantic.ValidationError:
        raise InputError(f"--url {url!r} is not an address such as https://example.org/reports/.") from None


def _entries(site: Path) -> list[Entry]:
    return [_read(Entry, folder / _ENTRY) for folder in sorted(site.glob(f"{REPORTS}/{_ID}/"))]


def _replications(site: Path) -> list[Replication]:
    paths = sorted(site.glob(f"{REPLICATIONS}/{_ID}/**/{replicate.REPLICATION}"))
    replications = (Replication(path.parent.relative_to(site).as_posix(), replicate.read(path)) for path in paths)
    return list(
        {reading.digest(replication.document): replication for replication in replications}.values()
    )  # One may also be inside its study's.
