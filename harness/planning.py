"""The first stage. It stands apart from the pipeline so that `harness plan` imports little and answers quickly."""

import dataclasses

from harness.compress import recipe, sizes
from harness.compress.recipe import Recipe
from harness.models import architecture, source
from harness.plan import cost, memory
from harness.report import Section
from harness.spec import Spec


@dataclasses.dataclass(frozen=True)
class Plan:
    spec: Spec
    start: Recipe
    baselines: dict[str, Recipe]
    deployment: memory.Deployment
    cost: cost.Cost

    @property
    def section(self) -> Section:
        deployment, cost = self.deployment, self.cost
        parts = deployment.parts(deployment.block_bytes)
        return {
            "fits": deployment.fits,
            "parameters": deployment.arch.parameters,
            "device": deployment.device.name,
            "capacity_bytes": deployment.capacity,
            "device_bytes": [sum(parts.values())] * deployment.count,
            "parts_bytes": parts,
            "bits_per_weight": deployment.arch.bits_per_weight(deployment.block_bytes),
            "context": deployment.context,
            "batch": deployment.batch,
            "kv_bytes_per_token": deployment.kv_bytes_per_token,
            "decode_tokens_per_second": deployment.tokens_per_second(),
            "disk_bytes": cost.disk_bytes,
            "seconds": cost.seconds,
            "missing": list(cost.missing),
            "nearest": deployment.nearest(),
            "notes": deployment.notes(),
        }


def plan(spec: Spec) -> Plan:
    """Reads the model's config, and no weights."""
    start, baselines = recipe.shipped(spec.search.start), {n: recipe.shipped(n) for n in spec.evaluation.baselines}
    arch = architecture.from_config(source.config(spec.model.source, spec.model.revision))
    totals = sizes.totals(arch, start)
    footprint = memory.Footprint(least=totals[0], most=totals[-1], table=sizes.table(arch, spec.budget.embedding_bits))
    deployment = memory.deployment(spec, arch, footprint)
    return Plan(spec, start, baselines, deployment, cost.estimate(spec, deployment))
