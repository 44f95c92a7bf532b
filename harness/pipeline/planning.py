"""Stage 1, plan: works out what fits and what a run will cost. It imports little, so `harness plan` is quick."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.common.errors import InputError
from harness.common.quantities import format_size
from harness.compress import moe_correction, sizes, targets
from harness.compress.custom import files as recipe_files
from harness.compress.kv_cache import recipe as cache_recipe
from harness.compress.kv_cache.recipe import CacheRecipe
from harness.compress.operators import Correct, Exl3, GgmlTypes, Gptq, Trellis, feedback, ggml_rounding
from harness.compress.recipe import CLASSES, Recipe, Steps
from harness.goal import analyst
from harness.goal.constraints import ParsedGoal
from harness.llm import clients
from harness.models import families
from harness.models.architecture import Architecture
from harness.models.weights import Matrix
from harness.pipeline import custom_methods, other_runtime, source_format
from harness.plan import disk, exl3_time, gpu, hardware, memory, rates, runtimes, tasks, work
from harness.plan.cost import Cost
from harness.plan.devices import Device
from harness.plan.feasibility import PUBLIC_TEXTS, Feasibility
from harness.plan.machine import Machine, here
from harness.spec import testable_claims
from harness.spec.schema import CONFIG_OWNER, SELF, Spec, recipe_name
from harness.storage import published, source
from harness.storage.published import Published
from harness.workspace import files, store
from harness_kernels import TILE, WIDTHS, round_up

# The keys of `Plan.section` that depend on the machine that made the plan, and not only on the spec and its device.
MACHINE_KEYS = (
    *("fits", "nearest", "run_fits", "run_needs", "run_on", "run_assumes", "missing"),
    *("host_bytes", "card_bytes", "disk_bytes", "carried_bytes"),
    *("seconds", "seconds_range", "download_seconds", "evaluations"),
    *("decode_tokens_per_second_range", "half_context_tokens_per_second_range"),  # Their constants are not recorded.
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """A spec with all that follows from it and from the model's config: recipes, memory budgets and costs."""

    spec: Spec
    config: Mapping[str, Any]  # The model's.
    published: Published
    start: Recipe
    baselines: dict[str, Recipe]
    recipe_texts: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Of those that are files, by name.
    deployment: memory.Deployment
    machine: Machine  # The one that made the plan.
    goal: ParsedGoal
    exchanges: list[clients.Exchange]  # With the LLM that read the goal.
    adjustments: tuple[str, ...] = ()  # What was changed in the spec, and why.
    pace: float = 1.0  # The dry run's measured time, over its predicted time.
    missing_disk: str | None = None  # What this machine's disks lack, if they have been looked at.

    def adjusted(self, note: str, section: str, **values: object) -> "Plan":
        """Returns the plan with other values in a section of its spec, and a note that says why.

        The values must not affect the deployment.
        """
        spec = _with_values(self.spec, section, **values)
        return dataclasses.replace(self, spec=spec, adjustments=(*self.adjustments, note))

    @property
    def start_cache(self) -> CacheRecipe | None:
        return _start_cache(self.spec, self.deployment.arch)

    def baseline_cache(self, name: str) -> CacheRecipe | None:
        """Returns a baseline's KV cache recipe. One that has none gets KIVI's, if the winner's cache is packed."""
        if self.spec.target != runtimes.OWN or self.deployment.arch.why_cache_is_not_packed:
            return None
        own = recipe_files.kv_recipe(self.spec.evaluation.named_baselines[name])
        return own or (cache_recipe.shipped("kivi") if self.deployment.packs_cache else None)

    @property
    def profiles_cache(self) -> bool:
        """Whether the run measures the KV cache's profile, at a long context."""
        return self.calibrates_on_long_text and not self.deployment.arch.why_cache_is_not_packed

    @property
    def calibrates_on_long_text(self) -> bool:
        """Whether any recipe of the run can need statistics at a long context."""
        spec = self.spec
        recipes = (self.start, *self.baselines.values())
        packs_cache = any(split.packs_cache for split in self.deployment.splits()) or any(
            map(self.baseline_cache, self.baselines)
        )
        has_long_trials = spec.wants_long_context and spec.search.trials and spec.search.evaluations
        return bool(packs_cache or has_long_trials) or any(
            weights_recipe.distance_protection or weights_recipe.long_calibration for weights_recipe in recipes
        )

    @property
    def takes_timings(self) -> bool:
        return rates.are_timed(self.spec, self.deployment.arch)

    @property
    def rates_key(self) -> store.Key:
        """Returns the key of the rates that this run's first attempt used.

        Rates steer a search that wants speed, so they are stored for it to resume after a new timing.
        """
        spec = self.spec
        return store.key("run-rates", 1, self.config, spec.hardware, spec.workload, spec.budget, spec.objectives)

    def with_rates(self, device_rates: rates.Rates) -> "Plan":
        """Returns the plan with its deployment worked out again from other kernel rates."""
        deployment = _deployment(
            self.spec, self.deployment.arch, self.published, self.deployment.device, self.start, device_rates
        )
        return dataclasses.replace(self, deployment=deployment).with_room_for_run()

    def with_room_for_run(self) -> "Plan":
        """Returns the plan with fewer bits for the weights, if they would leave no memory for scoring them."""
        return dataclasses.replace(self, deployment=self.verdict.with_room_for_run().deployment)

    def with_public_evaluation(self) -> "Plan":
        """Returns the plan with a public evaluation text, if the model is too large for its GPUs to write one."""
        cost = self.verdict.cost
        is_possible = self.deployment.fits and cost.machine.card and not cost.missing_memory
        if self.spec.data.evaluation != SELF or cost.can_write_text or not is_possible:
            return self
        text = PUBLIC_TEXTS["evaluation"]
        note = f"The model is too large to write its own text on {cost.machine.name}, so c.data.evaluation is {text}."
        return self.adjusted(note, "data", evaluation=text)

    def with_stored_rates(self, workspace_root: Path) -> "Plan":
        """Returns the plan with the workspace's measured rates, if it has any that apply."""
        if not store.exists(workspace_root):
            return self
        with store.inspect(workspace_root) as workspace:
            stored = rates.recall(workspace, self.rates_key)
            if not stored and self.takes_timings:
                stored = rates.recall(workspace, rates.key_of(self.deployment.device.name))
        return self.with_rates(stored) if stored else self

    def with_disks_checked(self, workspace_root: Path) -> "Plan":
        """Returns the plan with what this machine's disks lack, taking the run's folder to be beside the workspace."""
        if (cost := self.cost).missing:
            return self
        stored = files.folder_size(workspace_root) if store.exists(workspace_root) else 0
        needs = {workspace_root: max(cost.workspace_bytes - stored, 0) + cost.out_bytes}
        lacking = disk.shortfall(needs | disk.download(self.spec.model, cost.checkpoint_bytes))
        return dataclasses.replace(self, missing_disk=lacking)

    @property
    def verdict(self) -> Feasibility:
        """Returns the analysis of where the run fits, and what it costs there."""
        return Feasibility(
            spec=self.spec,
            deployment=self.deployment,
            methods=[method(each, self.deployment.arch) for each in (self.start, *self.baselines.values())],
            profiles_cache=self.profiles_cache,
            here=self.machine,
            pace=self.pace,
            cached_bytes=source.cached_bytes(self.spec.model.source, self.spec.model.revision),
            missing_disk=self.missing_disk,
        )

    @property
    def cost(self) -> Cost:
        """Returns the run's cost on this machine."""
        return self.verdict.cost_here

    @property
    def goal_section(self) -> dict[str, Any]:
        """Returns the report's `goal` section, or nothing if the spec has no goal."""
        constraints = {key: dataclasses.asdict(constraint) for key, constraint in self.goal.constraints.items()}
        exchanges = [exchange.model_dump() for exchange in self.exchanges]
        return {"goal": {"constraints": constraints, "exchanges": exchanges}} if self.spec.goal else {}

    @property
    def section(self) -> dict[str, Any]:
        """Returns the report's `plan` section."""
        deployment = self.deployment
        verdict = self.verdict
        cost = verdict.cost
        notes = [
            *source_format.notes(self.published, self.start),
            *hardware.notes(self.spec.hardware),
            *deployment.notes(),
        ]
        notes += _low_bits_notes(deployment, self.start)
        notes += tasks.notes(self.spec, deployment.arch, cost.machine)
        goal_notes = (
            f"The goal's {constraint.phrase!r} sets c.{key} = {constraint.value!r}."
            for key, constraint in self.goal.constraints.items()
        )
        parts = deployment.parts(deployment.block_bytes)
        short_context = min(rates.SHORT_CONTEXT, deployment.context / 2)
        return {
            "fits": deployment.fits and verdict.run_fits is not False,
            "result_fits": deployment.fits,
            "run_fits": verdict.run_fits,
            "parameters": deployment.arch.parameters,
            **source_format.section(deployment.arch, self.published, self.start),
            "device": deployment.device.name,
            "runtimes": other_runtime.readers(self.start, deployment),
            "capacity_bytes": deployment.capacity,
            "device_bytes": [sum(parts.values())] * deployment.count,
            "parts_bytes": parts,
            "bits_per_weight": deployment.arch.bits_per_weight(deployment.block_bytes),
            "bits_by_class": _bits_by_class(deployment, self.start),
            "memory_cut": 1 - cost.artifact_bytes / cost.original_bytes,
            "embedding_bits": deployment.table_bits,
            "context": deployment.context,
            "batch": deployment.batch,
            "kv_bytes_per_token": deployment.kv_bytes_per_token,
            "kv_bits": deployment.kv_bits,
            "decode_tokens_per_second": deployment.tokens_per_second(short_context),
            "half_context_tokens_per_second": deployment.tokens_per_second(deployment.context / 2),
            "decode_tokens_per_second_range": deployment.speed_range(short_context),
            "half_context_tokens_per_second_range": deployment.speed_range(deployment.context / 2),
            "rates": "measured" if deployment.rates.measured else "assumed",
            "run_on": cost.machine.name,
            "run_needs": verdict.needs,
            "run_assumes": verdict.assumptions,
            "host_bytes": cost.host_bytes,
            "card_bytes": cost.card_bytes,
            "disk_bytes": cost.disk_bytes,
            "seconds": cost.seconds,
            "seconds_range": verdict.seconds_range,
            "download_seconds": cost.download_seconds,
            "evaluations": cost.effort.evaluations,
            "missing": verdict.missing_here,
            "instead": self.spec.instead if verdict.missing_here else None,
            "nearest": verdict.changes(),
            "notes": [*self.goal.notes, *goal_notes, *self.adjustments, *notes],
        }


