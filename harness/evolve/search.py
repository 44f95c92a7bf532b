"""The evolutionary loop. Its whole state follows from the candidates in the graph, so it resumes from them."""

import collections
import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from harness import progress
from harness.compress import design as designs
from harness.compress.proxy import Proxy
from harness.compress.recipe import CLASSES, Recipe
from harness.evolve import edits, llm, proposers, selection
from harness.evolve.candidate import Candidate, Member, Metrics, Proposal, ProposalError, UnreachableError
from harness.evolve.diagnosis import Doctor
from harness.evolve.graph import Effect, Graph
from harness.evolve.llm_proposer import LlmProposer
from harness.models import source
from harness.models.architecture import MATRICES
from harness.plan.memory import Limits
from harness.spec import ProposerName, Spec
from harness.workspace import store

_VERSION = 2
# Turns in each round, and the failures in a row after which a proposer is left out. An LLM's are slow.
_TURNS: Mapping[ProposerName, int] = {"graph": 4, "llm": 1, "random": 1}
_PATIENCE: Mapping[ProposerName, int] = {"graph": 50, "llm": 5, "random": 200}


class Search:
    """A longer search continues a shorter one: the number of evaluations is not part of its identity."""

    def __init__(self, spec: Spec, workspace: store.Workspace, proxy: Proxy, start: Recipe, limits: Limits) -> None:
        self._spec, self._proxy, self._start, self._limits = spec, proxy, start, limits
        model = source.canonical(spec.llm.model) if "llm" in spec.proposers else None
        settings = (spec.ranking, spec.proposers, spec.search.population, model)
        self._name = store.key("search", _VERSION, proxy.profile.key, start, limits, *settings).partition("/")[2]
        self._graph = Graph(workspace.database)
        self.candidates: list[Candidate] = []
        self.members: list[Member] = []
        self.reused = 0
        self.inherited = 0
        self._population: list[Member] = []
        self._failures_in_a_row: collections.Counter[str] = collections.Counter()

    @property
    def evaluations(self) -> int:
        return len(self.members) - 1  # The start is given, not found.

    def run(self, evaluations: int) -> None:
        arch, doctor = self._proxy.profile.arch, Doctor(self._proxy.profile)
        context = {
            "family": arch.family,
            "parameters": arch.parameters,
            "bits": arch.bits_per_weight(self._limits.block_bytes),
        }
        stored = self._graph.begin(self._name, context)
        self.inherited = self._graph.inherited(self._name)
        available: dict[str, proposers.Proposer] = {
            "graph": proposers.GraphWalk(self._graph, self._name, doctor),
            "llm": LlmProposer(llm.connect(self._spec.llm), self._graph, doctor),
            "random": proposers.blind,
        }
        if not stored:
            stored = [Candidate(number=0, proposer="start", recipe=self._start, metrics=self._metrics(self._start))]
            self._graph.record(self._name, stored[0])
        for candidate in stored:
            if self.evaluations < evaluations:
                self._admit(candidate)
        self.reused = self.evaluations
        asked = [candidate for candidate in self.candidates if candidate.proposer == "llm"]
        if self.evaluations < evaluations and asked and asked[-1].unreachable:
            del self._failures_in_a_row["llm"]  # The user may have mended that since.
        for target in progress.track(range(self.evaluations + 1, evaluations + 1), "Searching"):
            while self.evaluations < target and (name := self._whose_turn()):
                self._admit(self._try(name, available[name]))

    def _admit(self, candidate: Candidate) -> None:
        self.candidates.append(candidate)
        self._failures_in_a_row[candidate.proposer] += 1
        if candidate.recipe and candidate.metrics:
            self._failures_in_a_row[candidate.proposer] = 0
            self.members.append(Member(candidate.number, candidate.recipe, candidate.metrics))
            contenders = [*self._population, self.members[-1]]
            self._population = selection.survivors(contenders, self._spec.ranking, self._spec.search.population)

    def _retired(self, name: ProposerName) -> bool:
        return self._failures_in_a_row[name] >= _PATIENCE[name]

    def _whose_turn(self) -> ProposerName | None:
        turns = collections.Counter(candidate.proposer for candidate in self.candidates)
        active = [name for name in self._spec.proposers if not self._retired(name)]
        return min(active, key=lambda name: turns[name] / _TURNS[name], default=None)

    def _try(self, name: str, proposer: proposers.Proposer) -> Candidate:
        number, turn = len(self.candidates), sum(candidate.proposer == name for candidate in self.candidates)
        rng = np.random.default_rng(
            [self._spec.seed, turn, *name.encode()]
        )  # One's failures leave another's draws alone.
        parent, seen = selection.parent(self._population, rng), {c.recipe for c in self.candidates if c.recipe}
        candidate, effects = Candidate(number=number, proposer=name, parents=(parent.number,)), {}
        try:
            proposal = proposer(parent, self._population, seen, rng)
            changes = edits.between(parent.recipe, proposal.recipe)
            described = tuple(edits.describe(*change) for change in changes.items())
            candidate = candidate.model_copy(update=vars(proposal) | {"changes": described})
            candidate.metrics = self._review(proposal, seen)
            gain = math.log(parent.metrics.predicted_kl / candidate.metrics.predicted_kl)
            for edit, classes in changes.items():
                effects[edit] = Effect(self._name, classes, gain / max(parent.share(classes), 0.01), 1 / len(changes))
        except ProposalError as error:
            candidate.failure, candidate.transcript = str(error), candidate.transcript or error.transcript
            candidate.unreachable = isinstance(error, UnreachableError)
        self._graph.record(self._name, candidate, effects)
        return candidate

    def _review(self, proposal: Proposal, seen: set[Recipe]) -> Metrics:
        """The free checks come first, so that a candidate that fails them costs nothing."""
        if proposal.recipe in seen:
            raise ProposalError("it repeats an earlier recipe")
        if not designs.fits(self._proxy.profile.arch, proposal.recipe, self._limits):
            raise ProposalError("it does not fit the budget even at 2 bits")
        if not np.isfinite(self._proxy.losses(proposal.recipe)).all():
            raise ProposalError("its error is not finite")
        return self._metrics(proposal.recipe)

    def _metrics(self, recipe: Recipe) -> Metrics:
        """Alternatives would multiply the cost and hide a change of codebook, so only a floor on speed gets them."""
        if self._limits.step_bytes is None:
            recipe = recipe.model_copy(update={"alternatives": ()})
        design = designs.design(self._proxy, recipe, self._limits)
        columns = {tensors: [MATRICES.index(matrix) for matrix in matrices] for tensors, matrices in CLASSES.items()}
        return Metrics(
            predicted_kl=design.predicted_kl,
            class_kl={tensors: design.losses[:, its].sum() for tensors, its in columns.items()},
            class_bits={tensors: design.bits[:, its].mean() for tensors, its in columns.items()},
            stored_bytes=design.stored_bytes,
            bytes_per_token=design.bytes_per_token,
            step_bytes=design.step_bytes,
            size=design.total_bytes + self._bytes_between(design.predicted_kl, self._limits.kl),
            allocation_gap=design.gap,
        )

    def _bytes_between(self, kl: float, wanted: float | None) -> float:
        """Under a floor on quality, KL is worth bytes: one more bit for each weight divides it by four."""
        if self._limits.kl is None or wanted is None:
            return 0
        return math.log(max(kl, 1e-30) / wanted, 4) * self._proxy.profile.arch.block_weights / 8

    def finalists(self) -> list[Member]:
        """The best by the proxy, and the start, which they must beat in a real measurement."""
        best = selection.ranked(self.members, self._spec.ranking)[: self._spec.search.finalists]
        return best if self.members[0] in best else [*best, self.members[0]]

    def decide(self, measured_kl: Mapping[int, float]) -> int:
        """Records the finalists' KL on the search text, and returns the winner's number."""
        for number, kl in measured_kl.items():
            self.candidates[number].search_kl = kl
            self._graph.record(self._name, self.candidates[number])
        measured = []
        for member in self.finalists():
            kl, metrics = measured_kl[member.number], member.metrics
            size = (metrics.size or 0) + self._bytes_between(kl, metrics.predicted_kl)
            measured.append(
                dataclasses.replace(member, metrics=metrics.model_copy(update={"predicted_kl": kl, "size": size}))
            )
        return selection.ranked(measured, self._spec.ranking)[0].number

    def front(self) -> list[int]:
        counts = selection.dominators(self.members, self._spec.ranking)
        return [member.number for member, count in zip(self.members, counts, strict=True) if not count]

    def notes(self, evaluations: int) -> list[str]:
        notes = []
        for name in self._spec.proposers:
            own = [candidate for candidate in self.candidates if candidate.proposer == name]
            failures = collections.Counter(candidate.failure for candidate in own if candidate.failure)
            if own and (self._retired(name) or failures.total() == len(own)):
                outcome = "was left out" if self._retired(name) else "gave nothing usable"
                notes.append(
                    f"The {name} proposer {outcome}: {failures.total()} of its {len(own)} proposals failed, "
                    f"most often because {failures.most_common(1)[0][0].rstrip('.')}."
                )
        if self.evaluations < evaluations:
            notes.append(
                f"The search ended after {self.evaluations} of {evaluations} evaluations: no proposer was left."
            )
        return notes
