"""Which candidates live on. Only stored figures count, never a clock, so a search repeats exactly."""

from collections.abc import Sequence

import numpy as np

from harness.evolve.candidate import Member, Metrics
from harness.spec import Objective


def costs(metrics: Metrics, objectives: Sequence[Objective]) -> tuple[float, ...]:
    """Lower is better."""
    time = metrics.step_bytes or metrics.bytes_per_token
    known = {"kl": metrics.predicted_kl, "decode_speed": time, "size": metrics.size or metrics.stored_bytes}
    return tuple(known[objective] for objective in objectives)


def ranked(members: Sequence[Member], objectives: Sequence[Objective]) -> list[Member]:
    """By the first objective. KL breaks ties, then age."""
    return sorted(members, key=lambda m: (costs(m.metrics, objectives)[0], m.metrics.predicted_kl, m.number))


def dominators(members: Sequence[Member], objectives: Sequence[Objective]) -> np.ndarray:
    """For each member, how many others are better in one objective and worse in none. The Pareto front has 0."""
    table = np.array([costs(member.metrics, objectives) for member in members])
    return np.array([((table <= row).all(1) & (table < row).any(1)).sum() for row in table])


def survivors(members: Sequence[Member], objectives: Sequence[Objective], size: int) -> list[Member]:
    members = ranked(members, objectives)
    return [members[i] for i in np.argsort(dominators(members, objectives), kind="stable")[:size]]


def parent(population: Sequence[Member], rng: np.random.Generator) -> Member:
    """Each place in the population is a third as likely as the one before."""
    weights = 3.0 ** -np.arange(len(population))
    return population[rng.choice(len(population), p=weights / weights.sum())]
