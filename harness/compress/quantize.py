"""Quantizes a matrix by applying a recipe's operators to it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

import harness_kernels as kernels
from harness.compress import batching
from harness.compress.operators import Hadamard, Scale, common
from harness.compress.operators.base import TINY, Alphabet, AnyArray, Importance, Operator, Problem, Rounded, Transform
from harness.compress.operators.sparsity import Pruning
from harness.compress.recipe import Steps
from harness.plan import run_memory
from harness_kernels import packing

_CHECKED_ROWS = 32
_PLAIN_GROUP = 128
_PLAIN_BITS = 4  # The most for the comparison. With more bits, a trellis falls behind a grid for other reasons.
_FAR_WORSE = 2.0


class HessianStats(NamedTuple):
    """The calibration statistics of a matrix, as sums over its inputs."""

    hessian: Float[AnyArray, "columns columns"]  # The sum of their outer products.
    tokens: int
    # For each half of the text: the outputs' error that earlier layers' quantization causes, times the inputs.
    drift: Float[AnyArray, "2 rows columns"] | None = None
    starts: Float[AnyArray, "columns columns"] | None = None  # The Hessian of windows' first tokens. For `qkv` only.
    # For an expert: its Hessian, at any scale, if all tokens were routed to it.
    pooled: Float[AnyArray, "columns columns"] | None = None


# For operators that read no statistics. Even an identity Hessian can be larger than its matrix.
NO_STATISTICS = HessianStats(np.zeros((0, 0), np.float32), 0)


class QuantizeTask(NamedTuple):
    """A matrix to quantize. Without a `moment`, its inputs count as white noise."""

    steps: Steps
    weight: Float[AnyArray, "rows columns"]
    moment: HessianStats | None
    bits: float
    seed: int
    importance: Importance | None = None

    @property
    def peak_bytes(self) -> int:
        """The most device memory that quantizing it takes."""
        rows, columns = self.weight.shape
        return run_memory.rounding_bytes(rows, columns, bool(self.importance and self.importance.factors.size))


class Solution(NamedTuple):
    """A rounded matrix, not yet packed."""

    problem: Problem
    bits: float
    alphabet: Alphabet
    rounded: Rounded
    note: str | None  # Says what had to be worked around, if anything.


@jax.jit
def unit_rows(weight: Float[jax.Array, "rows columns"]) -> Float[jax.Array, "rows columns"]:
    """Scales each row to an RMS of 1."""
    weight = weight.astype(jnp.float32)
    return weight / (common.rms(weight)[:, None] + common.SMALLEST_SCALE)


@jax.jit
def column_rms(weight: Float[jax.Array, "rows columns"]) -> Float[jax.Array, " columns"]:
    """Returns each column's RMS with every row counting alike, since each has its own scale."""
    return common.rms(unit_rows(weight).T)


def pose(
    weight: Float[AnyArray, "rows columns"],
    rms: Float[AnyArray, " columns"],
    moment: HessianStats,
    seed: int,
    importance: Importance | None = None,
) -> Problem:
    """Builds the problem for some rows of a matrix, before any operator. `rms` is the whole matrix's `column_rms`.

    A wide matrix and its statistics stay on the host, so that the device holds only their transformed copies.
    """
    rows, columns = weight.shape
    below = (0, -rows % kernels.TILE)
    right = (0, -columns % kernels.CHUNK)

    def padded(array: AnyArray | None, *widths: tuple[int, int]) -> Any:
        if array is None or not array.size:
            return array
        array = np.asarray(array, np.float32)
        array = np.pad(array, widths) if np.any(widths) else array
        return array if run_memory.is_wide(rows, columns) else jnp.asarray(array)

    if importance:
        importance = Importance(np.pad(importance.diagonal, below, "edge"), np.pad(importance.factors, (below, (0, 0))))
    return Problem(
        weight=padded(weight, below, right),
        hessian=padded(moment.hessian, right, right),
        column_rms=jnp.asarray(padded(rms, right)),
        multipliers=jnp.asarray(np.ones(columns + right[1], np.float32)),
        row_multipliers=jnp.asarray(np.ones(rows + below[1], np.float32)),
        shape=(rows, columns),
        format=kernels.Format(kernels.WIDTHS[0]),
        tokens=moment.tokens,
        seed=seed,
        drift=padded(moment.drift, (0, 0), below, right),
        importance=importance,
        starts=padded(moment.starts, right, right),
        pooled=padded(moment.pooled, right, right),
    )


