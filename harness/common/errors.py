"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
import errno
import importlib.util
import shlex
import sqlite3
from collections.abc import Iterable

_BAD_PATH = (errno.EACCES, errno.EEXIST, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EROFS)
_KEPT = "Finished work is kept"


class InputError(Exception):
    """Bad input or an impossible budget. The message names the cause and the fix; the exit status is 2."""


class FaultError(Exception):
    """This machine fails or computes wrong results, or a report does not replicate. The exit status is 1."""


def choices(wrong: str, known: Iterable[str]) -> str:
    """Returns the end of a message about an unknown name: the nearest known name, then all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Choose from: {', '.join(names)}."


def how_to_install(requirements: Iterable[str]) -> str:
    """Returns the sentence that tells a user how to get some packages."""
    return (
        f"To get the requirements that this Python lacks: pip install {shlex.join(requirements)} "
        "(docs/commands.md shows how to carry wheels to a machine with no network)."
    )


def _missing_package(module: str) -> InputError | None:
    """Explains a failed import. Returns None if the module's package is there, since that is a bug."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package):
        return None
    from harness.common import installation  # It is slow to import, and a command may start twice: see `huge_pages`.

    cause = f"This needs the Python package {package}, which is not installed."
    if missing := installation.missing_packages():
        return InputError(f"{cause} {how_to_install(missing)}")
    return InputError(f"{cause} Install it with pip.")


def explained(error: Exception) -> InputError | FaultError | None:
    """Returns an error as one that tells the user what to do, or None if it is a bug."""
    code = getattr(error, "errno", None)
    name = getattr(error, "sqlite_errorname", "")
    if isinstance(error, InputError | FaultError):
        return (InputError if isinstance(error, InputError) else FaultError)(str(error))
    if isinstance(error, ModuleNotFoundError) and error.name:
        return _missing_package(error.name)
    if code in (errno.ENOSPC, errno.EDQUOT) or name == "SQLITE_FULL":
        return FaultError(f"The disk is full ({error}). {_KEPT}: make room, then repeat the command.")
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return InputError(
            f"The workspace's database is damaged ({error}). Restore its workspace.sqlite, or move that away: the "
            "profile and the packed layers are then reused, but the searches are forgotten."
        )
    if code in _BAD_PATH or name.startswith("SQLITE_READONLY"):
        return InputError(f"{error}. Name another path, or change its permissions.")
    if isinstance(error, sqlite3.OperationalError):
        return FaultError(f"The workspace's database failed ({error}). {_KEPT}: check its disk, then try again.")
    if isinstance(error, OSError):
        return FaultError(f"{error}. {_KEPT}: mend this, then repeat the command.")
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error)):
        cause = str(error).partition("\n")[0] or "on the host"
        return FaultError(f"Memory ran out ({cause}). {_KEPT}: free some, or ask for fewer or shorter windows.")
    if isinstance(error, RuntimeError) and "has no such variant" in str(error):  # As the CPU kernels say it.
        return InputError(
            "The report names a kernel variant that cannot run. Run its spec again, or name its artifact."
        )
    return None
