"""Intervals and correlations. The unit is a window or a task's item, because the tokens within one are correlated."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import special


def interval(values: Sequence[float]) -> tuple[float, float]:
    """Student's 95% interval for the mean of two or more values."""
    half = special.stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values))
    return float(np.mean(values) - half), float(np.mean(values) + half)


def paired_ratio(ours: np.ndarray, theirs: np.ndarray) -> tuple[float | None, list[float] | None]:
    """The ratio of two positive means, and a 95% interval from the delta method for its logarithm."""
    if min(ours.mean(), theirs.mean()) <= 0:
        return None, None
    ratio, residuals = float(ours.mean() / theirs.mean()), ours / ours.mean() - theirs / theirs.mean()
    return ratio, (ratio * np.exp(interval(residuals.tolist()))).tolist() if len(ours) > 1 else None


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One that is close to normally distributed."""

    value: float
    standard_error: float

    @property
    def interval(self) -> tuple[float, float]:
        """Two-sided, 95%."""
        half = float(special.ndtri(0.975)) * self.standard_error
        return self.value - half, self.value + half

    @property
    def lower_bound(self) -> float:
        """One-sided, 95%."""
        return self.value - float(special.ndtri(0.95)) * self.standard_error

    @property
    def detectable(self) -> float:
        """The least true value whose interval leaves out zero four times in five."""
        return float(special.ndtri(0.975) + special.ndtri(0.8)) * self.standard_error


def mean_of_tasks(tasks: Sequence[np.ndarray]) -> Estimate:
    """The mean of the tasks' means, given each one's items."""
    variance = sum(np.var(values, ddof=1) / len(values) for values in tasks)
    return Estimate(float(np.mean([values.mean() for values in tasks])), float(np.sqrt(variance)) / len(tasks))


def cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Counts of items [first is right, second is right], for two models on one task."""
    return np.bincount(2 * first.astype(int) + second, minlength=4).reshape(2, 2)


def _contrast(tables: Sequence[np.ndarray], weight: float) -> Estimate:
    """The first model's mean accuracy, less `weight` times the second's.

    The variance has half an item added to each cell, or a small sample with no flips would claim certainty.
    """
    scores, variance = np.array([[0, -weight], [1, 1 - weight]]), 0.0
    for table in tables:
        total = table.sum() + 2
        shares = (table + 0.5) / total
        variance += (shares * (scores - (shares * scores).sum()) ** 2).sum() / total
    value = np.mean([(table * scores).sum() / table.sum() for table in tables])
    return Estimate(float(value), float(np.sqrt(variance)) / len(tables))


def paired_difference(tables: Sequence[np.ndarray]) -> Estimate:
    """Of the two models' mean accuracies, given each task's `cross`."""
    return _contrast(tables, 1.0)


def paired_change(tables: Sequence[np.ndarray]) -> Estimate | None:
    """That difference as a share of the second's accuracy, by the delta method; None if that accuracy is zero."""
    if not (base := float(np.mean([table[:, 1].sum() / table.sum() for table in tables]))):
        return None
    change = paired_difference(tables).value / base
    return Estimate(change, _contrast(tables, 1 + change).standard_error / base)


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value for flips that go each way equally often."""
    return min(2 * float(special.bdtr(min(gained, lost), gained + lost, 0.5)), 1.0)


def rank_correlation(first: Sequence[float], second: Sequence[float]) -> float:
    """Spearman's, with ties at their mean rank. Importing scipy.stats for it would slow every start."""
    ranks = [np.searchsorted(np.sort(v), v) + np.searchsorted(np.sort(v), v, "right") for v in (first, second)]
    return float(np.asarray(np.corrcoef(np.array(ranks, np.float64)))[0, 1])
