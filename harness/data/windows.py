"""Cuts tokens into windows, and picks evenly spaced ones."""

from collections.abc import Iterator

import numpy as np

from harness.errors import InputError

SHORTEST_WINDOW = 4
_FEWEST_PAIRS = 32
_BATCH_TOKENS = 2**16
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def cut(tokens: np.ndarray, window: int, name: str) -> np.ndarray:
    """All whole windows, [count, length]. A text too short for two is halved instead."""
    length = min(window, len(tokens) // 2)
    if length < SHORTEST_WINDOW:
        raise InputError(
            f"{name} has only {len(tokens)} tokens. Give at least {2 * SHORTEST_WINDOW}, and better thousands."
        )
    return tokens[: len(tokens) // length * length].reshape(-1, length)


def spaced(total: int, count: int) -> np.ndarray:
    """The numbers `i * total // count`; all of them if there are too few."""
    count = min(count, total)
    return np.arange(count) * total // count


def split(windows: np.ndarray, calibration: int, search: int) -> tuple[np.ndarray, np.ndarray]:
    """Disjoint calibration and search windows. When there are too few, both give way in proportion."""
    total = len(windows)
    if total < calibration + search:
        search = min(max(total * search // (calibration + search), 1), total - 1)
        calibration = total - search
    first = spaced(total, calibration)
    rest = np.setdiff1d(np.arange(total), first)
    return windows[first], windows[rest[spaced(len(rest), search)]]


def _batches(windows: np.ndarray) -> Iterator[np.ndarray]:
    count = max(_BATCH_TOKENS // windows.shape[1], 1)
    return (windows[start : start + count] for start in range(0, len(windows), count))


def _hashes(windows: np.ndarray, run: int) -> np.ndarray:
    """64 bits for each run of tokens, [count, length - run + 1]."""
    tokens, places = windows.astype(np.uint64), windows.shape[1] - run + 1
    hashes = np.zeros((len(windows), places), np.uint64)
    for offset in range(run):
        hashes += tokens[:, offset : offset + places]
        hashes *= _MULTIPLIER
    return hashes


def is_repetitive(windows: np.ndarray) -> bool:
    """Whether the text has so few distinct pairs of tokens that its statistics would mislead."""
    pairs = np.empty(0, np.uint64)
    for batch in _batches(windows):
        if len(pairs := np.union1d(pairs, _hashes(batch, 2))) >= min(_FEWEST_PAIRS, windows.size / 4):
            return False
    return True


def overlapping(windows: np.ndarray, held_out: np.ndarray, run: int = 32) -> np.ndarray:
    """Which windows share a run of tokens with held-out ones. Runs of under eight distinct tokens are only filler."""
    run = min(run, windows.shape[1], held_out.shape[1])

    def telling(batch: np.ndarray) -> np.ndarray:
        runs = np.sort(np.lib.stride_tricks.sliding_window_view(batch, run, axis=1))
        return _hashes(batch, run)[np.count_nonzero(np.diff(runs), axis=-1) + 1 >= min(8, run)]

    def meets(batch: np.ndarray) -> np.ndarray:
        hashes = _hashes(batch, run)
        return np.count_nonzero(seen.searchsorted(hashes, "right") - seen.searchsorted(hashes, "left"), axis=1) > 0

    seen = np.unique(np.concatenate([telling(batch) for batch in _batches(held_out)]))
    whole = {window.tobytes() for window in held_out}
    return np.concatenate([meets(batch) for batch in _batches(windows)]) | [w.tobytes() in whole for w in windows]
