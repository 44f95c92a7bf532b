"""Applies a list of operators to one matrix."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.compress import batching
from harness.compress.operators import common
from harness.compress.operators.base import Alphabet, Array, Importance, Operator, Problem, Rounded
from harness.compress.operators.sparsity import Pruning
from harness.compress.recipe import Steps


class Moment(NamedTuple):
    """Sums over a matrix's inputs."""

    hessian: Array  # Of their outer products.
    tokens: int
    # [2, rows, columns], for two halves of the text: of what the outputs lack through earlier errors, times the inputs.
    drift: Array | None = None
    starts: Array | None = None  # The part of the Hessian that is from the first tokens of windows. For `qkv` only.


class Solution(NamedTuple):
    problem: Problem
    bits: int
    alphabet: Alphabet
    rounded: Rounded
    note: str | None  # What had to be worked around.


@jax.jit
def unit_rows(weight: jax.Array) -> jax.Array:
    weight = weight.astype(jnp.float32)
    return weight / (common.rms(weight)[:, None] + common.SMALLEST_SCALE)


@jax.jit
def column_rms(weight: jax.Array) -> jax.Array:
    """With every row counting alike, as each has its own scale."""
    return common.rms(unit_rows(weight).T)


@jax.jit
def _padded(weight: jax.Array, hessian: jax.Array, rms: jax.Array, drift: jax.Array | None) -> tuple[jax.Array, ...]:
    rows, columns = weight.shape
    below, right = (0, -rows % kernels.TILE), (0, -columns % kernels.CHUNK)
    weight = jnp.pad(weight.astype(jnp.float32), (below, right))
    ones = (jnp.ones(weight.shape[1]), jnp.ones(len(weight)))
    drifts = () if drift is None else (jnp.pad(drift, ((0, 0), below, right)),)
    return weight, jnp.pad(hessian, right), jnp.pad(rms, right), *ones, *drifts


def pose(weight: Array, rms: Array, moment: Moment, seed: int, importance: Importance | None = None) -> Problem:
    """Some rows of a matrix, before any operator. `rms` is `column_rms` of the whole matrix."""
    rows, columns = weight.shape
    padded, hessian, padded_rms, multipliers, row_multipliers, *drift = _padded(
        weight, moment.hessian, rms, moment.drift
    )
    if importance:
        below = (0, len(padded) - rows)
        importance = Importance(np.pad(importance.diagonal, below, "edge"), np.pad(importance.factors, (below, (0, 0))))
    return Problem(
        weight=padded,
        hessian=hessian,
        column_rms=padded_rms,
        multipliers=multipliers,
        row_multipliers=row_multipliers,
        shape=(rows, columns),
        format=kernels.Format(kernels.WIDTHS[0]),
        tokens=moment.tokens,
        seed=seed,
        drift=drift[0] if drift else None,
        importance=importance,
        starts=None if moment.starts is None else jnp.pad(moment.starts, (0, len(hessian) - columns)),
    )


def solve_all(posed: Problem, many: Sequence[Steps], widths: Sequence[int], lanes: int = 1) -> list[list[Solution]]:
    """Codes for each list of operators, at each width.

    Lists that have the same transforms share them, and their factored Hessian. `lanes` roundings of one shape run as
    one program.
    """
    transformed: dict[tuple[Operator, ...], Problem] = {}
    prepared: dict[tuple[Operator, ...], tuple[Callable[[Alphabet], Rounded], str | None]] = {}
    unrounded, calls = [], []
    for steps in many:
        format, transforms = steps.format(kernels.WIDTHS[0]), tuple(steps.transforms)
        if transforms not in transformed:
            start = posed._replace(format=format)
            transformed[transforms] = functools.reduce(lambda problem, step: step.apply(problem), transforms, start)
        problem = transformed[transforms]._replace(format=format)
        if (key := (*transforms, steps.rounding)) not in prepared:
            prepared[key] = steps.rounding.prepare(problem)
        round_to, note = prepared[key]
        for bits in widths:
            alphabet = steps.codebook.fit(problem, bits)
            if format.sparse:
                alphabet = Pruning.of(alphabet, problem)
            unrounded.append((problem, bits, alphabet, note))
            calls.append(functools.partial(round_to, alphabet))
    solutions = [
        Solution(problem, bits, alphabet, rounded, note)
        for (problem, bits, alphabet, note), rounded in zip(unrounded, batching.run(calls, lanes), strict=True)
    ]
    return [solutions[i * len(widths) : (i + 1) * len(widths)] for i in range(len(many))]


def solve(
    steps: Steps,
    weight: Array,
    rms: Array,
    moment: Moment,
    widths: Sequence[int],
    seed: int,
    importance: Importance | None = None,
) -> list[Solution]:
    """`solve_all` for one list of operators."""
    return solve_all(pose(weight, rms, moment, seed, importance), [steps], widths)[0]


def error(solution: Solution) -> jax.Array:
    """What rounding has added to the matrix, in its original basis, without packing it."""
    p, (rows, columns) = solution.problem, solution.problem.shape
    blocks = (p.format.row_hadamard_block(rows), p.format.hadamard_block(columns))
    return _error(solution.rounded.values, p.weight, p.multipliers, p.row_multipliers, blocks)[:rows, :columns]


@functools.partial(jax.jit, static_argnames="blocks")
def _error(
    values: jax.Array, weight: jax.Array, multipliers: jax.Array, row_multipliers: jax.Array, blocks: tuple[int, int]
) -> jax.Array:
    errors = kernels.hadamard(values - weight, blocks[1]) * multipliers
    return kernels.hadamard(errors, blocks[0], axis=0) * row_multipliers[:, None]


def pack(steps: Steps, solution: Solution) -> kernels.Packed:
    problem, (codes, values) = solution.problem, solution.rounded
    format, (rows, columns) = dataclasses.replace(problem.format, bits=solution.bits), problem.shape
    arrays = solution.alphabet.stored() | dict(problem.residuals)
    arrays |= {"multipliers": problem.multipliers, "row_multipliers": problem.row_multipliers}
    for repair in steps.repairs:
        arrays |= repair.fit(problem, values)
    wanted = {name: arrays[name] for name in format.arrays(rows, columns) if name in arrays}
    if format.code == "trellis":
        codes &= 2**format.bits - 1
    return kernels.pack(codes, **wanted, format=format, rows=rows, columns=columns)


def quantize(
    steps: Steps, weight: Array, moment: Moment | None, bits: int, seed: int, importance: Importance | None = None
) -> tuple[kernels.Packed, str | None]:
    """The packed matrix, and what had to be worked around. Without a moment, inputs count as white noise."""
    note = None
    if moment is not None and not moment.tokens:
        moment, note = None, "calibration never reached an expert, so its inputs were taken to be white noise"
    moment = moment or white_noise(weight.shape[1])
    (solution,) = solve(steps, weight, column_rms(weight), moment, [bits], seed, importance)
    return pack(steps, solution), note or solution.note


def white_noise(columns: int) -> Moment:
    return Moment(np.eye(columns, dtype=np.float32), columns)


def join(parts: list[kernels.Packed]) -> kernels.Packed:
    """Matrices of one shape and format as one stack, in host memory."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