def plan(spec: Spec, workspace_root: Path | None = None) -> Plan:
    """Plans a run from the model's config, reading no weights. The plan's spec includes the goal's constraints."""
    parsed_goal, exchanges = analyst.read(spec, workspace_root)
    spec = parsed_goal.spec
    spec_config = parsed_goal.spec.model.config
    notes = list[str]()
    texts = recipe_files.texts([spec.search.start, *spec.evaluation.baselines])
    start = recipe_files.weights_recipe(spec.search.start)
    baselines = {name: recipe_files.weights_recipe(given) for name, given in spec.evaluation.named_baselines.items()}
    start_name = recipe_name(spec.search.start)
    custom_methods.check(spec, {start_name: start, **baselines})
    testable_claims.check(spec)
    tasks.sizes(spec)  # It refuses a task that is unknown, or that would run the model's code.
    name = spec.model.source
    if spec_config and (source.is_local(name) or spec_config.get(CONFIG_OWNER, name) != name):
        spec = _with_values(spec, "model", config=None)
    config = spec.model.config or source.config(name, spec.model.revision)
    arch = families.from_config(config, spec.hardware.count)
    if spec.model.config:  # The plan then needs no network.
        checkpoint = published.from_config(config, arch, name)
    else:
        checkpoint = published.find(config, arch, name, spec.model.revision)
    if start.numbers in runtimes.FLOATS and spec.target != "vllm":
        raise InputError(f'The recipe {start_name} asks for {start.numbers}, which needs c.target = "vllm".')
    if spec.target != runtimes.OWN:
        notes += _target_notes(spec, arch)
        if spec.target == runtimes.EXLLAMA:
            notes += other_runtime.exl3_notes(config, arch)
    elif not arch.can_rotate_stream:
        folding = (name for name, each in {start_name: start, **baselines}.items() if each.fold)
        notes += [
            f"No rotation can be folded into this model, so the recipe {name} does without fold." for name in folding
        ]
    start = _recipe(spec.search.start, spec, arch).at_rate(spec.budget.bits_per_weight or WIDTHS[-1])
    baselines = {name: _recipe(given, spec, arch) for name, given in spec.evaluation.named_baselines.items()}
    if spec_config and families.from_config(spec_config).parameters != arch.parameters:
        spec, changes = _for_another_model(spec, arch, start)
        notes += changes
    notes += _cache_notes(spec, arch, {start_name: start, **baselines})
    deploy = functools.partial(
        _deployment, arch=arch, checkpoint=checkpoint, device=hardware.checked_device(spec.hardware)
    )
    if start.encoder:
        start = custom_methods.at_budget(start, deploy(spec, start=start))
        spec = _with_values(spec, "search", evaluations=0, swaps=0, trials=0, early_artifact=False)
        notes.append(custom_methods.note(start_name, arch))
    else:
        start = source_format.starting_recipe(spec, start, checkpoint, lambda each: deploy(spec, start=each))
    if spec.target != runtimes.OWN:
        start, changes = other_runtime.starting_recipe(spec, start, checkpoint, lambda each: deploy(spec, start=each))
        notes += changes
    if start.kept:
        spec = _with_values(spec, "search", evaluations=0, swaps=0, trials=0)
    if spec.search.early_artifact and (spec.search.swaps or spec.search.trials):
        spec = _with_values(spec, "search", swaps=0, trials=0)
        notes.append("With c.search.early_artifact no drafts are packed, so there are no swaps and no trials.")
    deployment = deploy(spec, start=start)
    planned = Plan(
        spec=spec,
        config=config,
        published=checkpoint,
        start=start,
        baselines={name: custom_methods.at_budget(each, deployment) for name, each in baselines.items()},
        recipe_texts=texts,
        deployment=deployment,
        machine=here(),
        goal=parsed_goal,
        exchanges=exchanges,
        adjustments=tuple(notes),
    )
    return planned.with_room_for_run().with_public_evaluation()


