"""The compile stage's search: for a packed model's costliest products, the kernel variants that are fastest here."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic

import harness_kernels as kernels
from harness import progress
from harness.errors import InputError
from harness.models import artifact, seal, source, variants
from harness.models.decoder import Decoder
from harness.models.variants import Problem
from harness.plan import local
from harness.report import REPORT, Section
from harness.workspace import store


class Choice(pydantic.BaseModel):
    """What binding a variant needs of an entry in the report."""

    problem: Problem
    winner: dict[str, Annotated[int, pydantic.Field(ge=0, lt=2**31)]]


class _Speed(pydantic.BaseModel):
    device_name: str | None = None
    backend: str | None = None
    variants: list[Section] = []


def searched(
    workspace: store.Workspace, problems: Sequence[Problem], evaluations: int, knowledge: Path | str | None = None
) -> list[Section]:
    """An entry for each problem that has been searched on this device, now or before."""
    from harness.evaluate import rig, timing  # `harness generate` only reads entries, and must start quickly.
    from harness.evolve import knowledge_file
    from harness.evolve.operator_search import OperatorSearch
    from harness.evolve.variant_graph import VariantGraph

    if (backend := kernels.default_backend()) == "xla":
        return []
    bandwidth = functools.cache(lambda: 1 / min(timing.in_turns({0: timing.byte_clock()}, 3)[0]))
    entries = []
    for problem in progress.track(problems, "Searching kernel variants"):
        graph = VariantGraph(workspace.database, backend, problem)
        outcome = graph.outcome()
        if evaluations and (outcome is None or (outcome.evaluations < evaluations and not outcome.exhausted)):
            known = knowledge_file.load(knowledge)
            try:
                outcome = OperatorSearch(graph, rig.Rig(problem), known, bandwidth()).run(evaluations)
            except rig.FAILURES as error:
                progress.say(f"No variants of {problem} were searched: {rig.brief(error)}. Try `harness bench`.")
        entries += [outcome.entry()] if outcome else []
    return entries


def bound(decoder: Decoder, entries: Iterable[Any]) -> Decoder:
    choices = [Choice.model_validate(entry) for entry in entries]
    return variants.bound(decoder, [(one.problem, one.winner) for one in choices]) if choices else decoder


def reported(run: Path) -> list[Section]:
    """The entries in a run's report, if that describes the run's artifact and was timed on a device like this."""
    report = run / REPORT
    try:
        speed = _Speed.model_validate(source.read_json(report).get("speed") or {} if report.is_file() else {})
        backend = kernels.default_backend()
        if (speed.device_name, speed.backend) != (local.device_name(), backend):
            return []
        for entry in speed.variants:  # A mark takes exactly the back end's knobs.
            kernels.variants.mark(backend, Choice.model_validate(entry).winner)
    except (ValueError, TypeError):
        raise InputError(f"{report} has damaged kernel variants. Run its spec again, or name its artifact.") from None
    return speed.variants if speed.variants and _describes_artifact(run) else []


def _describes_artifact(run: Path) -> bool:
    """An edit of the context leaves the products as they were, so it does not count here."""
    digest = seal.check(artifact.find(run)).digest
    return digest is not None and digest == seal.reported_digest(run / REPORT)
