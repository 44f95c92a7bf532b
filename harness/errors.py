"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad input or an impossible budget. The message names the cause and the fix; the exit status is 2."""


class FaultError(Exception):
    """This machine computes wrong results, or a report does not replicate. The exit status is 1."""


def choices(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known name, then all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Choose from: {', '.join(names)}."
