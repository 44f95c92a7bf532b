"""Which of a matrix's outputs matter to the model, and what rounding can gain by knowing it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.compress.operators import Gptq, RowHadamard, common, feedback
from harness.compress.operators.base import TINY, Importance
from harness.compress.operators.transforms import row_multipliers
from harness.compress.recipe import Steps

RANK = 32
TREATMENTS = ("apart", "mixed", "weighted", "fed back")  # What a recipe can do with the rows.
_FLOOR = 0.05  # Of the mean. An output that did not matter on this text may on another.


def treatment(steps: Steps) -> int:
    """Its place in `TREATMENTS`."""
    mixing = next((step for step in steps.root if isinstance(step, RowHadamard)), None)
    if mixing is None or not mixing.weighted:  # The profile has not measured what feedback would add to these.
        return TREATMENTS.index("mixed" if mixing else "apart")
    return TREATMENTS.index("fed back" if isinstance(steps.rounding, Gptq) and steps.rounding.outputs else "weighted")


@jax.jit
def summarize(outputs: jax.Array, tokens: int) -> Importance:
    """The diagonal and the leading directions of the gradients' second moment, at a mean of about 1."""
    diagonal = outputs if outputs.ndim == 1 else jnp.diag(outputs)
    mean = diagonal.mean() + TINY
    diagonal = diagonal / mean + _FLOOR + 8 / (tokens + 1)
    if outputs.ndim == 1:
        return Importance(diagonal, jnp.zeros((len(diagonal), 0)))
    rank, spread = min(RANK, len(outputs) // 4), jnp.sqrt(diagonal)
    sizes, directions = jnp.linalg.eigh(outputs / mean / spread / spread[:, None])
    excess = jnp.maximum(sizes[len(sizes) - rank :] - sizes[: len(sizes) - rank].mean(), 0)
    factors = (
        spread[:, None] * directions[:, len(sizes) - rank :] * jnp.sqrt(excess / (1 + len(outputs) / (tokens + 1)))
    )
    return Importance(diagonal - (factors**2).sum(1), factors)


def gains(weight: jax.Array, halves: np.ndarray, tokens: int) -> np.ndarray:
    """For each of `TREATMENTS`, its KL over that of rows kept apart: fitted to half of the text, scored on the rest."""
    block = RowHadamard().shape_format(kernels.Format(2)).row_hadamard_block(len(weight))
    found = np.asarray(_gains(weight, summarize(halves[0], tokens // 2), halves[1], block))
    return np.where(np.isfinite(found) & (found > 0), found, 1)


@functools.partial(jax.jit, static_argnames="block")
def _gains(weight: jax.Array, fitted: Importance, held_out: jax.Array, block: int) -> jax.Array:
    below = (0, -len(weight) % kernels.TILE)
    weight, held_out = jnp.pad(weight.astype(jnp.float32), (below, (0, 0))), jnp.pad(held_out / held_out.max(), below)
    fitted = Importance(jnp.pad(fitted.diagonal, below, "edge"), jnp.pad(fitted.factors, (below, (0, 0))))
    sizes, diagonal = common.rms(weight), held_out if held_out.ndim == 1 else jnp.diag(held_out)
    sizes, multipliers = sizes / sizes.max(), row_multipliers(weight, *fitted)

    def noise(multipliers: jax.Array | float) -> jax.Array:
        return jnp.repeat(((sizes / multipliers) ** 2).reshape(-1, block).mean(1), block)

    costs = [diagonal @ sizes**2, diagonal @ noise(1.0), diagonal @ (noise(multipliers) * multipliers**2)]
    if held_out.ndim == 1:
        return jnp.stack([*costs, costs[-1]]) / costs[0]
    lower, eye = feedback.row_coupling(fitted, multipliers, block), jnp.eye(len(weight))
    shaping = jax.scipy.linalg.solve_triangular(eye + lower, eye * jnp.sqrt(noise(multipliers)), lower=True)
    errors = kernels.hadamard(shaping, block, axis=0) * multipliers[:, None]
    return jnp.stack([*costs, (held_out @ errors * errors).sum()]) / costs[0]
