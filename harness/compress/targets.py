"""Confines a recipe to what its target runtime can load.

What is left costs that runtime nothing: statistics, clipping, feedback, allocation, tuning, channel scales that
a norm can absorb, and rotations that fold into the weights. vLLM can also rotate inputs at run time, if a recipe asks
for that.
"""

import math

from harness.compress import exl3_steps
from harness.compress.custom import files
from harness.compress.operators import Clip, Correct, Grid, PlainHadamard, Pool, Scale, Shrink, Sinks
from harness.compress.operators.base import Operator, Rounding
from harness.compress.recipe import CLASSES, FURTHER_RATES, GROUPINGS, Recipe, Steps, shipped
from harness.models.architecture import Architecture
from harness.models.sublayers import FeedForward, GatedMlp
from harness.plan.runtimes import BLOCK_TYPES, EXLLAMA, FLOATS, OWN, RUNTIMES
from harness.spec.schema import Target

_FREE = (Pool, Shrink, Correct, Sinks, Clip, Rounding)
_USUAL_GRID = Grid(clip="outputs")  # In place of a codebook that no other runtime has.
# A matrix has one scheme of whole bits for all its experts and rows, and a hook could store what that scheme lacks.
_FIXED = dict.fromkeys(("block_hook", "model_hook")) | dict.fromkeys(
    ("expert_allocation", "expert_protection", "expert_pruning", *FURTHER_RATES, "salient_rows"), False
)


def _follows_a_norm(arch: Architecture, tensors: str) -> bool:
    """Whether the class is all that reads a norm's output. Experts would each want other scales."""
    return all(
        matrix.reads_stream and sublayer.pre and not any(vector.reads_input for vector in sublayer.op.vectors)
        for layer in arch.layer_kinds
        for sublayer in layer.sublayers
        for matrix in sublayer.op.matrices
        if matrix.role == tensors
    )


def _follows_rows(recipe: Recipe, arch: Architecture, tensors: str) -> bool:
    """Whether the class ends MLPs that are linear in their gated matrix, whose rows can absorb its multipliers."""
    ops = (sublayer.op for layer in arch.layer_kinds for sublayer in layer.sublayers)
    writing = [op for op in ops if op.writer.role == tensors]
    if recipe.target == "llama.cpp":
        return bool(writing) and all(isinstance(op, FeedForward) and op.is_linear_in_gated for op in writing)
    has_free_scales = recipe.target == "vllm" and recipe.numbers != "nvfp4"
    return has_free_scales and bool(writing) and all(isinstance(op, GatedMlp) for op in writing)


def confined_steps(recipe: Recipe, arch: Architecture, tensors: str, steps: Steps) -> Steps:
    """Returns the nearest steps that the recipe's target can load. All classes get the same group size."""
    if recipe.target == OWN:
        return steps
    if recipe.target == EXLLAMA:
        return Steps.of(exl3_steps.confined(steps.root))
    operators: list[Operator] = [step for step in steps.root if isinstance(step, _FREE)]
    if _follows_a_norm(arch, tensors):  # Matrices that share a norm must get the same scales, whatever their weights.
        operators += [step.model_copy(update={"weight": 0.0}) for step in steps.root if isinstance(step, Scale)]
    elif _follows_rows(recipe, arch, tensors):
        operators += [step for step in steps.root if isinstance(step, Scale)]
    runtime = RUNTIMES[recipe.target]
    if any(runtime.rotates(arch, matrix.name) for matrix in arch.with_role(tensors)):
        operators += [step for step in steps.root if isinstance(step, PlainHadamard)]
    groups = runtime.groups
    wanted = dict(recipe.gate_up.codebook).get("group")
    grid = steps.codebook if isinstance(steps.codebook, Grid) else _USUAL_GRID
    settings = {"group": wanted if wanted in groups else groups[0], "symmetric": True, "robust": False}
    return Steps.of([*operators, grid.model_copy(update=settings)])


def confined(recipe: Recipe, arch: Architecture, target: Target) -> Recipe:
    """Returns the nearest recipe that suits the model and the target. It changes nothing a second time."""
    if recipe.fold and not arch.can_rotate_stream:
        recipe = recipe.model_copy(update={"fold": False})
    if target == "llama.cpp":
        recipe = recipe if recipe.numbers in BLOCK_TYPES else recipe.model_copy(update={"numbers": "all_types"})
    elif target != "vllm" or recipe.numbers in BLOCK_TYPES:
        recipe = recipe.model_copy(update={"numbers": "integers"})
    if target == OWN:
        return recipe
    recipe = recipe.model_copy(update={"target": target})
    steps = {tensors: confined_steps(recipe, arch, tensors, recipe.steps(tensors)) for tensors in CLASSES}
    group_size = dict(steps[CLASSES[0]].codebook).get("group") or math.inf
    has_groups = recipe.numbers not in FLOATS and target != EXLLAMA
    fields = {
        "alternatives": tuple(name for name, group in GROUPINGS.items() if has_groups and group < group_size),
        "allocation": "uniform" if recipe.allocation == "frequency" else recipe.allocation,
        "fold": recipe.fold and not arch.tied,  # The final norm would go into the head, and untie it.
    }
    if target == EXLLAMA:  # It has a trellis's further rates, and rotates every matrix by itself.
        fields |= {name: getattr(recipe, name) for name in FURTHER_RATES} | {"fold": False}
    return recipe.model_copy(update=steps | _FIXED | fields)


def _resolve_name(name: str, arch: Architecture, target: Target) -> Recipe:
    """Returns the recipe that a name stands for.

    The default recipe depends on rotations and a trellis, so a runtime without those has a default of its own.
    """
    if name == "default" and target not in (OWN, EXLLAMA):
        return shipped(("vllm" if target == "vllm" else "gguf") + ("-moe" if arch.experts else ""))
    return files.weights_recipe(name)


def named(name: str, arch: Architecture, target: Target) -> Recipe:
    """Returns a shipped recipe or a file's, confined to the model and the target."""
    return confined(_resolve_name(name, arch, target), arch, target)


def losses(name: str, arch: Architecture, target: Target) -> list[str]:
    """Returns the names of the operators and fields that confining takes from a named recipe, in all classes."""
    recipe = _resolve_name(name, arch, target)
    confined_recipe = named(name, arch, target)
    before, after = (
        dict.fromkeys(s.shown()[0] for t in CLASSES for s in version.steps(t).root)
        for version in (recipe, confined_recipe)
    )
    fields = (field for field in ("fold", *_FIXED) if getattr(recipe, field) and not getattr(confined_recipe, field))
    return [*(op for op in before if op not in after), *fields]
