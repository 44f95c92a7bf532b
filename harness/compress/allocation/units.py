"""The units of bit allocation: each matrix of a layer, or each expert's part of one."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from harness.compress.recipe import Recipe
from harness.compress.sensitivity.profile import Profile
from harness.compress.sensitivity.saliency import Experts
from harness.models.architecture import Architecture
from harness.plan.runtimes import OWN, RUNTIMES

_PROTECTION = 16.0  # On a protected expert's loss. It buys two more bits, and gives way where the budget has none.
_MANUAL_ATTENTION_BITS = 4  # As in MC-MoE (arXiv 2410.06270).


@dataclasses.dataclass(frozen=True, kw_only=True)
class Units:
    """A layer's units are its `Architecture.slots`, or its matrices. Arrays are [layers, units] unless they say."""

    matrix: np.ndarray  # [units]: the place in `Architecture.matrices` of what each is a part of.
    loss: np.ndarray  # Its share of that matrix's KL,
    reads: np.ndarray  # and of the time that decoding spends on it.
    favour: np.ndarray  # A factor on its loss, for the solver.
    is_fragile: np.ndarray  # Whether it should have 2 bits or more, whatever the profile predicts.
    pruning_loss: np.ndarray  # Its part of its expert's.
    bundles: np.ndarray | None  # Of the experts that may be pruned: see `solvers`.

    @property
    def parts(self) -> np.ndarray:
        """Returns the number of units into which each unit's matrix is divided, [units]."""
        return np.bincount(self.matrix)[self.matrix]


def protected(experts: Experts, recipe: Recipe) -> np.ndarray:
    """Returns the experts that the recipe gives more bits and never prunes, [MoE layers, experts]."""
    return experts.huge & (recipe.by_saliency and recipe.expert_protection)


def _fragile(arch: Architecture, experts: Experts | None) -> np.ndarray:
    """Marks the matrices whose harm the profile misses when their code is very coarse, [layers, matrices].

    Its gradients miss the attention heads that are sure of where to look. And some of the experts that make attention
    sinks are called by first tokens alone, so they look idle.
    """
    fragile = np.tile(arch.columns_where(lambda matrix: matrix.is_attention), (arch.layers, 1))
    if experts is not None:
        fragile[np.array(arch.moe_layers)[experts.forms_sinks]] = True
    return fragile


def of(profile: Profile, recipe: Recipe) -> Units:
    """Returns the units: whole matrices, unless the recipe treats experts one by one."""
    arch = profile.arch
    experts = profile.experts
    is_fragile = _fragile(arch, experts)
    if experts is None or not (recipe.by_saliency or recipe.allocation == "frequency"):
        ones = np.ones(arch.present.shape)
        columns = np.arange(len(arch.matrices))
        return Units(
            matrix=columns, loss=ones, reads=ones, favour=ones, is_fragile=is_fragile, pruning_loss=ones, bundles=None
        )

    names = list(arch.matrices)
    columns = np.array([names.index(name) for name, _ in arch.slots])
    is_routed = arch.columns_where(lambda matrix: matrix.experts)[columns]
    places = np.arange(arch.layers * len(columns)).reshape(arch.layers, -1)
    routed_places = places[arch.moe_layers][:, is_routed].reshape(-1, len(arch.routed), arch.experts)

    def by_unit(by_expert: np.ndarray) -> np.ndarray:
        """Spreads [MoE layers, routed matrices or 1, experts] over all units. The others get 1."""
        table = np.ones(places.shape)
        table.reshape(-1)[routed_places] = by_expert
        return table

    feedback = [int(recipe.steps(matrix.role).rounding.feedback) for matrix in arch.routed]
    losses = [experts.shares(experts.sensitivity[:, :, i, kind]) for i, kind in enumerate(feedback)]
    spared = protected(experts, recipe)
    bundles = None
    if recipe.by_saliency and recipe.expert_pruning:
        prunable = ~spared if experts.relied_on is None else ~(spared | experts.relied_on)
        prunable[experts.forms_sinks] = False
        prunable[np.arange(len(prunable)), experts.pruning_loss.argmax(1)] = False  # A layer keeps one at least.
        bundles = routed_places.swapaxes(1, 2)[prunable]
    return Units(
        matrix=columns,
        loss=by_unit(np.stack(losses, axis=1)),
        reads=by_unit(experts.frequency[:, None]),
        favour=by_unit(np.where(spared, _PROTECTION, 1)[:, None]),
        is_fragile=is_fragile[:, columns],
        pruning_loss=by_unit(experts.pruning_loss[:, None] / len(arch.routed)),
        bundles=bundles,
    )


def leaders(arch: Architecture, recipe: Recipe) -> np.ndarray | None:
    """Returns, for [layers * matrices], the first of the units with which the target makes each share its option."""
    if recipe.target == OWN:
        return None
    runtime = RUNTIMES[recipe.target]
    names = list(arch.matrices)
    first = np.arange(arch.present.size).reshape(arch.present.shape)
    for fused in runtime.fused(arch):
        first[:, np.isin(names, fused)] = first[:, [names.index(fused[0])]]
    if shared := runtime.model_wide(arch):
        first[:, np.isin(names, shared)] = first[0, names.index(shared[0])]
    return first.reshape(-1)


def manual_losses(profile: Profile, units: Units, widths: Sequence[float]) -> np.ndarray:
    """Returns losses [layers, units, widths] for allocation by frequency, which knows only the profile's routes.

    An error costs as much in any weight that a token reads. Attention has a fixed least number of bits, if that fits.
    """
    arch = profile.arch
    read = np.array([np.prod(shape) * arch.active_share(name) for name, shape in arch.shapes.items()])
    shares = read[units.matrix] * units.reads / arch.active_weights * arch.present[:, units.matrix]
    is_attention = arch.columns_where(lambda matrix: matrix.is_attention)[units.matrix]
    too_few = is_attention[:, None] & (np.array(widths) < _MANUAL_ATTENTION_BITS)
    return shares[..., None] * 4.0 ** -np.array(widths) * np.where(too_few, 1e3, 1)
