"""Learns how often guesses are right and what checking them costs on this machine, and so how many are worth it.

Costs and gains are in plain decoding steps: a right guess saves one.
"""

import collections
import statistics
from collections.abc import Sequence

from harness.serve.speculation.guesses import Evidence, Guess

_PRIOR_WEIGHT = 6.0  # Guesses that a prior counts as.
_MEMORY = 0.97  # Of the guesses so far, at each new one with the same evidence.
_TIMINGS = 5  # Their median passes over a step that the system interrupted.
_ROW_COST = 0.25  # Of each further token in a check, until checks have been timed.
_LEAST_GAIN = 0.05
_DRAFT_PRIOR = 0.6


class HitRate:
    """The share of some recent guesses that were right, drawn towards a prior."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._hits = self._guesses = 0.0

    def add(self, is_right: bool) -> None:
        self._hits = _MEMORY * self._hits + is_right
        self._guesses = _MEMORY * self._guesses + 1

    @property
    def chance(self) -> float:
        return (self._hits + _PRIOR_WEIGHT * self._prior) / (self._guesses + _PRIOR_WEIGHT)


class Timings:
    """The median of something's last few times or costs."""

    def __init__(self) -> None:
        self._recent = collections.deque[float](maxlen=_TIMINGS)
        self.usual = 0.0

    def add(self, value: float) -> None:
        self._recent.append(value)
        self.usual = statistics.median_low(self._recent)

    @property
    def is_settled(self) -> bool:
        """Whether there are enough for one outlier, such as a compilation, not to count."""
        return len(self._recent) > _TIMINGS // 2


class Payoff:
    """What a speculator has learnt."""

    def __init__(self) -> None:
        self.step_seconds = Timings()
        self._rates: dict[Evidence, HitRate] = {}
        self.forget_costs()

    def forget_costs(self) -> None:
        """Forgets what is learnt only by speculating, so that it gets another chance."""
        self._check_costs: dict[int, Timings] = {}
        self._row_cost = Timings()
        self._draft_cost = Timings()
        self._draft_rate = HitRate(_DRAFT_PRIOR)

    def note_check(self, guesses: int, seconds: float) -> None:
        """Takes the time of a step that checked so many guesses."""
        if not guesses:
            self.step_seconds.add(seconds)
            return
        cost = max(seconds / self.step_seconds.usual - 1, 0)
        self._check_costs.setdefault(guesses, Timings()).add(cost)
        self._row_cost.add(cost / guesses)

    def note_draft(self, seconds: float) -> None:
        """Takes the time of one of the draft model's guesses."""
        self._draft_cost.add(seconds / self.step_seconds.usual)

    def note_outcome(self, guesses: Sequence[Guess], tokens: Sequence[int]) -> None:
        """Compares guesses with the tokens that came, up to the first wrong one. They need not have been checked."""
        for guess, token in zip(guesses, tokens, strict=False):
            self._rate(guess.evidence).add(guess.token == token)
            if guess.evidence.source == "draft":
                self._draft_rate.add(guess.token == token)
            if guess.token != token:
                break

    def _rate(self, evidence: Evidence) -> HitRate:
        return self._rates.setdefault(evidence, HitRate(evidence.prior))

    def check_cost(self, guesses: int) -> float:
        """Returns what checking so many guesses adds to a step. It is scaled from the nearest count that was timed."""
        timed = [count for count, costs in self._check_costs.items() if costs.is_settled]
        if not timed:
            return guesses * (self._row_cost.usual if self._row_cost.is_settled else _ROW_COST)
        nearest = min(timed, key=lambda count: (abs(count - guesses), -count))
        return self._check_costs[nearest].usual * guesses / nearest

    def best_count(self, guesses: Sequence[Guess]) -> tuple[int, float]:
        """Returns how many of the guesses to check, and the gain that is expected of that."""
        best = 0, _LEAST_GAIN
        all_right = 1.0
        saved = 0.0
        for count, guess in enumerate(guesses, 1):
            all_right *= self._rate(guess.evidence).chance
            saved += all_right
            if (gain := saved - self.check_cost(count)) > best[1]:
                best = count, gain
        return best if best[0] else (0, 0.0)

    def next_draft_gain(self, so_far: Sequence[Guess]) -> float:
        """Returns the gain that is expected of having the draft model make one more guess, and checking it."""
        all_right = self._draft_rate.chance
        for guess in so_far:
            all_right *= self._rate(guess.evidence).chance
        checking = self.check_cost(len(so_far) + 1) / (len(so_far) + 1)
        return all_right - checking - (self._draft_cost.usual if self._draft_cost.is_settled else 0)

    def draft_gain(self, most: int) -> float:
        """Returns the gain that is expected of a round with the draft model, before it has guessed anything."""
        cost = self._draft_rate.chance - self.next_draft_gain(())
        return sum(max(self._draft_rate.chance**count - cost, 0) for count in range(1, most + 1))
