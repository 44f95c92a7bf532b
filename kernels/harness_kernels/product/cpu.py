"""The matmul in C++, which rounds inputs to int16 and never unpacks more than two tiles."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from harness_kernels import native, trellis
from harness_kernels.formats import Format, Packed

_OPTIONAL = ("zeros", "multipliers", "levels", "positions", "row_multipliers")
_MOST_UNROLLED = {16: {1: 16, 2: 12}, 8: {1: 5}, 4: {1: 5}}  # By lanes and tiles: what the registers hold.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The CPU matmul's knobs. The last four are for several input rows. All give the same bits."""

    bytes: int  # 1 unpacks a dense grid's codes to bytes, and 0 to int16. On x86 it is only for a single input row.
    prefetch: int  # How many bytes ahead the weights are prefetched.
    tiles: int  # Tiles of weights that multiply an input together.
    unroll: int  # Input rows whose sums are in registers at once.
    panel: int  # Columns that are unpacked at a time: 128, 256, 384 or 512.
    block_m: int  # Input rows that share one unpacking, up to 256.


def _can_unpack_to_bytes(matrix: Packed, lanes: int) -> bool:
    format = matrix.format
    multiplies_bytes = lanes == 16 or (lanes == 8 and format.bits < 8) or native.has_dot_products()
    return format.code == "grid" and not format.sparse and multiplies_bytes


def _skips_panel(m: int, matrix: Packed, lanes: int) -> bool:
    """Returns whether several input rows multiply the codes directly, with no panel, as product.cc decides it."""
    format = matrix.format
    if format.code == "trellis" and format.bits <= 4.5:
        return lanes > 4 and 1 < m <= 3
    return format.code == "grid" and not format.sparse and lanes > 4 and 1 < m <= lanes


def choose_config(batch: int, m: int, matrix: Packed, lanes: int = 16) -> Config:
    """Returns the default knobs for inputs of [batch, m, columns]."""
    lanes = native.lanes(lanes)
    tiles, unroll = max(_MOST_UNROLLED[lanes].items())
    bytes = int(_can_unpack_to_bytes(matrix, lanes))
    prefetch = 1024
    if m == 1 and lanes == 8 and matrix.format.code == "grid":
        prefetch = 4096  # About a tenth faster on Zen 3.
    elif m == 1 and lanes == 16 and bytes and matrix.format.bits in (4, 8):
        prefetch = 0  # With so little to unpack, the CPU runs far enough ahead by itself.
    elif _skips_panel(m, matrix, lanes):
        prefetch = 4096
    return Config(bytes=bytes, prefetch=prefetch, tiles=tiles, unroll=unroll, panel=512 // tiles, block_m=192)


def default_knobs(batch: int, m: int, matrix: Packed) -> dict[str, int]:
    return dataclasses.asdict(choose_config(batch, m, matrix))


def choices(batch: int, m: int, matrix: Packed, lanes: int = 16) -> dict[str, tuple[int, ...]]:
    """Returns the values to autotune for each knob that affects this matmul. Not every combination can run."""
    lanes = native.lanes(lanes)
    prefetch = (0, 512, 1024, 2048, 4096, 8192)
    if m == 1:
        return {"bytes": (0, 1) if _can_unpack_to_bytes(matrix, lanes) else (0,), "prefetch": prefetch}
    if _skips_panel(m, matrix, lanes):
        return {"prefetch": prefetch}
    most = max(_MOST_UNROLLED[lanes].values())
    return {
        **({"bytes": (0, 1)} if native.has_dot_products() and _can_unpack_to_bytes(matrix, lanes) else {}),
        "prefetch": prefetch,
        "tiles": tuple(_MOST_UNROLLED[lanes]),
        "unroll": tuple(rows for rows in (3, 4, 5, 8, 10, 12, 16) if most / 2 <= rows <= most),
        "panel": (128, 256, 384, 512),
        "block_m": tuple(rows for rows in (32, 64, 96, 128, 192, 256) if rows < 2 * m or rows == 192),
    }


def mark(knobs: Mapping[str, int]) -> str:
    """Returns the text that a compiled program contains if, and only if, it runs this variant."""
    return "".join(f", {number}" for number in 2 * dataclasses.astuple(Config(**knobs))) + "]"


def _trellis_numbers(format: Format) -> tuple[int, int, int]:
    """Returns the fields of the C++ `Trellis`."""
    if not format.is_trellis:
        return 0, 0, 0
    codebook = trellis.codebook(format)
    if isinstance(codebook, trellis.ByteSum):
        return codebook.multiplier, 0, codebook.high << 8 | codebook.low & 0xFF
    return codebook.multiplier, codebook.slope, 0


def describe(matrix: Packed, one_row: Config, many_rows: Config) -> tuple[list[jax.Array], list[int]]:
    """Returns a stack's arrays and static numbers, in the order in which the C++ `StackReader` takes them."""
    format = matrix.format
    optional = [getattr(matrix, name) for name in _OPTIONAL]
    return [matrix.words, matrix.scales, *(array for array in optional if array is not None)], [
        *(int(array is not None) for array in optional),
        *(matrix.count, matrix.rows, matrix.columns, format.whole_bits, format.group_size(matrix.columns)),
        *(format.hadamard_block(matrix.columns), format.row_hadamard_block(matrix.rows), int(format.has_half_bit)),
        *_trellis_numbers(format),
        *dataclasses.astuple(one_row),
        *dataclasses.astuple(many_rows),
    ]


def configured(batch: int, m: int, matrix: Packed, knobs: Mapping[str, int], lanes: int = 16) -> Config:
    """Returns the default config, with `knobs` overriding its fields."""
    return dataclasses.replace(choose_config(batch, m, matrix, lanes), **knobs)


def matmul(
    x: Float[Array, "batch m columns"],
    matrix: Packed,
    index: Int[Array, " batch"],
    *,
    lanes: int = 16,
    knobs: Mapping[str, int] | None = None,
) -> Float[Array, "batch m rows"]:
    """Runs the widest build that this CPU has within `lanes`: 16 is AVX-512, 8 is AVX2 and 4 is NEON or portable."""
    config = configured(len(x), x.shape[1], matrix, knobs or {}, lanes)
    arrays, numbers = describe(matrix, config, config)
    kernel = native.kernel("harness_matmul", jax.ShapeDtypeStruct((*x.shape[:2], matrix.rows), jnp.float32))
    return kernel(x, index, *arrays, numbers=np.array(numbers, np.int64), lanes=np.int64(lanes))
