"""Intervals. A window is the unit, because the tokens within one are correlated."""

from collections.abc import Sequence

import numpy as np
from scipy import special


def interval(values: Sequence[float]) -> tuple[float, float]:
    """Student's 95% interval for the mean of two or more values."""
    half = special.stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values))
    return float(np.mean(values) - half), float(np.mean(values) + half)
