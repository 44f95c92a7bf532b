"""ggml's block types, which llama.cpp runs: what their codes stand for, and how an artifact stores them.

    weight = scale * (multiple + offset) * step * value(code) - minimum_scale * minimum

A block of a row has a float16 `scale`, and in some types a `minimum_scale`. Each group within it has a small integer
`multiple`, and in those types a `minimum`. A code stands for one weight, or in a lattice type for eight. It then holds,
from its lowest bit, the number of a point of eight sizes or those of two points of four, and a bit for each sign. With
`even_signs` the last sign is not stored, since an even number of them are negative.

In `Packed.words` a block is its codes, its multiples and its minimums, each as a string of bits that starts a word.
`Packed.scales` has each block's scale, followed by any minimum scale. These are ggml's own numbers in another order.
"""

import dataclasses
import functools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

LATTICE_UNIT = 8
SUPER_BLOCK = 256

TypeName = Literal[
    "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0"
]


@dataclasses.dataclass(frozen=True)
class BlockType:
    """One of ggml's types. The module's docstring has the formula that its fields go into."""

    name: TypeName
    bits: int  # As in its name.
    group: int
    multiples: tuple[int, int]  # The lowest and the highest.
    offset: float = 0
    step: float = 1
    lowest: int = 0  # The value of code 0, where the values are consecutive integers.
    points: int = 0  # In its lattice, if it has one.
    even_signs: bool = False
    has_minimums: bool = False  # They have the range of the multiples.
    block: int = SUPER_BLOCK

    @property
    def is_even(self) -> bool:
        """Whether its values are consecutive integers."""
        return not self.name.startswith("IQ")

    @property
    def point_size(self) -> int:
        return LATTICE_UNIT if self.bits == 2 else LATTICE_UNIT // 2

    @property
    def point_bits(self) -> int:
        return self.points.bit_length() - 1

    @property
    def sign_bits(self) -> int:
        return LATTICE_UNIT - self.even_signs

    @property
    def unit(self) -> int:
        """The weights that a code stands for."""
        return LATTICE_UNIT if self.points else 1

    @property
    def code_bits(self) -> int:
        return LATTICE_UNIT // self.point_size * self.point_bits + self.sign_bits if self.points else self.bits

    @property
    def multiple_bits(self) -> int:
        return (self.multiples[1] - self.multiples[0]).bit_length()

    @property
    def fields(self) -> list[tuple[int, int]]:
        """The count and the bits of a block's codes, multiples and minimums."""
        groups, bits = self.block // self.group, self.multiple_bits
        return [(self.block // self.unit, self.code_bits), (groups, bits), (groups, bits * self.has_minimums)]

    @property
    def block_words(self) -> int:
        return sum(math.ceil(count * bits / 32) for count, bits in self.fields)

    @property
    def block_scales(self) -> int:
        return 1 + self.has_minimums

    @property
    def block_bytes(self) -> int:
        """A block's size in a GGUF."""
        return sum(count * bits for count, bits in self.fields) // 8 + 2 * self.block_scales

    @property
    def rate(self) -> float:
        """The bits per weight in a GGUF."""
        return 8 * self.block_bytes / self.block

    @functools.cached_property
    def table(self) -> np.ndarray:
        """The lattice's points [points, size], or the value of each code. They come from the `gguf` package."""
        if self.is_even:  # A byte lacks -128, which dot products that negate it cannot take.
            return np.arange(self.lowest, min(self.lowest + 2**self.bits, 128), dtype=np.float32)
        from gguf import quants  # It takes a while to import, and few models need it.

        if not self.points:
            return np.array(quants.IQ4_NL.kvalues, np.float32)
        lattice = getattr(quants, self.name)
        lattice.init_grid()
        return lattice.grid.reshape(self.points, self.point_size)

    def values(self, codes: Int[Array, "*batch units n"]) -> Float[Array, "*batch weights n"]:
        """Returns the values of codes, before any scale."""
        if self.is_even:
            return codes.astype(jnp.float32) + self.lowest
        table = jnp.asarray(self.table)
        if not self.points:
            return table[codes]
        parts = LATTICE_UNIT // self.point_size
        signs = codes >> parts * self.point_bits
        if self.even_signs:
            signs |= (jax.lax.population_count(signs) & 1) << self.sign_bits
        sizes = [table[codes >> part * self.point_bits & self.points - 1] for part in range(parts)]
        unsigned = jnp.concatenate(sizes, -1).swapaxes(-1, -2)
        places = np.arange(LATTICE_UNIT, dtype=np.int32).reshape(*[1] * (codes.ndim - 1), -1, 1)
        signed = jnp.where(signs[..., None, :] >> places & 1, -unsigned, unsigned)
        return signed.reshape(*codes.shape[:-2], -1, codes.shape[-1])

    def group_scales(self, scales: jax.Array, multiples: jax.Array) -> jax.Array:
        """Returns what a group's values are multiplied by, given its block's scale and its own multiple."""
        return scales * (multiples.astype(jnp.float32) + self.offset) * self.step


TYPES: dict[str, BlockType] = {
    kind.name: kind
    for kind in (
        BlockType("IQ2_XXS", 2, 32, (0, 15), offset=0.5, step=0.25, points=256, even_signs=True),
        BlockType("IQ2_XS", 2, 16, (0, 15), offset=0.5, step=0.25, points=512, even_signs=True),
        BlockType("IQ2_S", 2, 16, (0, 15), offset=0.5, step=0.25, points=1024),
        BlockType("Q2_K", 2, 16, (0, 15), has_minimums=True),
        BlockType("IQ3_XXS", 3, 32, (0, 15), offset=0.5, step=0.5, points=256, even_signs=True),
        BlockType("IQ3_S", 3, 32, (0, 15), offset=0.5, step=2, points=512),
        BlockType("Q3_K", 3, 16, (-32, 31), lowest=-4),
        BlockType("IQ4_XS", 4, 32, (-32, 31)),
        BlockType("Q4_K", 4, 32, (0, 63), has_minimums=True),
        BlockType("Q5_K", 5, 32, (0, 63), has_minimums=True),
        BlockType("Q6_K", 6, 16, (-128, 127), lowest=-32),
        BlockType("Q8_0", 8, 32, (1, 1), lowest=-127, block=32),
    )
}


class Blocks(NamedTuple):
    """The integers of some blocks. Rows are the last axis, as in a tile."""

    codes: Int[Array, "*blocks units rows"]
    multiples: Int[Array, "*blocks groups rows"]
    minimums: Int[Array, "*blocks groups rows"]  # Zeros, in a type that has none.


def _places(count: int, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the word in which each field of a string of bits starts, and its shift there [count, 1]."""
    words, shifts = np.divmod(np.arange(count, dtype=np.uint32) * bits, 32)
    return words, shifts[None, :, None]


def to_words(kind: BlockType, blocks: Blocks) -> UInt32[Array, "blocks words rows"]:
    """Packs blocks [blocks, fields, rows] into words."""
    strings = []
    stored = blocks._replace(multiples=blocks.multiples - kind.multiples[0])
    for fields, (count, bits) in zip(stored, kind.fields, strict=True):
        if bits:
            words, shifts = _places(count, bits)
            fields = fields.astype(jnp.uint32)
            string = jnp.zeros((len(fields), math.ceil(count * bits / 32) + 1, fields.shape[2]), jnp.uint32)
            string = string.at[:, words].add(fields << shifts).at[:, words + 1].add(fields >> 1 >> 31 - shifts)
            strings.append(string[:, :-1])
    return jnp.concatenate(strings, 1)


def from_words(kind: BlockType, packed: UInt32[Array, "blocks words rows"]) -> Blocks:
    """Inverts `to_words`."""
    parts = []
    start = 0
    for count, bits in kind.fields:
        words, shifts = _places(count, bits)
        first, second = (packed[:, np.minimum(start + words + i, kind.block_words - 1)] for i in range(2))
        parts.append(((first >> shifts | second << 1 << 31 - shifts) & 2**bits - 1).astype(jnp.int32))
        start += math.ceil(count * bits / 32)
    codes, multiples, minimums = parts
    return Blocks(codes, multiples + kind.multiples[0], minimums)


def dequantize(
    kind: BlockType, blocks: Blocks, scales: Float[Array, "blocks scales rows"]
) -> Float[Array, "blocks columns rows"]:
    """Returns the weights that blocks stand for."""
    count, groups, rows = blocks.multiples.shape
    scales = scales.astype(jnp.float32)
    values = kind.values(blocks.codes).reshape(count, groups, kind.group, rows)
    weights = kind.group_scales(scales[:, :1], blocks.multiples)[:, :, None] * values
    if kind.has_minimums:
        weights -= (scales[:, 1:] * blocks.minimums.astype(jnp.float32))[:, :, None]
    return weights.reshape(count, kind.block, rows)