_Unrounded = tuple[Problem, float, Alphabet, str | None, "functools.partial[Rounded]"]


def _transform(problem: Problem, transforms: Sequence[Transform]) -> Problem:
    """Applies transforms on the device. Nothing holds a problem once the next one is made."""
    problem = problem._replace(weight=jnp.asarray(problem.weight), hessian=jnp.asarray(problem.hessian))
    for step in transforms:
        problem = step.apply(problem)
    return problem


def _prepare(posed: Problem, step_lists: Sequence[Steps], bit_choices: Sequence[float]) -> list[_Unrounded]:
    """Does all but the rounding. Operator lists with the same transforms share them, and the factored Hessian."""
    transformed: dict[tuple[Operator, ...], Problem] = {}
    prepared: dict[tuple[Operator, ...], tuple[Callable[[Alphabet], Rounded], str | None]] = {}
    unrounded = []
    for steps in step_lists:
        format = steps.format(kernels.WIDTHS[0])
        transforms = tuple(steps.transforms)
        if transforms not in transformed:
            transformed[transforms] = _transform(posed._replace(format=format), transforms)
        problem = transformed[transforms]._replace(format=format)
        if (key := (*transforms, steps.rounding)) not in prepared:
            prepared[key] = steps.rounding.prepare(problem)
        round_to, note = prepared[key]
        for bits in bit_choices:
            alphabet = steps.codebook.fit(problem, cast(int, bits))  # Only a trellis is asked for a half bit.
            if format.sparse:
                alphabet = Pruning.of(alphabet, problem)
            unrounded.append((problem, bits, alphabet, note, functools.partial(round_to, alphabet)))
    return unrounded


def _round(unrounded: Sequence[_Unrounded], lanes: int) -> list[Solution]:
    results = zip(unrounded, batching.run([call for *_, call in unrounded], lanes), strict=True)
    return [Solution(problem, bits, alphabet, rounded, note) for (problem, bits, alphabet, note, _), rounded in results]


def solve_all(
    posed: Problem, step_lists: Sequence[Steps], widths: Sequence[float], lanes: int = 1
) -> list[list[Solution]]:
    """Rounds a problem with each list of operators, at each of `widths` bits. See `batching.run` for `lanes`."""
    solutions = _round(_prepare(posed, step_lists, widths), lanes)
    return [solutions[i * len(widths) : (i + 1) * len(widths)] for i in range(len(step_lists))]


def solve(
    steps: Steps,
    weight: Float[AnyArray, "rows columns"],
    rms: Float[AnyArray, " columns"],
    moment: HessianStats,
    widths: Sequence[float],
    seed: int,
) -> list[Solution]:
    """Runs `solve_all` for one list of operators."""
    return solve_all(pose(weight, rms, moment, seed), [steps], widths)[0]


def error(solution: Solution) -> Float[jax.Array, "rows columns"]:
    """Returns the quantization error of a matrix in its original basis, without packing it."""
    problem = solution.problem
    rows, columns = solution.problem.shape
    blocks = (problem.format.row_hadamard_block(rows), problem.format.hadamard_block(columns))
    errors = _error(solution.rounded.values, problem.weight, problem.multipliers, problem.row_multipliers, blocks)
    return packing.unpad(packing.unpad(errors, problem.format, "rows", 0, rows), problem.format, "columns", 1, columns)


