"""EXL3's trellis code, as exllamav3 1.7 decodes it with its `mul1` codebook.

A tile of 16 rows by 16 columns is one path of 256 codes, in the order in which a tensor core holds a tile. The codes
form a ring of bits, which fills 32-bit words from their highest bit. A weight's window is the 16 bits that end with its
code, and its value is a hash of that window. At a half-bit rate, the codes at odd places have the extra bit.

`Packed.words` has the words of a row of tiles, one tile after another.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Integer, Shaped, UInt32

from harness_kernels.formats import TILE

WINDOW_BITS = 16
WINDOWS = 1 << WINDOW_BITS
PATH = TILE * TILE
MULTIPLIER = 0x83DCD12D
# A value is `(_OFFSET + byte sum) * _STEP + _BIAS`, rounded once to float16. All three constants are float16.
_OFFSET = 1024
_STEP, _BIAS = np.array([0x1EEE, 0xC931], np.uint16).view(np.float16).astype(np.float32)
_WORD_BITS = 32


def value(windows: Integer[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the values of windows. They are about normal, with an RMS of 1."""
    product = windows.astype(jnp.uint32) * np.uint32(MULTIPLIER)
    pairs = (product & 0x00FF_00FF) + (product >> 8 & 0x00FF_00FF)
    total = ((pairs & 0xFFFF) + (pairs >> 16) + _OFFSET).astype(jnp.float32)
    return jax.lax.reduce_precision(total * _STEP + _BIAS, exponent_bits=5, mantissa_bits=10)


@functools.cache
def values() -> Float[np.ndarray, " windows"]:
    """Returns the value of every window."""
    with jax.ensure_compile_time_eval():
        return np.asarray(value(jnp.arange(WINDOWS)))


def code_bits(bits: float) -> tuple[int, int]:
    """Returns the widths of the codes at even and at odd places."""
    return math.floor(bits), math.ceil(bits)


def _code_ends(bits: float, length: int = PATH) -> Int[np.ndarray, " length"]:
    """Returns the bit of the ring after each place's code."""
    return np.resize(code_bits(bits), length).cumsum()


def to_paths(tiles: Shaped[Array, "*batch 16 16"]) -> Shaped[Array, "*batch 256"]:
    """Lays out tiles [rows, columns] along their paths."""
    # A row is (half, eighth), and a column is (half, pair, parity).
    parts = tiles.reshape(-1, 2, 8, 2, 4, 2)
    return parts.transpose(0, 2, 4, 1, 3, 5).reshape(*tiles.shape[:-2], PATH)


def from_paths(paths: Shaped[Array, "*batch 256"]) -> Shaped[Array, "*batch 16 16"]:
    """Reverses `to_paths`."""
    return paths.reshape(-1, 8, 4, 2, 2, 2).transpose(0, 3, 1, 4, 2, 5).reshape(*paths.shape[:-1], TILE, TILE)


def to_tiles(matrix: Shaped[Array, "rows columns"]) -> Shaped[Array, "row_tiles column_tiles 16 16"]:
    return matrix.reshape(len(matrix) // TILE, TILE, -1, TILE).swapaxes(1, 2)


def from_tiles(tiles: Shaped[Array, "row_tiles column_tiles 16 16"]) -> Shaped[Array, "rows columns"]:
    return tiles.swapaxes(1, 2).reshape(len(tiles) * TILE, -1)


def closed(windows: Int[Array, "batch n"], bits: float) -> Int[Array, "batch n"]:
    """Returns the windows of the ring that has these windows' codes. A path that bites its tail stays as it is."""
    widths = np.resize(code_bits(bits), windows.shape[1])
    codes = windows & (1 << widths[None]) - 1
    result = jnp.zeros_like(codes)
    shifts = np.zeros_like(widths)
    for back in range(-(-WINDOW_BITS // code_bits(bits)[0])):
        result |= jnp.roll(codes, back, axis=1) << np.minimum(shifts, WINDOW_BITS)[None]
        shifts = shifts + np.roll(widths, back)
    return result & WINDOWS - 1


def to_words(windows: Integer[Array, "rows columns"], bits: float) -> UInt32[Array, "row_tiles words 16"]:
    """Packs a matrix's windows, which must be those of closed paths."""
    paths = to_paths(to_tiles(windows)).astype(jnp.uint32)
    ends = _code_ends(bits)
    half_ends = np.arange(WINDOW_BITS, ends[-1] + 1, WINDOW_BITS)
    # Half a word lies within the first window that reaches its end, and the window before that one.
    place = np.searchsorted(ends, half_ends)
    beyond, width = (a.astype(np.uint32)[None, None] for a in (ends[place] - half_ends, ends[place] - ends[place - 1]))
    halves = ((paths[..., place - 1] << width | paths[..., place]) >> beyond) & WINDOWS - 1
    return (halves[..., 0::2] << WINDOW_BITS | halves[..., 1::2]).reshape(len(paths), -1, TILE)


def from_words(words: UInt32[Array, "row_tiles words 16"], bits: float) -> UInt32[Array, "rows columns"]:
    """Reverses `to_words`."""
    ends = _code_ends(bits)
    rings = words.reshape(len(words), -1, ends[-1] // _WORD_BITS)
    with jax.ensure_compile_time_eval():
        last_bits = np.asarray(from_paths(jnp.asarray(ends - 1)))
    last_word = last_bits // _WORD_BITS
    beyond = (_WORD_BITS - 1 - last_bits % _WORD_BITS).astype(np.uint32)[None, None]
    # In two shifts, since one by a whole word is not defined everywhere.
    earlier = rings[..., last_word - 1] << 1 << (_WORD_BITS - 1 - beyond)
    return from_tiles((earlier | rings[..., last_word] >> beyond) & WINDOWS - 1)