def _target_notes(spec: Spec, arch: Architecture) -> list[str]:
    """Returns notes on what the spec loses under another runtime. Raises if it needs what that runtime lacks."""
    target = spec.target
    runtime = runtimes.RUNTIMES[spec.target]
    runtimes.check(target, arch)
    if (spec.budget.kv_bits or 16) < 16:
        raise InputError(
            f"{target} cannot load harness's packed KV cache. Remove c.budget.kv_bits, or set "
            f'c.target = "{runtimes.OWN}".'
        )
    if (limit := runtime.longest_context(arch)) and limit < max(spec.workload.context or 0, spec.evaluation.window):
        raise InputError(
            f"{target} computes what this model does only up to {limit} tokens. Keep c.workload.context and "
            f'c.evaluation.window within that, or set c.target = "{runtimes.OWN}".'
        )
    notes = [f"Sizes are those of the {runtime.export} export. Speeds are harness's own: {target} has not been timed."]
    for name in dict.fromkeys((spec.search.start, *spec.evaluation.baselines)):
        lost = targets.losses(name, arch, target)
        if recipe_files.kv_recipe(name):
            lost.append("its packed cache")
        if lost:
            notes.append(f"For {target}, the recipe {recipe_name(name)} does without {', '.join(lost)}.")
    if (most_bits := max(_embedding_bit_options(spec, arch))) > spec.budget.embedding_bits:
        notes.append(f"For {target}, the embedding and the head have {most_bits} bits.")
        if most_bits == 16 and runtime.packs_tables(arch, 4):
            notes.append(
                "c.budget.embedding_bits = 4 would pack them, but transformers could then not load the export."
            )
    if runtime.model_wide(arch):
        notes.append("All experts share one width and size of group, so that transformers can unpack them too.")
    return notes


