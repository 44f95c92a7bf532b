"""Applies a list of operators to one matrix."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.compress.operators.base import Levels, Problem
from harness.compress.recipe import Steps

Array = jax.Array | np.ndarray


class Moment(NamedTuple):
    """The summed outer products of a matrix's inputs."""

    hessian: Array
    tokens: int


class Solution(NamedTuple):
    codes: jax.Array
    levels: Levels
    multipliers: jax.Array
    note: str | None  # What had to be worked around.


@jax.jit
def column_rms(weight: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(weight.astype(jnp.float32) ** 2, axis=0))


@jax.jit
def _padded(weight: jax.Array, hessian: jax.Array, rms: jax.Array) -> tuple[jax.Array, ...]:
    extra = kernels.round_up(len(rms), kernels.CHUNK) - len(rms)
    weight = jnp.pad(weight.astype(jnp.float32), ((0, 0), (0, extra)))
    return weight, jnp.pad(hessian, (0, extra)), jnp.pad(rms, (0, extra)), jnp.ones(len(rms) + extra)


def solve(steps: Steps, weight: Array, rms: Array, moment: Moment, bits: np.ndarray, seed: int) -> Solution:
    """Codes for some rows of a matrix, each row at its own width. `rms` is `column_rms` of the whole matrix."""
    padded_weight, hessian, padded_rms, multipliers = _padded(weight, moment.hessian, rms)
    problem = Problem(padded_weight, hessian, padded_rms, multipliers, moment.tokens, seed)
    for transform in steps.transforms:
        problem = transform.apply(problem)
    levels = steps.codebook.fit(problem, jnp.asarray(bits, jnp.int32))
    codes, note = steps.rounding.round(problem, levels)
    return Solution(codes, levels, problem.multipliers, note)


def restore(steps: Steps, solution: Solution, columns: int) -> jax.Array:
    """The matrix that a solution stands for, without packing it."""
    block = steps.format(kernels.WIDTHS[0]).hadamard_block(columns)
    scales, zeros = (np.asarray(a)[:, np.asarray(solution.levels.group_of)] for a in solution.levels[:2])
    return _restore(solution.codes, scales, zeros, solution.multipliers, block, columns)


@functools.partial(jax.jit, static_argnames=("block", "columns"))
def _restore(
    codes: jax.Array, scales: np.ndarray, zeros: np.ndarray, multipliers: jax.Array, block: int, columns: int
) -> jax.Array:
    return (kernels.hadamard(scales * (codes - zeros), block) * multipliers)[:, :columns]


def pack(steps: Steps, solution: Solution, bits: int, columns: int) -> kernels.Packed:
    format = steps.format(bits)
    zeros = None if format.symmetric else solution.levels.zeros
    multipliers = solution.multipliers if format.scaled else None
    return kernels.pack(solution.codes, solution.levels.scales, zeros, multipliers, format=format, columns=columns)


def quantize(
    steps: Steps, weight: Array, moment: Moment | None, bits: int, seed: int
) -> tuple[kernels.Packed, str | None]:
    """The packed matrix, and what had to be worked around. Without a moment, inputs count as white noise."""
    rows, columns = weight.shape
    note = None
    if moment is not None and not moment.tokens:
        moment, note = None, "calibration never reached an expert, so its inputs were taken to be white noise"
    moment = moment or white_noise(columns)
    solution = solve(steps, weight, column_rms(weight), moment, np.full(rows, bits), seed)
    return pack(steps, solution, bits, columns), note or solution.note


def white_noise(columns: int) -> Moment:
    return Moment(np.eye(columns, dtype=np.float32), columns)


def join(parts: list[kernels.Packed]) -> kernels.Packed:
    """Matrices of one shape and format as one stack, in host memory."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
