"""The packed formats: their layouts and their exact sizes.

A matrix `W[rows, columns]` is stored as a grid `G` between two transforms, and residuals:

    G[n, k] = scale[n, k // group] * value(code[n, k])
    x @ W.T = hadamard(hadamard(pad(x) * multipliers) @ G.T) * row_multipliers + x @ (outliers + left @ right).T

The value of a code is `code - zero[n, k // group]` on an integer grid and `levels[code]` with a table.
In a trellis it also depends on the codes in the next rows: see `trellis`.

Rows are padded to tiles of 16 and columns to chunks of 32. The last group of a row may be short,
so a group size need not divide the columns. The 16 rows of a tile are the innermost axis of every
array: a tile is one contiguous stream, and a vector lane is one output.

A chunk of 32 codes takes `bits` words. Codes are split into planes of 8, 4, 2 or 1 bits, the widest
plane first and holding the lowest bits. In a plane of width `w`, codes `2p` and `2p + 1` lie in the
low and high half of word `p * w // 16`, at shift `p * w % 16`. So one shift and one mask give two
neighbouring codes as 16-bit lanes, which both `vpmaddwd` and bf16 pairs want.

A trellis has words of the same shape, but there a lane is a pair of columns: the low and high halves of
`words[tile, ceil(chunk * bits) + i, p]` belong to the chunk's columns `2p` and `2p + 1`. A column's `bits`
halves, lowest first, are a string of bits in which the code of the tile's row `n` starts at `floor(n * bits)`.
At a half-bit rate the string ends in one more byte. Each two chunks keep those bytes in the word that lies between
their others: the even chunk in the low byte of each half, and the odd one in the high byte.

A sparse grid keeps two of each four columns of a row, and is zero elsewhere. The kept codes, left to
right, are packed as a matrix of half the columns, and so are their 2-bit `positions` among the four.

EXL3 is exllamav3's trellis, whose words `exl3.code` describes. It pads both axes to blocks of 128, and those are the
blocks of both rotations. The padding is at the end, unless the code spreads that of one axis over all its blocks.

A code may also be one of ggml's block types, whose words and scales `ggml` describes.
"""

import dataclasses
import math
from typing import Final, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float, Int16, UInt8, UInt32

from harness_kernels import ggml

TILE = 16
CHUNK = 32
WIDTHS = (2, 3, 4, 5, 6, 7, 8)  # The bits per weight that every code has.
RATES = (1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, 6, 6.5, 7, 7.5, 8)  # Those of a trellis.
EXL3_RATES = (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8)
EXL3_BLOCK: Final = 128
LARGEST_LEVEL = 255  # The largest magnitude in a lookup table. Integers this small are exact in bfloat16.

Axis = Literal["rows", "columns"]
Exl3Code = Literal["exl3", "exl3_spread_rows", "exl3_spread_columns"]
# "trellis_v1" has the codebooks of earlier artifacts.
Code = Literal["grid", "table", "trellis", "trellis_v1", Exl3Code, ggml.TypeName]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _is_power_of_two(value: int) -> bool:
    return value > 0 and value & (value - 1) == 0


def row_start(row: int, bits: float) -> int:
    """Returns the bit at which a row's code starts in a trellis's string."""
    return math.floor(row * bits)


def planes(bits: int) -> tuple[int, ...]:
    """Returns the widths of the bit planes that a code is split into, in storage order."""
    return tuple(width for width in (8, 4, 2, 1) if bits & width)


