"""Intervals and correlations. A window is the unit, because the tokens within one are correlated."""

from collections.abc import Sequence

import numpy as np
from scipy import special


def interval(values: Sequence[float]) -> tuple[float, float]:
    """Student's 95% interval for the mean of two or more values."""
    half = special.stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values))
    return float(np.mean(values) - half), float(np.mean(values) + half)


def rank_correlation(first: Sequence[float], second: Sequence[float]) -> float:
    """Spearman's, with ties at their mean rank. Importing scipy.stats for it would slow every start."""
    ranks = [np.searchsorted(np.sort(v), v) + np.searchsorted(np.sort(v), v, "right") for v in (first, second)]
    return float(np.asarray(np.corrcoef(np.array(ranks, np.float64)))[0, 1])
