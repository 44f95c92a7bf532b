"""Asks an LLM to rewrite the steps of one class of tensor. Its reply is data, checked like any other input."""

import dataclasses
import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from harness.compress.operators import SEARCHED
from harness.compress.operators.base import Codebook, Rounding, Transform
from harness.compress.recipe import CLASSES, Recipe, Steps
from harness.evolve import edits
from harness.evolve.candidate import Member, Proposal, ProposalError
from harness.evolve.diagnosis import Doctor
from harness.evolve.graph import Graph
from harness.evolve.llm import LanguageModel

_REASON_LENGTH = 160
_KEPT_REPLY_LENGTH = 4000
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_SLOTS = {"codebook": Codebook, "rounding": Rounding}  # Each takes exactly one operator.
_TRANSFORMS = [name for name, operator in SEARCHED.items() if issubclass(operator, Transform)]


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _enum(values: list[Any]) -> dict[str, Any]:
    return {"type": _JSON_TYPES[type(values[0])], "enum": values}


def schema() -> dict[str, Any]:
    """Enums, every key required and no references: what all the common servers can enforce."""
    fields = {name: {k: _enum(v) for k, v in edits.settings(op).items()} for name, op in SEARCHED.items()}
    slots = {
        slot: {
            "anyOf": [_object({"op": _enum([n]), **fields[n]}) for n, op in SEARCHED.items() if issubclass(op, kind)]
        }
        for slot, kind in _SLOTS.items()
    }
    transforms = {name: {"anyOf": [_object(fields[name]), {"type": "null"}]} for name in _TRANSFORMS}
    reason = {"type": "string", "maxLength": _REASON_LENGTH}
    return _object({"reason": reason, **transforms, **slots, "allocation": _enum(["uniform", "profile"])})


def as_reply(recipe: Recipe, tensors: str) -> dict[str, Any]:
    steps = recipe.steps(tensors)
    present: dict[str, Any] = {step.op: step.model_dump(exclude={"op"}) for step in steps.root}
    slots = {"codebook": steps.codebook.model_dump(), "rounding": steps.rounding.model_dump()}
    return {name: present.get(name) for name in _TRANSFORMS} | slots | {"allocation": recipe.allocation}


def parse(reply: str, parent: Recipe, tensors: str) -> tuple[Recipe, str]:
    """The parent with the reply's steps for one class, and the reply's reason. Raises `ValueError`."""
    try:
        answer = json.loads(reply)
        steps = [answer[name] | {"op": name} for name in _TRANSFORMS if answer[name] is not None]
        written = Steps.model_validate(steps + [answer[slot] for slot in _SLOTS])
        update = {
            tensors: Steps.of([*written.root, *edits.unsearched(parent.steps(tensors))]),
            "allocation": answer["allocation"],
        }
        return Recipe.model_validate(dict(parent) | update), _storable(str(answer["reason"]))[:_REASON_LENGTH]
    except (LookupError, TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _manual() -> str:
    lines = ["You tune a method that quantizes a language model's weights. Its operators, with their settings:"]
    for name, operator in SEARCHED.items():
        summary = (operator.__doc__ or "").splitlines()[0].partition(" (")[0].rstrip(".")
        lines.append(f"{name}: {summary}.")
        for field, values in edits.settings(operator).items():
            lines.append(f"  {field} {json.dumps(values)}: {operator.model_fields[field].description}")
    lines.append('allocation ["uniform", "profile"]: one width everywhere, or more bits where they matter')
    return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class LlmProposer:
    model: LanguageModel
    graph: Graph
    doctor: Doctor

    def __call__(
        self, parent: Member, population: Sequence[Member], seen: Collection[Recipe], rng: np.random.Generator
    ) -> Proposal:
        shares = np.array([parent.share((name,)) + 0.01 for name in CLASSES])
        tensors = list(CLASSES)[rng.choice(len(shares), p=shares / shares.sum())]
        request = self._request(parent, population, tensors)
        reply = self.model([{"role": "user", "content": request}], schema(), rng)
        transcript = {"request": request, "reply": _storable(reply[:_KEPT_REPLY_LENGTH])}
        try:
            recipe, reason = parse(reply, parent.recipe, tensors)
        except ValueError:
            raise ProposalError("the reply was not a valid recipe", transcript) from None
        return Proposal(recipe, (parent.number,), reason, transcript)

    def _request(self, parent: Member, population: Sequence[Member], tensors: str) -> str:
        faults = self.doctor.faults(parent, tensors)
        lines = [_manual(), "", f"The {tensors} matrices cause {parent.share((tensors,)):.0%} of the loss. In them:"]
        for fault in sorted(faults, key=faults.__getitem__, reverse=True)[:3]:
            lines.append(f"- {self.graph.fault_text(fault)} (try {', '.join(self.graph.remedies(fault))})")
        for other in [member for member in population if member != parent][:3]:
            changes = "; ".join(edits.describe(*item) for item in edits.between(parent.recipe, other.recipe).items())
            ratio = other.metrics.predicted_kl / max(parent.metrics.predicted_kl, 1e-30)
            lines.append(f"Tried: {changes[:200]}. The loss changed by {ratio - 1:+.1%}.")
        lines += [
            "",
            f"Their settings now: {json.dumps(as_reply(parent.recipe, tensors))}",
            "Change one or two values to lower the loss at the same size; null turns an operator off. "
            'Answer with the same JSON object, with a one-sentence "reason" as its first key.',
        ]
        return "\n".join(lines)
