"""Finds the compiled CPU kernels' library and registers it with XLA."""

import ctypes
import functools
import importlib.resources
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

_LIBRARY = "libcpu_kernels.so"
_KERNELS = (
    *("matmul", "ggml_matmul", "attention", "cached_attention", "packed_attention"),
    *("encode", "exl3", "hadamard", "lattice", "layers", "read"),
)
_REMEDY = (
    "install GCC or Clang (on Debian or Ubuntu: apt install g++), then reinstall harness with "
    "pip's --force-reinstall --no-deps --no-cache-dir"
)


def _path() -> Any:
    """Returns the library's path. `scripts/sanitize` overrides it with a build of its own."""
    override = os.environ.get("HARNESS_CPU_KERNELS")
    return Path(override) if override else importlib.resources.files("harness_kernels") / _LIBRARY


@functools.cache
def load() -> str | None:
    """Registers the kernels, once. Returns None, or a sentence on why they are unavailable and what to do."""
    if not _path().is_file():
        return f"The compiled CPU kernels were not built when harness was installed; {_REMEDY}."
    try:
        library = ctypes.CDLL(str(_path()))
        handlers = {f"harness_{name}": getattr(library, f"harness_{name}") for name in _KERNELS}
    except (OSError, AttributeError) as error:
        return f"The compiled CPU kernels do not load ({error}); {_REMEDY}."
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return None


def _require() -> None:
    if reason := load():
        raise RuntimeError(reason)


def lanes(most: int = 16) -> int:
    """Returns the lanes of the widest build that this CPU runs, up to `most`.

    That is 16 for AVX-512, 8 for AVX2, and 4 for NEON on 64-bit Arm or for the portable build elsewhere.
    """
    _require()
    return ctypes.CDLL(str(_path())).harness_lanes(ctypes.c_int64(most))


@functools.cache
def has_dot_products() -> bool:
    """Returns whether the kernels can use Arm's dot-product extension on this CPU."""
    _require()
    library = ctypes.CDLL(str(_path()))
    return hasattr(library, "harness_has_dot_products") and bool(library.harness_has_dot_products())


def kernel(name: str, results: Any, aliases: dict[int, int] | None = None) -> Callable[..., Any]:
    """Returns a kernel as a JAX function, whose keyword arguments are static attributes."""
    _require()
    return jax.ffi.ffi_call(name, results, input_output_aliases=aliases, vmap_method="sequential")
