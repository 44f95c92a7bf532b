"""Proposers that need no LLM: one walks the knowledge graph, and one is blind."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

import numpy as np

from harness.compress.operators import SEARCHED, Sparse, Trellis
from harness.compress.operators.base import Codebook, Operator, Rounding, Transform
from harness.compress.recipe import CLASSES, Recipe, Steps
from harness.evolve import edits
from harness.evolve.candidate import Member, Proposal, ProposalError
from harness.evolve.diagnosis import Doctor
from harness.evolve.edits import ALLOCATION, EVERY_CLASS, Edit
from harness.evolve.graph import Graph

_CROSSOVER_SHARE = 0.2
_UNTREATED = 8.0  # How much likelier a missing remedy is tried than an existing one is tuned.
_REMOVAL = 0.1
_GAIN_SCALE = 0.01  # An expected gain this large makes an edit e times as likely.
_MOST_EVIDENCE = 3.0


class Proposer(Protocol):
    def __call__(
        self, parent: Member, population: Sequence[Member], seen: Collection[Recipe], rng: np.random.Generator
    ) -> Proposal: ...


@dataclasses.dataclass(frozen=True)
class _Path:
    classes: tuple[str, ...]
    fault: str
    severity: float
    edit: Edit


@dataclasses.dataclass(frozen=True)
class GraphWalk:
    """Goes from a fault of the parent to a knob that acts on it, and on to an edit, by how that edit has fared."""

    graph: Graph
    search: str
    doctor: Doctor

    def __call__(
        self, parent: Member, population: Sequence[Member], seen: Collection[Recipe], rng: np.random.Generator
    ) -> Proposal:
        if rng.random() < _CROSSOVER_SHARE and (crosses := list(_crosses(parent, population, seen))):
            return crosses[rng.integers(len(crosses))]
        paths = [p for p in self._paths(parent) if edits.apply(parent.recipe, p.classes, p.edit) not in seen]
        if not paths:
            raise ProposalError("every edit of the parent has been tried")
        weights = np.array([self._weight(parent, path) for path in paths])
        path = paths[rng.choice(len(paths), p=weights / weights.sum())]
        return Proposal(
            edits.apply(parent.recipe, path.classes, path.edit), (parent.number,), self._reason(parent, path)
        )

    def _paths(self, parent: Member) -> Iterator[_Path]:
        recipe = parent.recipe
        options = {tensors: list(edits.possible(recipe.steps(tensors))) for tensors in CLASSES}
        faults = {tensors: self.doctor.faults(parent, tensors) for tensors in CLASSES}
        for classes in [*((tensors,) for tensors in CLASSES), EVERY_CLASS]:
            shared = [edit for edit in options[classes[0]] if all(edit in options[tensors] for tensors in classes)]
            if classes == EVERY_CLASS and recipe.allocation == "uniform":
                shared.append(Edit(ALLOCATION, "uniform", "profile"))
            for fault in faults[classes[0]]:
                severity, knobs = np.mean([faults[tensors][fault] for tensors in classes]), self.graph.remedies(fault)
                yield from (_Path(classes, fault, float(severity), edit) for edit in shared if edit.knob in knobs)

    def _weight(self, parent: Member, path: _Path) -> float:
        prior = 1.0
        if path.edit.knob == path.edit.operator:
            prior = _UNTREATED if path.edit.after else _REMOVAL
        evidence = np.clip(self._expected_gain(path) / _GAIN_SCALE, -_MOST_EVIDENCE, _MOST_EVIDENCE)
        return float((parent.share(path.classes) + 0.01) * (path.severity + 0.01) * prior * np.exp(evidence))

    def _expected_gain(self, path: _Path) -> float:
        """The mean gain so far, drawn towards none. Trials in this search, and on these classes, count most."""
        total, weight = 0.0, 0.25
        for effect in self.graph.effects(self.search, path.edit):
            relevance = effect.credit * (1 if effect.search == self.search else 0.3)
            relevance *= 1 if set(effect.classes) & set(path.classes) else 0.3
            total, weight = total + relevance * effect.gain, weight + relevance
        return total / weight

    def _reason(self, parent: Member, path: _Path) -> str:
        where = (
            "all classes"
            if path.classes == EVERY_CLASS
            else f"{path.classes[0]} ({parent.share(path.classes):.0%} of the KL)"
        )
        methods = ", ".join(self.graph.precedents(path.edit.operator))
        reason = f"In {where}, {self.graph.fault_text(path.fault)}. {path.edit.knob} acts on that"
        reason += f", as in {methods}." if methods else "."
        if trials := len(self.graph.effects(self.search, path.edit)):
            reason += (
                f" Earlier trials of this edit ({trials}) suggest a gain of {self._expected_gain(path):+.1%} there."
            )
        return reason


def _crosses(parent: Member, population: Sequence[Member], seen: Collection[Recipe]) -> Iterator[Proposal]:
    """The parent with one class's steps from a mate in which that class causes less of the KL."""
    for mate in population:
        for tensors in CLASSES:
            child = parent.recipe.model_copy(update={tensors: mate.recipe.steps(tensors)})
            if mate.metrics.class_kl[tensors] < parent.metrics.class_kl[tensors] and child not in seen:
                reason = f"Candidate {mate.number} loses less in {tensors}, so its steps are taken over."
                yield Proposal(child, (parent.number, mate.number), reason)


def blind(parent: Member, population: Sequence[Member], seen: Collection[Recipe], rng: np.random.Generator) -> Proposal:
    """Draws the allocation and one class's steps uniformly: the control for the other proposers."""

    def draw(operator: type[Operator]) -> Operator:
        return operator(
            **{name: values[rng.integers(len(values))] for name, values in edits.settings(operator).items()}
        )

    chosen = [draw(op) for op in SEARCHED.values() if issubclass(op, Transform) and rng.random() < 0.5]
    for kind in (Codebook, Rounding):
        options = [op for op in SEARCHED.values() if issubclass(op, kind)]
        chosen.append(draw(options[rng.integers(len(options))]))
    if any(isinstance(step, Trellis) for step in chosen):
        chosen = [step for step in chosen if not isinstance(step, Sparse)]
    tensors = str(rng.choice(EVERY_CLASS))
    steps = Steps.of(chosen + edits.unsearched(parent.recipe.steps(tensors)))
    update = {tensors: steps, ALLOCATION: str(rng.choice(["uniform", "profile"]))}
    return Proposal(parent.recipe.model_copy(update=update), (parent.number,), "Drawn at random.")
