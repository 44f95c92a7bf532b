"""Times a packed model at batch 1, in turns with its peers and with the memory itself."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from harness.bench.llama_cpp import LlamaBench, Switches, Workload
from harness.common import progress
from harness.evaluate import cache, speed, timing
from harness.evolve.kernels import autotuning
from harness.plan import rates
from harness.report import Section
from harness.runtime import variants
from harness.runtime.decoder import Decoder
from harness.runtime.generation import Generator
from harness.runtime.prefill import cache_capacity
from harness.storage.artifact import PackedModel
from harness.workspace import store

DECODED = 128  # These two are llama-bench's defaults.
PROMPT = 512

Timings = dict[str, list[float]]  # The seconds for a token in each round, under "decode" and "prefill".


class Subject(NamedTuple):
    """One of our models, with the kernel variants that its run reported."""

    name: str
    model: PackedModel
    reported: Sequence[Section]


def run(
    workspace: store.Workspace,
    subjects: Sequence[Subject],
    peers: Sequence[LlamaBench],
    device_rates: rates.Rates,
    *,
    evaluations: int,
    rounds: int,
    context: int | None = None,
) -> Section:
    """Times decoding and prefill, or else decoding at the end of a `context`. The first subject is "ours"."""
    decoders, entries = zip(*(_tuned(workspace, subject, evaluations) for subject in subjects), strict=True)
    if context:
        workloads = {"decode": Workload(decoded=speed.TIMED_AT_CONTEXT, depth=context - speed.TIMED_AT_CONTEXT)}
    else:
        workloads = {"decode": Workload(decoded=DECODED), "prefill": Workload(prompt=PROMPT)}
    switches = [_fastest_switches(peer, workloads) for peer in peers]
    clocks = [_clocks(decoder, context) for decoder in decoders]
    for peer, chosen in zip(peers, switches, strict=True):
        clocks.append({kind: functools.partial(peer.seconds, work, chosen[kind]) for kind, work in workloads.items()})
    clocks.append({"decode": timing.byte_clock()})
    once = range(len(subjects), len(subjects) + len(peers)) if context else ()  # A peer has to fill its context.
    ours, *others, memory = _in_turns(clocks, rounds, once)

    model, decoder = subjects[0].model, decoders[0]
    arch, formats = model.arch, model.formats
    devices = decoder.mesh.size if decoder.mesh else 1
    token_bytes = rates.read_per_token(arch, formats.blocks, formats.tables, salient_rows=formats.salient_rows)
    if context:
        token_bytes += cache.shaped_bytes(arch, decoder.codec, 1, cache_capacity(context))
    else:
        token_bytes += DECODED / 2 * rates.kv_bytes_per_token(arch)
    predicted = device_rates.tokens_per_second(
        arch, formats.blocks, formats.tables, devices, salient_rows=formats.salient_rows
    )
    compared = [_speeds(timings) | _ratios(timings, ours) for timings in others]
    return _speeds(ours) | {
        "context": context,
        "fused": decoder.is_fused,
        "devices": devices,
        "predicted_tokens_per_second": None if context else predicted,
        "bytes_per_token": round(token_bytes),
        "bandwidth": 1 / float(np.median(memory["decode"])),
        "bandwidth_share": token_bytes / devices * timing.ratio(memory["decode"], ours["decode"]),
        "variants": entries[0],
        "beside": [{"name": subject.name} | figures for subject, figures in zip(subjects[1:], compared, strict=False)],
        "peers": [
            _described(peer) | {"settings": chosen} | figures
            for peer, chosen, figures in zip(peers, switches, compared[len(subjects) - 1 :], strict=True)
        ],
    }


def _tuned(workspace: store.Workspace, subject: Subject, evaluations: int) -> tuple[Decoder, list[Section]]:
    """Returns a model's decoder and its kernel variants. The workspace's take precedence over the reported ones."""
    model, decoder = subject.model, subject.model.decoder()
    problems = variants.problems(model.arch, model.formats, decoder.mesh.size if decoder.mesh else 1, 1)
    entries = autotuning.searched(workspace, problems, evaluations)
    entries += [entry for entry in subject.reported if all(entry["problem"] != tuned["problem"] for tuned in entries)]
    return autotuning.bound(decoder, entries), entries


def _clocks(decoder: Decoder, context: int | None) -> dict[str, timing.Clock]:
    """Returns our clocks. They decode random tokens, as llama-bench does: greedy ones can repeat, and stay cached."""
    rng, vocabulary = np.random.default_rng(0), decoder.arch.vocabulary

    def at_random(logits: np.ndarray) -> np.ndarray:
        return rng.integers(vocabulary, size=len(logits))

    if context:
        return {"decode": speed.context_clock(decoder, context, at_random)}
    generator = Generator(decoder, PROMPT)
    generator.start(np.zeros((1, 2), np.int32))  # Compiles the prefill.
    return {
        "decode": speed.decode_clock(generator, DECODED, 2, at_random),
        "prefill": speed.prefill_clock(generator, PROMPT, vocabulary),
    }


def _fastest_switches(peer: LlamaBench, workloads: Mapping[str, Workload]) -> dict[str, Switches]:
    progress.say(f"Finding {peer.project}'s fastest settings for {peer.name}")
    if (decoding := workloads["decode"]).depth:
        peer.tune(decoding._replace(depth=0))  # Only attention depends on the depth.
    return {kind: peer.tune(workload) for kind, workload in workloads.items()}


def _in_turns(clocks: Sequence[Mapping[str, timing.Clock]], rounds: int, once: Sequence[int]) -> list[Timings]:
    """Runs everyone's clocks of each kind in turns. Those at the indices `once` run in the first round only."""
    timings: list[Timings] = [{} for _ in clocks]
    for kind in clocks[0]:
        progress.say("Timing decoding" if kind == "decode" else "Timing prefill")
        of_kind = {
            i: functools.cache(own[kind]) if i in once else own[kind] for i, own in enumerate(clocks) if kind in own
        }
        for i, times in timing.in_turns(of_kind, rounds, warm=True).items():
            timings[i][kind] = times[:1] if i in once else times
    return timings


def _speeds(timings: Timings) -> Section:
    medians = {f"{kind}_tokens_per_second": 1 / float(np.median(times)) for kind, times in timings.items()}
    return medians | {"rounds": {kind: [1 / seconds for seconds in times] for kind, times in timings.items()}}


def _ratios(theirs: Timings, ours: Timings) -> Section:
    """Returns our speed over theirs."""
    return {f"{kind}_ratio": timing.ratio(times, ours[kind]) for kind, times in theirs.items()}


def _described(peer: LlamaBench) -> Section:
    about = peer.about
    build = {"program": peer.project, "build": about.build_commit, "backends": about.backend_names}
    return {"name": peer.name, "type": about.model_type, "bytes": about.model_size} | build
