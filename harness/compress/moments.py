"""The second moments of what a block's matrices are given. Experts come one at a time."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from harness.compress.quantize import Moment
from harness.models import stream
from harness.models.block import Block

INPUTS = ("attention_in", "mixed", "mlp_in")  # The block's taps from which every matrix's input follows.
_ROWS = 512  # One compiled shape serves any number of tokens.

Trace = Mapping[str, np.ndarray]  # [tokens, width] for each tap.


@jax.jit
def _traced(block: Block, x: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    seen: dict[str, jax.Array] = {}
    y = block(x[None], stream.window_rotary(block.arch, len(x)), tap=seen.setdefault)[0]
    return y, {name: seen[name] for name in INPUTS}


def trace(block: Block, states: np.ndarray) -> tuple[np.ndarray, Trace]:
    """Takes [windows, t, hidden] through a block, and keeps its matrices' inputs."""
    outputs, taps = zip(*(jax.device_get(_traced(block, x)) for x in states), strict=True)
    return stream.checked(np.stack(outputs)), join(taps)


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


def moments(block: Block, inputs: Trace, only: int | None = None) -> Iterator[tuple[str, int, Moment]]:
    """Yields (class of tensor, expert, moment), for all experts or `only` one. Tokens count by their gate."""
    tokens = len(inputs["mlp_in"])
    for tensors, tap in (("qkv", "attention_in"), ("o", "mixed")):
        yield tensors, 0, Moment(stream.checked(second_moment(inputs[tap], np.ones(tokens, np.float32))), tokens)
    for expert, (rows, gates) in enumerate(routes(block, inputs["mlp_in"])):
        if only not in (None, expert):
            continue
        x = inputs["mlp_in"][rows]
        yield "gate_up", expert, Moment(stream.checked(second_moment(x, gates)), len(rows))
        total = zero_moment(block.arch.mlp)
        for part, its_gates in chunks(x, gates):
            total = accumulate(total, _down_inputs(block, expert, part), its_gates)
        yield "down", expert, Moment(stream.checked(total), len(rows))
