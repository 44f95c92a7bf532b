"""Operators that adjust a matrix's Hessian or its target weights, from calibration statistics."""

import functools
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float

from harness.compress.operators import common
from harness.compress.operators.base import TINY, Problem, Transform, setting
from harness.models.architecture import Architecture
from harness.plan.run_memory import LARGEST_DIAGONALIZED

_RIDGE = 1e-3
_HELD_STARTS = 256.0
_INPUT_GROUPS = 24
_OUTPUT_GROUPS = 8
_NARROWING = 2.5  # The power that spaces those groups' edges.
_LEAST_NOISE = 1e-6  # Of the mean, for an output that has none.
_MOST_POOLED_ROWS = 4096


class Pool(Transform):
    """Fills an expert's Hessian up with the tokens of the others, which count for more the fewer it has of its own."""

    op: Literal["pool"] = "pool"
    order: ClassVar[int] = 10
    strength: float = setting(1.0, [0.25, 0.5, 1.0, 2.0, 4.0], "others' tokens added for each column", gt=0, le=100)

    def acts_on(self, arch: Architecture, matrix: str) -> bool:
        return any(routed.name == matrix for routed in arch.routed)

    def apply(self, problem: Problem) -> Problem:
        if problem.pooled is None:
            return problem
        added = round(self.strength * problem.shape[1])
        hessian = _blend(problem.hessian, problem.pooled, added / max(problem.tokens, 1))
        return problem._replace(hessian=hessian, tokens=problem.tokens + added)


@jax.jit
def _blend(
    hessian: Float[Array, "columns columns"], pooled: Float[Array, "columns columns"], share: Float[Array, ""]
) -> Float[Array, "columns columns"]:
    """Adds the pooled Hessian, scaled to `share` of the Hessian's own trace."""
    return hessian + pooled / (jnp.trace(pooled) + TINY) * (share * jnp.trace(hessian))


class Shrink(Transform):
    """Trusts the measured correlations between inputs less, the fewer tokens were seen."""

    op: Literal["shrink"] = "shrink"
    order: ClassVar[int] = 20
    strength: float = setting(
        0.5, [0.12, 0.25, 0.5, 1.0, 2.0, 4.0], "diagonal added, times columns / tokens", gt=0, le=100
    )

    def apply(self, problem: Problem) -> Problem:
        amount = self.strength * len(problem.hessian) / max(problem.tokens, 1)
        return problem._replace(hessian=_raise_diagonal(problem.hessian, amount))


@jax.jit
def _raise_diagonal(
    hessian: Float[Array, "columns columns"], amount: Float[Array, ""]
) -> Float[Array, "columns columns"]:
    return hessian * (1 + amount * jnp.eye(len(hessian)))


class Correct(Transform):
    """Moves the weights so as to cancel the error of the layers before (QEP, arXiv 2504.09629).

    The move is a regression, and a noisy one: the error so far is many times one matrix's own. So each direction of
    the inputs moves only as far as two halves of the calibration text agree on it. What the first tokens of windows
    give is held as it is: they are too few to count in the fit, but most later tokens attend to them.

    With `pooled`, that agreement is measured for groups of input directions and groups of output directions. Without,
    a few loud outputs decide it for all, and one direction at a time it is itself noisy.

    With `shared`, an MoE's experts get one correction for the input that they all read: see `moe_correction`.
    """

    op: Literal["correct"] = "correct"
    order: ClassVar[int] = 30
    searched: ClassVar[bool] = False
    strength: float = pydantic.Field(1.0, gt=0, le=1)
    pooled: bool = False
    shared: bool = False
    left_out_if_default: ClassVar[tuple[str, ...]] = ("pooled", "shared")

    def apply(self, problem: Problem) -> Problem:
        if problem.drift is None:
            return problem
        hessian = problem.hessian if problem.starts is None else problem.hessian + _HELD_STARTS * problem.starts
        weight = _correct_weights(problem.weight, hessian, problem.drift, self.strength, self.pooled)
        return problem._replace(weight=weight)


