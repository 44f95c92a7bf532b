"""Whether this machine's disks have room."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from harness.errors import InputError
from harness.quantities import format_size


def _existing(path: Path) -> Path:
    return next(p for p in (path, *path.resolve().parents) if p.exists())


def _same_disk(one: Path, other: Path) -> bool:
    """Neither need exist yet."""
    return _existing(one).stat().st_dev == _existing(other).stat().st_dev


def check(needs: Mapping[Path, int]) -> None:
    """Raises unless each folder's file system has room for what all the folders on it need."""
    for path in needs:
        needed = sum(size for other, size in needs.items() if _same_disk(path, other))
        if needed > (free := shutil.disk_usage(_existing(path)).free):
            raise InputError(
                f"About {format_size(needed)} is needed on the disk of {path}, which has {format_size(free)} free. "
                "Free some, as `harness clean` does, or name a folder on a larger disk; HF_HOME moves the hub's cache."
            )
