"""Random packed matrices, for checking and timing the kernels."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from harness_kernels import trellis
from harness_kernels.formats import LARGEST_LEVEL, Format, Packed

_DRAWN_BYTES = 2**22  # Bytes of random words. Further matrices are earlier ones with some bits flipped.
_SECOND_IN_LATER_HALF = 0xAAAA_0000  # Of each two 2:4 positions, one is then 0 or 1 and the other 2 or 3.


def _words(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    words = np.empty(shape, np.uint32)
    size = int(np.prod(shape[1:]))
    drawn = rng.integers(2**32, size=(min(max(_DRAWN_BYTES // (4 * size), 1), shape[0]), *shape[1:]), dtype=np.uint32)
    for first in range(0, shape[0], len(drawn)):
        part = words[first : first + len(drawn)]
        np.bitwise_xor(drawn[: len(part)], rng.integers(2**32, dtype=np.uint32), out=part)
    return words


def stack(format: Format, rows: int, columns: int, count: int = 1, seed: int = 0) -> Packed:
    """Returns a random stack in host memory. Its matrices all differ, and roughly preserve their input's norm."""
    rng = np.random.default_rng(seed)
    shapes = format.arrays(rows, columns, count)
    spread = 2**format.bits / 3 if format.code == "grid" else LARGEST_LEVEL / 2
    if format.is_exl3:
        spread = 1
    elif format.is_trellis:
        spread = trellis.codebook(format).unit
    elif kind := format.block_type:
        spread = np.abs(kind.table).max() * kind.multiples[1] * kind.step / 3

    def around(shape: tuple[int, ...], size: float, dtype: Any = jnp.bfloat16) -> np.ndarray:
        return ((rng.random(shape, np.float32) + 0.5) * size).astype(dtype)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        match name:
            case "words":
                return _words(rng, shape)
            case "scales":
                return around(shape, columns**-0.5 / spread, shapes[name].dtype)
            case "zeros":
                return rng.integers(112, 144, shape, np.uint8)
            case "levels":
                return rng.integers(-LARGEST_LEVEL, LARGEST_LEVEL + 1, shape, np.int16)
            case "positions":
                return _words(rng, shape) & 0x5555_5555 | np.uint32(_SECOND_IN_LATER_HALF)
            case "outlier_places":
                return rng.integers(rows * columns, size=shape, dtype=np.uint32)
            case "multipliers" | "row_multipliers":
                return around(shape, 1)
            case _:
                return around(shape, columns**-0.5)

    arrays: dict[str, Any] = {name: draw(name, like.shape) for name, like in shapes.items()}
    return Packed(**arrays, format=format, rows=rows, columns=columns)
