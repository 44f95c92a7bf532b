import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from harness.compress import allocate


@given(st.integers(0, 1000), st.floats(0, 1.1))
def test_the_knapsack_fits_and_is_within_its_gap_of_brute_force(seed, fullness):
    rng, units = np.random.default_rng(seed), np.arange(5)
    costs = rng.integers(1, 50, (5, 1)) * np.arange(2, 6)
    losses = rng.lognormal(0, 2, (5, 1)) * 4.0 ** -np.arange(4) * rng.uniform(0.7, 1.3, (5, 4))
    budget = int(costs[:, 0].sum() + fullness * (costs[:, -1] - costs[:, 0]).sum())
    feasible = [c for c in itertools.product(range(4), repeat=5) if costs[units, c].sum() <= budget]
    best = min(losses[units, choice].sum() for choice in feasible)

    choice, gap = allocate.knapsack(losses, costs, budget)
    assert tuple(choice) in feasible
    assert losses[units, choice].sum() <= best * (1 + gap) * (1 + 1e-9)
    assert not any(other != tuple(choice) and (np.array(other) >= choice).all() for other in feasible)

    same, _ = allocate.uniform(losses, costs, budget)
    assert tuple(same) == max(c for c in feasible if len(set(c)) == 1)


def test_the_gap_is_small_with_many_units():
    rng = np.random.default_rng(0)
    costs, losses = rng.integers(1, 9, (200, 1)) * np.arange(2, 9), rng.lognormal(0, 1, (200, 1)) * 4.0 ** -np.arange(7)
    assert allocate.knapsack(losses, costs, int(costs[:, 1].sum() * 1.1))[1] < 0.005
