"""How much the model's output cares about each matrix's output, one block at a time.

To second order, an error `e` in a matrix's output costs KL = E[(g . e)^2] / 2, where `g` is the
gradient of the log-probability of tokens sampled from the model itself.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.compress import moments
from harness.compress.moments import Trace
from harness.models import stream
from harness.models.architecture import ATTENTION, MLP
from harness.models.block import Block
from harness.models.decoder import Ends

_LOGIT_ROWS = 256


@jax.jit
def _head_gradient(ends: Ends, x: jax.Array, uniform: jax.Array) -> jax.Array:
    logits, pull_back = jax.vjp(ends.logits, x)
    probabilities = jax.nn.softmax(logits)
    totals = jnp.cumsum(probabilities, axis=-1)
    sampled = (totals < uniform[:, None] * totals[:, -1:]).sum(-1)
    return pull_back(jax.nn.one_hot(sampled, logits.shape[-1]) - probabilities)[0]


def at_output(ends: Ends, states: np.ndarray, seed: int) -> np.ndarray:
    """The gradient with respect to the last layer's output [windows, t, hidden]."""
    flat = states.reshape(-1, states.shape[-1])
    uniform = np.random.default_rng(seed).random(len(flat), np.float32)
    parts = [
        np.asarray(_head_gradient(ends, flat[i : i + _LOGIT_ROWS], uniform[i : i + _LOGIT_ROWS]))
        for i in range(0, len(flat), _LOGIT_ROWS)
    ]
    return np.concatenate(parts).reshape(states.shape)


@jax.jit
def _backward(block: Block, x: jax.Array, gradient: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    arch = block.arch

    def run(x: jax.Array, nudges: dict[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
        seen: dict[str, jax.Array] = {}

        def tap(name: str, value: jax.Array) -> jax.Array:
            return value + nudges[name] if name in nudges else seen.setdefault(name, value)

        attend = functools.partial(kernels.attention, backend="xla")  # The differentiable one.
        return block(x[None], stream.window_rotary(arch, len(x)), attend, tap)[0], seen

    widths = {name: arch.matrices[name][1] for name in ATTENTION} | {"mlp_out": arch.hidden}
    _, pull_back, inputs = jax.vjp(run, x, {n: jnp.zeros((len(x), w)) for n, w in widths.items()}, has_aux=True)
    earlier, at_taps = pull_back(gradient)
    return earlier, inputs | at_taps


def backward(block: Block, states: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, Trace]:
    """The gradient at a block's input, and a trace with its matrices' inputs and their outputs' gradients."""
    results = (jax.device_get(_backward(block, x, g)) for x, g in zip(states, gradients, strict=True))
    earlier, taps = zip(*results, strict=True)
    return stream.checked(np.stack(earlier)), moments.join(taps)


@jax.jit
def _token_factors(weight: jax.Array, gradients: jax.Array) -> jax.Array:
    """How much each token's output error counts, if each row's error is in proportion to that row's size."""
    return jnp.sqrt((gradients**2 * jnp.mean(weight.astype(jnp.float32) ** 2, axis=1)).sum(-1))


@jax.jit
def _add_expert(
    totals: dict[str, jax.Array], block: Block, expert: jax.Array, x: jax.Array, gradients: jax.Array
) -> dict[str, jax.Array]:
    middle, through_activation = jax.vjp(
        block.activation, *(moments.apply(block, n, expert, x) for n in ("gate", "up"))
    )
    weights = {name: block.weight(name, expert).astype(jnp.float32) for name in MLP}
    at_gate, at_up = through_activation(jnp.matmul(gradients, weights["down"], precision="highest"))
    pairs = {"gate": (x, at_gate), "up": (x, at_up), "down": (middle, gradients)}
    return {n: moments.accumulate(totals[n], inputs, _token_factors(weights[n], g)) for n, (inputs, g) in pairs.items()}


def curvatures(block: Block, trace: Trace) -> Iterator[tuple[str, int, int, jax.Array]]:
    """Yields (matrix, expert, its tokens, C). With `e` a row's errors over its RMS, KL is the mean of `e C e'`."""
    tokens = len(trace["mlp_in"])
    scale = 0.5 / tokens
    for name in ATTENTION:
        factors = np.asarray(_token_factors(block.weight(name), trace[name]))
        yield name, 0, tokens, scale * moments.second_moment(trace["mixed" if name == "o" else "attention_in"], factors)
    for expert, (rows, gates) in enumerate(moments.routes(block, trace["mlp_in"])):
        totals = {name: moments.zero_moment(block.arch.matrices[name][2]) for name in MLP}
        for x, gradients in moments.chunks(trace["mlp_in"][rows], trace["mlp_out"][rows] * gates[:, None]):
            totals = _add_expert(totals, block, expert, x, gradients)
        for name in MLP:
            yield name, expert, len(rows), scale * totals[name]
