"""The user's cache of what would be slow to work out at each start: compiled programs, and resolved tokenizers.

An entry may hold machine code, so the folder is used only if nobody else can write to it. Whatever else is wrong with
the cache, the work is only done again.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path

from harness.common.quantities import MIB

FOLDER_VARIABLE = "HARNESS_STARTUP_CACHE"
MOST_BYTES = 256 * MIB
_DIGEST_BYTES = 32
_PARTIAL = "harness-partial-"
_OUR_FILE = re.compile(rf"[0-9a-f]{{64}}\.entry|{_PARTIAL}\w+")  # The user may have named a folder with others.


def key(*parts: object) -> str:
    """Returns the name of the entry that depends on some values, whose `repr` must be the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def folder() -> Path | None:
    """Returns the cache's folder, which is made if need be, or None if there is none that is safe to use.

    A relative path does not count, since the working directory may be a download.
    """
    home = os.environ.get("XDG_CACHE_HOME", "")
    usual = Path(home if Path(home).is_absolute() else os.path.expanduser("~/.cache"), "harness", "startup")
    path = Path(os.path.expanduser(os.environ.get(FOLDER_VARIABLE, usual)))
    with contextlib.suppress(OSError):
        if path.is_absolute():
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            return path if _is_private(path.stat()) else None
    return None


def read(key: str) -> bytes | None:
    """Returns an entry, or None if it is missing or damaged."""
    if (path := _path(key)) is None:
        return None
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):  # Whoever can write to a parent can swap the folder.
                return None
            digest, data = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data if digest == _digest(key, data) else None


def write(key: str, data: bytes) -> None:
    """Stores an entry if it can, and drops the least recently used ones to stay within `MOST_BYTES`."""
    if (path := _path(key)) is None or (size := _DIGEST_BYTES + len(data)) > MOST_BYTES:
        return
    with contextlib.suppress(OSError):
        _shrink(path.parent, MOST_BYTES - size)
        descriptor, name = tempfile.mkstemp(prefix=_PARTIAL, dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([_digest(key, data), data])
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)


def _path(key: str) -> Path | None:
    return (root := folder()) and root / f"{key}.entry"


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(key: str, data: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(data)
    return digest.digest()


def _shrink(root: Path, most_bytes: int) -> None:
    statuses = {}
    for path in root.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process may be doing the same.
            if _OUR_FILE.fullmatch(path.name):
                statuses[path] = path.stat()
    total = 0
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
        if (total := total + statuses[path].st_size) > most_bytes:
            path.unlink(missing_ok=True)
