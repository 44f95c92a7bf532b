"""Predicts the memory, disk and time that a run takes on a machine."""

import dataclasses
import math
from collections.abc import Sequence

from harness.common.quantities import GIB, format_duration, format_size
from harness.models.architecture import Architecture
from harness.models.weights import Computes
from harness.plan import generating, run_memory, tasks
from harness.plan.devices import CPU_OVERHEAD
from harness.plan.machine import Machine
from harness.plan.memory import Deployment
from harness.plan.rates import are_timed, kv_bytes_per_token, sequence_bytes
from harness.plan.run_memory import WORKING_BYTES
from harness.plan.runtimes import EXLLAMA
from harness.plan.work import DOWNLOAD_RATE, LONG_WINDOWS, READ_RATE, SAMPLED_CACHE_LAYERS, WRITING_BATCH, Method, Work
from harness.spec.schema import SELF, Spec
from harness.storage import source
from harness.storage.artifact_files import LINKED_FROM

FLOOR_BUILDS = 3  # The most models that are built to meet a floor on quality.
LARGEST_FLOAT32_PEER = 2 * GIB  # An original up to this size in float32 is loaded whole, and timed too.

_RETRIEVAL_PASSES = 1.6  # A context of each length, over one of the longest.
_START_SECONDS = 40.0  # Imports and compilation.
_PROPOSAL_SECONDS = 0.3
_SOLVER_SECONDS = 1e-4  # For each matrix or expert's part of one, in each evaluation.
_LLM_SECONDS = 2.0  # For each evaluation, about one in five of which is the LLM's.
_VARIANT_SECONDS = {False: 12 * 0.5, True: 12 * 3.0}  # One variant of each autotuned matmul: on a CPU, on a GPU.
_TUNING_SHARES = 16
_WRITER_BITS = (8, 6, 5, 4)  # Below these, a model that is rounded with no text writes too badly to calibrate itself.
_WRITER_SCALE_BITS = 0.25  # A scale and a zero for each 128 weights.
_WRITER_SHARES = {False: 0.85, True: 0.9}  # Of a host's memory, and of a card's. The rest is for other programs.
_LLM_BYTES = GIB  # An allowance for the search's LLM, where it runs in process.
_LARGE_BYTES = 50 * 10**9
_SAMPLE_COPIES = 8  # The profile keeps a Hessian and a Fisher for each matrix of four layers.
_PASSAGE_TOKENS = {"evaluation": 20 * 512, "budget": 12 * 512}
_TOKENS_PER_ROUND = 1200  # Of one passage of each kind.
_CHECKED_PROMPTS = 24
_WHOLE_CURVE = 4, 5  # The layers and the widths at which a recipe is tried for its allocation.
_CHECKED_TOKENS = 48, 50  # The mean lengths of a checked prompt and of its answer.
_TIMING_ARRAYS = 3  # That are held at once while the kernels are timed.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Effort:
    """The amount of the spec's optional work that its time budget buys."""

    evaluations: int
    swaps: int
    tuning: float  # A share of the recipes' passes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cost:
    """A run's predicted memory, disk and time on one machine."""

    machine: Machine
    artifact_bytes: int
    original_bytes: int  # Of the language model, as it was published.
    checkpoint_bytes: int  # With the tensors that are only carried.
    workspace_bytes: int
    out_bytes: int  # Of the run's folder, on the workspace's disk: a large artifact's blocks are then hard links.
    copied_out_bytes: int  # Of the run's folder, where it cannot link to the workspace.
    host_bytes: int
    card_bytes: int  # On the fullest card; 0 with none.
    compressing_bytes: int  # On the card, or else the host, to compress a layer. No budget changes it.
    seconds: float
    download_seconds: float  # A part of `seconds`.
    effort: Effort
    missing_memory: tuple[str, ...]  # What the run needs that the machine lacks, in words.
    missing_time: tuple[str, ...]
    streams_scoring: bool  # Whether the packed model is too large for the GPUs, and is scored a layer at a time.
    writer_bits: int | None  # The most bits at which a copy fits there to write text; None if none does.

    @property
    def can_write_text(self) -> bool:
        return self.writer_bits is not None

    @property
    def missing(self) -> tuple[str, ...]:
        """Why the machine cannot do the run; empty if it can."""
        return self.missing_memory + self.missing_time

    @property
    def disk_bytes(self) -> int:
        """With the run's folder and the workspace on one disk."""
        return self.checkpoint_bytes + self.workspace_bytes + self.out_bytes

    @property
    def is_large(self) -> bool:
        """Whether a fault that showed only at the end would waste hours."""
        return self.checkpoint_bytes >= _LARGE_BYTES


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Seconds:
    """A run's time, split into a fixed part and the prices of its optional work."""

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

    def affordable_effort(self, allowed: float, wanted: Effort) -> Effort:
        """Returns as much of the wanted effort as fits the allowed seconds.

        Tuning comes first, then swaps. Together they leave half of the spare time to the search, if it needs it.
        """
        spare = max(allowed - self.fixed, 0)
        search = self.total(dataclasses.replace(wanted, swaps=0, tuning=0)) - self.fixed
        room = max(spare / 2, spare - search)
        tuning = min(int(_TUNING_SHARES * room / self.tuning) / _TUNING_SHARES, 1.0) if self.tuning else 1.0
        swaps = min(wanted.swaps, max(int((room - tuning * self.tuning - self.drafts) / self.swap), 0))
        left = allowed - self.total(Effort(evaluations=0, swaps=swaps, tuning=tuning)) - self.finalists
        return Effort(
            evaluations=min(wanted.evaluations, max(int(left / self.evaluation), 0)), swaps=swaps, tuning=tuning
        )


