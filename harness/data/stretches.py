"""Picks long windows: stretches of one text, or short windows joined."""

import itertools

import numpy as np

from harness.data import windows


def middles(tokens: np.ndarray, count: int, length: int) -> np.ndarray:
    """The middles of equal parts, so no header or trailer. A short text gives fewer windows, and then a shorter one."""
    length = min(length, len(tokens))
    count = min(count, len(tokens) // length)
    starts = (2 * np.arange(count) + 1) * len(tokens) // (2 * max(count, 1)) - length // 2
    return tokens[starts[:, None] + np.arange(length)]


def shared(candidates: np.ndarray, held_out: list[np.ndarray]) -> np.ndarray:
    """Which of the windows overlap any of some sets of windows."""
    found = np.zeros(len(candidates), bool)
    for part in held_out:
        if len(part) and len(candidates):
            found |= windows.overlapping(candidates, part)
    return found


def unseen(tokens: np.ndarray, count: int, length: int, shortest: int, held_out: list[np.ndarray]) -> np.ndarray | None:
    """Disjoint stretches that overlap nothing held out. The length is halved until there are enough, or it is None."""
    length = min(length, len(tokens) // count)
    while length >= shortest:
        pool = tokens[: len(tokens) // length * length].reshape(-1, length)
        wanted = (2 * np.arange(count) + 1) * len(pool) // (2 * count)
        order = np.r_[wanted, np.setdiff1d(np.arange(len(pool)), wanted)]
        parts = (pool[order[start : start + 4 * count]] for start in range(0, len(order), 4 * count))
        clean = itertools.chain.from_iterable(part[~shared(part, held_out)] for part in parts)
        if len(found := list(itertools.islice(clean, count))) == count:
            return np.stack(found)
        length //= 2
    return None


def joined(short: np.ndarray, count: int, length: int) -> np.ndarray:
    length = min(length, short.size // count)
    return short.ravel()[: count * length].reshape(count, length)
