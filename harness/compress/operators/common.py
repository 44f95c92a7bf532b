"""Small pieces that several operators share."""

import jax
import jax.numpy as jnp
import numpy as np

from harness.compress.operators.base import TINY, Alphabet, Problem, Rounded, as_stored
from harness_kernels import round_up

SMALLEST_SCALE = 1e-36  # Still a normal bfloat16.
_DEAD = 1e-5  # Of the energy of a loud input.
_FEW_DEAD = 1 / 16


def extend(
    self: Alphabet, targets: jax.Array, columns: jax.Array, codes: jax.Array, start: jax.Array, size: int
) -> Rounded:
    """`Alphabet.extend`, where earlier codes do not matter."""
    return jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size, 1), self.nearest(targets, columns))


def grouped(array: jax.Array, size: int) -> jax.Array:
    """[rows, columns] -> [rows, groups, size]"""
    rows, columns = array.shape
    return jnp.pad(array, ((0, 0), (0, round_up(columns, size) - columns))).reshape(rows, -1, size)


def clipped(scales: jax.Array, problem: Problem, bits: int) -> jax.Array:
    """A codebook's scales, [groups, rows] or [rows], after any rule for clipping."""
    return scales if problem.clipping is None else _times(scales, problem.clipping(bits))


@jax.jit
def _times(scales: jax.Array, factors: jax.Array) -> jax.Array:
    return as_stored(jnp.maximum(scales * factors.reshape(scales.shape), SMALLEST_SCALE))


def error_weights(problem: Problem, by_inputs: bool) -> jax.Array:
    """How much each weight's squared error counts in a fit: [rows or 1, columns]."""
    energy = jnp.diag(problem.hessian) if by_inputs else jnp.ones(len(problem.hessian))
    return (energy / (energy.max() + TINY) + 1e-12) * problem.counted


def live(energy: jax.Array) -> jax.Array:
    """Which inputs count. A few dead ones do no harm, and so count too."""
    dead = energy < _DEAD * jnp.maximum(jnp.quantile(energy, 0.9), _DEAD * energy.max())
    return ~dead | (dead.mean() < _FEW_DEAD)


def usual(energy: jax.Array) -> jax.Array:
    """For floors and ridges. The plain median would be zero where most inputs are dead."""
    return jnp.nanmedian(jnp.where(live(energy), energy, jnp.nan))


def rms(array: jax.Array) -> jax.Array:
    """Of each row, also where its squares would underflow or overflow."""
    largest = jnp.abs(array).max(-1, keepdims=True) + SMALLEST_SCALE
    return largest[..., 0] * jnp.sqrt(jnp.mean((array / largest) ** 2, -1))


def signs(count: int, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).choice(np.array([-1, 1], np.float32), count)
