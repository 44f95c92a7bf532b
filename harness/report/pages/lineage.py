"""The steps that led to a recipe, in one form: from a run's search, from a `lineage.json`, or from a campaign."""

import functools
import importlib.resources
import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from harness.compress.recipe import CLASSES, EDITION
from harness.evolve.graph import knowledge
from harness.report import AnySection, Section
from harness.report.pages import wording

_MOST_STEPS = 200
_DEVIATIONS = 1.96
_STAGES = {"matrices": "on sampled matrices", "blocks": "on sampled blocks", "model": "on the whole model"}


class Mention(NamedTuple):
    """A fault, an operator or a published method."""

    id: str  # Of its node in the knowledge graph, if it has one.
    name: str
    text: str


class Step(NamedTuple):
    """One change to a recipe, with the reasoning before it and what came of it."""

    title: str
    outcome: str  # The result in a few words.
    author: str
    diagnosis: str
    fault: Mention | None
    operators: list[Mention]
    precedents: list[Mention]
    code: str
    prediction: str
    result: str


@functools.cache
def _known_texts() -> dict[str, str]:
    return {name: node.text for name, node in knowledge.shipped().nodes().items()}


def _mention(kind: str, name: str, texts: Mapping[str, str]) -> Mention:
    return Mention(f"{kind}:{name}", name, texts.get(f"{kind}:{name}", "").rstrip("."))


def _span(ratios: Sequence[float] | None) -> str:
    return f" (from {wording.change(ratios[0])} to {wording.change(ratios[1])})" if ratios else ""


def of_search(search: AnySection) -> list[Step]:
    """Returns the edits that lead to a search's winner. A `lineage.json` has the `story` without the `candidates`."""
    texts = _known_texts() | {node["id"]: node["text"] for node in search.get("graph", {}).get("nodes", ())}
    candidates = {candidate["number"]: candidate for candidate in search.get("candidates") or search["lineage"]}
    return [_of_edit(entry, candidates.get(entry["candidate"], {}), texts) for entry in search["story"][:_MOST_STEPS]]


def _of_edit(entry: AnySection, candidate: AnySection, texts: Mapping[str, str]) -> Step:
    proposer = candidate.get("proposer", "search")
    is_trial = entry["subgoals"] == ["model"]
    found = wording.change(math.exp(-entry["measured"]))
    result = f"The KL of those parts is {found}, as estimated on sampled matrices."
    if is_trial:
        result = f"The KL is {found}, measured on the search text."
    if entry["credit"] < wording.MADE_ALONE:
        result += " It was made together with other edits, so this is its estimated share of their effect."
    ends = [math.exp(-entry["predicted"] + side * _DEVIATIONS * entry["doubt"]) for side in (-1, 1)]
    step = Step(
        title=f"{wording.edit(entry['edit'])}, in {wording.parts(entry['subgoals'])}",
        outcome=f"KL {found}" if is_trial else f"KL there {found}, estimated",
        author=f"Candidate {entry['candidate']}, by the {'LLM' if proposer == 'llm' else proposer}. "
        + candidate.get("reason", ""),
        diagnosis=f"Its severity in the parent was {entry['severity']:.2f}." if entry["fault"] else "No known fault.",
        fault=_mention("fault", entry["fault"], texts) if entry["fault"] else None,
        operators=[_mention("operator", entry["operator"], texts)],
        precedents=[_mention("method", name, texts) for name in entry["precedents"]],
        code=_code(entry, candidate.get("recipe", {})),
        prediction=f"A KL that is {wording.change(math.exp(-entry['predicted']))}{_span(ends)}, after "
        f"{wording.counted(entry['trials'], 'earlier trial')} of this edit.",
        result=result,
    )
    if proposer != "random":
        return step
    return step._replace(
        author=f"Candidate {entry['candidate']}, drawn at random.",
        diagnosis="None: the edit was random.",
        fault=None,
        precedents=[],
        prediction="None was used.",
    )


def _code(entry: AnySection, recipe: AnySection) -> str:
    """Returns an edit as the search wrote it, and the steps of each tensor class that it changed."""
    lines = [entry["edit"]]
    for name in entry["subgoals"]:
        if name in CLASSES and name in recipe:
            steps = ",\n".join(f"  {json.dumps(step, ensure_ascii=False)}" for step in recipe[name])
            lines.append(f'"{name}": [\n{steps}\n]')
    return "\n\n".join(lines)


def of_campaign(lineage: AnySection) -> list[Step]:
    """Returns the tries after the start, from what `harness campaign lineage` writes."""
    return [_of_try(step) for step in lineage["steps"][1 : 1 + _MOST_STEPS]]


def _of_try(step: AnySection) -> Step:
    texts = _known_texts()
    added = step.get("added_operators", {})
    methods = dict.fromkeys(method for users in added.values() for method in users)
    cited = [Mention("", step["citation"], "")] if step.get("citation") else []
    results = []
    outcome = step["verdict"]
    if step.get("ratio") is not None:
        found = f"{wording.change(step['ratio'])}{_span(step.get('ratio_interval'))}"
        results.append(f"Against the start, {_STAGES.get(step['stage'], step['stage'])}, the KL is {found}.")
        outcome = f"KL {wording.change(step['ratio'])} than at the start".replace("unchanged than at", "as at")
    if parent := step.get("against_parent"):
        found = f"{wording.change(parent['ratio'])}{_span(parent.get('ratio_interval'))}"
        results.append(f"Against the step before, {_STAGES.get(parent['stage'], parent['stage'])}, it is {found}.")
    predicted = step.get("predicted_ratio")
    return Step(
        title=f"Try {step['try']}: {step['method']}",
        outcome=outcome,
        author=f"{step['author']}{', a language model' if step['model_written'] else ''}, who declared the idea "
        f"{step['origin']}.",
        diagnosis=step.get("hypothesis") or "None was given.",
        fault=None,
        operators=[_mention("operator", name, texts) for name in added],
        precedents=[*cited, *(_mention("method", name, texts) for name in methods)],
        code=step["source"],
        prediction=f"Against the start, a KL that is {wording.change(predicted)}." if predicted else "None was given.",
        result=" ".join(
            [*results, f"The verdict: {step['verdict']}.", *map("Lesson: {}.".format, step.get("lessons", ()))]
        ),
    )


def of_shipped_recipe(report: AnySection) -> Section | None:
    """Returns the campaign's lineage of a run's starting recipe, if that is today's edition of a shipped one."""
    start = report["spec"]["search"]["start"]
    record = report.get("record", {})
    if record.get("recipe_edition") != EDITION or start in record.get("recipe_files", {}):
        return None
    files = (importlib.resources.files("harness.compress") / "lineages").iterdir()
    return next((json.loads(file.read_bytes()) for file in files if file.name == f"{start}.json"), None)
