"""Operators that make a matrix easier to round."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from harness.compress.operators.base import Problem, Transform, setting
from harness_kernels import Format, hadamard

_TINY = 1e-30
# A channel that calibration found quiet may be loud on other text, so it is never scaled far down.
_SCALE_RANGE = (0.25, 32.0)


class Shrink(Transform):
    """Trusts the measured correlations between inputs less, the fewer tokens were seen."""

    op: Literal["shrink"] = "shrink"
    strength: float = setting(0.5, [0.12, 0.25, 0.5, 1.0, 2.0], "diagonal added, times columns / tokens", gt=0, le=100)

    def apply(self, problem: Problem) -> Problem:
        amount = self.strength * len(problem.hessian) / max(problem.tokens, 1)
        return problem._replace(hessian=_raise_diagonal(problem.hessian, amount))


@jax.jit
def _raise_diagonal(hessian: jax.Array, amount: float) -> jax.Array:
    return hessian * (1 + amount * jnp.eye(len(hessian)))


class Scale(Transform):
    """Activation-aware scaling: gives finer steps to the columns whose inputs are large (AWQ, arXiv 2306.00978)."""

    op: Literal["scale"] = "scale"
    activation: float = setting(0.25, [0.0, 0.12, 0.25, 0.37, 0.5], "power of the input's size", ge=0, le=1)
    weight: float = setting(0.5, [0.0, 0.25, 0.5, 0.75, 1.0], "power of the column's size, divided out", ge=0, le=1)

    def shape_format(self, format: Format) -> Format:
        return dataclasses.replace(format, scaled=True)

    def apply(self, problem: Problem) -> Problem:
        return _rescale(problem, _multipliers(problem.hessian, problem.column_rms, self.activation, self.weight))


@jax.jit
def _multipliers(hessian: jax.Array, column_rms: jax.Array, activation: float, weight: float) -> jax.Array:
    log_scale = activation / 2 * jnp.log(jnp.diag(hessian) + _TINY) - weight * jnp.log(column_rms + _TINY)
    scale = jnp.clip(jnp.exp(log_scale - jnp.median(log_scale)), *_SCALE_RANGE)
    return jax.lax.reduce_precision(1 / scale, exponent_bits=8, mantissa_bits=7)  # They are stored as bfloat16.


def _rescale(problem: Problem, multipliers: jax.Array) -> Problem:
    weight, hessian, total = _multiply(problem.weight, problem.hessian, problem.multipliers, multipliers)
    return problem._replace(weight=weight, hessian=hessian, multipliers=total)


@jax.jit
def _multiply(weight: jax.Array, hessian: jax.Array, so_far: jax.Array, by: jax.Array) -> tuple[jax.Array, ...]:
    return weight / by, hessian * by * by[:, None], so_far * by


class Hadamard(Transform):
    """Spreads outliers over blocks of columns, by random signs and a rotation (QuIP#, arXiv 2402.04396)."""

    op: Literal["hadamard"] = "hadamard"
    block: Literal[32, 64, 128, 256, 512, 1024] = setting(512, [32, 128, 512], "largest block that is mixed")

    def shape_format(self, format: Format) -> Format:
        return dataclasses.replace(format, scaled=True, hadamard=self.block)

    @property
    def calibrated(self) -> bool:
        return False

    def apply(self, problem: Problem) -> Problem:
        columns = len(problem.hessian)
        signs = np.random.default_rng(problem.seed).choice(np.array([-1, 1], np.float32), columns)
        problem = _rescale(problem, jnp.asarray(signs))
        weight, hessian = _rotate(problem.weight, problem.hessian, int(np.gcd(self.block, columns)))
        return problem._replace(weight=weight, hessian=hessian)


@functools.partial(jax.jit, static_argnames="block")
def _rotate(weight: jax.Array, hessian: jax.Array, block: int) -> tuple[jax.Array, jax.Array]:
    return hadamard(weight, block), hadamard(hadamard(hessian, block).T, block)
