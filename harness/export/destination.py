"""Where an export goes. It appears whole or not at all, and never takes the place of anything."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.errors import InputError
from harness.plan import disk
from harness.workspace import files

_STAGING = ".export"  # Inside the destination, because that may be a mount or the working directory.


@contextlib.contextmanager
def folder(destination: Path, nbytes: int, last: str) -> Iterator[Path]:
    """Yields a folder whose files move into a new or empty one at the end. Nothing loads before `last` is there."""
    if destination.exists() and (
        not destination.is_dir() or any(_STAGING not in path.name for path in destination.iterdir())
    ):
        raise InputError(f"{destination} already holds something. Name a new or empty folder.")
    with _staged(destination / _STAGING, nbytes, {}, last) as partial:
        yield partial


@contextlib.contextmanager
def renamed(parent: Path, names: Mapping[str, str], nbytes: int, last: str) -> Iterator[Path]:
    """Likewise for files that take other names, in a folder that may hold anything else."""
    for path in (parent / name for name in names.values()):
        if path.exists() or path.is_symlink():
            raise InputError(f"{path} already exists. Name a new file, or a new or empty folder.")
    with _staged(parent / f".{names[last]}{_STAGING}", nbytes, names, last) as partial:
        yield partial


@contextlib.contextmanager
def _staged(staging: Path, nbytes: int, names: Mapping[str, str], last: str) -> Iterator[Path]:
    disk.check({staging.parent: nbytes})
    with files.building(staging) as partial:
        yield partial
    for path in sorted(staging.iterdir(), key=lambda path: path.name == last):
        path.rename(staging.parent / names.get(path.name, path.name))
    staging.rmdir()
