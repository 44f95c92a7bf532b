"""Which implementation of a kernel runs."""

from typing import Literal

import jax

Backend = Literal["cpu", "triton", "interpret", "xla"]


def default_backend() -> Backend:
    """The fastest back end that can run here."""
    return "triton" if jax.default_backend() == "gpu" else "xla"
