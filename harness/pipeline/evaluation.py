"""Stage 6, evaluate: measures the saved artifact, the baselines and the peers against the original."""

from typing import cast

import jax

from harness.common import progress
from harness.compress import data_free
from harness.data import passages, pinned
from harness.data.texts import LongTexts, Texts
from harness.evaluate import checked_answers, greedy, scored_model, speed
from harness.evaluate.evaluator import Evaluator, can_time_float32
from harness.evaluate.task_results import MetricError
from harness.models.architecture import Architecture
from harness.peers import opening
from harness.peers.peer import Peer
from harness.pipeline import long_context
from harness.pipeline.compilation import CompiledModel
from harness.pipeline.compression import CompressedModels
from harness.pipeline.planning import Plan
from harness.plan import generating, hardware, machine, rates
from harness.plan.runtimes import EXLLAMA
from harness.report import answers, claims, comparisons, experts, kinds, sections, verdict
from harness.report.schema.quality import AnswerItem, Answers, KindFigures, PeerEntry, PeerFiles, Quality
from harness.report.schema.run import Measurements, Scored
from harness.report.schema.speed import KernelVariant, Speed, SpeedTimings
from harness.report.schema.tasks import TaskSections
from harness.report.tasks import ORIGINAL, WINNER, Entrant
from harness.spec import testable_claims
from harness.spec.schema import Spec
from harness.storage import artifact
from harness.storage.tokenizer import Tokenizer
from harness.task_suite.suite import Suite, packed_entrant
from harness.workspace import store

_NOT_TIMED = "Decoding was not timed. harness multiplies EXL3 without a kernel, far more slowly than exllamav3 does."
_STREAMED = (
    "The packed model is too large for this machine's GPU, so it was scored a layer at a time, from its dequantized "
    "weights. What needs the whole model is left out: its speed, and its answers to the checked prompts."
)


def check_inputs(spec: Spec, arch: Architecture) -> None:
    """Refuses a bad peer or claim, and says now if the tasks will be left out."""
    names = [peer.name for peer in open_peers(spec, arch)]
    testable_claims.check(spec, names, times_original=can_time_float32(arch))
    suite, notes = _suite(spec)
    if suite:
        suite.rehearse()
    for note in notes:
        progress.say(note)


def open_peers(spec: Spec, arch: Architecture) -> list[Peer]:
    """Opens the spec's peers from their headers, under the names that they have in its report."""
    return opening.open_all(spec.evaluation.peers, arch, taken=(ORIGINAL, WINNER, *spec.evaluation.named_baselines))


def checked_peers(spec: Spec, evaluator: Evaluator) -> list[Peer]:
    """Opens the spec's peers, and refuses one whose weights show that it comes from another model."""
    opening.check_ancestry(peers := open_peers(spec, evaluator.checkpoint.arch), evaluator)
    return peers


def _suite(spec: Spec) -> tuple[Suite | None, list[str]]:
    """Loads the spec's tasks, and returns them with any notes.

    If one is unavailable, all are left out: a mean over the rest would not be comparable.
    """
    try:
        return Suite(spec.evaluation.tasks, spec.evaluation.task_items) if spec.evaluation.tasks else None, []
    except pinned.UnavailableError as error:
        return None, [_tasks_left_out(spec, error)]


def _tasks_left_out(spec: Spec, error: Exception) -> str:
    untested = ", so claims about them are not tested" if spec.claims else ""
    return f"The tasks are left out{untested}. {error}"


