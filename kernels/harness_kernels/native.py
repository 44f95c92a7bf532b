"""The compiled CPU kernels: finding the library and registering it with XLA."""

import ctypes
import functools
import importlib.resources
from collections.abc import Callable
from typing import Any

import jax

_LIBRARY = "libcpu_kernels.so"
_TARGETS = ("harness_matmul", "harness_attention", "harness_cached_attention", "harness_encode")
_REMEDY = (
    "install GCC or Clang (on Debian or Ubuntu: apt install g++), then reinstall harness with "
    "pip's --force-reinstall --no-deps --no-cache-dir"
)


@functools.cache
def load() -> str | None:
    """Registers the kernels, once. Returns None, or a sentence on why they are unavailable and what to do."""
    path = importlib.resources.files("harness_kernels") / _LIBRARY
    if not path.is_file():
        return f"The compiled CPU kernels were not built when harness was installed; {_REMEDY}."
    try:
        library = ctypes.CDLL(str(path))
        handlers = {name: getattr(library, name) for name in _TARGETS}
    except (OSError, AttributeError) as error:
        return f"The compiled CPU kernels do not load ({error}); {_REMEDY}."
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return None


def kernel(name: str, results: Any, aliases: dict[int, int] | None = None) -> Callable[..., Any]:
    """One kernel as a JAX function, whose keyword arguments are static attributes."""
    if reason := load():
        raise RuntimeError(reason)
    return jax.ffi.ffi_call(name, results, input_output_aliases=aliases, vmap_method="sequential")
