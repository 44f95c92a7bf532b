"""Lays out a group's plot of KL against size, in percent of its width and height.

The page draws it as inline SVG with no fixed scale, so its text keeps its size on a phone, it takes the page's
colours, and the filters can reach its points.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from harness.publish.ranking import SIZES, Group, Listing

_KL_RANGE = (1e-6, 1e3)  # A log scale has no zero. Figures beyond these ranges are drawn at their ends.
_SIZE_RANGE = (0, 1e9)
_MARGIN = 0.08  # Of the points' extent, at each end of an axis.
_MOST_TICKS = 7
_LABEL_WIDTH = 7  # The room that a point's number needs on a phone.
_LABEL_HEIGHT = 5


class Point(NamedTuple):
    """A compressed model in the plot."""

    rank: int  # Its number in the group's table.
    listing: Listing
    x: float
    y: float
    interval: tuple[float, float] | None  # The heights of its ends.
    is_labelled: bool  # False where its number would cover another.


class Plot(NamedTuple):
    """All that is drawn. Heights count from the top."""

    points: list[Point]
    front: list[tuple[float, float, float, float]]  # The staircase's lines, each from an x and y to another.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def lay_out(group: Group, size: str) -> Plot | None:
    """Returns the plot by one of `SIZES`, or None if fewer than two models have that size and a KL."""
    shown = [
        (rank, listing, float(np.clip(amount, *_SIZE_RANGE)), kl)
        for rank, listing in enumerate(group.listings, 1)
        if (amount := SIZES[size](listing.row)) is not None and (kl := listing.row.kl) is not None
    ]
    if len(shown) < 2:
        return None
    left, right = _padded([amount for _, _, amount, _ in shown], least=0.02 * max(amount for _, _, amount, _ in shown))
    bottom, top = _padded([_log(kl) for *_, kl in shown], least=0.2)

    def x_of(amount: float) -> float:
        return round(100 * (amount - left) / (right - left), 2)

    def y_of(kl: float) -> float:
        return round(float(np.clip(100 * (top - _log(kl)) / (top - bottom), 0, 100)), 2)

    points = list[Point]()
    for rank, listing, amount, kl in sorted(shown, key=lambda model: size not in model[1].fronts):
        x, y = x_of(amount), y_of(kl)
        ends = listing.row.kl_interval
        is_crowded = any(
            other.is_labelled and abs(other.x - x) < _LABEL_WIDTH and abs(other.y - y) < _LABEL_HEIGHT
            for other in points
        )
        points.append(Point(rank, listing, x, y, (y_of(ends[0]), y_of(ends[1])) if ends else None, not is_crowded))
    sizes = MaxNLocator(_MOST_TICKS - 2, steps=[1, 2, 5, 10]).tick_values(left, right)
    return Plot(
        points[::-1],  # The front is drawn last, on top.
        _staircase(sorted((point.x, point.y) for point in points if size in point.listing.fronts)),
        _ticks([float(amount) for amount in sizes if max(left, 0) <= amount <= right], x_of),
        _ticks(_round_kls(bottom, top), y_of),
    )


def _log(kl: float) -> float:
    return math.log10(np.clip(kl, *_KL_RANGE))


def _padded(values: Sequence[float], least: float) -> tuple[float, float]:
    """Returns the ends of an axis that holds the values, with a margin of at least `least`."""
    margin = max(_MARGIN * (max(values) - min(values)), least, 1e-3)
    return min(values) - margin, max(values) + margin


def _round_kls(bottom: float, top: float) -> list[float]:
    """Returns round figures between two powers of ten, as densely as there is room for."""
    for multiples in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        figures = (multiple * 10.0**power for power in range(-6, 4) for multiple in multiples)
        inside = [kl for kl in figures if bottom <= math.log10(kl) <= top and kl <= _KL_RANGE[1]]
        if len(inside) <= _MOST_TICKS:
            break
    return inside


def _ticks(values: Sequence[float], place: Callable[[float], float]) -> list[tuple[float, str]]:
    return [(place(value), f"{value:,g}") for value in values]


def _staircase(front: Sequence[tuple[float, float]]) -> list[tuple[float, float, float, float]]:
    """Returns the lines that show the lowest KL to be had at each size, out to the plot's right edge."""
    lines = []
    for (x, y), (next_x, next_y) in itertools.pairwise([*front, (100, front[-1][1])]):
        lines += [(x, y, next_x, y), (next_x, y, next_x, next_y)]
    return lines[:-1]
