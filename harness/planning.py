"""The first stage. It stands apart from the pipeline so that `harness plan` imports little and answers quickly."""

import dataclasses
from pathlib import Path

from harness.compress import recipe, sizes
from harness.compress.recipe import CLASSES, Recipe
from harness.evolve import analyst, goal, llm
from harness.models import architecture, source
from harness.plan import cost, memory
from harness.report import Section
from harness.spec import Budget, Spec
from harness_kernels import WIDTHS


@dataclasses.dataclass(frozen=True)
class Plan:
    spec: Spec
    start: Recipe
    baselines: dict[str, Recipe]
    deployment: memory.Deployment
    cost: cost.Cost
    goal: goal.Reading
    exchanges: list[llm.Exchange]  # About the goal.

    @property
    def goal_section(self) -> Section:
        constraints = {key: dataclasses.asdict(constraint) for key, constraint in self.goal.constraints.items()}
        exchanges = [exchange.model_dump() for exchange in self.exchanges]
        return {"goal": {"constraints": constraints, "exchanges": exchanges}} if self.spec.goal else {}

    @property
    def section(self) -> Section:
        deployment, cost = self.deployment, self.cost
        understood = (
            f"The goal's {c.phrase!r} sets c.{key} = {c.value!r}." for key, c in self.goal.constraints.items()
        )
        parts = deployment.parts(deployment.block_bytes)
        return {
            "fits": deployment.fits,
            "parameters": deployment.arch.parameters,
            "device": deployment.device.name,
            "capacity_bytes": deployment.capacity,
            "device_bytes": [sum(parts.values())] * deployment.count,
            "parts_bytes": parts,
            "bits_per_weight": deployment.arch.bits_per_weight(deployment.block_bytes),
            "embedding_bits": deployment.table_bits,
            "context": deployment.context,
            "batch": deployment.batch,
            "kv_bytes_per_token": deployment.kv_bytes_per_token,
            "decode_tokens_per_second": deployment.tokens_per_second(),
            "disk_bytes": cost.disk_bytes,
            "seconds": cost.seconds,
            "missing": list(cost.missing),
            "nearest": deployment.nearest(),
            "notes": [*self.goal.notes, *understood, *deployment.notes()],
        }


def plan(spec: Spec, workspace_root: Path | None = None) -> Plan:
    """Reads the model's config, and no weights. The plan's spec has the goal's constraints in it."""
    reading, exchanges = analyst.read(spec, workspace_root)
    spec = reading.spec
    start, baselines = recipe.shipped(spec.search.start), {n: recipe.shipped(n) for n in spec.evaluation.baselines}
    arch = architecture.from_config(source.config(spec.model.source, spec.model.revision))
    totals = sizes.totals(arch, start)
    tables = {bits: sizes.table(arch, bits) for bits in _table_widths(spec.budget)}
    arithmetic = [arch.layers * float(sizes.arithmetic(arch, start, variant).sum()) for variant in start.variants]
    footprint = memory.Footprint(
        least=totals[0], most=totals[-1], arithmetic=arithmetic[0], least_arithmetic=min(arithmetic), tables=tables
    )
    deployment = memory.deployment(spec, arch, footprint)
    estimate = cost.estimate(spec, deployment, _method(start), [_method(other) for other in baselines.values()])
    return Plan(spec, start, baselines, deployment, estimate, reading, exchanges)


def _table_widths(budget: Budget) -> list[int]:
    """Bits per weight does not count the embedding and the head. Every other budget does, so they must compete."""
    if budget.bits_per_weight or budget.embedding_bits == 16:
        return [budget.embedding_bits]
    return [bits for bits in WIDTHS if bits <= budget.embedding_bits]


def _method(recipe: Recipe) -> cost.Method:
    return cost.Method(
        trellis=any(recipe.steps(tensors).format(WIDTHS[0]).code == "trellis" for tensors in CLASSES),
        sequential=recipe.sequential,
        variants=len(recipe.variants) * (recipe.allocation == "profile"),
        block_passes=recipe.block_tuning.passes if recipe.block_tuning else 0,
        model_passes=recipe.distillation.passes if recipe.distillation else 0,
    )
