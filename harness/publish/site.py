"""The site's folder, which is also its only record. Publishing adds to it, and removes nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import filelock
import pydantic

from harness import progress, replicate
from harness.errors import InputError
from harness.publish import admission, index
from harness.publish.entries import ID_LENGTH, Entry
from harness.publish.index import REPLICATIONS, REPORTS, Replication, Settings
from harness.replicate.result import problem
from harness.report import reading
from harness.report.folder import PAGE
from harness.workspace import files

FORMAT_VERSION = 1
_SETTINGS = "site.json"
_ENTRY = "entry.json"

Stored = TypeVar("Stored", Settings, Entry)


def publish(
    paths: Sequence[Path], site: Path, *, title: str | None, url: str | None, authors: Sequence[str]
) -> list[Path]:
    """Returns the page of each of `paths`. Nothing is written unless all of them can be published."""
    _check(site)
    _settings(site, title, url)
    known = {entry.sha256: entry for entry in _entries(site)}
    new, pages = dict[Path, admission.Folder](), dict[Path, Path]()
    for path in progress.track([path for path in paths if not admission.is_replication(path)], "Making pages"):
        digest = reading.digest(found := reading.read(path))
        pages[path] = site / REPORTS / digest[:ID_LENGTH]
        if digest not in known:
            known[digest], new[pages[path]] = admission.report(path, found, FORMAT_VERSION, authors)
    published = {*known, *(row.sha256 for entry in known.values() for row in entry.rows)}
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
            if not place.exists():
                with files.building(place) as building:
                    folder.write(building)
                    if entry := known.get(reading.digest(folder.document)):
                        (building / _ENTRY).write_text(entry.model_dump_json(indent=1) + "\n", encoding="utf-8")
        index.write(site, settings, _entries(site), _replications(site))
    return [pages[path] / PAGE for path in paths]


def _check(site: Path) -> None:
    """Hidden files do not count, so that a new clone of a branch can become a site."""
    if site.exists() and not (site / _SETTINGS).is_file() and (not site.is_dir() or any(site.glob("[!.]*"))):
        raise InputError(f"{site} holds something that is not a site. Name a new or empty folder in --site.")


def _read(kind: type[Stored], path: Path) -> Stored:
    try:
        return kind.model_validate(reading.document(path, path.name, FORMAT_VERSION))
    except pydantic.ValidationError as error:
        raise InputError(
            f"{path} is damaged, or harness did not write it ({problem(error)}). Restore it, or name another --site."
        ) from None


def _settings(site: Path, title: str | None, url: str | None) -> Settings:
    """Those that are not given stay as they were."""
    stored = (
        _read(Settings, site / _SETTINGS) if (site / _SETTINGS).exists() else Settings(format_version=FORMAT_VERSION)
    )
    try:
        return Settings(format_version=FORMAT_VERSION, title=title or stored.title, url=url or stored.url)
    except pydantic.ValidationError:
        raise InputError(f"--url {url!r} is not an address such as https://example.org/reports/.") from None


def _entries(site: Path) -> list[Entry]:
    return [_read(Entry, folder / _ENTRY) for folder in sorted(site.glob(f"{REPORTS}/[!.]*/"))]


def _replications(site: Path) -> list[Replication]:
    paths = sorted(site.glob(f"{REPLICATIONS}/[!.]*/**/{replicate.REPLICATION}"))
    found = (Replication(path.parent.relative_to(site).as_posix(), replicate.read(path)) for path in paths)
    return list({reading.digest(one.document): one for one in found}.values())  # One may also be inside its study's.
