"""The packed integer format: its layout and its exact size.

A matrix `W[rows, columns]` is stored as a grid `G` and an input transform:

    G[n, k] = scale[n, k // group] * (code[n, k] - zero[n, k // group])
    x @ W.T = hadamard(pad(x) * multipliers) @ G.T

Rows are padded to tiles of 16 and columns to chunks of 32. The last group of a row may be short,
so a group size need not divide the width. The 16 rows of a tile are the innermost axis of every
array: a tile is one contiguous stream, and a vector lane is one output.

A chunk of 32 codes takes `bits` words. Codes are split into planes of 8, 4, 2 or 1 bits, the widest
plane first and holding the lowest bits. In a plane of width `w`, codes `2p` and `2p + 1` lie in the
low and high half of word `p * w // 16`, at shift `p * w % 16`. So one shift and one mask give two
neighbouring codes as 16-bit lanes, which both `vpmaddwd` and bf16 pairs want.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

TILE = 16
CHUNK = 32
WIDTHS = (2, 3, 4, 5, 6, 7, 8)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _is_power_of_two(value: int) -> bool:
    return value > 0 and value & (value - 1) == 0


@dataclasses.dataclass(frozen=True, order=True)
class Format:
    """How a matrix is stored, whatever its shape."""

    bits: int
    group: int = 0  # Columns that share a scale: a power of two from 32, or 0 for the whole row.
    symmetric: bool = True  # The zero is the middle of the codes, and is not stored.
    hadamard: int = 1  # The largest block of the input rotation; 1 for none.
    scaled: bool = False  # Whether there is a multiplier for each input channel.

    def __post_init__(self) -> None:
        if self.bits not in WIDTHS:
            raise ValueError(f"bits must be from 2 to 8, not {self.bits}")
        if self.group and not (self.group >= CHUNK and _is_power_of_two(self.group)):
            raise ValueError(f"group must be 0 or a power of two from {CHUNK}, not {self.group}")
        if not _is_power_of_two(self.hadamard):
            raise ValueError(f"hadamard must be a power of two, not {self.hadamard}")

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths of the bit planes, in the order in which they are stored."""
        return tuple(width for width in (8, 4, 2, 1) if self.bits & width)

    @property
    def zero_step(self) -> float:
        """A stored zero is a byte in fixed point: the bits that a code leaves over are its fraction."""
        return 2.0 ** (self.bits - 8)

    @property
    def middle(self) -> float:
        """The zero of a symmetric grid."""
        return (2**self.bits - 1) / 2

    def group_size(self, columns: int) -> int:
        padded = round_up(columns, CHUNK)
        return min(self.group or padded, padded)

    def hadamard_block(self, columns: int) -> int:
        return math.gcd(self.hadamard, round_up(columns, CHUNK))

    def arrays(self, rows: int, columns: int, count: int = 1) -> dict[str, jax.ShapeDtypeStruct]:
        """The arrays that hold `count` matrices, by their field in `Packed`."""
        tiles, padded = round_up(rows, TILE) // TILE, round_up(columns, CHUNK)
        per_group = (count, tiles, -(-padded // self.group_size(columns)), TILE)
        arrays = {
            "words": jax.ShapeDtypeStruct((count, tiles, padded // CHUNK * self.bits, TILE), jnp.uint32),
            "scales": jax.ShapeDtypeStruct(per_group, jnp.bfloat16),
        }
        if not self.symmetric:
            arrays["zeros"] = jax.ShapeDtypeStruct(per_group, jnp.uint8)
        if self.scaled:
            arrays["multipliers"] = jax.ShapeDtypeStruct((count, padded), jnp.bfloat16)
        return arrays

    def nbytes(self, rows: int, columns: int, count: int = 1) -> int:
        """Every stored byte, padding included."""
        return sum(math.prod(a.shape) * a.dtype.itemsize for a in self.arrays(rows, columns, count).values())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Packed:
    """A stack of matrices of one shape and format. Kernels pick from it by a run-time index."""

    words: jax.Array  # [count, tiles, chunks * bits, 16]
    scales: jax.Array  # [count, tiles, groups, 16]
    zeros: jax.Array | None = None  # like `scales`
    multipliers: jax.Array | None = None  # [count, chunks * 32]
    format: Format = dataclasses.field(metadata={"static": True})
    rows: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> int:
        return self.words.shape[0]

    def arrays(self) -> dict[str, jax.Array]:
        fields = ("words", "scales", "zeros", "multipliers")
        return {name: array for name in fields if (array := getattr(self, name)) is not None}

    def check(self) -> None:
        """Raises `ValueError` unless the arrays are what the format and shape say. Kernels rely on it."""
        expected = self.format.arrays(self.rows, self.columns, self.count)
        wanted, found = ({k: (a.shape, a.dtype.name) for k, a in d.items()} for d in (expected, self.arrays()))
        if wanted != found:
            raise ValueError(f"a {self.rows} x {self.columns} matrix in {self.format} needs {wanted}, not {found}")
