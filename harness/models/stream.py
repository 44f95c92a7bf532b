"""Running the original model on many windows while holding one block at a time."""

import jax
import jax.numpy as jnp
import numpy as np

from harness import progress
from harness.errors import InputError
from harness.models.architecture import Architecture
from harness.models.block import Block
from harness.models.checkpoint import Checkpoint
from harness.models.decoder import Ends
from harness.models.rope import Rotary


def window_rotary(arch: Architecture, length: int) -> Rotary:
    return arch.rope.rotary(arch.head_dim, jnp.arange(length), length)


def embed(ends: Ends, windows: np.ndarray) -> np.ndarray:
    """Tokens [windows, t] -> the first layer's input [windows, t, hidden]."""
    return np.array(jax.jit(Ends.embed)(ends, windows))


@jax.jit
def _advance(block: Block, x: jax.Array) -> jax.Array:
    return block(x[None], window_rotary(block.arch, len(x)))[0]


def advance(block: Block, states: np.ndarray) -> np.ndarray:
    """Takes [windows, t, hidden] through a block."""
    return checked(np.stack([_advance(block, x) for x in states]))


def checked(values: np.ndarray | jax.Array) -> np.ndarray:
    """Activations, gradients or their statistics, in host memory."""
    if not np.isfinite(values := np.asarray(values)).all():
        raise InputError("The original model's activations are too large for float32. Check its weights for damage.")
    return values


def final_states(checkpoint: Checkpoint, windows: np.ndarray, title: str) -> np.ndarray:
    """The last layer's output. It stands for the logits, at a fraction of their size."""
    states = embed(checkpoint.ends(), windows)
    for layer in progress.track(range(checkpoint.arch.layers), title):
        states = advance(checkpoint.block(layer), states)
    return states
