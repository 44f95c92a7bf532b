"""Tensor parallelism: which part of each matrix a device computes, and what it must hold. It needs only shapes."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from harness.models.architecture import Architecture
from harness.models.states import RecurrentState, State
from harness.models.sublayers import TokenMixer
from harness.models.weights import Vector
from harness_kernels import CHUNK, TILE, Format, round_up, slicing
from harness_kernels.formats import Axis
from harness_kernels.trellis import SEGMENT


@dataclasses.dataclass(frozen=True)
class Cut:
    """How one matrix is sharded.

    Device `d` computes `share` rows or columns from `firsts[d]`. Any that lie past the end are padding.
    """

    axis: Axis
    rows: int
    columns: int
    share: int
    firsts: tuple[int, ...]

    @property
    def length(self) -> int:
        return self.rows if self.axis == "rows" else self.columns

    def places(self, vector: Vector) -> np.ndarray:
        """Returns each device's places along the sharded axis of a vector that follows these rows, [devices, share]."""
        length = vector.shape[vector.shard_axis]
        firsts = np.array(self.firsts) * length // self.rows
        return np.minimum(firsts[:, None] + np.arange(self.share * length // self.rows), length - 1)

    def aligned(self, format: Format) -> Format:
        """Returns the format with groups and Hadamard blocks that end where the shares do, as far as its layout can."""
        if self.share >= self.length:
            return format
        limit = max(self.share & -self.share, slicing.least_granule(format, self.axis))
        if self.axis == "rows":
            crosses = format.row_hadamard_block(self.rows) > limit
            return dataclasses.replace(format, row_hadamard=limit) if crosses else format
        return dataclasses.replace(
            format,
            group=limit if limit < format.group < round_up(self.columns, CHUNK) else format.group,
            hadamard=limit if format.hadamard_block(self.columns) > limit else format.hadamard,
        )

    def windows(self, format: Format) -> tuple[tuple[int, ...], int]:
        """Returns where each device's window starts, and their size: the share, widened to the format's granules."""
        unit = slicing.granule(format, self.axis, self.length)
        size = _window_size(self.firsts, self.share, self.length, unit)
        if size >= self.length:
            return (0,) * len(self.firsts), self.length
        return tuple(first // unit * unit for first in self.firsts), size

    def layout(self, format: Format) -> tuple[Format, int, int]:
        """Returns the format, rows and columns of what each device holds."""
        _, size = self.windows(format)
        whole = format, self.rows, self.columns
        return whole if size == self.length else slicing.window_layout(*whole, self.axis, size)

    def held_bytes(self, format: Format) -> int:
        """Returns the bytes that each device holds of one matrix."""
        local_format, rows, columns = self.layout(format)
        return local_format.nbytes(rows, columns)


@dataclasses.dataclass(frozen=True)
class Partition:
    """How a whole model is sharded."""

    cuts: Mapping[str, Cut]  # For each matrix of a block.
    states: Mapping[State, State]  # Each device's part of each kind.
    tokens: int  # The rows of the embedding and the head that each device has.


def _window_size(firsts: tuple[int, ...], share: int, length: int, unit: int) -> int:
    """Returns the size of the largest share, once each is widened to whole units."""
    return max(round_up(min(first + share, length), unit) - first // unit * unit for first in firsts if first < length)


def _inner_share(inner: int, devices: int) -> int:
    """Returns a device's share of an MLP's inner axis.

    It is an even share, unless whole trellis segments would save a device over a quarter of its MLP.
    """

    def held(share: int) -> int:
        rows = _window_size(tuple(range(0, inner, share)), share, inner, SEGMENT)
        return 2 * min(rows, inner) + share

    even, segments = (min(round_up(-(-inner // devices), unit), inner) for unit in (CHUNK, SEGMENT))
    return segments if held(segments) < 0.75 * held(even) else even


def _shard_heads(op: TokenMixer, devices: int) -> tuple[dict[str, Cut], State]:
    """Returns the cuts of attention's matrices, and a device's part of its state."""
    group = op.heads // op.kv_heads
    kv_heads = -(-op.kv_heads // devices)
    # With devices to spare, several keep a copy of one KV head and divide its queries.
    copies = max(n for n in range(1, max(devices // op.kv_heads, 1) + 1) if group % n == 0)
    cuts = {}
    for matrix in op.matrices:
        head_size = (matrix.columns if matrix.writes_stream else matrix.rows) // matrix.heads
        is_copied = matrix.heads == op.kv_heads
        share = head_size * (kv_heads if is_copied else kv_heads * group // copies)
        firsts = tuple(device // (copies if is_copied else 1) * share for device in range(devices))
        cuts[matrix.name] = Cut(matrix.shard_axis, matrix.rows, matrix.columns, share, firsts)
    state = op.state._replace(heads=kv_heads)
    return cuts, state._replace(group=group // copies) if isinstance(state, RecurrentState) else state


@functools.lru_cache(maxsize=256)
def partition(arch: Architecture, devices: int) -> Partition:
    """Shards attention by heads, the MLP or each expert along its inner axis, and the embedding and head by tokens."""
    cuts: dict[str, Cut] = {}
    states = {}
    for mixer in (layer.attention for layer in arch.layer_kinds):
        attention_cuts, states[mixer.state] = _shard_heads(mixer, devices)
        cuts |= attention_cuts
    for name, matrix in arch.matrices.items():
        if name not in cuts:
            share = _inner_share(matrix.columns if matrix.writes_stream else matrix.rows, devices)
            firsts = tuple(device * share for device in range(devices))
            cuts[name] = Cut(matrix.shard_axis, matrix.rows, matrix.columns, share, firsts)
    tokens = round_up(-(-arch.vocabulary // devices), TILE)
    return Partition({name: cuts[name] for name in arch.matrices}, states, tokens)
