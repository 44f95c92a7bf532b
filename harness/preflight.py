"""Finds what would stop a run, before anything is downloaded."""

from pathlib import Path

import huggingface_hub.constants

from harness.data import texts
from harness.errors import InputError
from harness.evolve import cluster, knowledge_file, llm
from harness.models import source
from harness.plan import cost, local
from harness.planning import Plan
from harness.spec import SELF
from harness.workspace import store


def check_inputs(planned: Plan, out: Path, workspace_root: Path) -> None:
    spec, costs = planned.spec, planned.cost
    if out.resolve().is_relative_to(workspace_root.resolve()) or workspace_root.resolve().is_relative_to(out.resolve()):
        raise InputError("--out and --workspace must be separate folders, with neither inside the other.")
    texts.check(spec)
    knowledge_file.load(spec.search.knowledge)
    llm.connect(spec.llm)
    if spec.search.cluster:
        cluster.check()
    if SELF in texts.sources(spec).values() and not costs.can_write_text:
        raise InputError(
            "The model is too large to write its own text here. Set c.data.calibration and c.data.evaluation."
        )
    local.start_jax()


def check_disk(planned: Plan, out: Path, workspace: store.Workspace) -> None:
    """Once for a spec: a run that resumes has already used part of what it needs."""
    model, costs = planned.spec.model, planned.cost

    def check() -> None:
        needs = {out: costs.artifact_bytes, workspace.root: costs.workspace_bytes}
        if not source.is_local(model.source):
            present = source.cached_bytes(model.source, model.revision)
            needs[Path(huggingface_hub.constants.HF_HUB_CACHE)] = max(costs.checkpoint_bytes - present, 0)
        cost.check_disk(needs)

    workspace.fact(store.key("disk", 1, planned.spec, out.resolve()), check)
