"""Which implementation of a kernel runs."""

from typing import Literal, get_args

import jax

from harness_kernels import native

Backend = Literal["cpu", "triton", "interpret", "xla"]


def _platform() -> str:
    """That of the mesh for which JAX is tracing, if there is one. It need not be this machine's."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    platform = device.platform if device else jax.default_backend()
    return "gpu" if platform == "cuda" else platform


def default_backend() -> Backend:
    """The fastest back end that can run here."""
    if fallback_reason():
        return "xla"
    return "triton" if _platform() == "gpu" else "cpu"


def fallback_reason() -> str | None:
    """Why the default is the slow "xla" back end and how to fix that, as a sentence for users; None if it is not."""
    match _platform():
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
