"""Operators that choose the codes."""

from typing import ClassVar, Literal

import jax
import jax.numpy as jnp

from harness.compress.operators.base import Levels, Problem, Rounding, setting
from harness.compress.operators.grid import nearest_codes
from harness_kernels import CHUNK

_MORE_DAMPING = (0.01, 0.1, 1.0)


class Nearest(Rounding):
    """Rounds each weight to its nearest level."""

    op: Literal["nearest"] = "nearest"
    feedback: ClassVar[bool] = False

    @property
    def calibrated(self) -> bool:
        return False

    def round(self, problem: Problem, levels: Levels) -> tuple[jax.Array, str | None]:
        return _nearest(problem.weight, levels), None


@jax.jit
def _nearest(weight: jax.Array, levels: Levels) -> jax.Array:
    scales, zeros = levels.scales[:, levels.group_of], levels.zeros[:, levels.group_of]
    return nearest_codes(weight, scales, zeros, levels.top[:, None])


class Gptq(Rounding):
    """Lets later columns cancel the output error of earlier ones (GPTQ, arXiv 2210.17323).

    This is its LDL form (QuIP, arXiv 2307.13304), which needs one factorisation and no inverse.
    """

    op: Literal["gptq"] = "gptq"
    feedback: ClassVar[bool] = True
    damping: float = setting(0.01, [0.001, 0.01, 0.03, 0.1], "share of the mean diagonal added", gt=0, le=10)
    ordered: bool = setting(True, [True, False], "columns with the largest inputs go first")

    def round(self, problem: Problem, levels: Levels) -> tuple[jax.Array, str | None]:
        for damping in (self.damping, *(more for more in _MORE_DAMPING if more > self.damping)):
            order, coupling, factored = _factor(problem.hessian, damping, self.ordered)
            if factored:
                note = None if damping == self.damping else "a singular Hessian needed more damping"
                return _feed_back(problem.weight, levels, order, coupling), note
        return _nearest(problem.weight, levels), "a Hessian could not be factored, so rounding was to the nearest"


@jax.jit
def _factor(hessian: jax.Array, damping: float, ordered: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The columns' order, the strictly lower L of `H = (I + L)' D (I + L)` in that order, and whether it exists."""
    diagonal = jnp.diag(hessian)
    order = jnp.argsort(jnp.where(ordered, -diagonal, 0), stable=True)
    backwards = order[::-1]
    damped = hessian[backwards][:, backwards] / (diagonal.mean() + 1e-30) + damping * jnp.eye(len(hessian))
    factor = jnp.linalg.cholesky(damped, symmetrize_input=False)[::-1, ::-1].T  # Fails with NaN; it does not raise.
    return order, jnp.tril(factor / jnp.diag(factor)[:, None], -1), jnp.isfinite(factor).all()


@jax.jit
def _feed_back(weight: jax.Array, levels: Levels, order: jax.Array, coupling: jax.Array) -> jax.Array:
    rows, columns = weight.shape
    scales, zeros = levels.scales.T, levels.zeros.T

    def round_chunk(errors: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        start, originals, groups, couplings = chunk
        targets = originals - jnp.matmul(couplings, errors, precision="highest")
        within = jax.lax.dynamic_slice_in_dim(couplings, start, CHUNK, axis=1)

        def round_column(recent: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
            scale, zero = scales[groups[i]], zeros[groups[i]]
            target = targets[i] - jnp.matmul(within[i], recent, precision="highest")
            codes = nearest_codes(target, scale, zero, levels.top)
            return recent.at[i].set(scale * (codes - zero) - originals[i]), codes

        recent, codes = jax.lax.scan(round_column, jnp.zeros((CHUNK, rows)), jnp.arange(CHUNK))
        return jax.lax.dynamic_update_slice_in_dim(errors, recent, start, axis=0), codes

    chunks = (
        jnp.arange(0, columns, CHUNK),
        weight.T[order].reshape(-1, CHUNK, rows),
        levels.group_of[order].reshape(-1, CHUNK),
        coupling.reshape(-1, CHUNK, columns),
    )
    _, codes = jax.lax.scan(round_chunk, jnp.zeros((columns, rows)), chunks)
    return codes.reshape(columns, rows)[jnp.argsort(order)].T
