"""The second moments of what a block's matrices are given. Experts come one at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness.compress.quantize import Moment
from harness.models import stream
from harness.models.block import Block

# The block's tap from which each class's input follows.
TAPS = {"qkv": "attention_in", "o": "mixed", "gate_up": "mlp_in", "down": "mlp_in"}
INPUTS = tuple(dict.fromkeys(TAPS.values()))
_ROWS = 512  # One compiled shape serves any number of tokens.

Trace = Mapping[str, np.ndarray]  # [tokens, width] for each tap.


@functools.partial(jax.jit, static_argnames="wanted")
def _traced(block: Block, x: jax.Array, known: dict[str, jax.Array], wanted: tuple[str, ...]) -> dict[str, jax.Array]:
    seen = dict(known)  # A tap goes on with the known value, so the compiler drops the work that led up to it.
    seen["output"] = block(x[None], stream.window_rotary(block.arch, len(x)), tap=seen.setdefault)[0]
    return {name: seen[name] for name in wanted if name in seen}


def trace(
    block: Block,
    states: np.ndarray,
    wanted: tuple[str, ...] = (*INPUTS, "middle", "output"),
    known: Trace | None = None,
) -> dict[str, np.ndarray]:
    """Takes [windows, t, hidden] into a block up to the `wanted` taps, or its "output". Experts have no "middle"."""
    found: dict[str, np.ndarray] = {}
    count, t, _ = states.shape
    for i, x in enumerate(states):
        rows = slice(i * t, (i + 1) * t)
        for name, value in _traced(block, x, {name: a[rows] for name, a in (known or {}).items()}, wanted).items():
            if name not in found:
                found[name] = np.empty((count * t, value.shape[1]), np.float32)
            found[name][rows] = stream.checked(value)
    return found


def join(traces: tuple[Trace, ...]) -> Trace:
    return {name: np.concatenate([part[name] for part in traces]) for name in traces[0]}


def routes(block: Block, mlp_in: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each expert, the tokens that it gets and their gates. A dense MLP is one expert that gets all."""
    if not block.arch.experts:
        yield np.arange(len(mlp_in)), np.ones(len(mlp_in), np.float32)
        return
    chosen, gates = jax.device_get(jax.jit(Block.route)(block, mlp_in))
    for expert in range(block.arch.experts):
        tokens, places = np.nonzero(chosen == expert)
        yield tokens, gates[tokens, places]


def chunks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """The arrays' rows in equal chunks, the last filled up with zeros. There is always at least one."""
    for start in range(0, max(len(arrays[0]), 1), _ROWS):
        parts = [array[start : start + _ROWS] for array in arrays]
        yield tuple(np.pad(part, [(0, _ROWS - len(part))] + [(0, 0)] * (part.ndim - 1)) for part in parts)


@jax.jit
def accumulate(total: jax.Array, x: jax.Array, factors: jax.Array) -> jax.Array:
    """Adds the outer products of the rows of `x`, each row first multiplied by its factor."""
    x *= factors[:, None]
    return total + jnp.matmul(x.T, x, precision="highest")


def zero_moment(columns: int) -> jax.Array:
    return jnp.zeros((columns, columns))


def second_moment(x: np.ndarray, factors: np.ndarray) -> jax.Array:
    total = zero_moment(x.shape[1])
    for part, its_factors in chunks(x, factors):
        total = accumulate(total, part, its_factors)
    return total


def apply(block: Block, name: str, expert: jax.Array, x: jax.Array) -> jax.Array:
    return block.linear(name, x[None], expert[None])[0]


@jax.jit
def _down_inputs(block: Block, expert: jax.Array, x: jax.Array) -> jax.Array:
    return block.activation(apply(block, "gate", expert, x), apply(block, "up", expert, x))


@jax.jit
def _add_drift(total: jax.Array, half: int, lack: jax.Array, x: jax.Array, factors: jax.Array) -> jax.Array:
    return total.at[half].add(jnp.matmul((lack * factors[:, None] ** 2).T, x, precision="highest"))


def _moment(x: np.ndarray, gates: np.ndarray, lack: np.ndarray | None, inputs_of: Callable[[Any], Any]) -> Moment:
    hessian = drift = None
    for i, (part, its_gates, *lacks) in enumerate(chunks(x, gates, *([] if lack is None else [lack]))):
        inputs = inputs_of(jnp.asarray(part))
        hessian = accumulate(zero_moment(inputs.shape[1]) if hessian is None else hessian, inputs, its_gates)
        for its_lack in lacks:
            so_far = jnp.zeros((2, its_lack.shape[1], inputs.shape[1])) if drift is None else drift
            drift = _add_drift(so_far, i % 2, its_lack, inputs, its_gates)
    assert hessian is not None
    return Moment(stream.checked(hessian), len(x), drift)


def moments(
    block: Block, tensors: str, inputs: Trace, window: int, lack: np.ndarray | None = None, only: int | None = None
) -> Iterator[tuple[int, Moment]]:
    """Yields the moment of one class of tensor for all experts, or `only` one. Tokens count by their gate.

    `lack` [tokens, width] is crossed with the inputs to give the drift. For `down` it is what the whole mixture's
    output lacks, which a token's experts share in proportion to their gates.
    """
    tap = "middle" if tensors == "down" and "middle" in inputs else TAPS[tensors]
    if not block.arch.experts or tap != "mlp_in":
        x, ones = inputs[tap], np.ones(len(inputs[tap]), np.float32)
        starts = second_moment(x[::window], ones[::window]) if tensors == "qkv" else None
        yield 0, _moment(x, ones, lack, jnp.asarray)._replace(starts=starts)
        return
    routed, totals = list(routes(block, inputs[tap])), np.zeros(len(inputs[tap]), np.float32)
    for rows, gates in routed:
        totals[rows] += gates**2
    for expert, (rows, gates) in enumerate(routed):
        if only in (None, expert):
            shares = gates / np.maximum(totals[rows], 1e-12) if tensors == "down" else np.ones_like(gates)
            inputs_of = functools.partial(_down_inputs, block, expert) if tensors == "down" else jnp.asarray
            yield (
                expert,
                _moment(inputs[tap][rows], gates, None if lack is None else lack[rows] * shares[:, None], inputs_of),
            )