def _recipe(name: str, spec: Spec, arch: Architecture) -> Recipe:
    """Returns a shipped recipe or a file's, as it suits the model, the spec's target and its calibration text."""
    tokens = (spec.data.calibration_windows + spec.data.mixed_in) * spec.evaluation.window
    return targets.named(name, arch, spec.target).for_text(tokens)


def _deployment(
    spec: Spec,
    arch: Architecture,
    checkpoint: Published,
    device: Device,
    start: Recipe,
    measured: rates.Rates | None = None,
) -> memory.Deployment:
    """Returns the memory budgets of the deployed model.

    A search that ignores speed ends with the codebook that loses least, so it is given the default recipe's speed.
    """
    device_rates = measured or rates.assumed(device)
    may_change_codebook = spec.search.evaluations and not spec.wants_speed and spec.target == runtimes.OWN
    ends_as = targets.named("default", arch, spec.target) if may_change_codebook else None
    footprint = sizes.footprint(arch, start, _embedding_bit_options(spec, arch), device_rates.decoding, ends_as)
    cache = _start_cache(spec, arch)
    deployment = memory.deployment(spec, arch, footprint, device, device_rates, cache.shapes if cache else None)
    deployment = dataclasses.replace(deployment, published=checkpoint)
    if cache or spec.target != runtimes.OWN or arch.why_cache_is_not_packed:
        return deployment
    return dataclasses.replace(deployment, spare_packings=cache_recipe.usual().shapes)