@functools.partial(jax.jit, static_argnames="blocks")
def _error(
    values: jax.Array, weight: jax.Array, multipliers: jax.Array, row_multipliers: jax.Array, blocks: tuple[int, int]
) -> jax.Array:
    errors = kernels.hadamard(values - weight, blocks[1]) * multipliers
    return kernels.hadamard(errors, blocks[0], axis=0) * row_multipliers[:, None]


def pack(steps: Steps, solution: Solution) -> kernels.Packed:
    """Fits the recipe's repairs, and packs a solution for the kernels."""
    problem = solution.problem
    codes, values = solution.rounded
    format = steps.format(solution.bits)
    rows, columns = problem.shape
    arrays = solution.alphabet.stored() | dict(problem.residuals)
    arrays |= {"multipliers": problem.multipliers, "row_multipliers": problem.row_multipliers}
    for repair in steps.repairs:
        arrays |= repair.fit(problem, values)
    wanted = {name: arrays[name] for name in format.arrays(rows, columns) if name in arrays}
    return kernels.pack(codes, **wanted, format=format, rows=rows, columns=columns)


def _usable_hessian(task: QuantizeTask) -> tuple[HessianStats, str | None]:
    """Returns a task's statistics or a substitute for them, and a note if calibration missed an expert."""
    moment = task.moment
    if moment is None and not task.steps.calibrated:
        return NO_STATISTICS, None
    noise = functools.partial(white_noise, task.weight.shape[1])
    if moment is None or moment.tokens:
        return moment or noise(), None
    stand_in = noise() if moment.pooled is None else HessianStats(moment.pooled, len(moment.pooled))
    return stand_in, "calibration never reached an expert, so it was fitted to the tokens of the others"


def fill(tasks: Sequence[QuantizeTask], lanes: int = 1) -> list[tuple[kernels.Packed, str | None]]:
    """Quantizes and packs matrices. Returns each in host memory, with a note on anything that was worked around."""
    with batching.reserved(max(lanes, len(tasks)) * max((task.peak_bytes for task in tasks), default=0)):
        return _fill(tasks, lanes)


def _fill(tasks: Sequence[QuantizeTask], lanes: int) -> list[tuple[kernels.Packed, str | None]]:
    unrounded = []
    problems = []
    notes = []
    for task in tasks:
        moment, note = _usable_hessian(task)
        weight = np.asarray(task.weight, np.float32)
        problems.append(pose(weight, column_rms(weight), moment, task.seed, task.importance))
        unrounded += _prepare(problems[-1], [task.steps], [task.bits])
        notes.append(note)
    solutions = _round(unrounded, lanes)
    del unrounded  # It holds the Hessians' factors.
    checked = (_rebalance_if_poor(task, posed, solutions.pop(0)) for task, posed in zip(tasks, problems, strict=True))
    results = zip(tasks, checked, notes, strict=True)
    return [(jax.device_get(pack(task.steps, solution)), note or solution.note) for task, solution, note in results]


def transformed(task: QuantizeTask) -> tuple[str | None, dict[str, np.ndarray]]:
    """Applies only a task's transforms, for a codec that does the rest.

    Returns a note, and the `weight`, the mean `hessian` and any multipliers to store. Only a rotation needs padding.
    """
    moment, note = _usable_hessian(task)
    weight = np.asarray(task.weight, np.float32)
    if not task.steps.transforms:
        return note, {"weight": weight, "hessian": np.asarray(moment.hessian, np.float32) / max(moment.tokens, 1)}
    format = task.steps.format(task.bits)
    posed = pose(weight, column_rms(weight), moment, task.seed, task.importance)
    problem = _transform(posed._replace(format=format), task.steps.transforms)
    rows = len(problem.weight) if format.row_hadamard > 1 else len(weight)
    columns = problem.weight.shape[1] if format.hadamard > 1 else weight.shape[1]
    arrays = {
        "weight": np.asarray(problem.weight)[:rows, :columns],
        "hessian": np.asarray(problem.hessian)[:columns, :columns] / max(problem.tokens, 1),
    }
    if format.scaled:
        arrays["multipliers"] = np.asarray(problem.multipliers)[:columns].astype(jnp.bfloat16)
    if format.row_hadamard > 1:
        arrays["row_multipliers"] = np.asarray(problem.row_multipliers).astype(jnp.bfloat16)
    return note, arrays


