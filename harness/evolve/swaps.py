"""The space of swaps, which refine the solver's bit allocation by measurement.

The profile assumes that layers' errors add, and they do not quite. A swap doubles or halves the predicted losses of a
group of matrices, and solves again within the same budget.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from harness.compress.allocation import building
from harness.compress.allocation.bit_allocation import BitAllocation, allocate_bits
from harness.compress.calibration.context import CalibrationContext
from harness.compress.compressed import Compressed
from harness.compress.recipe import Recipe
from harness.compress.sensitivity.proxy import Proxy
from harness.evolve import acceptance, hill_climbing
from harness.evolve.candidate import Candidate, ProposalSlot, SearchContext
from harness.evolve.graph.knowledge import Knowledge
from harness.evolve.hill_climbing import Score, ScoredSpace, score_of
from harness.evolve.search import Search
from harness.evolve.space import SearchSettings
from harness.models.architecture import Architecture
from harness.models.weights import Computes
from harness.plan.memory import Limits
from harness.spec.schema import ProposerName
from harness.workspace import store

Moves = tuple[str, ...]  # The names of the moves that are made together. The solver's own answer has none.

_VERSION = 1
_EMPHASIS = 2.0


@dataclasses.dataclass(frozen=True)
class Swap:
    """Bits moved between groups of matrices within the same budget, and what that did to the draft."""

    name: str
    matrices: int  # How many got another option.
    kl_change: float  # Measured on the search text, as a share of the solver's own answer's KL.
    standard_error: float
    kept: bool = False


def _moves(arch: Architecture) -> Iterator[tuple[str, np.ndarray]]:
    """Yields emphases [layers, matrices] on groups of matrices. One matrix's effect would be lost in the noise."""

    def computing(*outputs: Computes) -> tuple[str, np.ndarray]:
        members = arch.columns_where(lambda matrix: matrix.computes in outputs)
        return " and ".join(np.array(list(arch.matrices))[members]), members

    depth = (np.arange(arch.layers)[:, None] + 0.5) / arch.layers
    groups = [
        ("attention", arch.columns_where(lambda matrix: matrix.is_attention)),
        ("the first half", depth < 0.5),
        computing(Computes.MLP_OUTPUT),
        ("the middle half", np.abs(depth - 0.5) < 0.25),
        computing(Computes.QUERIES, Computes.KEYS),
        ("the last quarter", depth > 0.75),
        computing(Computes.GATE),
        computing(Computes.VALUES),
    ]
    for name, members in groups:
        members = np.broadcast_to(members, arch.present.shape)
        yield f"to {name}", np.where(members, _EMPHASIS, 1)
        yield f"from {name}", np.where(members, 1 / _EMPHASIS, 1)


class _SwapSpace(ScoredSpace[Moves]):
    """Tries the first few moves that change the allocation, and then those that gained all together."""

    candidate_type = Candidate[Moves, Score]

    def __init__(self, job: CalibrationContext, proxy: Proxy, recipe: Recipe, limits: Limits, count: int) -> None:
        self._job = job
        self._proxy = proxy
        self._factors = dict(_moves(job.arch))
        self._base = allocate_bits(proxy, recipe, limits)
        self._recipe = recipe
        self._limits = building.at_own_size(self._base, limits)
        self._allocations: dict[Moves, BitAllocation] = {(): self._base}
        self.singles = list(itertools.islice(filter(self.changed, ((name,) for name in self._factors)), count))
        self._first_round = [self._allocation(moves) for moves in [(), *self.singles]]
        models = [Compressed(job, proxy.profile, allocation).key for allocation in self._first_round]
        arch = job.arch
        bits = arch.bits_per_weight(self._base.stored_bytes)
        self.settings = SearchSettings(
            space="swaps",
            name=store.key("swaps", _VERSION, models, self.singles, self._limits, job.search).partition("/")[2][:10],
            context=SearchContext(family=arch.family, parameters=arch.parameters, bits=bits, device="any device"),
            knowledge=Knowledge(),
            batch=len(self.singles),
            inherit=False,
        )

    def emphasis(self, moves: Moves) -> np.ndarray | float:
        """Returns the factors on the predicted losses. The total stays a KL, comparable with the embedding's loss."""
        if not moves:
            return 1.0
        factors = np.prod([self._factors[name] for name in moves], axis=0)
        return factors / np.average(factors, weights=self._base.losses + 1e-30)

    def _allocation(self, moves: Moves) -> BitAllocation:
        if moves not in self._allocations:
            self._allocations[moves] = allocate_bits(self._proxy, self._recipe, self._limits, self.emphasis(moves))
        return self._allocations[moves]

    def changed(self, moves: Moves) -> int:
        """Returns the number of matrices to which some moves give another option."""
        moved = self._allocation(moves)
        return int(((moved.bits != self._base.bits) | (moved.variants != self._base.variants)).sum())

    def start(self) -> Moves:
        return ()

    def _gainers(self) -> list[Candidate[Moves, Score]]:
        start, *singles = self.candidates
        return [single for single in singles if single.metrics and single.metrics.beats(score_of(start))]

    def plan(self, active: Sequence[ProposerName], rng: np.random.Generator) -> list[ProposalSlot]:
        first = len(self.candidates)
        count = len(self.singles) if first == 1 else int(len(self._gainers()) > 1)
        return [ProposalSlot(number=first + i, proposer="list", parent=0) for i in range(count)]

    def propose(
        self, slot: ProposalSlot, siblings: Sequence[Candidate[Moves, Score]], rng: np.random.Generator
    ) -> Candidate[Moves, Score]:
        gainers = self._gainers()
        moves = tuple(name for gainer in gainers for name in gainer.proposed) or self.singles[slot.number - 1]
        changes = [f"move bits {name}" for name in moves]
        return slot.candidate(recipe=moves, changes=changes, parents=(0, *(gainer.number for gainer in gainers)))

    def evaluate(self, candidates: Sequence[Candidate[Moves, Score]]) -> None:
        building.drafts(self._job, self._proxy, self._first_round)  # The start's sweep serves them all.
        super().evaluate(candidates)

    def measure(self, recipe: Moves) -> Score:
        (draft,) = building.drafts(self._job, self._proxy, [self._allocation(recipe)])
        kl = draft.search_kl(f"Scoring a swap {' and '.join(recipe)}" if recipe else "Scoring the solver's answer")
        return Score(cost=kl.mean(), samples=kl.tolist())


def swap(
    job: CalibrationContext, proxy: Proxy, recipe: Recipe, limits: Limits, count: int
) -> tuple[np.ndarray | float, list[Swap]]:
    """Tries up to `count` swaps. Returns the emphasis that measured best, and what each swap did."""
    if not (count and recipe.allocation == "profile" and len(job.search) > 1):
        return 1.0, []
    if not (space := _SwapSpace(job, proxy, recipe, limits, count)).singles:
        return 1.0, []
    search = Search(space, job.workspace)
    search.run(len(space.singles) + 1)
    base = score_of(search.candidates[0])
    best = hill_climbing.best(search.candidates)
    return space.emphasis(best.proposed), [
        Swap(
            name=" and ".join(candidate.proposed),
            matrices=space.changed(candidate.proposed),
            kl_change=(score.cost - base.cost) / max(base.cost, 1e-12),
            standard_error=acceptance.standard_error(base.samples, score.samples),
            kept=candidate is best,
        )
        for candidate in search.candidates[1:]
        if (score := candidate.metrics)
    ]