def _low_bits_notes(deployment: memory.Deployment, start: Recipe) -> list[str]:
    """Returns a note if the budget in bits is too small for the recipe, but would do with rates under 2 bits."""
    arch = deployment.arch
    if not deployment.bits_limit or deployment.bits_limit >= arch.bits_per_weight(deployment.footprint.least):
        return []
    least = arch.bits_per_weight(sizes.totals(arch, start.model_copy(update={"low_bits": True}))[0])
    if deployment.bits_limit < least:
        return []
    return ['This budget needs rates under 2 bits. As c.search.start, name a recipe\'s file with "low_bits": true.']


def _cache_notes(spec: Spec, arch: Architecture, recipes: Mapping[str, Recipe]) -> list[str]:
    """Returns notes on a cache that cannot be packed. Raises if the budget asks for that."""
    notes = []
    if reason := arch.why_cache_is_not_packed:
        if (spec.budget.kv_bits or 16) < 16:
            raise InputError(f"This model's cache cannot be packed: {reason}. Remove c.budget.kv_bits.")
        if spec.wants_long_context or any(map(recipe_files.kv_recipe, [spec.search.start, *spec.evaluation.baselines])):
            notes.append(f"The KV cache keeps 16 bits, and is not packed: {reason}.")
        protecting = (name for name, weights_recipe in recipes.items() if weights_recipe.distance_protection)
        notes += [f"For this model, the recipe {name} does without distance_protection." for name in protecting]
    if arch.recurrent_values:
        size = format_size(rates.sequence_bytes(arch, 0))
        notes.append(f"The KV cache's memory includes a recurrent state of {size} for each sequence, in float32.")
    return notes


def _start_cache(spec: Spec, arch: Architecture) -> CacheRecipe | None:
    """Returns the starting recipe for the KV cache, or None if the cache is to keep its 16 bits."""
    own = recipe_files.kv_recipe(spec.search.start)
    asked = spec.budget.kv_bits or spec.wants_long_context
    if spec.budget.kv_bits == 16 or spec.target != runtimes.OWN or arch.why_cache_is_not_packed:
        return None
    return own or (cache_recipe.usual() if asked else None)


def _with_values(spec: Spec, section: str, **values: object) -> Spec:
    return spec.model_copy(update={section: getattr(spec, section).model_copy(update=values)})


def _for_another_model(spec: Spec, arch: Architecture, start: Recipe) -> tuple[Spec, list[str]]:
    """Relaxes the settings that a substitute model cannot meet, and returns the spec with notes.

    That lets a spec that carries one model's config be tried on any other.
    """
    notes = ["The model is not the one that the spec was written for."]
    limit = arch.rope.context
    if (spec.workload.context or 0) > limit:
        spec = _with_values(spec, "workload", context=limit)
        notes.append(f"c.workload.context was cut to this model's limit of {limit} tokens.")
    if spec.evaluation.window > limit:
        spec = _with_values(spec, "evaluation", window=limit)
        notes.append(f"c.evaluation.window was cut to this model's limit of {limit} tokens.")
    least, *others = map(arch.bits_per_weight, sorted(set(sizes.totals(arch, start))))
    next_least = min(others, default=least + 0.02)  # FP8 has one size, which must survive the rounding below.
    if (spec.budget.bits_per_weight or math.inf) < least:
        spec = _with_values(spec, "budget", bits_per_weight=(bits := round((least + next_least) / 2, 2)))
        notes.append(
            f"c.budget.bits_per_weight was raised to {bits}: with padding, this model has {least:.2f} at least."
        )
    return spec, notes


