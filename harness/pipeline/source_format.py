"""The plan's part on a checkpoint that is not plain floats: whether its codes are kept, and what it carries."""

import math
from collections.abc import Callable
from typing import Any

from harness.common.errors import InputError
from harness.common.quantities import format_size
from harness.compress import sizes
from harness.compress.operators import Keep
from harness.compress.recipe import UNREFINED, Recipe
from harness.models.architecture import Architecture
from harness.plan.memory import Deployment
from harness.plan.runtimes import OWN
from harness.spec.schema import Spec
from harness.storage.published import Published
from harness_kernels import WIDTHS, Format

# These would change a kept matrix, or drop it.
_WHEN_KEPT = UNREFINED | dict.fromkeys(("fold", "expert_allocation", "expert_protection", "expert_pruning"), False)


def starting_recipe(spec: Spec, start: Recipe, published: Published, deploy: Callable[[Recipe], Deployment]) -> Recipe:
    """Returns `start`, made to keep the checkpoint's quantized matrices if the budget has room for them.

    It has room if all other matrices can have as many bits as those. Raises if the checkpoint meets the budget as it
    is, and yet could only be quantized a second time. `deploy` gives a recipe's budgets.
    """
    if not published.weights_by_scheme or spec.budget.kl:  # A budget on KL asks for the smallest model.
        return start
    plain = deploy(start)
    arch = plain.arch
    needed = None
    for prefers_grid in (True, False) if spec.target == OWN else ():
        if not (keeping := _keeping(start, arch, published, prefers_grid)).kept:
            break
        width = max(operator.shape_format(Format(WIDTHS[0])).bits for _, operator in keeping.kept)
        # A grid's zero points buy only speed, so they must not take bits from the other matrices.
        needed = sizes.totals(arch, keeping)[-1 if prefers_grid else keeping.widths.index(width)]
        if (deployment := deploy(keeping)).fits and deployment.block_bytes >= needed:
            return keeping
    is_met = plain.fits and plain.block_bytes >= published.block_bytes
    if is_met and spec.target in (OWN, "vllm") and not spec.budget.decode_speed:  # The others cannot load it as it is.
        raise InputError(_nothing_to_gain(arch, published, needed))
    return start


def _keeping(start: Recipe, arch: Architecture, published: Published, prefers_grid: bool) -> Recipe:
    """Returns the recipe with every matrix kept whose codes our formats can hold."""
    kept = tuple(
        (name, operator)
        for name, scheme in published.schemes.items()
        if (operator := Keep.of(scheme, arch.matrices[name].columns, prefers_grid=prefers_grid))
    )
    allocation = "uniform" if start.allocation == "frequency" else start.allocation
    return start.model_copy(update=_WHEN_KEPT | {"kept": kept, "allocation": allocation})


def _nothing_to_gain(arch: Architecture, published: Published, needed: int | None) -> str:
    bits = arch.bits_per_weight(published.block_bytes)
    message = (
        f"The checkpoint is published in {' and '.join(published.weights_by_scheme)}, at {bits:.2f} bits per weight, "
        "and already meets the budget. Quantizing it again would only lose quality, so use it as it is. To make it "
        f"smaller, set c.budget.bits_per_weight to {math.ceil(100 * bits - 1) / 100:g} or less."
    )
    if needed is None:
        return message
    least = math.ceil(100 * arch.bits_per_weight(needed) + 1e-6) / 100
    return f"{message} To run its own codes on harness's kernels, leave room for {least:g} bits per weight."


def section(arch: Architecture, published: Published, start: Recipe) -> dict[str, Any]:
    """Returns the plan's keys on the checkpoint. A plain language model in floats has none."""
    keys: dict[str, Any] = {} if published.carried_bytes == 0 else {"carried_bytes": published.carried_bytes}
    if published.weights_by_scheme:
        keys["published"] = {
            "bytes": published.nbytes,
            "bits_per_weight": arch.bits_per_weight(published.block_bytes),
            "schemes": {name: count / arch.block_weights for name, count in published.weights_by_scheme.items()},
            "kept": sum(arch.weight_counts[name] for name, _ in start.kept) / arch.block_weights,
        }
    return keys


def notes(published: Published, start: Recipe) -> list[str]:
    """Returns the plan's notes on what becomes of the checkpoint's codes, and of its other parts."""
    said = []
    if start.kept:
        schemes = sorted({operator.scheme for _, operator in start.kept})
        said.append(
            f"The budget has room for the published {' and '.join(schemes)} codes, so they are kept, and there is no "
            "search or tuning. Any baseline quantizes them again."
        )
        if "FP8" in schemes:
            said.append("Keeping FP8 rounds its scales and its smallest values, by far less than FP8 itself rounds.")
        if not all(operator.as_grid for _, operator in start.kept):
            said.append(
                "Those codes are held as a lookup table, which a CPU decodes several times more slowly than a grid. "
                "With c.budget.decode_speed, they are kept only if that is fast enough."
            )
    elif published.weights_by_scheme:
        said.append(
            "The checkpoint is already quantized, and is quantized again. Every loss is measured against it as it was "
            "published. If there is one in 16 bits, start from that."
        )
    if published.carried_bytes != 0:
        parts = f" ({', '.join(published.carried_parts)})" if published.carried_parts else ""
        size = format_size(published.carried_bytes) if published.carried_bytes else "a size that is not known yet"
        said.append(
            f"Only the language model is compressed, run and counted in the sizes. The checkpoint's other "
            f"parts{parts}, of {size}, are carried into the artifact and its exports untouched."
        )
    return said
