"""The integer grid, with a search for where to clip it."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from harness.compress.operators.base import Codebook, Levels, Problem, setting
from harness_kernels import Format, round_up

_CLIP_RATIOS = np.geomspace(1.0, 0.3, 18, dtype=np.float32)
_SMALLEST_SCALE = 1e-36  # Still a normal bfloat16.


class Grid(Codebook):
    """Evenly spaced levels, with a scale for each group of columns."""

    op: Literal["grid"] = "grid"
    group: Literal[0, 32, 64, 128, 256] = setting(0, [32, 64, 128, 256, 0], "columns per scale; 0 for a whole row")
    symmetric: bool = setting(True, [True, False], "true stores no zero point")
    clip: Literal["none", "weights", "outputs"] = setting(
        "weights", ["none", "weights", "outputs"], "whose error the clip search lowers"
    )
    widen: float = setting(1.0, [1.0, 1.05, 1.1, 1.2], "room beyond the best clip, for feedback", ge=1, le=2)

    def shape_format(self, format: Format) -> Format:
        return dataclasses.replace(format, group=self.group, symmetric=self.symmetric)

    @property
    def calibrated(self) -> bool:
        return self.clip == "outputs"

    def fit(self, problem: Problem, bits: jax.Array) -> Levels:
        columns = problem.weight.shape[1]
        importance = jnp.diag(problem.hessian) if self.calibrated else jnp.ones(columns)
        tries = 1 if self.clip == "none" else len(_CLIP_RATIOS)
        size = min(self.group or columns, columns)
        return _fit(problem.weight, importance, bits, tries, self.widen, size, self.symmetric)


@functools.partial(jax.jit, static_argnames=("size", "symmetric"))
def _fit(
    weight: jax.Array, importance: jax.Array, bits: jax.Array, tries: int, widen: float, size: int, symmetric: bool
) -> Levels:
    rows, columns = weight.shape
    padding = round_up(columns, size) - columns
    groups = jnp.pad(weight, ((0, 0), (0, padding))).reshape(rows, -1, size)
    importance = jnp.pad(importance / (importance.max() + 1e-30) + 1e-12, (0, padding)).reshape(1, -1, size)
    top = ((1 << bits) - 1).astype(jnp.float32)[:, None]
    low, high = jnp.minimum(groups.min(-1), 0), jnp.maximum(groups.max(-1), 0)
    span = 2 * jnp.maximum(high, -low) if symmetric else high - low
    full_scale = jnp.maximum(span / top, _SMALLEST_SCALE)
    zeros = jnp.broadcast_to(top / 2, span.shape) if symmetric else jnp.clip(jnp.round(-low / full_scale), 0, top)
    steps = groups / full_scale[..., None]  # Errors in these units neither underflow nor overflow.

    def try_ratio(i: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ratio, zero = jnp.asarray(_CLIP_RATIOS)[i], zeros[..., None]
        codes = jnp.clip(jnp.round(steps * (1 / ratio) + zero), 0, top[..., None])
        error = (importance * ((codes - zero) * ratio - steps) ** 2).sum(-1)
        return jnp.where(error < best[1], ratio, best[0]), jnp.minimum(error, best[1])

    ratios, _ = jax.lax.fori_loop(0, tries, try_ratio, (jnp.ones_like(span), jnp.full_like(span, jnp.inf)))
    # Codes must be chosen for the scale as it is stored.
    scales = jax.lax.reduce_precision(full_scale * jnp.minimum(ratios * widen, 1), exponent_bits=8, mantissa_bits=7)
    return Levels(scales, zeros, top[:, 0], jnp.arange(columns) // size)


def nearest_codes(values: jax.Array, scales: jax.Array, zeros: jax.Array, top: jax.Array) -> jax.Array:
    return jnp.clip(jnp.round(values / scales + zeros), 0, top)