def _bits_by_class(deployment: memory.Deployment, start: Recipe) -> dict[str, float]:
    """Estimates the bits per weight of attention, the MLPs or experts, and the embedding.

    Before there is a profile, every weight that a token reads is taken to matter alike. A bit divides the error by
    four, so attention leads the experts by one for each factor of four in how often it is read.
    """
    arch = deployment.arch
    is_attention = arch.columns_where(lambda matrix: matrix.is_attention)
    stored = sizes.over_layers(arch, sizes.layer(arch, start))
    overall = arch.bits_per_weight(deployment.block_bytes)
    weights = sum(count for name, count in arch.weight_counts.items() if arch.matrices[name].is_attention)
    rest = arch.block_weights - weights
    lead = 0 if start.allocation == "uniform" else -math.log(arch.expert_share(), 4)
    attention_bytes = stored[is_attention].sum(0).tolist()
    spare = deployment.block_bytes - deployment.footprint.least
    attention = max(
        min(
            (overall + lead * rest / arch.block_weights) * weights / 8, attention_bytes[-1], attention_bytes[0] + spare
        ),
        attention_bytes[0],
    )
    if start.kept:  # Attention gets what the others cannot take.
        attention = max(attention, deployment.block_bytes - int(stored[~is_attention].sum(0)[-1]))
    if deployment.footprint.gaps:  # The experts then take the largest size that they can, and attention the rest.
        sizes_left = deployment.block_bytes - sizes.by_kind(arch, start)[1]
        attention = float(sizes_left[sizes_left >= attention_bytes[0]].min(initial=attention_bytes[0] + spare))
    return {
        "attention": 8 * attention / weights,
        "experts" if arch.experts else "mlp": 8 * (deployment.block_bytes - attention) / rest,
        "embedding": 8 * deployment.footprint.tables[deployment.table_bits] / (arch.vocabulary * arch.hidden),
    }


def _embedding_bit_options(spec: Spec, arch: Architecture) -> list[int]:
    """Returns the bits that the embedding and the head may have.

    A budget in bits per weight does not count them. Every other budget does, so they must compete with the blocks.
    """
    most = spec.budget.embedding_bits
    if most == 16 or (spec.target != runtimes.OWN and not runtimes.RUNTIMES[spec.target].packs_tables(arch, most)):
        return [16]
    offered = sorted(set(map(int, sizes.table_steps(arch, spec.target).widths())))
    allowed = [bits for bits in offered if bits <= most] or offered[:1]
    return allowed[-1:] if spec.budget.bits_per_weight else allowed


def _schedule(steps: Steps, matrix: Matrix) -> gpu.Schedule | exl3_time.TileSchedule:
    """Returns the order in which a GPU rounds a matrix."""
    rounding = steps.rounding
    if not isinstance(rounding, Gptq):
        return exl3_time.TileSchedule(False, False) if steps.has(Exl3) else gpu.Schedule(matrix.columns)
    along_rows = (rounding.outputs and matrix.is_attention) or (rounding.broad and matrix.has_correlated_rows)
    if steps.has(Exl3):
        return exl3_time.TileSchedule(True, along_rows)
    if steps.has(GgmlTypes):  # At worst, each of its codes stands for one column.
        return gpu.Schedule(1, sweeps=ggml_rounding.band_count(round_up(matrix.rows, TILE)) if along_rows else 1)
    band = feedback.band_rows(round_up(matrix.rows, TILE), rounding.broad) if along_rows else None
    lookahead = steps.codebook.lookahead if isinstance(steps.codebook, Trellis) else gpu.LOOKAHEAD
    return gpu.Schedule(rounding.block, band, lookahead)


def method(recipe: Recipe, arch: Architecture) -> work.Method:
    """Describes a recipe's work for the cost model."""
    own = recipe.target == runtimes.OWN
    steps = {name: recipe.steps(m.role) if own else recipe.fitted(arch, name) for name, m in arch.matrices.items()}
    return work.Method(
        trellis=any(recipe.steps(tensors).format(WIDTHS[0]).code == "trellis" for tensors in CLASSES),
        sequential=recipe.sequential,
        variants=len(recipe.variants) if recipe.allocation == "profile" else 0,
        block_passes=recipe.block_tuning.passes if recipe.block_tuning else 0,
        model_passes=recipe.distillation.passes if recipe.distillation else 0,
        schedules={name: _schedule(steps[name], matrix) for name, matrix in arch.matrices.items()},
        corrected=frozenset(
            name
            for name, matrix in arch.matrices.items()
            if steps[name].has(Correct) and not moe_correction.shared_correction(steps[name], matrix)
        ),
        is_exl3=recipe.target == runtimes.EXLLAMA,
        block_types=frozenset(name for name in steps if steps[name].has(GgmlTypes)),
    )
