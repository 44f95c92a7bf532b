"""Finds what would stop a run, before anything is downloaded."""

from pathlib import Path

import huggingface_hub.constants

from harness.data import texts
from harness.errors import InputError
from harness.models import source
from harness.plan import cost, local
from harness.planning import Plan
from harness.spec import SELF
from harness.workspace import files


def check(planned: Plan, out: Path, workspace_root: Path) -> None:
    spec, costs = planned.spec, planned.cost
    if out.resolve().is_relative_to(workspace_root.resolve()) or workspace_root.resolve().is_relative_to(out.resolve()):
        raise InputError("--out and --workspace must be separate folders, with neither inside the other.")
    texts.check(spec)
    if SELF in texts.sources(spec).values() and not costs.can_write_text:
        raise InputError(
            "The model is too large to write its own text here. Set c.data.calibration and c.data.evaluation."
        )
    needs = {out: costs.artifact_bytes, workspace_root: costs.workspace_bytes}
    needs = {path: max(size - files.folder_size(path), 0) for path, size in needs.items()}
    if not source.is_local(spec.model.source):
        present = source.cached_bytes(spec.model.source, spec.model.revision)
        needs[Path(huggingface_hub.constants.HF_HUB_CACHE)] = max(costs.checkpoint_bytes - present, 0)
    cost.check_disk(needs)
    local.start_jax()
