"""What a run takes on this machine: memory, disk and time. All of it is predicted."""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.errors import InputError
from harness.models.architecture import Architecture
from harness.plan import local
from harness.plan.memory import Deployment
from harness.quantities import GIB, format_duration, format_size
from harness.spec import SELF, Spec

FLOOR_BUILDS = 3  # The most models that are built to meet a floor on quality.

# Whole-run rates, well below the peaks. The CPU's is set from measured runs; the GPU's is an assumption.
_FLOPS_PER_CORE = 35e9
_GPU_FLOPS = 5e12
_FLOPS_PER_ENTRY = 3e3  # To round a weight, or to transform and factor an entry of a Hessian.
_FLOPS_TO_ENCODE = 2.5e4  # A weight in a trellis.
_EXPERT_PADDING = 3  # Part-filled tiles and gathering make a mixture this much slower than its operations say.
_START_SECONDS = 40.0  # Imports and compilation.
_PROPOSAL_SECONDS = 0.3
_LLM_SECONDS = 2.0  # For each evaluation, about one in five of which is the LLM's.
_TUNING_SHARES = 16
_WORKING_BYTES = 3 * GIB // 2


def draft_windows(arch: Architecture) -> int:
    """Of calibration text, for the quick versions on which designs are compared. An expert gets 4 or so at least."""
    return max(16, 4 * arch.experts // max(arch.active_experts, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """What the cost needs to know of a recipe."""

    trellis: bool
    sequential: bool
    variants: int  # Among which the profile chooses; 0 if all matrices get one width.
    block_passes: float
    model_passes: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Effort:
    """As much of the spec's optional work as its time budget buys."""

    evaluations: int
    swaps: int
    tuning: float  # A share of the recipes' passes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cost:
    artifact_bytes: int
    checkpoint_bytes: int
    workspace_bytes: int
    seconds: float
    effort: Effort
    missing: tuple[str, ...]  # Why this machine cannot do the run; empty if it can.
    can_write_text: bool  # Whether an 8-bit copy of the model fits here.

    @property
    def disk_bytes(self) -> int:
        return self.artifact_bytes + self.checkpoint_bytes + self.workspace_bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Seconds:
    fixed: float
    tuning: float
    drafts: float  # Before the first swap.
    swap: float
    finalists: float
    evaluation: float

    def total(self, effort: Effort) -> float:
        swaps = effort.swaps and self.drafts + effort.swaps * self.swap
        search = effort.evaluations and self.finalists + effort.evaluations * self.evaluation
        return self.fixed + effort.tuning * self.tuning + swaps + search

    def bought(self, allowed: float, wanted: Effort) -> Effort:
        """Tuning comes first, then swaps. Together they leave half of the spare time to the search, if it needs it."""
        spare = max(allowed - self.fixed, 0)
        search = self.total(dataclasses.replace(wanted, swaps=0, tuning=0)) - self.fixed
        room = max(spare / 2, spare - search)
        tuning = min(int(_TUNING_SHARES * room / self.tuning) / _TUNING_SHARES, 1.0) if self.tuning else 1.0
        swaps = min(wanted.swaps, max(int((room - tuning * self.tuning - self.drafts) / self.swap), 0))
        left = allowed - self.total(Effort(evaluations=0, swaps=swaps, tuning=tuning)) - self.finalists
        return Effort(
            evaluations=min(wanted.evaluations, max(int(left / self.evaluation), 0)), swaps=swaps, tuning=tuning
        )


def estimate(spec: Spec, deployment: Deployment, start: Method, baselines: Sequence[Method]) -> Cost:
    arch, host, card = deployment.arch, local.cpu(), local.gpu()
    tables = deployment.footprint.tables[deployment.table_bits] * len(arch.tables)
    artifact = deployment.block_bytes + tables + 2 * arch.vector_parameters
    room = min(host.memory, (card or host).memory)
    can_write_text = _WORKING_BYTES + 2 * arch.parameters <= room
    mixed_in = spec.data.mixed_in * can_write_text
    tokens = (spec.data.calibration_windows + spec.data.search_windows + mixed_in) * spec.evaluation.window
    states, layer = 4 * tokens * arch.hidden, arch.block_weights // arch.layers
    hessians = 4 * sum(columns**2 for _, _, columns in arch.matrices.values())

    traces = 12 * states + (0 if arch.experts else 4 * tokens * arch.mlp)
    needed = _WORKING_BYTES + max(artifact + 6 * arch.vocabulary * arch.hidden, 10 * layer + traces + 8 * hessians)
    missing = [f"{format_size(needed)} of memory on one device; this machine has {format_size(room)}"] * (needed > room)

    rate = _GPU_FLOPS if card else _FLOPS_PER_CORE * local.cores()
    seconds = _seconds(spec, deployment, [start, *baselines], mixed_in, rate)
    effort = Effort(evaluations=spec.search.evaluations, swaps=spec.search.swaps * bool(start.variants), tuning=1.0)
    if (allowed := spec.budget.time) is not None:
        effort = seconds.bought(allowed, effort)
        if seconds.fixed > allowed:
            missing.append(f"about {format_duration(seconds.fixed)}; c.budget.time allows {format_duration(allowed)}")

    designs = sum(1 + bool(method.model_passes) for method in (start, *baselines)) + _rebuilds(spec)
    designs += (spec.search.finalists + 1 + 2 * spec.search.trials) * (effort.evaluations > 0) + (
        effort.swaps and effort.swaps + 2
    )
    spilled = 4 * arch.layers * (spec.data.search_windows + mixed_in // 4) * spec.evaluation.window * arch.hidden
    return Cost(
        artifact_bytes=artifact,
        checkpoint_bytes=arch.parameters * arch.original_itemsize,
        workspace_bytes=designs * artifact + spilled + 5 * states + 12 * hessians,
        seconds=seconds.total(effort),
        effort=effort,
        missing=tuple(missing),
        can_write_text=can_write_text,
    )


def _rebuilds(spec: Spec) -> int:
    return FLOOR_BUILDS - 1 if spec.budget.kl else 0


def _seconds(spec: Spec, deployment: Deployment, methods: list[Method], mixed_in: int, rate: float) -> _Seconds:
    """`methods` are the start's and then the baselines'."""
    arch, window, start = deployment.arch, spec.evaluation.window, methods[0]
    calibration, search, evaluation = (
        window * n
        for n in (spec.data.calibration_windows + mixed_in, spec.data.search_windows, spec.evaluation.windows)
    )
    forward = 2 * (arch.active_weights + arch.layers * arch.heads * arch.head_dim * window)  # Operations per token.
    moments = 2 * arch.layers * (2 * arch.hidden**2 + max(arch.active_experts, 1) * (arch.hidden + arch.mlp) * arch.mlp)
    if arch.experts:
        forward, moments = _EXPERT_PADDING * forward, _EXPERT_PADDING * moments
    scoring = forward + 4 * arch.vocabulary * arch.hidden
    factoring = _FLOPS_PER_ENTRY * arch.layers * sum(n * columns**2 for n, _, columns in arch.matrices.values())
    curve = 2 * _FLOPS_PER_ENTRY * sum(columns**2 for _, _, columns in arch.matrices.values())

    def rounding(method: Method) -> float:
        return factoring + (_FLOPS_PER_ENTRY + _FLOPS_TO_ENCODE * method.trellis) * arch.block_weights

    written = (calibration + search) * (spec.data.calibration == SELF) + evaluation * (spec.data.evaluation == SELF)
    fixed = (written + window * mixed_in) * scoring + evaluation * (forward + len(methods) * scoring)
    brief = min(calibration, draft_windows(arch) * window)
    fixed += brief * forward + search * (4 * forward + 2 * moments) + factoring  # The profile.
    fixed += calibration * (forward + moments) * any(not method.sequential for method in methods)
    tuning = 0.0
    for method in methods + [start] * _rebuilds(spec):
        fixed += rounding(method) + max(method.variants, 1) * curve
        fixed += method.sequential * (calibration * (3 * forward + moments) + factoring)
        tuning += calibration * (3 * forward * method.block_passes + (5 * forward + scoring) * method.model_passes)
    drafts = brief * (forward + moments) + rounding(start) + 2 * search * scoring
    dearest = rounding(dataclasses.replace(start, trellis=True))  # A search may find one.
    if trials := min(spec.search.trials, spec.search.evaluations):  # At worst each is a tuned model, after a plain one.
        whole = dearest + factoring + calibration * (3 * forward + moments) + search * scoring
        fixed += drafts + whole + trials * (whole + 3 * forward * calibration)
    return _Seconds(
        fixed=_START_SECONDS + fixed / rate,
        tuning=tuning / rate,
        drafts=drafts / rate,
        swap=(rounding(start) / 5 + search * scoring) / rate,
        finalists=(drafts + spec.search.finalists * (dearest + search * scoring) + dearest - rounding(start)) / rate,
        evaluation=_PROPOSAL_SECONDS
        + _LLM_SECONDS * ("llm" in spec.proposers)
        + curve * (1 + 2 * spec.search.thorough) / rate,
    )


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
