"""Cuts tokens into windows, and picks evenly spaced ones."""

import numpy as np

from harness.errors import InputError

SHORTEST_WINDOW = 4
_FEWEST_PAIRS = 32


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


def is_repetitive(windows: np.ndarray) -> bool:
    """Whether the text has so few distinct pairs of tokens that its statistics would mislead."""
    pairs = np.unique(windows[:, :-1].astype(np.int64) << 32 | windows[:, 1:])
    return len(pairs) < min(_FEWEST_PAIRS, windows.size / 4)


def overlapping(windows: np.ndarray, held_out: np.ndarray, run: int = 32) -> np.ndarray:
    """Which windows share a run of tokens with held-out ones. Runs of under eight distinct tokens are only filler."""
    run = min(run, windows.shape[1], held_out.shape[1])

    def runs(window: np.ndarray) -> set[bytes]:
        return {part.tobytes() for part in np.lib.stride_tricks.sliding_window_view(window, run)}

    seen = {
        part
        for window in held_out
        for part in runs(window)
        if len(set(np.frombuffer(part, window.dtype))) >= min(8, run)
    }
    whole = {window.tobytes() for window in held_out}
    return np.array([window.tobytes() in whole or not seen.isdisjoint(runs(window)) for window in windows])
