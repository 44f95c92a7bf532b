"""Atomic writes, which a kill cannot leave half done, and the sizes and digests of files."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import filelock


@contextlib.contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `folder` only once the block has ended well.

    Whatever `folder` held is deleted, so this is not for one that the user may have written to.
    """
    old = displaced(folder)
    with partial_folder(folder) as partial:
        yield partial
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        partial.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


@contextlib.contextmanager
def partial_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty, hidden folder beside `folder`, and removes it at the end unless it has been renamed."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def displaced(folder: Path) -> Path:
    """Returns where a folder lies while it is replaced. It stays there if a kill comes between the two renames."""
    return folder.with_name(f".{folder.name}.old")


def remove(folder: Path) -> None:
    """Removes a folder so that no part of it is ever seen under its name."""
    old = displaced(folder)
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(old))


@contextlib.contextmanager
def locked(path: Path, if_held: Callable[[], None]) -> Iterator[None]:
    """Holds a file lock, and calls `if_held` before it waits for one. The system frees a dead process's lock."""
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        if_held()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, data: bytes) -> None:
    """Creates or replaces a file in one step. For a folder that the user also writes to, see `outputs.write`."""
    with _replacing(path) as partial:
        partial.write_bytes(data)


def unshare(path: Path) -> None:
    """Gives a hard-linked file its own copy of the data, so that an edit under one name leaves the others alone."""
    if path.lstat().st_nlink > 1:
        with _replacing(path) as partial:
            shutil.copy2(path, partial)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{path.name}.harness-partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_empty_parents(path: Path, root: Path) -> None:
    """Removes the folders between a deleted file and `root` that are now empty."""
    with contextlib.suppress(OSError):
        for parent in path.relative_to(root).parents[:-1]:
            (root / parent).rmdir()


def is_inside(name: str) -> bool:
    """Returns whether a relative path that was read from a file stays within its folder."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts and "\0" not in name


def can_link(source: Path, folder: Path) -> bool:
    """Returns whether `folder` can hold hard links to the files in `source`. Two mounts of one disk cannot."""
    with tempfile.NamedTemporaryFile(dir=source) as file, tempfile.TemporaryDirectory(dir=folder) as trial:
        try:
            os.link(file.name, Path(trial, "link"))
        except OSError:
            return False
    return True


def folder_size(folder: Path) -> int:
    """Returns the bytes of a folder's files. A run may be removing some of them meanwhile."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                size += os.stat(f"{parent}/{name}").st_size  # noqa: PTH116 (making a `Path` takes longer than this)
    return size


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def listing_digest(digests: Mapping[str, str]) -> str:
    """Returns the SHA-256 of a `sha256sum` listing of files, given their digests by name."""
    return hashlib.sha256(os.fsencode("".join(f"{digest}  {name}\n" for name, digest in digests.items()))).hexdigest()