@dataclasses.dataclass(frozen=True, order=True)
class Format:
    """How a quantized matrix is stored, whatever its shape."""

    bits: int | float  # A float only for a half-bit rate.
    group: int = 0  # Columns that share a scale: a power of two from 32, or 0 for the whole row.
    symmetric: bool = True  # The zero is the middle of the codes, and is not stored.
    hadamard: int = 1  # The largest block of the input rotation; 1 for none.
    scaled: bool = False  # Whether there is a multiplier for each input channel.
    code: Code = "grid"
    sparse: bool = False  # 2:4
    row_hadamard: int = 1  # The largest block of the output rotation, which comes with row multipliers; 1 for none.
    outliers: int = 0  # Weights in 10,000 that have a 16-bit term of their own.
    rank: int = 0  # The rank of the low-rank correction.

    def __post_init__(self) -> None:
        if self.is_exl3:
            self._check_exl3()
        if self.bits not in (RATES if self.code == "trellis" or self.is_exl3 else WIDTHS) or (
            isinstance(self.bits, float) and self.bits.is_integer()
        ):
            raise ValueError(f"bits must be an integer from 2 to 8, or for a trellis also 1 or a half, not {self.bits}")
        if self.group and not (self.group >= CHUNK and _is_power_of_two(self.group)):
            raise ValueError(f"group must be 0 or a power of two from {CHUNK}, not {self.group}")
        if not _is_power_of_two(self.hadamard):
            raise ValueError(f"hadamard must be a power of two, not {self.hadamard}")
        if self.row_hadamard != 1 and not (self.row_hadamard >= TILE and _is_power_of_two(self.row_hadamard)):
            raise ValueError(f"row_hadamard must be 1 or a power of two from {TILE}, not {self.row_hadamard}")
        if self.code not in get_args(Code):
            raise ValueError(f"code must be one of {', '.join(get_args(Code))}, not {self.code!r}")
        if self.code != "grid" and not self.symmetric:
            raise ValueError(f"a {self.code} has no zeros, so it must be symmetric")
        if self.is_trellis and (self.group or self.sparse):
            raise ValueError("a trellis has no groups and cannot be sparse")
        if (kind := self.block_type) and (self.bits != kind.bits or self.group or self.sparse):
            raise ValueError(f"{kind.name} has {kind.bits} bits and groups of its own, and cannot be sparse")
        if not (0 <= self.outliers <= 10_000 and self.rank >= 0):
            raise ValueError(f"outliers must be from 0 to 10000 and rank at least 0, not {self.outliers}, {self.rank}")

    def _check_exl3(self) -> None:
        if self.bits not in EXL3_RATES:
            raise ValueError(f"the bits of EXL3 must be one of {EXL3_RATES}, not {self.bits}")
        extras = self.group or self.sparse or self.outliers or self.rank
        if extras or not (self.scaled and self.hadamard == self.row_hadamard == EXL3_BLOCK):
            raise ValueError(f"EXL3 has multipliers and rotations of {EXL3_BLOCK} on both sides, and nothing else")

    @property
    def is_exl3(self) -> bool:
        return self.code in get_args(Exl3Code)

    @property
    def has_kernels(self) -> bool:
        """Whether the tuned kernels multiply it, on a CPU and a GPU. Another runtime's own formats are dequantized."""
        return not (self.is_exl3 or self.block_type)

    @property
    def is_trellis(self) -> bool:
        """Whether it is harness's own trellis."""
        return self.code in ("trellis", "trellis_v1")

    @property
    def block_type(self) -> ggml.BlockType | None:
        """The type of ggml's that the code is, if any."""
        return ggml.TYPES.get(self.code)

    @property
    def whole_bits(self) -> int:
        """The bits per weight, without a trellis's half bit. A chunk has this many words to itself."""
        return int(self.bits)

    @property
    def has_half_bit(self) -> bool:
        return self.bits != self.whole_bits

    @property
    def planes(self) -> tuple[int, ...]:
        return planes(self.whole_bits)

    @property
    def tile_scales(self) -> bool:
        """Whether a tile's 16 rows share a scale, which they can once a Hadamard rotation has made them alike."""
        return (self.is_trellis or self.is_exl3) and self.row_hadamard > 1

    @property
    def rows_apart(self) -> bool:
        """Whether a row can be read without the others, as an embedding's must."""
        return not (self.is_trellis or self.block_type or self.row_hadamard > 1 or self.outliers or self.rank)

    @property
    def zero_step(self) -> float:
        """The resolution of a zero point. It is a fixed-point byte, with `8 - bits` bits of fraction."""
        return 2.0 ** (self.bits - 8)

    @property
    def middle(self) -> float:
        """The zero point of a symmetric grid."""
        return (2**self.bits - 1) / 2

    def padded(self, axis: Axis, length: int) -> int:
        """Returns how many rows or columns are stored for so many."""
        return round_up(length, EXL3_BLOCK if self.is_exl3 else TILE if axis == "rows" else CHUNK)

    def group_size(self, columns: int) -> int:
        """Returns how many columns share a scale in a matrix with this many columns."""
        padded = self.padded("columns", columns)
        return min(self.group or padded, padded)

    def hadamard_block(self, columns: int) -> int:
        """Returns the block size of the input's Hadamard rotation."""
        return math.gcd(self.hadamard, self.padded("columns", columns))

    def row_hadamard_block(self, rows: int) -> int:
        """Returns the block size of the output's Hadamard rotation."""
        return math.gcd(self.row_hadamard, self.padded("rows", rows))

    def outlier_count(self, rows: int, columns: int) -> int:
        return -(-rows * columns * self.outliers // 10_000)

    def arrays(self, rows: int, columns: int, count: int = 1) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes and dtypes of the arrays that hold `count` matrices, by their field in `Packed`."""
        tiles = self.padded("rows", rows) // TILE
        padded = self.padded("columns", columns)
        per_group = (count, tiles, -(-padded // self.group_size(columns)), 1 if self.tile_scales else TILE)
        chunks = round_up(padded // 2 if self.sparse else padded, CHUNK) // CHUNK
        arrays = {
            "words": jax.ShapeDtypeStruct((count, tiles, math.ceil(chunks * self.bits), TILE), jnp.uint32),
            "scales": jax.ShapeDtypeStruct(per_group, jnp.bfloat16),
        }
        if kind := self.block_type:
            blocks = -(-columns // kind.block)
            arrays["words"] = jax.ShapeDtypeStruct((count, tiles, blocks * kind.block_words, TILE), jnp.uint32)
            arrays["scales"] = jax.ShapeDtypeStruct((count, tiles, blocks * kind.block_scales, TILE), jnp.float16)
        if not self.symmetric:
            arrays["zeros"] = jax.ShapeDtypeStruct(per_group, jnp.uint8)
        if self.scaled:
            arrays["multipliers"] = jax.ShapeDtypeStruct((count, padded), jnp.bfloat16)
        if self.code == "table":
            arrays["levels"] = jax.ShapeDtypeStruct((count, 2**self.whole_bits), jnp.int16)
        if self.sparse:
            arrays["positions"] = jax.ShapeDtypeStruct((count, tiles, chunks * 2, TILE), jnp.uint32)
        if self.row_hadamard > 1:
            arrays["row_multipliers"] = jax.ShapeDtypeStruct((count, tiles * TILE), jnp.bfloat16)
        if self.outliers:
            arrays["outlier_places"] = jax.ShapeDtypeStruct((count, self.outlier_count(rows, columns)), jnp.uint32)
            arrays["outlier_values"] = jax.ShapeDtypeStruct((count, self.outlier_count(rows, columns)), jnp.bfloat16)
        if self.rank:
            arrays["left"] = jax.ShapeDtypeStruct((count, rows, self.rank), jnp.bfloat16)
            arrays["right"] = jax.ShapeDtypeStruct((count, self.rank, columns), jnp.bfloat16)
        return arrays

    def nbytes(self, rows: int, columns: int, count: int = 1) -> int:
        """Counts every stored byte, padding included."""
        return sum(math.prod(a.shape) * a.dtype.itemsize for a in self.arrays(rows, columns, count).values())


class Tuned(NamedTuple):
    """An autotuned variant of a back end's matmul, for inputs like [batch, m, columns]. See `product.variants`."""

    backend: str
    batch: int
    m: int
    knobs: tuple[tuple[str, int], ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Packed:
    """A stack of matrices of one shape and format. Kernels pick from it by a run-time index."""

    words: UInt32[Array, "count tiles words 16"]  # `bits` words for each chunk.
    scales: Float[Array, "count tiles groups lanes"]  # 16 lanes, or one with `format.tile_scales`.
    zeros: UInt8[Array, "count tiles groups lanes"] | None = None
    multipliers: BFloat16[Array, "count padded_columns"] | None = None
    levels: Int16[Array, "count levels"] | None = None  # One for each code.
    positions: UInt32[Array, "count tiles position_words 16"] | None = None  # Like `words`, at 2 bits.
    row_multipliers: BFloat16[Array, "count padded_rows"] | None = None
    outlier_places: UInt32[Array, "count outliers"] | None = None  # row * columns + column
    outlier_values: BFloat16[Array, "count outliers"] | None = None
    left: BFloat16[Array, "count rows rank"] | None = None
    right: BFloat16[Array, "count rank columns"] | None = None
    format: Format = dataclasses.field(metadata={"static": True})
    rows: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})
    variants: tuple[Tuned, ...] = dataclasses.field(default=(), metadata={"static": True})  # Not stored.

    @property
    def count(self) -> int:
        return self.words.shape[0]

    def arrays(self) -> dict[str, jax.Array]:
        """Returns the arrays that this format has, by field name."""
        fields = (field.name for field in dataclasses.fields(self) if not field.metadata)
        return {name: array for name in fields if (array := getattr(self, name)) is not None}

    def check(self) -> None:
        """Raises `ValueError` unless the arrays are what the format and shape say. Kernels rely on it."""
        expected = self.format.arrays(self.rows, self.columns, self.count)
        wanted, actual = ({k: (a.shape, a.dtype.name) for k, a in d.items()} for d in (expected, self.arrays()))
        if wanted != actual:
            raise ValueError(f"a {self.rows} x {self.columns} matrix in {self.format} needs {wanted}, not {actual}")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MixedStacks:
    """Matrices of one shape in several formats, with a stack for each format.

    Matrix `i` lies at `place[i]` in `stacks[stack[i]]`, and is all zeros if `stack[i]` is -1. Both tables are run-time
    data. With `layer`, they are [layers, matrices], and that row is used. Without them, there is one stack, and matrix
    `i` lies at `i`.
    """

    stacks: tuple[Packed, ...]
    stack: jax.Array | None = None
    place: jax.Array | None = None
    layer: jax.Array | None = None

    @property
    def rows(self) -> int:
        return self.stacks[0].rows

    @property
    def columns(self) -> int:
        return self.stacks[0].columns

    def locate(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each matrix's stack and its place there. The place is -1 if it is pruned or not in the tables."""
        if self.stack is None or self.place is None:
            return jnp.zeros_like(index), index
        where = (index,) if self.layer is None else (self.layer, index)
        stack = jnp.where((index >= 0) & (index < self.stack.shape[-1]), self.stack[where], -1)
        return stack, jnp.where(stack >= 0, self.place[where], -1)
