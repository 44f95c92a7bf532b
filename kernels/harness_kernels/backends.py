"""Which implementation of a kernel runs."""

from typing import Literal, get_args

import jax

from harness_kernels import native

Backend = Literal["cpu", "triton", "interpret", "xla"]


def default_backend() -> Backend:
    """The fastest back end that can run here."""
    if fallback_reason():
        return "xla"
    return "triton" if jax.default_backend() == "gpu" else "cpu"


def fallback_reason() -> str | None:
    """Why the default is the slow "xla" back end and how to fix that, as a sentence for users; None if it is not."""
    match jax.default_backend():
        case "cpu":
            reason = native.load()
            return reason and f"Falling back to plain XLA, which is far slower. {reason}"
        case "gpu":
            return None
        case other:
            return f"There are no compiled kernels for {other.upper()} devices; set JAX_PLATFORMS=cpu to use the CPU's."


def choose_backend(backend: Backend | None) -> Backend:
    if backend is None:
        return default_backend()
    if backend not in get_args(Backend):
        raise ValueError(f"unknown back end {backend!r}; choose from {', '.join(get_args(Backend))}")
    return backend