def estimate(
    spec: Spec,
    deployment: Deployment,
    methods: Sequence[Method],
    machine: Machine,
    profiles_cache: bool = False,
    pace: float = 1,
    cached: int = 0,
    bought: Effort | None = None,
) -> Cost:
    """Predicts a run's cost on a machine.

    Args:
        methods: the start's, and then the baselines'.
        profiles_cache: whether the run profiles the KV cache.
        pace: as for `Work`.
        cached: the checkpoint's bytes that need no download.
        bought: the optional work to count, in place of what the time budget buys at this pace.
    """
    arch = deployment.arch
    window = spec.evaluation.window
    start = methods[0]
    artifact = deployment.artifact_bytes(deployment.block_bytes, deployment.table_bits)
    published = deployment.published
    original = published.nbytes if published else arch.parameters * arch.original_itemsize
    carried = (published and published.carried_bytes) or 0
    checkpoint = original + carried
    room = machine.card.memory if machine.card else machine.host_memory
    writer_room = _WRITER_SHARES[bool(machine.card)] * (room or math.inf)
    writers = {bits: _writer_bytes(deployment, machine, window, bits) for bits in _WRITER_BITS}
    writer_bits = next((bits for bits, size in writers.items() if size <= writer_room), None)
    mixed_in = spec.data.mixed_in
    tokens = (spec.data.calibration_windows + spec.data.search_windows + mixed_in) * window

    reach = min(deployment.context, arch.rope.context)
    long_tokens = reach if spec.long_windows or spec.retrieval_contexts else 0
    if profiles_cache:
        long_tokens = reach * LONG_WINDOWS

    stored_bytes = round(artifact * deployment.footprint.excess)
    written_windows = [spec.data.mixture_windows, spec.evaluation.windows if spec.data.evaluation == SELF else 0]
    writer = writers[writer_bits] if writer_bits and (any(written_windows) or spec.data.written_roles) else 0
    generator = max(writer, _answering_bytes(spec, deployment, machine))
    streams = run_memory.is_streamed(arch, stored_bytes, machine, window)
    whole_models = max(generator, _scoring_bytes(deployment, machine, artifact, streams))
    most_tokens = max(tokens, long_tokens)
    host = compressing = _host_bytes(deployment, machine, most_tokens)
    card = 0
    if machine.card:
        compressing = _card_bytes(
            spec, arch, methods, machine.card.memory, most_tokens, reach if long_tokens else window
        )
        card = max(compressing, whole_models)
    else:
        host = max(host, whole_models)
        if any(method.model_passes for method in methods):
            heads = 8 * arch.table_weights + 4 * tokens * arch.stream_width
            blocks = max(run_memory.kept_block_bytes(arch, machine.host_memory), 8 * arch.largest_block_weights)
            host = max(host, WORKING_BYTES + heads + blocks)
    if spec.hardware.device == "local" and are_timed(spec, arch):
        host = max(host, CPU_OVERHEAD + _TIMING_ARRAYS * machine.timing_bytes)
    missing_memory = []
    missing_time = []
    if machine.host_memory and host > machine.host_memory:
        available = format_size(machine.host_memory)
        missing_memory.append(f"{format_size(host)} of host memory; {machine.name} has {available}")
    if machine.card and card > machine.card.memory:
        available = format_size(machine.card.memory) + (" on each" if machine.cards > 1 else "")
        missing_memory.append(f"{format_size(card)} on a GPU; {machine.name} has {available}")

    download = 0.0 if source.is_local(spec.model.source) else max(checkpoint - cached, 0) / DOWNLOAD_RATE
    work = Work(arch, window, machine, pace)
    seconds = _seconds(spec, work, methods, mixed_in, artifact)
    writing = work.writing(written_windows, writer_bits + _WRITER_SCALE_BITS) if writer and writer_bits else 0
    splits = len(deployment.splits()) > 1
    long_seconds = _long_seconds(spec, Work(arch, reach, machine, pace), len(methods), profiles_cache, splits)
    seconds = dataclasses.replace(seconds, fixed=seconds.fixed + writing + long_seconds + download)
    effort = Effort(evaluations=spec.search.evaluations, swaps=spec.search.swaps if start.variants else 0, tuning=1.0)
    if (allowed := spec.budget.time) is not None:
        effort = bought or seconds.affordable_effort(allowed, effort)
        if seconds.fixed > allowed:
            missing_time = [f"about {format_duration(seconds.fixed)}; c.budget.time allows {format_duration(allowed)}"]

    profiled = arch.layers * (spec.data.search_windows + mixed_in // 4) * window
    spilled = 4 * (int(arch.columns_used_by(0).sum()) * profiled + 5 * arch.stream_width * tokens)
    spilled += reach * (4 * arch.hidden * spec.long_windows + (kv_bytes_per_token(arch) if profiles_cache else 0))
    # A winner is written beside the artifact that it replaces.
    copies = (stored_bytes + carried) * (2 if spec.search.early_artifact else 1)
    return Cost(
        machine=machine,
        artifact_bytes=artifact,
        original_bytes=original,
        checkpoint_bytes=checkpoint,
        workspace_bytes=_model_count(spec, methods, effort) * stored_bytes + spilled + 12 * _hessian_bytes(deployment),
        out_bytes=artifact + carried - deployment.block_bytes if deployment.block_bytes >= LINKED_FROM else copies,
        copied_out_bytes=copies,
        host_bytes=host,
        card_bytes=card,
        compressing_bytes=compressing,
        seconds=seconds.total(effort),
        download_seconds=download,
        effort=effort,
        missing_memory=tuple(missing_memory),
        missing_time=tuple(missing_time),
        streams_scoring=streams,
        writer_bits=writer_bits,
    )


def _hessian_bytes(deployment: Deployment) -> int:
    """Returns the size of the Hessians of a block's matrices, with one expert."""
    return 4 * sum(columns**2 for _, _, columns in deployment.arch.shapes.values())


def _shards(deployment: Deployment, machine: Machine) -> int:
    """Returns the number of this machine's devices over which a whole model is sharded."""
    return deployment.count if machine.cards >= deployment.count else 1


def _writer_bytes(deployment: Deployment, machine: Machine, window: int, bits: int) -> int:
    """Returns what one device holds while a copy with `bits` bits writes a batch of windows."""
    arch = deployment.arch
    blocks = arch.block_weights * (bits + _WRITER_SCALE_BITS)
    tables = (arch.parameters - arch.block_weights) * (8 + _WRITER_SCALE_BITS)
    shards = _shards(deployment, machine)
    cache = WRITING_BATCH * sequence_bytes(arch, window) // shards
    return WORKING_BYTES + round((blocks + tables) / 8) // shards + max(cache, run_memory.packing_bytes(arch))


def _answering_bytes(spec: Spec, deployment: Deployment, machine: Machine) -> int:
    """Returns what one device holds while the original answers the checked prompts, in a form that fits it."""
    form = generating.form_of(deployment.arch, machine)
    if not (spec.evaluation.passages and spec.evaluation.answers) or form == "streamed":
        return 0
    return WORKING_BYTES + generating.held_bytes(deployment.arch, machine, form)


def _scoring_bytes(deployment: Deployment, machine: Machine, artifact: int, streams: bool) -> int:
    """Returns a device's peak in evaluation: for the whole packed model, its logits, or a small original beside it."""
    arch = deployment.arch
    float32_peer = 4 * arch.parameters if 4 * arch.parameters <= LARGEST_FLOAT32_PEER else 0
    return max(
        0 if streams else deployment.scoring_bytes(artifact, _shards(deployment, machine)),
        WORKING_BYTES + 6 * arch.table_weights - 2 * arch.per_layer_table_weights,
        WORKING_BYTES + (float32_peer and float32_peer + artifact),
    )


def _host_bytes(deployment: Deployment, machine: Machine, tokens: int) -> int:
    """Returns the host's peak while a layer is compressed, on a GPU or on the host itself."""
    arch = deployment.arch
    inner = max(
        (m.columns for m in arch.matrices.values() if m.computes is Computes.MLP_OUTPUT and not m.experts), default=0
    )
    traces = 4 * tokens * (7 * arch.hidden + 5 * arch.stream_width + inner)
    if not machine.card:
        kept = (run_memory.kept_activation_bytes(layer.moe, tokens) for layer in arch.layer_kinds if layer.moe)
        traces += max(kept, default=0)
    # An MoE layer stays as it is stored, beside its packed form. A dense one is in float32 too.
    dense_layer = 10 * max((layer.weight_count for layer in arch.layer_kinds if not layer.moe), default=0)
    layer = max(dense_layer, (arch.original_itemsize + 2) * arch.largest_block_weights)
    if not machine.card:  # A wide matrix is quantized in its layer's place.
        wide = (m for m in arch.matrices.values() if run_memory.is_wide(m.rows, m.columns))
        layer = max(layer, *(run_memory.rounding_bytes(m.rows, m.columns) for m in wide), 0)
    return WORKING_BYTES + layer + traces + _SAMPLE_COPIES * _hessian_bytes(deployment)


def _card_bytes(
    spec: Spec, arch: Architecture, methods: Sequence[Method], memory: int, tokens: int, window: int
) -> int:
    """Returns the peak of a card with `memory` over the steps that hold no whole model."""
    tries_tuning = bool(spec.search.trials and spec.search.evaluations)
    tunes = tries_tuning or any(method.block_passes for method in methods)
    distils = any(method.model_passes for method in methods)
    peaks = run_memory.compression_peaks(arch, memory, tokens=tokens, window=window, tunes=tunes, distils=distils)
    has_llm = spec.search.evaluations and "llm" in spec.proposers and not (spec.llm.base_url or spec.llm.replay)
    return WORKING_BYTES + max(peaks.values()) + (_LLM_BYTES if has_llm else 0)


def _rebuilds(spec: Spec) -> int:
    """Returns the most further models that a run builds to meet `c.budget.kl`."""
    return FLOOR_BUILDS - 1 if spec.budget.kl else 0


def _model_count(spec: Spec, methods: Sequence[Method], effort: Effort) -> int:
    """Returns the number of packed models that a run stores."""
    count = sum(2 if method.model_passes else 1 for method in methods) + _rebuilds(spec)
    searched = spec.search.finalists + 1 + 2 * spec.search.trials
    if spec.search.early_artifact:
        searched = (2 if methods[0].model_passes else 1) + _rebuilds(spec)
    return count + (searched if effort.evaluations > 0 else 0) + (effort.swaps + 2 if effort.swaps else 0)


def _evaluation_seconds(spec: Spec, work: Work, models: int, artifact: int) -> float:
    """Predicts the evaluation stage's time for the original, the peers, and so many packed `models`."""
    evaluation = spec.evaluation.windows * work.window
    peers = len(spec.evaluation.peers)
    seconds = work.forward(evaluation) + (models + peers) * work.scoring(evaluation)
    seconds += (1 + peers) * tasks.seconds(spec, work) + models * tasks.seconds(spec, work, artifact)
    # The winner is also read to be linked, hashed, scored on other text, compared by its routes, and timed.
    return seconds + (2 + peers) * work.reading + (5 + models) * artifact / READ_RATE


def _passage_tokens(spec: Spec, name: str) -> int:
    """Estimates the tokens in the windows of a shipped set of passages, for a usual tokenizer."""
    return min(_PASSAGE_TOKENS[name], spec.evaluation.passages * _TOKENS_PER_ROUND)


def _verdict_seconds(spec: Spec, work: Work, artifact: int) -> float:
    """Predicts the time for the passages of the original, the winner and the peers, and for the checked answers."""
    if not (tokens := _passage_tokens(spec, "evaluation")):
        return 0.0
    peers = len(spec.evaluation.peers)
    replies = min(spec.evaluation.answers, _CHECKED_PROMPTS)
    seconds = work.forward(tokens) + (1 + peers) * (work.scoring(tokens) + work.reading) + artifact / READ_RATE
    if run_memory.is_streamed(work.arch, artifact, work.machine, work.window):
        return seconds
    seconds += generating.seconds(work, replies, *_CHECKED_TOKENS, artifact, is_exl3=spec.target == EXLLAMA)
    if generating.form_of(work.arch, work.machine) != "streamed":
        seconds += generating.seconds(work, replies, *_CHECKED_TOKENS)
    return seconds


def _kl_budget_seconds(spec: Spec, work: Work, artifact: int) -> float:
    """Predicts the time to check `c.budget.kl` on passages: for the original, each build and each finalist."""
    if not (spec.budget.kl and (tokens := _passage_tokens(spec, "budget"))):
        return 0.0
    models = FLOOR_BUILDS + (spec.search.finalists + 1 if spec.search.evaluations else 0)
    return work.forward(tokens) + work.reading + models * (work.scoring(tokens) + artifact / READ_RATE)


def _seconds(spec: Spec, work: Work, methods: Sequence[Method], mixed_in: int, artifact: int) -> _Seconds:
    """Predicts the time of all work at the evaluation's window length."""
    arch = work.arch
    window = work.window
    start = methods[0]
    reading = work.reading
    calibration = window * (spec.data.calibration_windows + mixed_in)
    search = window * spec.data.search_windows
    statistics = work.statistics(calibration)
    scoring = work.scoring(search) + artifact / READ_RATE

    def tuned(method: Method) -> float:
        forward = work.forward(calibration)
        return 3 * forward * method.block_passes + work.distilling(calibration) * method.model_passes

    fixed = _evaluation_seconds(spec, work, len(methods), artifact)
    fixed += _verdict_seconds(spec, work, artifact) + _kl_budget_seconds(spec, work, artifact)
    fixed += work.profile(calibration, search) + 3 * reading  # One reading is for the checkpoint's hashes.
    if any(not method.sequential for method in methods):
        fixed += statistics + reading
    built = [*methods, *[start] * _rebuilds(spec)]
    for method in built:
        fixed += work.sweep(method, calibration) + reading if method.sequential else work.rounding(method)
        fixed += max(method.variants, 1) * work.curve + method.is_exl3 * work.exl3_curve(*_WHOLE_CURVE)
    if start.is_exl3 and spec.budget.embedding_bits < 16:
        fixed += work.exl3_encoding(arch.vocabulary, arch.hidden)
    drafts = work.statistics(work.draft_tokens(calibration)) + work.rounding(start) + 2 * (scoring + reading)
    with_trellis = dataclasses.replace(start, trellis=True)  # A search may find one.
    rounding = work.rounding(with_trellis)
    if trials := min(spec.search.trials, spec.search.evaluations):  # At worst each is a tuned model, after a plain one.
        whole = work.sweep(dataclasses.replace(with_trellis, sequential=True), calibration) + reading + scoring
        fixed += drafts + whole + trials * (whole + 3 * work.forward(calibration))
    finalists = drafts + spec.search.finalists * (rounding + scoring) + rounding - work.rounding(start)
    if spec.search.early_artifact:  # A second model, and both it and the first against the original.
        second = work.sweep(with_trellis, calibration) + tuned(start) + reading
        finalists = (1 + _rebuilds(spec)) * second + work.forward(search) + reading + 4 * scoring
    return _Seconds(
        fixed=_START_SECONDS + fixed + spec.kernel_evaluations * _VARIANT_SECONDS[bool(work.machine.cards)],
        tuning=sum(map(tuned, built)),
        drafts=drafts,
        swap=work.rounding(start) / 5 + scoring,
        finalists=finalists,
        evaluation=_PROPOSAL_SECONDS
        + _SOLVER_SECONDS * arch.matrix_count
        + (_LLM_SECONDS if "llm" in spec.proposers else 0)
        + (work.curve + start.is_exl3 * work.exl3_curve()) * (3 if spec.search.thorough else 1),
    )


def _long_seconds(spec: Spec, work: Work, models: int, profiles_cache: bool, splits: bool) -> float:
    """Predicts the time of all work at the workload's context, which is `work.window`."""
    one_pass = work.forward(work.window) + work.reading
    trials = min(spec.search.trials, spec.search.evaluations)
    scored = spec.long_windows * (1 + models * (2 if spec.evaluation.cache_alone else 1))
    if trials and spec.wants_long_context:
        scored += 2 + trials
    if splits:
        scored += 2
    retrievals = spec.retrieval_contexts * (1 + models) * _RETRIEVAL_PASSES
    probes = 2 * spec.cache_evaluations * SAMPLED_CACHE_LAYERS / work.arch.layers + 2 * (1 + models)
    cache_design = LONG_WINDOWS * one_pass + (probes + 4 * LONG_WINDOWS) * work.probing if profiles_cache else 0.0
    return cache_design + scored * (one_pass + work.logits(min(work.window, 2048))) + retrievals * one_pass
