"""Estimates which of a matrix's outputs matter to the model, and what rounding can gain by knowing it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.compress.operators import GgmlTypes, Gptq, RowHadamard, common, feedback
from harness.compress.operators.base import TINY, Importance
from harness.compress.operators.transforms import row_multipliers
from harness.compress.recipe import Steps
from harness.compress.sensitivity.fisher import Correlations
from harness.plan import run_memory

RANK = 32
BROAD_RANK = 256
TREATMENTS = ("apart", "mixed", "weighted", "fed back", "broad")  # What a recipe can do with the rows.
_FLOOR = 0.05  # Of the mean. An output that did not matter on this text may on another.
_POWER_ROUNDS = 3
PROBES = 512  # Random vectors of noise that stand for all the rows' of a wide matrix.
_LARGEST_DECOMPOSED = 2048  # Rows. All the eigenvectors of a larger matrix take minutes on a CPU.


def is_broad(steps: Steps) -> bool:
    """Returns whether the rounding uses the importance of high rank that `broaden` gives."""
    return isinstance(steps.rounding, Gptq) and steps.rounding.broad


def treatment(steps: Steps) -> int:
    """Returns the index in `TREATMENTS` of what the steps do with the rows."""
    mixing = next((step for step in steps.root if isinstance(step, RowHadamard)), None)
    if mixing is None or not mixing.weighted:  # The profile has not measured what feedback would add to these.
        return TREATMENTS.index("mixed" if mixing else "apart")
    if is_broad(steps):
        return TREATMENTS.index("broad")
    return TREATMENTS.index("fed back" if isinstance(steps.rounding, Gptq) and steps.rounding.outputs else "weighted")


def as_packed(steps: Steps) -> Steps:
    """Turns off `broad` where rows are not weighted. The profile has not measured that, and it can do great harm.

    ggml's types keep it: they take their rows by importance, and fit their scales to what feedback leaves.
    """
    if not is_broad(steps) or TREATMENTS[treatment(steps)] == "broad" or steps.has(GgmlTypes):
        return steps
    return Steps.of([*steps.without(Gptq), steps.rounding.model_copy(update={"broad": False})])


def _leading_eigenpairs(matrix: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns the largest eigenvalues, ascending, and their vectors, by subspace iteration."""
    basis = jax.random.normal(jax.random.key(0), (len(matrix), count))
    with jax.default_matmul_precision("highest"):
        basis = jax.lax.fori_loop(0, _POWER_ROUNDS, lambda _, b: jnp.linalg.qr(matrix @ b)[0], basis)
        eigenvalues, directions = jnp.linalg.eigh(basis.T @ matrix @ basis)
        return eigenvalues, basis @ directions


def _excess(matrix: jax.Array, eigenvalues: jax.Array) -> jax.Array:
    """Returns how far some of a matrix's eigenvalues exceed the mean of the rest."""
    return jnp.maximum(eigenvalues - (jnp.trace(matrix) - eigenvalues.sum()) / (len(matrix) - len(eigenvalues)), 0)


