"""Gives every matrix, or every expert's, its option: its bits, and maybe another codebook, sparsity or pruning."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from harness.compress import sizes
from harness.compress.allocation import prior, solvers, units
from harness.compress.recipe import Recipe, Steps, as_rate
from harness.compress.sensitivity import importance
from harness.compress.sensitivity.proxy import Proxy
from harness.models.architecture import Architecture
from harness.models.mixed_matrix import Formats
from harness.plan.memory import Limits
from harness.plan.rates import ASSUMED_DECODING, Decoding
from harness.plan.runtimes import OWN
from harness_kernels import WIDTHS, Format

# The formats that one matrix may have over all its layers and experts, beyond which half bits are given up. Each is a
# stack, which adds to the time to compile, and seven stacks fill one of a GPU's launches.
_MOST_FORMATS = len(WIDTHS)
_LAST_RESORT = 16  # On a fragile unit's loss under 2 bits, which is then as costly as two bits fewer.


class Treatment(NamedTuple):
    """How one matrix, or one expert's, is to be quantized."""

    matrix: str
    steps: Steps
    bits: float
    expert: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class BitAllocation:
    """A recipe with an option for each matrix: all that the sweep needs, and what it is predicted to give."""

    arch: Architecture
    recipe: Recipe
    bits: np.ndarray  # [layers, slots]; 0 for a pruned expert, and for a matrix that the layer lacks.
    variants: np.ndarray  # [layers, slots]: the name of each one's `Variant`.
    table_bits: int
    losses: np.ndarray  # [layers, matrices]: predicted KL.
    table_loss: float
    stored_bytes: int  # Of the blocks' matrices.
    bytes_per_token: int  # What decoding reads of them.
    total_bytes: int  # With the embedding and the head.
    step_bytes: int  # See `OptionTable`; with the head.
    gap: float  # The loss that the allocation minimizes is at most this share above the best possible.

    @classmethod
    def unpredicted(
        cls, arch: Architecture, recipe: Recipe, bits: np.ndarray, variants: np.ndarray, table_bits: int
    ) -> "BitAllocation":
        """Returns an allocation that no solver made. It can be quantized, and its predictions and sizes are 0."""
        zeros = dict.fromkeys(("table_loss", "stored_bytes", "bytes_per_token", "total_bytes", "step_bytes", "gap"), 0)
        losses = np.zeros(arch.present.shape)
        return cls(
            arch=arch, recipe=recipe, bits=bits, variants=variants, table_bits=table_bits, losses=losses, **zeros
        )

    @property
    def predicted_kl(self) -> float:
        return float(self.losses.sum()) + self.table_loss

    def of_matrix(self, table: np.ndarray, matrix: str) -> np.ndarray:
        """Selects one matrix's columns of a table, from [layers, slots] to [layers, experts]."""
        return table[:, [name == matrix for name, _ in self.arch.slots]]

    def mean_bits(self, matrix: str) -> float:
        """Returns a matrix's mean bits, over its experts and the layers that have it."""
        has_it = self.arch.present[:, list(self.arch.matrices).index(matrix)]
        return float(self.of_matrix(self.bits, matrix)[has_it].mean())

    def expert_bits(self) -> dict[str, np.ndarray]:
        """Returns each routed matrix's bits, [MoE layers, experts]."""
        return {
            matrix.name: self.of_matrix(self.bits, matrix.name)[self.arch.moe_layers] for matrix in self.arch.routed
        }

    def pruned_experts(self) -> np.ndarray:
        """Returns which experts are pruned, [MoE layers, experts]."""
        return np.min(list(self.expert_bits().values()), axis=0) == 0

    @functools.cached_property
    def _steps(self) -> dict[tuple[str, str], Steps]:
        pairs = ((matrix, variant) for matrix in self.arch.matrices for variant in self.recipe.variants)
        return {pair: importance.as_packed(self.recipe.fitted(self.arch, *pair)) for pair in pairs}

    @property
    def table_steps(self) -> Steps:
        return sizes.table_steps(self.arch, self.recipe.target)

    @property
    def salient_rows(self) -> int:
        return sizes.salient_rows(self.arch, self.table_bits, self.recipe)

    def treatments(self, layer: int) -> list[Treatment]:
        """Returns the treatments of a layer's matrices. A pruned expert has none."""
        options = zip(self.arch.slots, self.variants[layer].tolist(), self.bits[layer].tolist(), strict=True)
        return [
            Treatment(name, self._steps[name, variant], as_rate(bits), expert)
            for (name, expert), variant, bits in options
            if bits
        ]

    @functools.cached_property
    def formats(self) -> Formats:
        """Returns the packed format of every matrix, and of the embedding and the head."""
        format_of = functools.cache(lambda matrix, variant, bits: self._steps[matrix, variant].format(as_rate(bits)))
        blocks = []
        for layer, variants, layer_bits in zip(
            self.arch.declarations, self.variants.tolist(), self.bits.tolist(), strict=True
        ):
            block: dict[str, list[Format | None]] = {matrix: [] for matrix in layer.matrices}
            for (matrix, _), variant, bits in zip(self.arch.slots, variants, layer_bits, strict=True):
                if matrix in block:
                    block[matrix].append(format_of(matrix, variant, bits) if bits else None)
            blocks.append({matrix: tuple(experts) for matrix, experts in block.items()})
        return Formats(tuple(blocks), sizes.table_format(self.table_bits, self.table_steps), self.salient_rows)

    def draft(self) -> "BitAllocation":
        """Returns the same bits with the recipe's draft."""
        return dataclasses.replace(self, recipe=self.recipe.draft())


