"""KL to the original and log-loss, window by window, over the whole vocabulary in float32."""

from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from harness import progress
from harness.models.decoder import Decoder, Ends

_LOGIT_ROWS = 256  # At a time, to bound memory.


class Scores(TypedDict):
    """Each window's means per predicted token, in nats."""

    kl: list[float]
    loss: list[float]
    original_loss: list[float]


@jax.jit
def _states(decoder: Decoder, tokens: jax.Array) -> jax.Array:
    return decoder(tokens[None])[0][0]


@jax.jit
def _compare(original: Ends, ours: Ends, theirs_x: jax.Array, ours_x: jax.Array, targets: jax.Array) -> jax.Array:
    p, q = jax.nn.log_softmax(original.logits(theirs_x)), jax.nn.log_softmax(ours.logits(ours_x))
    rows = jnp.arange(len(targets))
    return jnp.stack([(jnp.exp(p) * (p - q)).sum(-1), -q[rows, targets], -p[rows, targets]])


def score(decoder: Decoder, original: Ends, reference: np.ndarray, windows: np.ndarray, title: str) -> Scores:
    """`reference` is the original's last-layer output on the windows, and `original` has its head."""
    means = []
    for i in progress.track(range(len(windows)), title):
        states, targets = np.asarray(_states(decoder, windows[i])), np.roll(windows[i], -1)
        parts = [
            np.asarray(
                _compare(original, decoder.ends, *(a[j : j + _LOGIT_ROWS] for a in (reference[i], states, targets)))
            )
            for j in range(0, len(targets), _LOGIT_ROWS)
        ]
        means.append(
            np.concatenate(parts, axis=1)[:, :-1].mean(1, dtype=np.float64)
        )  # The last token predicts nothing.
    kl, loss, original_loss = np.transpose(means).tolist()
    return Scores(kl=kl, loss=loss, original_loss=original_loss)
