"""The small changes that lead from one recipe to another. They follow from the operators' own fields."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from harness.compress.operators import OPERATORS, SEARCHED, WRITTEN
from harness.compress.operators.base import Codebook, Operator, Rounding
from harness.compress.recipe import CLASSES, EXCLUSIVE, Recipe, Steps
from harness.plan.runtimes import OWN

ALLOCATION = "allocation"
SLOTS: Mapping[str, type[Operator]] = {"codebook": Codebook, "rounding": Rounding}  # Each has exactly one operator.
EXPERT_OPTIONS = ("expert_allocation", "expert_pruning")  # What the proxy can judge. Each needs the one before.
FOR_LONG_CONTEXTS = ("long_calibration", "distance_protection")
# Of the whole recipe.
FIELDS = (
    *(ALLOCATION, "prior", "fold", "block_tuning", "distillation", *FOR_LONG_CONTEXTS),
    *(*EXPERT_OPTIONS, "expert_protection", "router_alignment"),
)


@dataclasses.dataclass(frozen=True)
class Edit:
    """A knob turned from one value to another.

    The knob is an operator, which is off, on or has a formula; a slot, which holds an operator's name; an operator's
    setting, such as `scale.weight`; or a field of the recipe.
    """

    knob: str
    before: Any
    after: Any

    @property
    def node(self) -> str:
        """The operator node in the graph that it brings in or turns."""
        return self.after if self.knob in SLOTS else self.knob

    @property
    def operator(self) -> str:
        return self.node.partition(".")[0]

    @property
    def direction(self) -> int:
        if isinstance(self.after, str | bool):
            return 0
        before, after = (v or math.inf if self.knob.endswith(".group") else v for v in (self.before, self.after))
        return 1 if after > before else -1

    def reversed(self) -> "Edit":
        return Edit(self.knob, self.after, self.before)

    def __str__(self) -> str:
        if self.knob in OPERATORS:
            formula = "" if (value := self.after or self.before) is True else f": {value}"
            return f"{'add' if self.after else 'remove'} {self.knob}{formula}"
        before, after = (v if isinstance(v, str) else json.dumps(v) for v in (self.before, self.after))
        return f"{self.knob}: {before} -> {after}"


Move = tuple[Edit, ...]  # One edit; or a written codebook brought in, and the formula that it gets.


def settings(operator: type[Operator]) -> dict[str, list[Any]]:
    """The values that proposers may give each of an operator's fields."""
    return {name: list(field.examples or ()) for name, field in operator.model_fields.items() if name != "op"}


def slot(name: str) -> str | None:
    return next((slot for slot, kind in SLOTS.items() if issubclass(OPERATORS[name], kind)), None)


def _neighbours(value: Any, values: list[Any]) -> list[Any]:
    if isinstance(value, str | bool):
        return [other for other in values if other != value]
    if value in values:
        i = values.index(value)
        return values[max(i - 1, 0) : i] + values[i + 1 : i + 2]
    return sorted(values, key=lambda other: abs(other - value))[:2]


def unsearched(steps: Steps) -> list[Operator]:
    """What every child inherits."""
    return [step for step in steps.root if not step.searched]


def _on(step: Operator) -> Any:
    return dict(step).get("formula", True)


def _bringing_in(steps: Steps, step: Operator) -> Edit:
    kind = slot(step.op)
    return Edit(kind, getattr(steps, kind).op, step.op) if kind else Edit(step.op, False, _on(step))


def with_formula(steps: Steps, name: str, formula: str) -> Move:
    """What gives the steps a written operator with this formula. It is empty if they have it."""
    present = next((step for step in steps.root if step.op == name), None)
    return _towards(steps, present, (present or WRITTEN[name]()).model_copy(update={"formula": formula}))


