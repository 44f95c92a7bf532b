"""Chooses one option for each unit, for the least total loss within a budget.

Both solvers take [units, options] tables whose costs rise along the options, and a budget that the
first options fit. They return the choices, and how far above the best possible their loss can be.
"""

import numpy as np


def uniform(losses: np.ndarray, costs: np.ndarray, budget: int) -> tuple[np.ndarray, float]:
    """The dearest option that all units can have."""
    choice = np.full(len(costs), np.flatnonzero(costs.sum(0) <= budget)[-1])
    return choice, _gap(losses, choice, _relax(losses, costs, budget)[1])


def knapsack(losses: np.ndarray, costs: np.ndarray, budget: int) -> tuple[np.ndarray, float]:
    """Lagrangian relaxation; then the bytes left over go where they gain most."""
    choice, bound = _relax(losses, costs, budget)
    while True:
        extra = costs - _chosen(costs, choice)[:, None]
        gains = _chosen(losses, choice)[:, None] - losses
        rates = np.where(
            (extra > 0) & (extra <= budget - _chosen(costs, choice).sum()), gains / np.maximum(extra, 1), 0
        )
        if rates.max() <= 0:
            return choice, _gap(losses, choice, bound)
        unit, option = np.unravel_index(rates.argmax(), rates.shape)
        choice[unit] = option


def _chosen(table: np.ndarray, choice: np.ndarray) -> np.ndarray:
    return table[np.arange(len(table)), choice]


def _gap(losses: np.ndarray, choice: np.ndarray, bound: float) -> float:
    return max(float(_chosen(losses, choice).sum()) / bound - 1, 0.0) if bound > 0 else 0.0


def _relax(losses: np.ndarray, costs: np.ndarray, budget: int) -> tuple[np.ndarray, float]:
    """The choices at the lowest price per byte that fits, and the lower bound on the loss that it proves."""
    extra, spare = costs - costs[:, :1], budget - int(costs[:, 0].sum())
    low, high = -300.0, float(np.log(losses.max() + 1))  # Log prices. At `high`, no byte is worth buying.
    for _ in range(64):
        middle = (low + high) / 2
        fits = _chosen(extra, (losses + np.exp(middle) * extra).argmin(1)).sum() <= spare
        low, high = (low, middle) if fits else (middle, high)
    priced = losses + np.exp(high) * extra
    return priced.argmin(1), float(priced.min(1).sum() - np.exp(high) * spare)