@jax.jit
def summarize(outputs: jax.Array, tokens: int) -> Importance:
    """Returns the diagonal and the leading directions of the gradients' second moment, at a mean of about 1."""
    diagonal = outputs if outputs.ndim == 1 else jnp.diag(outputs)
    mean = diagonal.mean() + TINY
    diagonal = diagonal / mean + _FLOOR + 8 / (tokens + 1)
    if outputs.ndim == 1:
        return Importance(diagonal, jnp.zeros((len(diagonal), 0)))
    rank = min(RANK, len(outputs) // 4)
    spread = jnp.sqrt(diagonal)
    correlation = outputs / mean / spread / spread[:, None]
    large = len(outputs) > _LARGEST_DECOMPOSED
    eigenvalues, directions = _leading_eigenpairs(correlation, 4 * rank) if large else jnp.linalg.eigh(correlation)
    eigenvalues, directions = eigenvalues[len(eigenvalues) - rank :], directions[:, len(eigenvalues) - rank :]
    excess = _excess(correlation, eigenvalues)
    factors = spread[:, None] * directions * jnp.sqrt(excess / (1 + len(outputs) / (tokens + 1)))
    return Importance(diagonal - (factors**2).sum(1), factors)


@jax.jit
def broaden(narrow: Importance, moment: jax.Array, tokens_per_dimension: float) -> Importance:
    """Returns an importance with `narrow`'s diagonal, and the moment's correlations in many leading directions."""
    rows = len(moment)
    spread = jax.lax.rsqrt(jnp.diag(moment) + TINY)
    rank = min(BROAD_RANK, rows // 2)
    correlation = moment * spread * spread[:, None]
    eigenvalues, directions = _leading_eigenpairs(correlation, rank)
    factors = directions * jnp.sqrt(
        _excess(correlation, eigenvalues) * tokens_per_dimension / (tokens_per_dimension + 2)
    )
    diagonal = narrow.diagonal + (narrow.factors**2).sum(1)
    factors = jnp.sqrt(diagonal)[:, None] * jnp.where(jnp.isfinite(factors).all(), factors, 0)
    return Importance(diagonal - (factors**2).sum(1), factors)


def rescaled(broad: Importance, narrow: Importance) -> Importance:
    """Returns an importance with the correlations of `broad` and the diagonal of `narrow`."""
    ratios = (narrow.diagonal + (narrow.factors**2).sum(1)) / (broad.diagonal + (broad.factors**2).sum(1))
    return Importance(broad.diagonal * ratios, broad.factors * np.sqrt(ratios)[:, None])


def at_distance(importance: Importance, growth: np.ndarray) -> Importance:
    """Weights the rows of the queries' or keys' matrix by their channel's `growth` [kv_heads, head_dim].

    The total stays the same.
    """
    heads, head_dim = growth.shape
    factors = np.repeat(growth, len(importance.diagonal) // (heads * head_dim), axis=0).reshape(-1)
    factors = (factors / np.average(factors, weights=importance.diagonal + (importance.factors**2).sum(1))).astype(
        np.float32
    )
    return Importance(importance.diagonal * factors, importance.factors * np.sqrt(factors)[:, None])


def gains(
    weight: jax.Array, halves: np.ndarray, broad: Correlations | None, tokens: int, tokens_per_dimension: float
) -> np.ndarray:
    """Returns the KL of each of `TREATMENTS`, relative to that of rows kept apart.

    Each is fitted to half of the text, and scored on the rest.
    """
    block = RowHadamard().shape_format(kernels.Format(2)).row_hadamard_block(len(weight))
    fitted = summarize(halves[0], tokens // 2)
    ratios = np.asarray(_gains(weight, fitted, halves[1], block, False))
    if broad:
        fitted = broaden(fitted, broad.half, tokens_per_dimension / 2)
    ratios = np.append(ratios, _gains(weight, fitted, broad.held_out, block, True)[-1] if broad else ratios[-1])
    return np.where(np.isfinite(ratios) & (ratios > 0), ratios, 1)


@functools.partial(jax.jit, static_argnames=("block", "broad"))
def _gains(weight: jax.Array, fitted: Importance, held_out: jax.Array, block: int, broad: bool) -> jax.Array:
    below = (0, -len(weight) % kernels.TILE)
    weight = jnp.pad(weight.astype(jnp.float32), (below, (0, 0)))
    held_out = jnp.pad(held_out / held_out.max(), below)
    fitted = Importance(jnp.pad(fitted.diagonal, below, "edge"), jnp.pad(fitted.factors, (below, (0, 0))))
    sizes = common.rms(weight)
    diagonal = held_out if held_out.ndim == 1 else jnp.diag(held_out)
    sizes = sizes / sizes.max()
    multipliers = row_multipliers(weight, *fitted)

    def noise(multipliers: jax.Array | float) -> jax.Array:
        return jnp.repeat(((sizes / multipliers) ** 2).reshape(-1, block).mean(1), block)

    costs = [diagonal @ sizes**2, diagonal @ noise(1.0), diagonal @ (noise(multipliers) * multipliers**2)]
    if held_out.ndim == 1:
        return jnp.stack([*costs, costs[-1]]) / costs[0]
    # The cost of each row's noise, once feedback has spread it over the later ones.
    impulses = eye = jnp.eye(len(weight))
    if run_memory.is_wide(len(weight), 0):  # Hutchinson's estimate of the same trace.
        impulses = jax.random.rademacher(jax.random.key(0), (len(weight), PROBES), jnp.float32) / PROBES**0.5
    lower = feedback.row_coupling(fitted, multipliers, block, broad).reshape(eye.shape).T
    shaping = jax.scipy.linalg.solve_triangular(
        eye + lower, impulses * jnp.sqrt(noise(multipliers))[:, None], lower=True
    )
    errors = kernels.hadamard(shaping, block, axis=0) * multipliers[:, None]
    return jnp.stack([*costs, (held_out @ errors * errors).sum()]) / costs[0]