def measure(
    planned: Plan, models: CompressedModels, compiled: CompiledModel, texts: Texts, long: LongTexts | None
) -> Measurements:
    """Returns the report's measured sections. The winner's figures come from the artifact's own bytes."""
    spec = planned.spec
    winner = models.winner
    evaluator = winner.job.evaluator
    windows = texts.evaluation.windows
    packed = compiled.model
    key = compiled.key
    arch = packed.arch
    bits = arch.bits_per_weight(winner.allocation.stored_bytes)
    scores = evaluator.score(key, packed, windows, "Scoring the winner")
    other = evaluator.score(key, packed, texts.other.windows, "Scoring on other text")
    quality = sections.winner_quality(scores, other)
    tokenizer = Tokenizer(evaluator.checkpoint.folder)
    held_out = passages.load(tokenizer, arch, spec.evaluation.passages) if spec.evaluation.passages else None
    if held_out:
        answered = _answers(evaluator, tokenizer, key, packed, spec.evaluation.answers)
        by_kind = evaluator.kind_scores(key, packed, held_out, "Scoring each kind of text")
        quality = {**quality, **kinds.section(by_kind)}
        if answered:
            quality["answers"] = answered
    scored: Scored = {
        "size": {
            "original_bytes": evaluator.checkpoint.nbytes,
            "artifact_sha256": models.artifact_sha256,
            "artifact_bytes": compiled.artifact_bytes,
            "bits_per_weight": bits,
        },
        "quality": quality,
        "baselines": [],
        "peers": [],
        "speed": _speed(spec, evaluator, compiled),
    }
    entrants = [packed_entrant(WINNER, "winner", bits, key, packed)]
    entries = [long_context.LongContextModel(WINNER, key, winner, packed)]
    for name, baseline in models.baselines.items():
        model = baseline.model()
        baseline_bits = arch.bits_per_weight(baseline.allocation.stored_bytes)
        scores = evaluator.score(baseline.key, model, windows, f"Scoring {name}")
        other = evaluator.score(baseline.key, model, texts.other.windows, f"Scoring {name}")
        scored["baselines"].append(sections.baseline(name, baseline_bits, scores, other, quality))
        manual = claims.is_manual(name, baseline.allocation.recipe)
        entrants.append(packed_entrant(name, "baseline", baseline_bits, baseline.key, model, manual))
        entries.append(long_context.LongContextModel(name, baseline.key, baseline, model))
    for peer in checked_peers(spec, evaluator):
        scored["peers"].append(_score_peer(peer, evaluator, texts, held_out, quality))
        subject = peer.subject(evaluator)
        entrants.append(Entrant(peer.name, "peer", peer.bits_per_weight, subject, True, peer.writer(evaluator)))
    if arch.experts:
        scored["experts"] = experts.section(winner, evaluator.routing_by_window(key, packed, windows))
    task_sections, task_notes = _score_tasks(spec, evaluator, entrants)
    long_sections, long_notes = long_context.measure(spec, entries, long, planned.deployment.context)
    scored = {**scored, **task_sections, **long_sections}
    if held_out:
        quality["verdict"] = verdict.of_run(scored)
    streaming_notes = [_STREAMED] if scored_model.is_streamed(packed, windows.shape[1]) else []
    scope = claims.scope(arch, [device.device_kind for device in jax.devices()[: spec.hardware.count]])
    return {
        **scored,
        "notes": [
            *sections.better_baseline_notes(scored["baselines"], bits),
            *streaming_notes,
            *[_NOT_TIMED] * (spec.target == EXLLAMA),
            *task_notes,
            *long_notes,
        ],
        "claims": claims.section(spec.claims, arch, scored, scope),
    }


def _score_peer(
    peer: Peer, evaluator: Evaluator, texts: Texts, held_out: passages.Passages | None, winner: Quality
) -> PeerEntry:
    scores = peer.scores(evaluator, texts.evaluation.windows)
    other = peer.scores(evaluator, texts.other.windows)
    figures = sections.baseline(peer.name, peer.bits_per_weight, scores, other, winner)
    by_kind: KindFigures = kinds.section(peer.kind_scores(evaluator, held_out)) if held_out else {}
    return {**cast(PeerFiles, peer.section(evaluator.workspace)), **figures, **by_kind}


def _score_tasks(spec: Spec, evaluator: Evaluator, entrants: list[Entrant]) -> tuple[TaskSections, list[str]]:
    """Returns the sections on tasks, and notes. If a task's data or its metric fails, a note stands in for all."""
    suite, notes = _suite(spec)
    try:
        return suite.score(evaluator, entrants) if suite else ({}, notes)
    except MetricError as error:
        return {}, [_tasks_left_out(spec, error)]


def _answers(
    evaluator: Evaluator, tokenizer: Tokenizer, key: store.Key, packed: artifact.PackedModel, count: int
) -> Answers | None:
    """Has both models answer the checked prompts. One that would be streamed for each token is left out."""
    if not count or scored_model.is_streamed(packed):
        return None
    original = None
    if generating.form_of(packed.arch, machine.here()) != "streamed":
        original = greedy.of_checkpoint(evaluator.model, evaluator.checkpoint, data_free.eight_bit_decoder)
    items = checked_answers.side_by_side(evaluator, tokenizer, original, greedy.of_packed(key, packed), count)
    return answers.section(cast(list[AnswerItem], items), stand_in=original.stand_in if original else None)


def _speed(spec: Spec, evaluator: Evaluator, compiled: CompiledModel) -> Speed:
    """Times decoding, and sets it beside what this machine's rates predict for these formats."""
    arch = compiled.model.arch
    formats = compiled.model.formats
    devices = compiled.devices
    key = store.key("tuned", 1, compiled.key, [(entry["problem"], entry["winner"]) for entry in compiled.variants])
    token_bytes = rates.read_per_token(arch, formats.blocks, formats.tables, salient_rows=formats.salient_rows)
    token_bytes = round(token_bytes + rates.state_traffic(arch, speed.MEAN_CONTEXT))
    decoder = None if scored_model.is_streamed(compiled.model) or spec.target == EXLLAMA else compiled.decoder
    timings = cast(SpeedTimings, evaluator.speed(key, decoder, devices, token_bytes))
    timings = {**timings, "bytes_per_token": token_bytes, "devices": devices}
    peak = hardware.device(spec.hardware).bandwidth * spec.hardware.count
    local_rates = rates.recall(evaluator.workspace)
    predicted = None
    if local_rates:
        predicted = local_rates.tokens_per_second(
            arch, formats.blocks, formats.tables, devices, salient_rows=formats.salient_rows
        )
    return {
        **comparisons.of_speed(timings),
        **timings,
        "predicted_tokens_per_second": predicted,
        "predicted_limit_tokens_per_second": peak / token_bytes,
        "variants": cast(list[KernelVariant], compiled.variants),
    }
