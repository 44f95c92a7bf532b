"""Makes a report's plan and models again, with every choice that depended on its machine taken from its record."""

import collections
import dataclasses
import json
from pathlib import Path

import numpy as np

from harness.compress import sizes
from harness.compress.allocation.bit_allocation import BitAllocation, allocate_bits
from harness.compress.blockwise import quantize_blocks
from harness.compress.compressed import Compressed
from harness.compress.kv_cache import profile as cache_profile
from harness.compress.kv_cache.allocation import CacheAllocation, CacheAllocator
from harness.compress.recipe import of_edition
from harness.compress.sensitivity import profile
from harness.compress.sensitivity.proxy import Proxy
from harness.models.architecture import Architecture
from harness.pipeline import compilation, evaluation, flow, profiling, reporting, save_artifact
from harness.pipeline.compression import CompressedModels
from harness.pipeline.planning import Plan, plan
from harness.plan.memory import Limits
from harness.replicate import consistency
from harness.replicate.published import Published
from harness.report import Section, sections
from harness.report.record import Blueprint, Planning, Record
from harness.report.schema.method import SensitivityProfile
from harness.report.schema.run import ArtifactReport
from harness.spec.schema import Spec
from harness.storage import seal, source
from harness.storage.checkpoint import Checkpoint
from harness.workspace import store
from harness_kernels import WIDTHS
from harness_kernels.kv.format import Extent


class RebuiltReport(ArtifactReport):
    """What a rebuild measures: a report without the sections that tell of a search."""

    method: Section  # Only `predicted_kl`, and any `cache`.
    profile: SensitivityProfile


def replan(spec: Spec, recorded: Planning) -> Plan:
    """Plans for the report's device at the report's rates. The goal is not read: its constraints are in the spec."""
    device = recorded.device
    described = {"device": "recorded", "memory": device.memory, "bandwidth": device.bandwidth}
    stand_in = spec.model_copy(update={"goal": None, "hardware": spec.hardware.model_copy(update=described)})
    with of_edition(recorded.recipe_edition):
        planned = plan(stand_in).with_rates(recorded.rates)
    restored = planned.spec.model_copy(update={"goal": spec.goal, "hardware": spec.hardware})
    return dataclasses.replace(
        planned, spec=restored, deployment=dataclasses.replace(planned.deployment, device=device)
    )


def with_split(planned: Plan, record: Record) -> Plan:
    """Returns the plan with the memory split between weights and KV cache as the run split it."""
    return dataclasses.replace(
        planned, deployment=dataclasses.replace(planned.deployment, cache_choice=record.cache_bytes)
    )


def to_allocation(arch: Architecture, extent: Extent, blueprint: Blueprint) -> BitAllocation:
    """Returns a blueprint's bit allocation, with no predictions. Raises ValueError if it is not for this model."""
    recipe = blueprint.recipe
    bits, variants = blueprint.tables()
    if bits.shape != (arch.layers, len(arch.slots)) or blueprint.table_bits not in (*WIDTHS, 16):
        raise ValueError("its record does not give each of the model's matrices a width")
    if cache := blueprint.cache:
        rows = np.array(cache.code_rows)
        if len(rows) != arch.layers or not np.isin(rows, cache.recipe.shape(extent).code_rows).all():
            raise ValueError("its record does not give each layer's cache a width")
    costs = {variant: sizes.layer(arch, recipe, variant) for variant in recipe.variants}
    stored = 0
    for i, matrix in enumerate(arch.matrices):
        own = np.array([name == matrix for name, _ in arch.slots])
        if bits[:, own][~arch.present[:, i]].any():
            raise ValueError("its record gives bits to a matrix that a layer lacks")
        if not bits[:, own][arch.present[:, i]].any(1).all():
            raise ValueError("its record prunes a whole layer's matrix")
        options = collections.Counter(zip(variants[:, own].flat, bits[:, own].flat, strict=True))
        for (variant, width), count in options.items():
            if (variant, width) == ("pruned", 0):
                continue
            offered = recipe.fitted(arch, matrix, variant).widths(recipe.widths) if variant in costs else []
            if variant not in costs or not (width in offered or (width in WIDTHS and width in recipe.widths)):
                raise ValueError(f"its record has an option that the recipe lacks, {width}:{variant}")
            option = offered.index(width) if width in offered else recipe.widths.index(width)
            stored += int(costs[variant][i, option]) * count // int(own.sum())
    if recipe.encoder:
        if blueprint.encoded_bytes is None:
            raise ValueError("its record lacks the bytes that its method stored")
        stored = blueprint.encoded_bytes
    allocation = BitAllocation.unpredicted(arch, recipe, bits, variants, blueprint.table_bits)
    return dataclasses.replace(allocation, stored_bytes=stored)


