"""The small changes that lead from one recipe to another. They follow from the operators' own fields."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from harness.compress.operators import OPERATORS, SEARCHED
from harness.compress.operators.base import Codebook, Operator, Rounding, Transform
from harness.compress.recipe import CLASSES, EXCLUSIVE, Recipe, Steps

ALLOCATION = "allocation"
EVERY_CLASS = tuple(CLASSES)


@dataclasses.dataclass(frozen=True)
class Edit:
    """A knob, such as `scale` or `scale.weight`, turned from one value to another. An operator is on or off."""

    knob: str
    before: Any
    after: Any

    @property
    def operator(self) -> str:
        return self.knob.partition(".")[0]

    def __str__(self) -> str:
        if self.knob in OPERATORS:
            return f"{'add' if self.after else 'remove'} {self.knob}"
        return f"{self.knob} {json.dumps(self.before)} -> {json.dumps(self.after)}"


def settings(operator: type[Operator]) -> dict[str, list[Any]]:
    """The values that proposers may give each of an operator's fields."""
    return {name: list(field.examples or ()) for name, field in operator.model_fields.items() if name != "op"}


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


def possible(steps: Steps) -> Iterator[Edit]:
    """Every single step away from these operators."""
    present = {step.op: step for step in steps.root}
    for name, operator in SEARCHED.items():
        if name not in present:
            if not EXCLUSIVE.issubset([name, *present]):
                yield Edit(name, False, True)
            continue
        if issubclass(operator, Transform):
            yield Edit(name, True, False)
        for field, values in settings(operator).items():
            value = getattr(present[name], field)
            yield from (Edit(f"{name}.{field}", value, other) for other in _neighbours(value, values))


def _edited(steps: Steps, edit: Edit) -> Steps:
    name, _, field = edit.knob.partition(".")
    if field:
        return Steps.of(step.model_copy(update={field: edit.after}) if step.op == name else step for step in steps.root)
    operator = OPERATORS[name]
    displaced = next((kind for kind in (Codebook, Rounding) if issubclass(operator, kind)), operator)
    return Steps.of([step for step in steps.root if not isinstance(step, displaced)] + [operator()] * edit.after)


def apply(recipe: Recipe, classes: tuple[str, ...], edit: Edit) -> Recipe:
    if edit.knob == ALLOCATION:
        return recipe.model_copy(update={ALLOCATION: edit.after})
    return recipe.model_copy(update={name: _edited(recipe.steps(name), edit) for name in classes})


def between(parent: Recipe, child: Recipe) -> dict[Edit, tuple[str, ...]]:
    """What was changed, and in which classes of tensor."""
    found: dict[Edit, tuple[str, ...]] = {}
    if parent.allocation != child.allocation:
        found[Edit(ALLOCATION, parent.allocation, child.allocation)] = EVERY_CLASS
    for tensors in CLASSES:
        old, new = ({step.op: step.model_dump() for step in recipe.steps(tensors).root} for recipe in (parent, child))
        changes = [Edit(name, False, True) for name in new if name not in old]
        changes += [
            Edit(name, True, False) for name in old if name not in new and issubclass(OPERATORS[name], Transform)
        ]
        for name, values in new.items():
            before = old.get(name) or OPERATORS[name]().model_dump()
            changes += [Edit(f"{name}.{k}", before[k], value) for k, value in values.items() if before[k] != value]
        for edit in changes:
            found[edit] = (*found.get(edit, ()), tensors)
    return found


def describe(edit: Edit, classes: tuple[str, ...]) -> str:
    return f"{'all' if classes == EVERY_CLASS else ', '.join(classes)}: {edit}"