class OptionTable(NamedTuple):
    """The profile's table for one recipe. Each array is [layers, matrices, variants, widths]."""

    kl: np.ndarray
    stored_bytes: np.ndarray
    moved_bytes: np.ndarray  # In a step of decoding.
    step_bytes: np.ndarray  # That step's time, in bytes read: more than it moves, where arithmetic is what limits it.


def _costs(
    arch: Architecture, recipe: Recipe, batch: int, decoding: Decoding
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the three arrays of bytes in `OptionTable`, for one layer."""
    stored = np.stack([sizes.layer(arch, recipe, variant) for variant in recipe.variants], 1)
    arithmetic = np.stack([sizes.arithmetic(arch, recipe, decoding, variant) for variant in recipe.variants], 1)
    shares = np.array([arch.active_share(matrix, batch) for matrix in arch.matrices])[:, None, None]
    return stored, (stored * shares).astype(np.int64), (np.maximum(stored, arithmetic) * shares).astype(np.int64)


def options(proxy: Proxy, recipe: Recipe, batch: int = 1, decoding: Decoding = ASSUMED_DECODING) -> OptionTable:
    """Returns the predicted KL and the bytes of every option that a recipe gives each matrix."""
    kl = np.stack([proxy.losses(recipe, variant) for variant in recipe.variants], axis=2)
    arch = proxy.profile.arch
    present = arch.present[..., None, None]
    return OptionTable(kl, *(present * cost for cost in _costs(arch, recipe, batch, decoding)))


def fits(arch: Architecture, recipe: Recipe, limits: Limits) -> bool:
    """Returns whether any of a recipe's variants keeps to the limits at its fewest bits."""
    stored, _, step = (
        sizes.over_layers(arch, cost[..., 0]).sum(0) for cost in _costs(arch, recipe, limits.batch, limits.decoding)
    )
    head = sizes.head(arch, limits.table_bits, recipe)
    allowed = np.inf if limits.step_bytes is None else limits.step_bytes - head
    return bool(((stored <= limits.block_bytes) & (step <= allowed)).any())


def _sensitivity(proxy: Proxy, recipe: Recipe) -> np.ndarray:
    """Returns each matrix's sensitivity under its class's rounding, [layers, matrices]."""
    kinds = [int(recipe.steps(matrix.role).rounding.feedback) for matrix in proxy.profile.arch.matrices.values()]
    return proxy.profile.sensitivity[:, np.arange(len(kinds)), kinds]


def _protection(proxy: Proxy, recipe: Recipe) -> np.ndarray:
    """Returns how much more an error in each matrix costs at long range, [layers, matrices]."""
    arch = proxy.profile.arch
    factors = np.ones(arch.present.shape)
    growth = proxy.profile.growth
    if recipe.distance_protection and growth is not None:
        factors[:, arch.columns_where(lambda matrix: matrix.feeds_scores)] = growth.mean((1, 2))[:, None]
    return factors


def _by_unit(table: OptionTable, layer_units: units.Units) -> OptionTable:
    """Reshapes each array to [layers, units, options]. With bundles, pruning is one more option."""
    kl, stored, moved, step = (array[:, layer_units.matrix].reshape(*layer_units.loss.shape, -1) for array in table)
    kl = kl * layer_units.loss[..., None]
    stored = stored // layer_units.parts[:, None]
    costs = [stored, *((array * layer_units.reads[..., None]).astype(np.int64) for array in (moved, step))]
    if layer_units.bundles is None:
        return OptionTable(kl, *costs)
    return OptionTable(
        np.dstack([kl, layer_units.pruning_loss]), *(np.pad(cost, ((0, 0), (0, 0), (0, 1))) for cost in costs)
    )


def _surplus_formats(option_bits: np.ndarray, chosen: np.ndarray, widths: int) -> list[int]:
    """Returns the options with a half bit that one matrix must give up to keep to `_MOST_FORMATS`, the rarest first.

    Args:
        option_bits: The bits that each of its options gives, a variant after another.
        chosen: The options of its units, without any that are pruned.
        widths: How many options each variant has.
    """
    used, counts = np.unique(chosen, return_counts=True)
    formats = set(zip(used // widths, option_bits[used], strict=True))
    halves = [int(option) for option in used[np.argsort(counts, kind="stable")] if option_bits[option] % 1]
    return halves[: max(len(formats) - _MOST_FORMATS, 0)]


def allocate_bits(proxy: Proxy, recipe: Recipe, limits: Limits, emphasis: np.ndarray | float = 1.0) -> BitAllocation:
    """Chooses each unit's option, for the least predicted KL within the limits.

    `emphasis` [layers, matrices] multiplies the losses that the solver sees, and so do the recipe's prior and its
    protection. The embedding and the head are one more unit, with an option for each allowed number of bits.
    """
    arch = proxy.profile.arch
    layer_units = units.of(proxy.profile, recipe)
    table_losses = proxy.table_losses(recipe)
    table_size = functools.cache(lambda bits: sizes.head(arch, bits, recipe))
    all_tables_size = functools.cache(lambda bits: sum(sizes.tables(arch, bits, recipe).values()))
    table = _by_unit(options(proxy, recipe, limits.batch, limits.decoding), layer_units)
    count = table.kl.shape[-1]
    shape = layer_units.loss.shape
    table_options = limits.table_widths if recipe.allocation == "profile" else (limits.table_bits,)
    table_options = tuple(np.resize(table_options, count).tolist())
    table_bytes = np.array([table_size(bits) for bits in table_options])

    def stack_units(blocks: np.ndarray, tables: np.ndarray | list[float]) -> np.ndarray:
        return np.vstack([blocks.reshape(-1, count), tables])

    emphasis = (emphasis * _protection(proxy, recipe))[:, layer_units.matrix]
    losses = stack_units(table.kl * emphasis[..., None], [table_losses[bits] for bits in table_options])
    costs = [stack_units(table.stored_bytes, np.array([all_tables_size(bits) for bits in table_options]))]
    budgets = [limits.block_bytes + all_tables_size(limits.table_bits)]
    if limits.step_bytes is not None:
        costs = [*costs, stack_units(table.step_bytes, table_bytes)]
        budgets = [*budgets, limits.step_bytes]
    solver: solvers.Solver = (
        solvers.uniform
        if recipe.allocation == "uniform"
        else functools.partial(solvers.knapsack, bundles=layer_units.bundles)
    )
    if (leaders := units.leaders(arch, recipe)) is not None:
        solver = solvers.tied(solver, np.r_[leaders, len(leaders)])
    problem = (losses, np.array(costs), np.array(budgets))

    widths = recipe.widths
    option_bits = np.array(
        [[recipe.fitted(arch, matrix, v).widths(widths) for v in recipe.variants] for matrix in arch.matrices]
    ).reshape(len(arch.matrices), -1)
    matrix_of_unit = np.where(arch.present[:, layer_units.matrix], layer_units.matrix, -1).reshape(-1)
    is_last_resort = layer_units.is_fragile.reshape(-1, 1) & (option_bits < WIDTHS[0])[matrix_of_unit]

    def solve(weighted_losses: np.ndarray) -> tuple[np.ndarray, float]:
        """Minimizes `weighted_losses`, and again without the rarest half bits while a matrix has too many formats."""
        weighted_losses = weighted_losses.copy()
        weighted_losses[:-1, : option_bits.shape[1]] *= np.where(is_last_resort, _LAST_RESORT, 1)
        given_up = set[tuple[int, int]]()
        while True:
            choice, gap = solve_once(weighted_losses)
            if recipe.target != OWN:  # Another runtime gives each tensor its own type at no cost.
                return choice, gap
            kept = np.where(choice[:-1] < option_bits.shape[1], matrix_of_unit, -1)
            surplus = {
                (matrix, option)
                for matrix, bits in enumerate(option_bits)
                for option in _surplus_formats(bits, choice[:-1][kept == matrix], len(widths))
            }
            if surplus <= given_up:
                return choice, gap
            given_up |= surplus
            for matrix, option in surplus:  # It then buys nothing over the option below it.
                rows = np.flatnonzero(matrix_of_unit == matrix)
                weighted_losses[rows, option] = weighted_losses[rows, option - 1]

    def solve_once(weighted_losses: np.ndarray) -> tuple[np.ndarray, float]:
        """Minimizes `weighted_losses`. A KL budget is checked against the plain losses."""
        if limits.kl is None:
            return solver(weighted_losses, *problem[1:])
        return solvers.smallest(lambda _, costs, budgets: solver(weighted_losses, costs, budgets), *problem, limits.kl)

    if recipe.allocation == "frequency":
        choice, gap = solve(stack_units(units.manual_losses(proxy.profile, layer_units, widths), np.zeros(count)))
    else:
        favoured = losses * np.r_[layer_units.favour.reshape(-1), 1][:, None]
        choice, gap = solve(favoured)
    if recipe.prior and recipe.allocation == "profile":
        by_bits = prior.factors(recipe.prior, arch, _sensitivity(proxy, recipe), widths)[:, layer_units.matrix]
        factors = by_bits[..., np.arange(count) % len(widths)]  # Pruning has that of the fewest bits.
        # The blocks' total stays a KL, which the embedding's loss is compared with.
        plain = solvers.chosen(losses, choice)[:-1] + 1e-30
        factors /= np.average(solvers.chosen(factors.reshape(-1, count), choice[:-1]), weights=plain)
        choice, gap = solve(favoured * stack_units(factors, np.ones(count)))

    table_bits = table_options[choice[-1]]
    kl, stored, _, step = (solvers.chosen(a.reshape(-1, count), choice[:-1]).reshape(shape) for a in table)
    slots = np.array([matrix.count for matrix in arch.matrices.values()])[layer_units.matrix] // layer_units.parts
    matrix_of_slot = np.repeat(layer_units.matrix, slots)
    by_slot = np.repeat(choice[:-1].reshape(shape), slots, axis=1)
    by_slot = np.where(arch.present[:, matrix_of_slot], by_slot, option_bits.shape[1])  # Or that of pruning.
    read = (
        np.array([arch.active_share(matrix) for matrix in arch.matrices])[layer_units.matrix]
        * layer_units.parts
        * layer_units.reads
    )
    return BitAllocation(
        arch=arch,
        recipe=recipe,
        bits=np.pad(option_bits, ((0, 0), (0, 1)))[matrix_of_slot, by_slot],
        variants=np.array([*recipe.variants, "pruned"])[by_slot // len(widths)],
        table_bits=table_bits,
        losses=kl @ np.eye(len(arch.matrices))[layer_units.matrix],
        table_loss=table_losses[table_bits],
        stored_bytes=int(stored.sum()),
        bytes_per_token=int((stored * read).sum()),
        total_bytes=int(stored.sum()) + all_tables_size(table_bits),
        step_bytes=int(step.sum()) + table_size(table_bits),
        gap=gap,
    )
