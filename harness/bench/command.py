"""Runs a benchmark: measures this device's rates for later plans, and times the kernels or a model."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import harness_kernels
from harness.bench import kernels, model
from harness.bench.llama_cpp import LlamaBench
from harness.common import progress
from harness.common.errors import InputError
from harness.evaluate import device_rates, speed
from harness.plan import local, rates
from harness.report import Section, kernel_variants
from harness.storage import artifact
from harness.workspace import store

FORMAT_VERSION = 1


def _load(run: Path, context: int | None) -> artifact.PackedModel:
    packed = artifact.load(artifact.find(run))
    if not packed.has_kernels:
        raise InputError(f"{run} is in a method's own format, which has no kernel to time. Its report has its speed.")
    if context and context > (most := packed.arch.rope.context):
        raise InputError(f"The model of {run} has {most:,} positions. Give a --context within them.")
    return packed


def run(
    run: Path | None,
    workspace_root: Path,
    *,
    evaluations: int,
    rounds: int,
    peer_files: Sequence[tuple[Path, Path]] = (),
    beside: Sequence[Path] = (),
    context: int | None = None,
) -> Section:
    """Benchmarks the model of a `run`, or the kernels if there is none, and returns the result as JSON data.

    Args:
        run: A run's folder, or an artifact's.
        workspace_root: Where the device's rates and the autotuned variants are kept.
        evaluations: How many variants of each main matmul are tried first.
        rounds: How often everything is timed.
        peer_files: Pairs of a `llama-bench` and a GGUF file for it.
        beside: Further runs, which are timed in turns with the first.
        context: If given, only decoding is timed, at the end of so many tokens.
    """
    if not run and (peer_files or beside or context):
        raise InputError("--llama-bench, --beside and --context are for timing a model. Give its RUN too.")
    if context and context < (least := speed.WARMING_TOKENS + speed.TIMED_AT_CONTEXT):
        raise InputError(f"--context must be at least {least}. Leave it out to decode from an empty context.")
    models = [(folder, _load(folder, context)) for folder in (run, *beside) if folder]
    peers = [LlamaBench(program, path) for program, path in peer_files]
    if context:
        for peer in peers:
            peer.require_depth()
    with store.open_workspace(workspace_root) as workspace:
        local.start_jax(shared=True)  # The peers need room too.
        if reason := harness_kernels.fallback_reason():
            progress.say(reason)
        header: Section = {"format_version": FORMAT_VERSION, "backend": harness_kernels.default_backend()}
        header["device"] = local.device_name()
        if not models:
            results = kernels.run(workspace, evaluations, rounds)
            if kernels.failures(results):
                return header | results
        measured_rates = device_rates.measure()
        if not reason:  # The XLA fallback's rates would still be used after the kernels were fixed.
            rates.remember(workspace, measured_rates)
        if models:
            subjects = [
                model.Subject(str(folder), packed, kernel_variants.reported(folder)) for folder, packed in models
            ]
            results = model.run(
                workspace, subjects, peers, measured_rates, evaluations=evaluations, rounds=rounds, context=context
            )
    return (
        header
        | results
        | {"rates": dataclasses.asdict(measured_rates) | {"decoding": measured_rates.decoding._asdict()}}
    )
