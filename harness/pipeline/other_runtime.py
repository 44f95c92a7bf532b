"""Settles, while planning, what the starting recipe may use of another runtime's formats and kernels."""

from collections.abc import Callable, Mapping
from typing import Any

from harness.compress.operators import Native, PlainHadamard
from harness.compress.recipe import CLASSES, Recipe
from harness.models.architecture import Architecture
from harness.plan import exl3_limits, exl3_time, runtimes, vllm_kernels
from harness.plan.memory import Deployment
from harness.spec.schema import Spec
from harness.storage.published import Published
from harness_kernels import EXL3_BLOCK


def starting_recipe(
    spec: Spec, start: Recipe, published: Published, deploy: Callable[[Recipe], Deployment]
) -> tuple[Recipe, list[str]]:
    """Returns `start` as it suits the checkpoint and the objectives, with notes. `deploy` gives a recipe's budgets."""
    notes = []
    if start.fold and published.carried_bytes != 0:
        start = start.model_copy(update={"fold": False})
        notes.append("The recipe does without fold, since the checkpoint's other parts share the residual stream.")
    if spec.target != "vllm":
        return start, notes
    if spec.wants_speed and start.numbers == "integers":
        tuned = start.model_copy(update={"numbers": "marlin"})
        if deploy(tuned).fits:
            start = tuned
            notes.append("For speed, matrices have 4 or 8 bits, for which vLLM has the most kernels to choose from.")
        else:
            notes.append("The budget has no room for 4 bits, so matrices may have any width, in spite of speed.")
    deployment = deploy(start)
    codebooks = {matrix: start.fitted(deployment.arch, matrix).codebook for matrix in deployment.arch.matrices}
    choices = {matrix: codebook.schemes for matrix, codebook in codebooks.items() if isinstance(codebook, Native)}
    return start, [*notes, vllm_kernels.note(deployment.arch, choices, deployment.device)]


def exl3_notes(config: Mapping[str, Any], arch: Architecture) -> list[str]:
    """Returns notes on a model under the target exllamav3. Raises `InputError` if that does not load its type."""
    exl3_limits.checked_class(config)
    notes = [
        "Those speeds are for harness's own trellis. It has no kernel for EXL3, and runs that far more slowly.",
        "For exllamav3 the embedding has 16 bits. It is counted here, though exllamav3 keeps it on the host.",
        *exl3_limits.differences(arch),
    ]
    if arch.shards > 1:
        notes.append(
            "The speeds assume tensor parallelism, which exllamav3 has as model.load(tensor_p=True). By default it "
            "gives each card whole layers, and decodes at about one card's speed."
        )
    stored = sum(
        arch.occurrences[name] * n * exl3_time.padded_weights(*shape) for name, (n, *shape) in arch.shapes.items()
    )
    if stored > arch.block_weights:
        notes.append(
            f"EXL3 pads matrices to multiples of {EXL3_BLOCK}, which adds {stored / arch.block_weights - 1:.1%} to the "
            "blocks' weights. Sizes and bits per weight include that."
        )
    return notes


def readers(start: Recipe, deployment: Deployment) -> list[str]:
    """Returns the programs that load a recipe's result as it is.

    transformers ignores rotations at run time and NVFP4 experts' global scales, and fails on a packed embedding.
    """
    rotates = any(start.steps(tensors).has(PlainHadamard) for tensors in CLASSES)
    has_nvfp4_experts = start.numbers == "nvfp4" and deployment.arch.experts
    is_plain = not (rotates or has_nvfp4_experts) and deployment.table_bits == 16
    return [name for name in runtimes.readers(start.target, deployment.arch) if is_plain or name != "transformers"]