def _rebalance_if_poor(task: QuantizeTask, posed: Problem, solution: Solution) -> Solution:
    """Quantizes again with the columns fully balanced, if the error is far above round-to-nearest's.

    A rotation spreads the error of columns that are too far out of scale for `Scale` over all the others.
    """
    if not (task.steps.has(Scale) and task.steps.has(Hadamard) and task.moment and task.moment.tokens):
        return solution

    def cost(candidate: Solution) -> float:
        plain_bits = min(int(task.bits), _PLAIN_BITS)
        return float(_error_over_rtn(error(candidate), posed.weight, posed.hessian, plain_bits))

    if not (original_cost := cost(solution)) > _FAR_WORSE:
        return solution
    solution = jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, jax.Array) else leaf, solution)  # For room.
    ((balanced,),) = solve_all(posed._replace(balanced=True), [task.steps], [task.bits])
    if cost(balanced) < original_cost / 2:
        return balanced._replace(note="some columns were far out of scale, and were evened out past the usual limits")
    return solution


@jax.jit
def _error_over_rtn(
    errors: Float[jax.Array, "rows columns"],
    weight: Float[jax.Array, "padded_rows padded"],
    hessian: Float[jax.Array, "padded padded"],
    bits: Int[jax.Array, ""],
) -> Float[jax.Array, ""]:
    """Returns the output error of some rows, over that expected of round-to-nearest in groups."""
    rows, columns = errors.shape
    picked = slice(0, rows, max(rows // _CHECKED_ROWS, 1))
    energy = jnp.diag(hessian)[None]
    size = jnp.abs(weight[picked]).max() + common.SMALLEST_SCALE
    peak_energy = energy.max() + TINY
    errors = errors[picked] / size
    groups = common.grouped(weight[picked] / size, _PLAIN_GROUP)
    plain = (jnp.ptp(groups, -1) / (2**bits - 1)) ** 2 / 12 * common.grouped(energy / peak_energy, _PLAIN_GROUP).sum(-1)
    return (
        jnp.matmul(errors, hessian[:columns, :columns], precision="highest") / peak_energy * errors
    ).sum() / plain.sum()


def quantize(
    steps: Steps,
    weight: Float[AnyArray, "rows columns"],
    moment: HessianStats | None,
    bits: float,
    seed: int,
    importance: Importance | None = None,
) -> tuple[kernels.Packed, str | None]:
    """Runs `fill` for one matrix."""
    return fill([QuantizeTask(steps, weight, moment, bits, seed, importance)])[0]


def pack_in_strips(
    steps: Steps,
    weight: Float[np.ndarray, "rows columns"],
    rms: Float[AnyArray, " columns"],
    moment: HessianStats,
    bits: int,
    strip: int,
) -> kernels.Packed:
    """Quantizes `strip` rows at a time, a multiple of the tile and of any rotation of rows.

    All strips get the same statistics, and so the same multipliers.
    """
    parts = [
        jax.device_get(pack(steps, *solve(steps, weight[i : i + strip], rms, moment, [bits], 0)))
        for i in range(0, len(weight), strip)
    ]
    by_row = parts[0].arrays().keys() & {"words", "scales", "zeros", "row_multipliers"}
    joined: dict[str, Any] = {field: np.concatenate([getattr(part, field) for part in parts], 1) for field in by_row}
    return dataclasses.replace(parts[0], **joined, rows=len(weight))


def white_noise(columns: int) -> HessianStats:
    """Returns the statistics of uncorrelated inputs: an identity Hessian."""
    return HessianStats(np.eye(columns, dtype=np.float32), columns)
