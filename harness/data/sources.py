"""Finds the files of a named text: a file, a folder, a pinned text or a data set on the hub."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from harness.data import VERSION, data_sets, files, pinned
from harness.errors import InputError
from harness.models.source import check_file
from harness.quantities import GIB, format_size
from harness.spec import HUB_TEXT, SELF
from harness.workspace import files as stored
from harness.workspace import store

LARGEST = 8 * GIB
MOST_FILES = 100_000


@dataclasses.dataclass(frozen=True)
class Source:
    name: str  # For reports: without the user's folders, and with a data set's commit.
    where: str  # For messages.
    files: dict[str, Path]  # By their names within the source, in the order in which they are read.
    skipped: int = 0  # A folder's notices, and its files of other kinds.

    def digest(self, workspace: store.Workspace) -> str:
        """The SHA-256 of the file; for several, that of their `sha256sum` listing."""
        digests = {name: workspace.file_digest(path) for name, path in self.files.items()}
        return stored.listing_digest(digests) if len(digests) > 1 else next(iter(digests.values()))


def public_name(name: str) -> str:
    """Returns a text's name without the user's folders. A local file never gets the name of a public text."""
    if name.startswith(HUB_TEXT) or name in pinned.TEXTS:
        return name
    base = Path(os.path.abspath(name)).name  # noqa: PTH100 (links stay)
    return f"{base} (local)" if base in (*pinned.TEXTS, SELF) else base


def locate(name: str, role: str, version: int = VERSION) -> Source:
    """Downloads what it must, and refuses what can be found wrong unread. `role` picks a data set's split."""
    if name in pinned.TEXTS:
        return Source(name, name, {name: pinned.fetch(name)})
    if name.startswith(HUB_TEXT):
        address, found = data_sets.fetch(name, role, LARGEST)
        return Source(address, name, found)
    if (path := Path(name)).is_dir():
        source = _folder(path, role)
    elif path.is_file():
        files.check(path)
        source = Source(public_name(name), name, {path.name: path})
    else:
        raise InputError(
            f"There is no file or folder at {path}. Correct c.data.{role}; it may also be a data set on the hub, "
            "or 'self' for generated text."
        )
    for file in source.files.values():
        check_file(file)
    if (size := sum(path.stat().st_size for path in source.files.values())) > LARGEST:
        raise InputError(
            f"{name} has {format_size(size)}, and the limit is {format_size(LARGEST)}. Give a part; 2 MiB is plenty."
        )
    return source


def _folder(folder: Path, role: str) -> Source:
    found = list(itertools.islice(_walk(folder), MOST_FILES + 1))
    if len(found) > MOST_FILES:
        raise InputError(f"{folder} has more than {MOST_FILES:,} files, which is the limit. Name a part of it.")
    named = {path.relative_to(folder).as_posix(): path for path in found}
    if not (texts := data_sets.text_files(named)):
        raise InputError(f"{folder} has no .txt, .md, .jsonl, .csv or .parquet file. Name another folder, or a file.")
    skipped = len(found) - len(texts)
    if all(map(data_sets.split_of, texts)):  # It is a data set, saved.
        texts = data_sets.for_role(texts, role)[1]
    return Source(public_name(str(folder.absolute())), str(folder), {name: named[name] for name in texts}, skipped)


def _walk(folder: Path) -> Iterator[Path]:
    """Hidden files are left out, and so are the folders that harness writes, which change as it runs."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed ({error.strerror}). Change its permissions.")

    seen = set[Path]()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        if real in seen or store.is_workspace(real) or any(name.startswith(".harness-") for name in names):
            folders[:] = names[:] = []
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX", "__pycache__")))
        yield from (Path(parent, name) for name in names if not name.startswith((".", "~$")))
