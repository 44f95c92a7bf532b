"""Tunes the gains of a block's packed matrices, on the error of its output."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

import harness_kernels as kernels
from harness.compress.recipe import Tuning
from harness.compress.tuning.gains import BlockGains, Gains, no_gains, tied
from harness.models.block import Block
from harness.models.linear import Dense, Gained
from harness.models.mixed_matrix import MixedMatrix
from harness.runtime import stream
from harness.runtime.streamed_block import StreamedBlock

BATCH = 2  # Windows in a step of a block's tuning.
ADAM = optax.scale_by_adam(b2=0.99, eps=1e-20)


def run(block: Block, gains: Gains, x: jax.Array) -> jax.Array:
    """Runs one window [t, hidden] through a dequantized block with gains. It is differentiable."""
    gained = {
        name: Gained(Dense(block.weight(name, slice(None))), jnp.exp(logs["rows"]), jnp.exp(logs["columns"]))
        for name, logs in gains.items()
        if name in block.matrices
    }
    attend = functools.partial(kernels.attention, backend="xla")
    return block.replaced(gained)(x[None], stream.window_rotaries(block.arch, len(x)), attend)[0]


@jax.jit
def descend(
    gains: Gains, state: optax.OptState, gradients: list[Gains], free: Gains, rate: float
) -> tuple[Gains, optax.OptState]:
    """Takes one step of Adam on the sum of `gradients`, moving only the gains that are `free`."""
    steps, state = ADAM.update(jax.tree.map(lambda *parts: jnp.nan_to_num(sum(parts)), *gradients), state)
    return jax.tree.map(lambda gain, step, moves: gain - rate * moves * step, gains, steps, free), state


def schedule(settings: Tuning, windows: np.ndarray, seed: int, batch: int = BATCH) -> list[tuple[np.ndarray, float]]:
    """Returns each step's windows and learning rate. It decays to 0, which averages out small batches' noise."""
    steps = round(settings.passes * len(windows) / batch)
    rng = np.random.default_rng([seed])
    order = np.concatenate([rng.permutation(windows) for _ in range(int(settings.passes) + batch)])
    return [(order[i * batch : (i + 1) * batch], settings.rate * (1 - i / steps)) for i in range(steps)]


def _loss(gains: Gains, block: Block, x: jax.Array, goal: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns the block's output error. Each token's is relative to its own size, as the norms that follow see it."""
    output, goal = (part[:, : block.arch.hidden] for part in (run(block, gains, x), goal))
    return (((output - goal) ** 2 @ weights) / ((goal**2).sum(1) + 1e-30)).mean()


_value = jax.jit(_loss)
_gradient = jax.jit(jax.grad(_loss))


def tune_block(
    layer: StreamedBlock,
    packed: BlockGains,
    states: np.ndarray,
    goals: np.ndarray,
    weights: np.ndarray,
    settings: Tuning,
    seed: int,
) -> Mapping[str, MixedMatrix]:
    """Brings a block's outputs closer to the original's. If that fails on windows that were held out, nothing changes.

    Args:
        layer: the matrices, dequantized.
        packed: the packed ones.
        states: the block's inputs [windows, t, hidden].
        goals: the original's outputs.
        weights: how much each channel of the output counts.
        settings: for how long.
        seed: for the windows' order.
    """
    every = np.arange(len(states))
    start = no_gains({name: matrix.shape for name, matrix in packed.matrices.items()})
    free = packed.movable()
    held_out, used = (every[[0, -1]], every[1:-1]) if len(every) > 2 * BATCH else (every, every)
    block = layer.whole()
    gains = start
    state = ADAM.init(start)
    for batch, rate in schedule(settings, used, seed):
        gradients = [tied(_gradient(gains, block, states[i], goals[i], weights), packed.sharing) for i in batch]
        gains, state = descend(gains, state, gradients, free, rate)
    tuned = packed.applied(gains)
    before = sum(_value(start, block, states[i], goals[i], weights) for i in held_out)
    del block  # It may hold all of a layer's experts.
    as_stored = layer.replaced({name: matrix.dequantize for name, matrix in tuned.items()}).whole()
    after = sum(_value(start, as_stored, states[i], goals[i], weights) for i in held_out)
    return tuned if after < before else packed.matrices
