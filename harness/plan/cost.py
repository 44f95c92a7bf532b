"""What a run takes on this machine: memory, disk and time. All of it is predicted."""

import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path

from harness.errors import InputError
from harness.plan import local
from harness.plan.memory import Deployment
from harness.quantities import GIB, format_duration, format_size
from harness.spec import SELF, Spec

# Whole-run rates, well below the peaks. The CPU's is set from measured runs; the GPU's is an assumption.
_FLOPS_PER_CORE = 35e9
_GPU_FLOPS = 5e12
_FLOPS_PER_ENTRY = 3e3  # To round a weight, or to transform and factor an entry of a Hessian.
_EXPERT_PADDING = 3  # Part-filled tiles and gathering make a mixture this much slower than its operations say.
_START_SECONDS = 40.0  # Imports and compilation.
_PROPOSAL_SECONDS = 1.0
_LLM_SECONDS = 2.0  # For each evaluation, about one in five of which is the LLM's.
_WORKING_BYTES = 3 * GIB // 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cost:
    artifact_bytes: int
    checkpoint_bytes: int
    workspace_bytes: int
    seconds: float
    evaluations: int  # As many of the spec's as its time budget buys.
    missing: tuple[str, ...]  # Why this machine cannot do the run; empty if it can.
    can_write_text: bool  # Whether an 8-bit copy of the model fits here.

    @property
    def disk_bytes(self) -> int:
        return self.artifact_bytes + self.checkpoint_bytes + self.workspace_bytes


def estimate(spec: Spec, deployment: Deployment) -> Cost:
    arch, host, card = deployment.arch, local.cpu(), local.gpu()
    artifact = deployment.block_bytes + deployment.footprint.table * len(arch.tables) + 2 * arch.vector_parameters
    tokens = (spec.data.calibration_windows + spec.data.search_windows) * spec.evaluation.window
    states, layer = 4 * tokens * arch.hidden, arch.block_weights // arch.layers
    hessians = 4 * sum(columns**2 for _, _, columns in arch.matrices.values())

    needed = _WORKING_BYTES + max(artifact + 6 * arch.vocabulary * arch.hidden, 4 * layer + 8 * states + 8 * hessians)
    room = min(host.memory, (card or host).memory)
    missing = [f"{format_size(needed)} of memory on one device; this machine has {format_size(room)}"] * (needed > room)

    fixed, finalists, each = _seconds(spec, deployment, _GPU_FLOPS if card else _FLOPS_PER_CORE * local.cores())
    evaluations = spec.search.evaluations
    if (allowed := spec.budget.time) is not None:
        evaluations = min(evaluations, max(int((allowed - fixed - finalists) / each), 0))
        if fixed > allowed:
            missing.append(f"about {format_duration(fixed)}; c.budget.time allows {format_duration(allowed)}")

    designs = 1 + len(spec.evaluation.baselines) + spec.search.finalists * (evaluations > 0)
    spilled = 4 * arch.layers * spec.data.search_windows * spec.evaluation.window * arch.hidden
    return Cost(
        artifact_bytes=artifact,
        checkpoint_bytes=arch.parameters * arch.original_itemsize,
        workspace_bytes=designs * artifact + spilled + 3 * states + 12 * hessians,
        seconds=fixed + (finalists + evaluations * each if evaluations else 0),
        evaluations=evaluations,
        missing=tuple(missing),
        can_write_text=_WORKING_BYTES + 2 * arch.parameters <= room,
    )


def _seconds(spec: Spec, deployment: Deployment, rate: float) -> tuple[float, float, float]:
    """For a run with no search, for a search's finalists, and for each evaluation."""
    arch, window = deployment.arch, spec.evaluation.window
    calibration, search, evaluation = (
        window * n for n in (spec.data.calibration_windows, spec.data.search_windows, spec.evaluation.windows)
    )
    forward = 2 * (arch.active_weights + arch.layers * arch.heads * arch.head_dim * window)  # Operations per token.
    moments = 2 * arch.layers * (2 * arch.hidden**2 + max(arch.active_experts, 1) * (arch.hidden + arch.mlp) * arch.mlp)
    if arch.experts:
        forward, moments = _EXPERT_PADDING * forward, _EXPERT_PADDING * moments
    scoring = forward + 4 * arch.vocabulary * arch.hidden
    factoring = _FLOPS_PER_ENTRY * arch.layers * sum(n * columns**2 for n, _, columns in arch.matrices.values())
    rounding = factoring + _FLOPS_PER_ENTRY * arch.block_weights
    models = 1 + len(spec.evaluation.baselines)

    written = (calibration + search) * (spec.data.calibration == SELF) + evaluation * (spec.data.evaluation == SELF)
    profile = calibration * forward + search * (4 * forward + 2 * moments) + factoring
    sweep = calibration * (forward + moments) + models * rounding
    fixed = written * scoring + profile + sweep + evaluation * (forward + models * scoring)
    finalists = spec.search.finalists * rounding + (spec.search.finalists + 2) * search * scoring
    each = _FLOPS_PER_ENTRY * sum(columns**2 for _, _, columns in arch.matrices.values())
    proposing = _PROPOSAL_SECONDS + _LLM_SECONDS * ("llm" in spec.proposers)
    return _START_SECONDS + fixed / rate, finalists / rate, proposing + each / rate


def check_disk(needs: Mapping[Path, int]) -> None:
    """Raises unless each folder's file system has room for what all the folders on it need."""
    existing = {path: next(p for p in (path, *path.resolve().parents) if p.exists()) for path in needs}
    for path, anchor in existing.items():
        needed = sum(needs[other] for other, its in existing.items() if its.stat().st_dev == anchor.stat().st_dev)
        if needed > (free := shutil.disk_usage(anchor).free):
            raise InputError(
                f"The run needs about {format_size(needed)} on the disk of {path}, which has {format_size(free)} free. "
                "Free some, or move --workspace, --out or the hub's cache (HF_HOME) to a larger disk."
            )
