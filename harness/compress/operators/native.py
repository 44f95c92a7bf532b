"""The number formats of other runtimes. Under an export target they take the place of a recipe's grid."""

import functools
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real

from harness.compress.operators import common
from harness.compress.operators.base import Alphabet, Codebook, Problem, as_stored
from harness.compress.operators.grid import UniformLevels
from harness.compress.operators.table import TableLevels
from harness.plan import runtimes
from harness_kernels import Format

_CLIP_RATIOS = np.r_[1, np.linspace(1.1, 0.6, 15)].astype(np.float32)
_ROW_CLIP_RATIOS = np.r_[1, np.geomspace(0.93, 0.25, 15)].astype(np.float32)  # A whole row has a longer tail.
_MOST_LISTED = 16  # The search for a scale takes more levels than this to be evenly spaced.
_LOW_BITS = np.uint32(2**21 - 1)  # Of a float32, beyond its first three significant ones.
_LARGEST_SCALE = 57344.0  # A float16 of three significant bits.


class Native(Codebook):
    """Fixed levels, and scales that both the artifact's bfloat16 and the runtime's own encoding hold exactly."""

    op: Literal["native"] = "native"
    order: ClassVar[int] = 240
    searched: ClassVar[bool] = False
    schemes: tuple[str, ...]  # Bits that none of them has are rounded up to the next scheme's.
    clip: Literal["none", "weights", "outputs"] = "weights"
    widen: float = 1.0

    def scheme(self, bits: float) -> runtimes.Scheme:
        """Returns the smallest scheme that has at least this many bits. A fraction is taken to be for scales."""
        return runtimes.at_least(self.schemes, int(bits))

    def scheme_of(self, format: Format) -> runtimes.Scheme:
        """Returns the scheme of a matrix that it has packed."""
        return runtimes.BLOCK_SCHEMES[format.code] if format.block_type else self.scheme(format.bits)

    def real_bits(self, wanted: int | float) -> int | float:
        return self.scheme(wanted).bits

    def bare_format(self, bits: int | float) -> Format:
        return self.scheme(bits).format

    @property
    def calibrated(self) -> bool:
        return self.clip == "outputs"

    def fit(self, problem: Problem, bits: int) -> Alphabet:
        scheme = self.scheme(bits)
        columns = problem.weight.shape[1]
        levels = np.array(scheme.levels, np.float32)
        size = scheme.group or columns
        group_of = np.arange(columns) // size
        error_weights = common.error_weights(problem, self.calibrated)
        ratios = _CLIP_RATIOS if scheme.group else _ROW_CLIP_RATIOS
        tries = 1 if self.clip == "none" else len(ratios)
        ends = levels[[0, -1]] if scheme.is_even or len(levels) > _MOST_LISTED else levels
        scales = _fit_scales(problem.weight, error_weights, ends, ratios, tries, self.widen, size)
        factors = problem.clipping(scheme.bits).T if problem.clipping else np.ones((1, 1), np.float32)
        scales = _round_scales(scales, factors, scheme.finest, scheme.multiples, scheme.block // size)
        if scheme.is_float:
            scales = jax.lax.reduce_precision(jnp.abs(scales), exponent_bits=8, mantissa_bits=scheme.scale_mantissa)
        if not scheme.is_even:
            return TableLevels(scales, jnp.asarray(levels), jnp.asarray(group_of))
        top = jnp.asarray(levels[-1] - levels[0])
        return UniformLevels(scales, jnp.full_like(scales, -levels[0]), top, jnp.asarray(group_of))


def _nearest(steps: jax.Array, levels: jax.Array) -> jax.Array:
    """Rounds to the nearest level. Two levels stand for all from the one to the other, in steps of 1."""
    if len(levels) == 2:
        return jnp.clip(jnp.round(steps - levels[0]) + levels[0], *levels)
    nearest = jnp.full_like(steps, levels[0])
    for i in range(1, len(levels)):
        nearest = jnp.where(steps > (levels[i - 1] + levels[i]) / 2, levels[i], nearest)
    return nearest


@functools.partial(jax.jit, static_argnames="size")
def _fit_scales(
    weight: Float[Array, "rows columns"],
    error_weights: Float[Array, "#rows columns"],
    levels: Float[Array, " levels"],
    ratios: Float[Array, " ratios"],
    tries: Int[Array, ""],
    widen: Float[Array, ""],
    size: int,
) -> Float[Array, "rows groups"]:
    """Searches for each group's scale. The levels reach further below zero, so its sign puts the peak on that side."""
    groups = common.grouped(weight, size)
    error_weights = common.grouped(error_weights, size)
    low = groups.min(-1)
    high = groups.max(-1)
    full = jnp.maximum(jnp.maximum(high, -low) / -levels[0], common.SMALLEST_SCALE) * jnp.where(high > -low, -1, 1)
    steps = groups / full[..., None]

    def try_ratio(i: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ratio = ratios[i]
        error = (error_weights * (_nearest(steps * (1 / ratio), levels) * ratio - steps) ** 2).sum(-1)
        return jnp.where(error < best[1], ratio, best[0]), jnp.minimum(error, best[1])

    chosen, _ = jax.lax.fori_loop(0, tries, try_ratio, (jnp.ones_like(full), jnp.full_like(full, jnp.inf)))
    return full * jnp.minimum(chosen * widen, jnp.maximum(chosen, 1))


@functools.partial(jax.jit, static_argnames=("multiples", "sharing"))
def _round_scales(
    scales: Float[Array, "rows groups"],
    factors: Float[Array, "#rows #groups"],
    finest: Real[Array, ""],
    multiples: tuple[int, int] | None,
    sharing: int,
) -> Float[Array, "groups rows"]:
    """Rounds scales to the nearest that a scheme can store, and never to zero."""
    signs = jnp.sign(scales)
    sizes = jnp.minimum(jnp.abs(scales) * factors, _LARGEST_SCALE) / finest
    if multiples is None:
        return (signs * as_stored(jnp.maximum(jnp.round(sizes), 1)) * finest).T
    # A unit has three significant bits and a multiple five, so that their product is a bfloat16.
    sizes = sizes.reshape(len(sizes), -1, sharing)
    least = jnp.maximum(jnp.ceil(sizes.max(-1, keepdims=True) / multiples[1]), 1).view(jnp.uint32)
    unit = ((least + _LOW_BITS) & ~_LOW_BITS).view(jnp.float32)
    sizes = (jnp.clip(jnp.round(sizes / unit), 1, multiples[1]) * unit).reshape(scales.shape)
    return ((signs if multiples[0] else 1) * sizes * finest).T
