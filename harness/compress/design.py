"""Gives every matrix its option: a width, and maybe another codebook or sparsity."""

import dataclasses
from typing import NamedTuple

import numpy as np

from harness.compress import allocate, importance, prior, sizes
from harness.compress.proxy import Proxy
from harness.compress.recipe import Recipe, Steps
from harness.models.architecture import MATRICES, Architecture
from harness.plan.memory import Limits
from harness_kernels import WIDTHS


class Treatment(NamedTuple):
    matrix: str
    steps: Steps
    bits: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design:
    """A recipe with an option for each matrix: all that the sweep needs, and what it is predicted to give."""

    recipe: Recipe
    bits: np.ndarray  # [layers, matrices]
    variants: np.ndarray  # [layers, matrices]: the name of each one's `Variant`.
    table_bits: int
    losses: np.ndarray  # [layers, matrices]: predicted KL.
    table_loss: float
    stored_bytes: int  # Of the blocks' matrices.
    bytes_per_token: int  # What decoding reads of them.
    total_bytes: int  # With the tables.
    step_bytes: int  # See `Options`; with the head.
    gap: float  # The allocation's predicted KL is at most this share above the best possible.

    @property
    def predicted_kl(self) -> float:
        return float(self.losses.sum()) + self.table_loss

    def treatments(self, layer: int) -> list[Treatment]:
        options = zip(MATRICES, self.variants[layer].tolist(), self.bits[layer].tolist(), strict=True)
        return [
            Treatment(name, importance.as_packed(self.recipe.steps(name).variant(variant)), bits)
            for name, variant, bits in options
        ]

    def draft(self) -> "Design":
        return dataclasses.replace(self, recipe=self.recipe.draft())


class Options(NamedTuple):
    """The profile's table for one recipe. Each array is [layers, matrices, variants, widths]."""

    kl: np.ndarray
    stored_bytes: np.ndarray
    moved_bytes: np.ndarray  # In a step of decoding.
    step_bytes: np.ndarray  # That step's time, in bytes read: more than it moves, where arithmetic is what limits it.


def _costs(arch: Architecture, recipe: Recipe, batch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The last three of `Options`, for one layer."""
    stored = np.stack([sizes.layer(arch, recipe, variant) for variant in recipe.variants], 1)
    arithmetic = np.stack([sizes.arithmetic(arch, recipe, variant) for variant in recipe.variants], 1)[..., None]
    shares = np.array([arch.active_share(matrix, batch) for matrix in MATRICES])[:, None, None]
    return stored, (stored * shares).astype(np.int64), (np.maximum(stored, arithmetic) * shares).astype(np.int64)


def options(proxy: Proxy, recipe: Recipe, batch: int = 1) -> Options:
    kl = np.stack([proxy.losses(recipe, variant) for variant in recipe.variants], axis=2)
    return Options(kl, *(np.broadcast_to(cost, kl.shape) for cost in _costs(proxy.profile.arch, recipe, batch)))


def fits(arch: Architecture, recipe: Recipe, limits: Limits) -> bool:
    """Whether one of its variants keeps to the limits at the narrowest width."""
    stored, _, step = (arch.layers * cost[..., 0].sum(0) for cost in _costs(arch, recipe, limits.batch))
    allowed = np.inf if limits.step_bytes is None else limits.step_bytes - sizes.table(arch, limits.table_bits)
    return bool(((stored <= limits.block_bytes) & (step <= allowed)).any())


def _sensitivity(proxy: Proxy, recipe: Recipe) -> np.ndarray:
    """[layers, matrices], under each one's rounding."""
    kinds = [int(recipe.steps(matrix).rounding.feedback) for matrix in MATRICES]
    return proxy.profile.sensitivity[:, np.arange(len(MATRICES)), kinds]


def design(proxy: Proxy, recipe: Recipe, limits: Limits, emphasis: np.ndarray | float = 1.0) -> Design:
    """The recipe's best options within the limits. `emphasis` [layers, matrices] multiplies the losses for the solver.

    So does the recipe's prior. The embedding and the head are one more unit, with an option for each allowed width.
    """
    arch, table, table_losses = proxy.profile.arch, options(proxy, recipe, limits.batch), proxy.table_losses()
    count = len(recipe.variants) * len(WIDTHS)
    widths = limits.table_widths if recipe.allocation == "profile" else (limits.table_bits,)
    widths = tuple(np.resize(widths, count).tolist())
    table_bytes = np.array([sizes.table(arch, bits) for bits in widths])

    def units(blocks: np.ndarray, tables: np.ndarray | list[float]) -> np.ndarray:
        return np.vstack([blocks.reshape(-1, count), tables])

    losses = units(table.kl * np.asarray(emphasis)[..., None, None], [table_losses[bits] for bits in widths])
    costs = [units(table.stored_bytes, len(arch.tables) * table_bytes)]
    budgets = [limits.block_bytes + len(arch.tables) * sizes.table(arch, limits.table_bits)]
    if limits.step_bytes is not None:
        costs, budgets = [*costs, units(table.step_bytes, table_bytes)], [*budgets, limits.step_bytes]
    solver = allocate.uniform if recipe.allocation == "uniform" else allocate.knapsack
    problem = (losses, np.array(costs), np.array(budgets))

    def solve(solver: allocate.Solver) -> tuple[np.ndarray, float]:
        return solver(*problem) if limits.kl is None else allocate.smallest(solver, *problem, limits.kl)

    choice, gap = solve(solver)
    if recipe.prior and recipe.allocation == "profile":
        factors = np.tile(prior.factors(recipe.prior, arch, _sensitivity(proxy, recipe)), len(recipe.variants))
        # The blocks' total stays a KL, which the tables' loss is compared with. A floor is held against plain losses.
        plain = allocate.chosen(losses, choice)[:-1] + 1e-30
        factors /= np.average(allocate.chosen(factors.reshape(-1, count), choice[:-1]), weights=plain)
        weights = units(factors, np.ones(count))
        choice, gap = solve(lambda losses, costs, budgets: solver(losses * weights, costs, budgets))

    table_bits, shape = widths[choice[-1]], (arch.layers, len(MATRICES))
    kl, stored, _, step = (allocate.chosen(a.reshape(-1, count), choice[:-1]).reshape(shape) for a in table)
    variants, bits = np.divmod(choice[:-1].reshape(shape), len(WIDTHS))
    return Design(
        recipe=recipe,
        bits=np.array(WIDTHS)[bits],
        variants=np.array(recipe.variants)[variants],
        table_bits=table_bits,
        losses=kl,
        table_loss=table_losses[table_bits],
        stored_bytes=int(stored.sum()),
        bytes_per_token=int((stored @ [arch.active_share(matrix) for matrix in MATRICES]).sum()),
        total_bytes=int(stored.sum()) + len(arch.tables) * sizes.table(arch, table_bits),
        step_bytes=int(step.sum()) + sizes.table(arch, table_bits),
        gap=gap,
    )