def _towards(steps: Steps, present: Operator | None, wanted: Operator) -> Move:
    move: Move = () if present else (_bringing_in(steps, wanted),)
    before = dict(present or next(step for step in edited(steps.root, move[0]) if step.op == wanted.op))
    return (*move, *(Edit(f"{wanted.op}.{k}", before[k], value) for k, value in wanted if before[k] != value))


def possible(steps: Steps, formulas: Mapping[str, Sequence[str]]) -> Iterator[Move]:
    """Every single step away from these operators. `formulas` adds to the choices of written operators."""
    present = {step.op: step for step in steps.root}
    for name, operator in SEARCHED.items():
        choices = settings(operator)
        if name in WRITTEN:
            known = dict.fromkeys([*choices.pop("formula"), *formulas.get(name, ())])
            yield from filter(None, (with_formula(steps, name, formula) for formula in known))
        elif name not in present and not EXCLUSIVE.issubset([name, *present]):
            yield (_bringing_in(steps, operator()),)
        if name in present:
            if not slot(name):
                yield (Edit(name, _on(present[name]), False),)
            for field, values in choices.items():
                value = getattr(present[name], field)
                yield from ((Edit(f"{name}.{field}", value, other),) for other in _neighbours(value, values))


def within(confine: Callable[[Steps], Steps], steps: Steps, moves: Iterable[Move]) -> Iterator[Move]:
    """The moves whose first edit survives `confine`, each with whatever that adds to it."""
    for move in moves:
        if (child := confine(wanted := apply(steps, move))) == wanted:
            yield move
        elif (made := between(steps, child))[:1] == [move[0]]:
            yield tuple(made)


def edited(operators: Iterable[Operator], edit: Edit) -> list[Operator]:
    """In no order, and not yet checked."""
    name, _, field = edit.node.partition(".")
    if field:
        return [step.model_copy(update={field: edit.after}) if step.op == name else step for step in operators]
    kept = [step for step in operators if not isinstance(step, SLOTS.get(edit.knob) or OPERATORS[name])]
    formula = {"formula": edit.after} if edit.knob in WRITTEN else {}
    return [*kept, OPERATORS[name]().model_copy(update=formula)] if edit.after else kept


def apply(steps: Steps, move: Iterable[Edit]) -> Steps:
    operators: list[Operator] = list(steps.root)
    for edit in move:
        operators = edited(operators, edit)
    return Steps.of(operators)


def between(parent: Steps, child: Steps) -> list[Edit]:
    old, new = ({step.op: step for step in steps.root} for steps in (parent, child))
    removed = [Edit(name, _on(step), False) for name, step in old.items() if name not in new and not slot(name)]
    return removed + [edit for name, step in new.items() for edit in _towards(parent, old.get(name), step)]


def freer_allocation(recipe: Recipe, mixture: bool) -> list[Edit]:
    """The edits that would give the allocator more to choose from, in the order in which they can be made."""
    wanted = {ALLOCATION: "profile"} | dict.fromkeys(EXPERT_OPTIONS * (mixture and recipe.target == OWN), True)
    return of_fields(recipe, recipe.model_copy(update=wanted))


def of_fields(parent: Recipe, child: Recipe) -> list[Edit]:
    """Tuning counts as on or off."""
    values = ([getattr(recipe, field) for recipe in (parent, child)] for field in FIELDS)
    plain = ([value if isinstance(value, str) else bool(value) for value in pair] for pair in values)
    return [Edit(field, old, new) for field, (old, new) in zip(FIELDS, plain, strict=True) if old != new]


def describe(parent: Recipe, child: Recipe) -> tuple[str, ...]:
    """What was changed, and in which classes of tensor."""
    found: dict[Edit, list[str]] = {}
    for tensors in CLASSES:
        for edit in between(parent.steps(tensors), child.steps(tensors)):
            found.setdefault(edit, []).append(tensors)
    where = {edit: "all classes" if len(its) == len(CLASSES) else ", ".join(its) for edit, its in found.items()}
    return (*map(str, of_fields(parent, child)), *(f"{edit} in {classes}" for edit, classes in where.items()))
