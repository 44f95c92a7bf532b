"""Ways to go through an array at the full speed of a device's memory, which is the limit for decoding."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from harness_kernels import native
from harness_kernels.backends import default_backend

UNIT = 1024  # The array is uint32, and its length a multiple of this.


def sum_words(words: jax.Array, streams: int, prefetch: int) -> jax.Array:
    """On the CPU kernels' threads. Each reads one or two `streams`, and sends for them `prefetch` bytes ahead."""
    kernel = native.kernel("harness_read", jax.ShapeDtypeStruct((), jnp.uint32))
    return kernel(words, streams=np.int64(streams), prefetch=np.int64(prefetch))


def passes() -> list[tuple[Callable[[jax.Array], jax.Array], int]]:
    """Each with the times that it moves the array's bytes. A CPU only reads; a GPU copies, as its peers' figures do."""
    match default_backend():
        case "cpu":
            ways = itertools.product((1, 2), (0, 4096))
            return [(functools.partial(sum_words, streams=n, prefetch=ahead), 1) for n, ahead in ways]
        case "triton":
            return [(jnp.invert, 2)]
        case _:
            return [(jnp.sum, 1)]