def final_limits(limits: Limits, winner: BitAllocation) -> Limits:
    """Returns the limits that the baselines had. Under a floor on quality, that was the winner's size."""
    return limits if limits.kl is None else limits.of_size(winner.stored_bytes, winner.table_bits)


def rebuild_models(
    published: Published, planned: Plan, workspace: store.Workspace, checkpoint: Checkpoint, out: Path
) -> ArtifactReport:
    """Quantizes the record's winner and baselines again, measures them, and returns a `RebuiltReport`."""
    record = published.record
    planned = with_split(planned, published.record)
    texts, long, job = profiling.load_texts(planned, workspace, checkpoint, record)
    short = profile.build(job)
    extent = planned.deployment.extent
    allocator = CacheAllocator(cache_profile.build(job, short), extent) if planned.profiles_cache else None
    whole = dataclasses.replace(short, growth=allocator.profile.growth()) if allocator else short

    def compressed(blueprint: Blueprint) -> Compressed:
        model = Compressed(job, whole, to_allocation(job.arch, extent, blueprint))
        if not (allocator and blueprint.cache):
            return model
        rows = np.array(blueprint.cache.code_rows)
        return model.with_cache(CacheAllocation(allocator, blueprint.cache.recipe, rows, np.zeros(rows.shape)))

    winner = compressed(record.winner)
    baselines = {name: compressed(model) for name, model in record.baselines.items()}
    quantize_blocks([model.with_cache(None) for model in (winner, *baselines.values())])
    winner = winner.counted()
    baselines = {name: model.counted() for name, model in baselines.items()}
    models = CompressedModels(winner, baselines, save_artifact.save(winner, out))
    compiled = compilation.compile_artifact(planned.spec, workspace, out, models.artifact_sha256)
    measured = reporting.of_measurements(
        planned, job, evaluation.measure(planned, models, compiled, texts, long), texts, long
    )
    proxy = Proxy(workspace, whole, job.seed)
    limits = final_limits(record.limits, winner.allocation)
    solved = allocate_bits(proxy, winner.allocation.recipe, limits, np.array(record.emphasis))
    chosen = {"winner": dataclasses.replace(winner.allocation, losses=solved.losses)}
    chosen |= {name: model.allocation for name, model in baselines.items()}
    method = {"predicted_kl": solved.predicted_kl} | ({"cache": winner.cache.section()} if winner.cache else {})
    replica: RebuiltReport = {**measured, "method": method, "profile": sections.profile(proxy, chosen, limits)}
    return replica


def replay_search(
    published: Published, planned: Plan, workspace: store.Workspace, checkpoint: Checkpoint, out: Path
) -> ArtifactReport:
    """Repeats the whole run, search included, and returns its report.

    A search that a clock ended is given the evaluations that it had then made.
    """
    record = published.record
    if published.spec.search.time is not None:
        evaluations = min(published.measured["search"]["evaluations"], record.effort.evaluations)
        record = record.model_copy(update={"effort": dataclasses.replace(record.effort, evaluations=evaluations)})
    return flow.stages(planned, workspace, checkpoint, out, record)


def counted_as_reported(replica: ArtifactReport, artifact: Path, record: Record) -> ArtifactReport:
    """Returns the replica's sections, with the `artifact_bytes` and the verdicts that the report's release would give.

    The first release stored no seal and no named chat template in an artifact.

    Args:
        replica: what the replica measured.
        artifact: the replica's.
        record: the report's. Only the first release left a run's report unscreened.
    """
    if record.screened:
        return replica
    added = (artifact / seal.SEAL).stat().st_size
    for name, sha256 in replica["model"]["sha256"].items():
        if name.startswith(source.NAMED_TEMPLATES):
            entry_in_manifest = json.dumps({name: sha256})
            added += (artifact / name).stat().st_size + len(entry_in_manifest)
    size = replica["size"]
    replica = {**replica, "size": {**size, "artifact_bytes": size["artifact_bytes"] - added}}
    return {**replica, "claims": consistency.claims_from_scores(replica)}
