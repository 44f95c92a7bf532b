"""Keeps compiled programs in the user's cache, so that a later process need only trace them.

An entry's key is the lowered program itself, with all that the compiler reads. Weights are arguments, and so are never
stored. JAX's own persistent cache is not turned on instead: it is a setting of the whole process, which may be the
user's, and it neither verifies nor replaces a damaged entry.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable

from harness.common import cpus, user_cache


def is_usable() -> bool:
    """Whether programs for one device can be kept. They are on a CPU, unless the user has set up JAX's own cache."""
    has_own_cache = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    return jax.default_backend() == "cpu" and not has_own_cache and user_cache.folder() is not None


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Does `jax.jit` through the cache, for a function on one device.

    The shapes of its NumPy arguments must settle the shapes and types of all its arguments.
    """
    # Otherwise two programs that read different arguments of one shape could have the same text.
    jitted = jax.jit(function, keep_unused=True, **options)
    programs: dict[tuple[tuple[int, ...], ...], jax.stages.Compiled] = {}

    def call(*arguments: Any) -> Any:
        shapes = tuple(argument.shape for argument in arguments if isinstance(argument, np.ndarray))
        if shapes not in programs:
            programs[shapes] = _compiled(jitted.lower(*arguments))
        return programs[shapes](*arguments)

    return call


def _compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    key = user_cache.key("program", 1, lowered.as_text(), _compiler())
    if (stored := user_cache.read(key)) is not None:
        with contextlib.suppress(Exception):  # XLA and pickle have many ways to refuse it.
            return serialize_executable.deserialize_and_load(
                stored, lowered.in_tree, lowered.out_tree, execution_devices=jax.devices()[:1]
            )
    compiled = lowered.compile()
    # JAX's cache may have been turned on since. A program that comes from there would be stored without its code.
    if is_usable():
        with contextlib.suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):  # Not all can be stored.
            user_cache.write(key, serialize_executable.serialize(compiled)[0])
    return compiled


def _compiler() -> tuple[object, ...]:
    """Returns what decides the machine code for a program. XLA divides its work by the number of threads."""
    settings = sorted(item for item in jax.config.values.items() if item[0] != "jax_log_compiles")
    machine = cpus.model(), cpus.threads(), jax.device_count()
    return jax.__version__, jaxlib.__version__, settings, os.environ.get("XLA_FLAGS"), machine