def _whitening(hessian: Float[Array, "n n"], spread: Float[Array, " n"]) -> Float[Array, "n n"]:
    """Returns directions that are orthonormal under the Hessian plus a ridge. `spread` is each input's inverse RMS.

    They are the eigenvectors of the inputs' correlations. A matrix that is too large to diagonalize is halved: the
    first half has its own, and the second has those of what the first does not explain.
    """
    if len(hessian) <= LARGEST_DIAGONALIZED:
        eigenvalues, eigenvectors = jnp.linalg.eigh(hessian * spread * spread[:, None])
        return spread[:, None] * eigenvectors * jax.lax.rsqrt(jnp.maximum(eigenvalues, 0) + _RIDGE)
    half = len(hessian) // 2
    with jax.default_matmul_precision("highest"):
        first = _whitening(hessian[:half, :half], spread[:half])
        explained = first.T @ hessian[:half, half:]
        second = _whitening(hessian[half:, half:] - explained.T @ explained, spread[half:])
        return jnp.block([[first, -first @ (explained @ second)], [jnp.zeros_like(explained.T), second]])


def _trust(agreed: jax.Array, total: jax.Array) -> jax.Array:
    """Returns the Wiener filter's factor, from sums of the two halves' products and of the squares of their sums."""
    return jnp.clip(4 * agreed / (total + TINY), 0, 1)


def _spectrum_groups(size: int, count: int) -> Float[np.ndarray, "size groups"]:
    """Returns which of at most `count` groups each of some ascending eigenvalues is in. They narrow towards the top."""
    edges = np.unique(np.round(size * np.linspace(0, 1, count + 1) ** _NARROWING))
    return np.eye(len(edges) - 1, dtype=np.float32)[np.searchsorted(edges, np.arange(size)[::-1], "right") - 1]


def _pooled_estimate(halves: Float[Array, "2 rows columns"]) -> Float[Array, "rows columns"]:
    """Returns the sum of two halves' regressions, shrunk for each group of output directions and of columns.

    The outputs are evened out, and then taken in their principal directions if a matrix has few enough to find those.
    """
    _, rows, columns = halves.shape
    halves /= (largest := jnp.abs(halves).max() + TINY)
    noise = jnp.square(halves[0] - halves[1]).sum(1, keepdims=True)
    sizes = jnp.sqrt(noise + _LEAST_NOISE * noise.mean() + TINY)
    halves /= sizes
    with jax.default_matmul_precision("highest"):
        directions = None
        if rows <= min(columns, _MOST_POOLED_ROWS):
            directions = jnp.linalg.eigh(jnp.einsum("hrc,hsc->rs", halves, halves))[1]
            halves = directions.T @ halves
        of_rows = _spectrum_groups(rows, 1 if directions is None else _OUTPUT_GROUPS)
        of_columns = _spectrum_groups(columns, _INPUT_GROUPS)
        whole = halves.sum(0)
        trust = _trust(*(of_rows.T @ part @ of_columns for part in (halves[0] * halves[1], whole**2)))
        shrunk = of_rows @ trust @ of_columns.T * whole
        return largest * sizes * (shrunk if directions is None else directions @ shrunk)


@functools.partial(jax.jit, static_argnames="pooled")
def _correct_weights(
    weight: Float[Array, "rows columns"],
    hessian: Float[Array, "columns columns"],
    drift: Float[Array, "2 rows columns"],
    strength: Float[Array, ""],
    pooled: bool,
) -> Float[Array, "rows columns"]:
    """Adds the ridge regression of the drift on the inputs, shrunk in each direction where its halves disagree."""
    energy = jnp.diag(hessian)
    spread = jax.lax.rsqrt(energy + _RIDGE * common.usual(energy) + TINY)
    whitening = _whitening(hessian, spread)
    first, second = halves = jnp.matmul(drift, whitening, precision="highest")
    whole = first + second
    estimate = _pooled_estimate(halves) if pooled else _trust((first * second).sum(0), (whole**2).sum(0)) * whole
    move = jnp.matmul(strength * estimate, whitening.T, precision="highest")
    return weight + jnp.where(jnp.isfinite(move).all(), move, 0)


class Sinks(Transform):
    """Counts the first token of each window many times over in the Hessian of `qkv`.

    Most later tokens attend to it (StreamingLLM, arXiv 2309.17453), so they all inherit the error in its value.
    """

    op: Literal["sinks"] = "sinks"
    order: ClassVar[int] = 40
    weight: float = setting(256.0, [16.0, 64.0, 256.0, 1024.0], "tokens that each first token adds", gt=0, le=10_000)

    def acts_on(self, arch: Architecture, matrix: str) -> bool:
        declared = arch.matrices.get(matrix)  # The embedding and the head are not declared.
        return declared is not None and declared.is_attention and not declared.writes_stream

    def apply(self, problem: Problem) -> Problem:
        if problem.starts is None:
            return problem
        return problem._replace(hessian=problem.hessian + self.weight * problem.starts)
