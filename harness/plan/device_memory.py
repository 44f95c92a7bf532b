"""The bytes that each device holds under `partition`, which gives all of them arrays of the same shapes."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from harness.models.architecture import Architecture
from harness.models.partition import Cut, partition
from harness.models.states import KvState, State
from harness.plan import caches
from harness.plan.devices import CPU_OVERHEAD, GPU_OVERHEAD
from harness.runtime.prefill import PREFILL_CHUNK, activation_bytes, cache_capacity
from harness_kernels import WIDTHS, Codec, Format

BlockFormats = Sequence[Mapping[str, Sequence[Format | None]]]  # By layer, matrix and expert.


def blocks(arch: Architecture, devices: int, formats: BlockFormats) -> int:
    """Returns exactly what a device holds of the blocks' matrices in these formats."""
    cuts = partition(arch, devices).cuts
    counts = collections.Counter((name, f) for layer in formats for name, experts in layer.items() for f in experts)
    return sum(count * cuts[name].held_bytes(format) for (name, format), count in counts.items() if format)


class _Growth(NamedTuple):
    """How one matrix of every layer grows on a device, from its fewest bits to its most."""

    rate: float  # Bytes on a device for each further stored byte.
    least_stored: int
    most_stored: int
    least_held: float


def _range_of_bits(format: Format) -> tuple[float, float]:
    """Returns the fewest and the most bits that a format stands for. With a half bit it divides in larger parts."""
    return (format.bits, WIDTHS[-1] - 0.5) if format.has_half_bit else (min(format.bits, WIDTHS[0]), WIDTHS[-1])


def _growth(cut: Cut, count: int, formats: Sequence[Format]) -> _Growth:
    """Returns a linear upper bound on the bytes that a device holds of a matrix, in any of the formats."""
    ends = [[cut.aligned(dataclasses.replace(f, bits=bits)) for bits in _range_of_bits(f)] for f in formats]
    points = [[(count * f.nbytes(cut.rows, cut.columns), count * cut.held_bytes(f)) for f in pair] for pair in ends]
    rate = max((high[1] - low[1]) / (high[0] - low[0]) for low, high in points)
    least = min(low[0] for low, _ in points)
    most = max(high[0] for _, high in points)
    return _Growth(rate, least, most, max(held - rate * (stored - least) for (stored, held), _ in points))


class Bound:
    """Relates the blocks' stored bytes to what a device holds of them, before each matrix has its bits.

    It is exact if all matrices divide alike. Otherwise it gives the bytes first to those that divide worst.
    """

    def __init__(self, arch: Architecture, devices: int, formats: Mapping[str, Sequence[Format]]) -> None:
        cuts = partition(arch, devices).cuts
        counts = {name: arch.occurrences[name] * matrix.count for name, matrix in arch.matrices.items()}
        growths = (_growth(cut, counts[name], formats[name]) for name, cut in cuts.items())
        self._growths = sorted(growths, reverse=True)
        self._least_stored = sum(growth.least_stored for growth in self._growths)
        self._least_held = sum(growth.least_held for growth in self._growths)

    def _lines(self) -> list[tuple[float, float, float]]:
        """Returns the lines whose minimum is the concave bound. Each is a stored size, its held size and a slope."""
        stored = self._least_stored
        held = self._least_held
        lines = list[tuple[float, float, float]]()
        for growth in self._growths:
            lines.append((stored, held, growth.rate))
            room = growth.most_stored - growth.least_stored
            stored = stored + room
            held = held + growth.rate * room
        return lines

    def held(self, stored: int) -> int:
        """Returns the most that a device holds of blocks that store so many bytes."""
        return math.ceil(
            min(line_held + rate * (stored - line_stored) for line_stored, line_held, rate in self._lines())
        )

    def stored(self, held: int) -> int:
        """Returns the most that the blocks can store with at most `held` bytes on a device."""
        most = math.floor(
            max(line_stored + (held - line_held) / rate for line_stored, line_held, rate in self._lines())
        )
        return most if self.held(most) <= held else most - 1


def tables(arch: Architecture, devices: int, stored: Mapping[str, int]) -> int:
    """Returns a device's share of the embeddings and the head, given their sizes. Each has the columns' multipliers."""
    if devices == 1:
        return sum(stored.values())
    tokens = partition(arch, devices).tokens
    return sum(-(-size * tokens // arch.vocabulary) + 2 * arch.table_columns(name) for name, size in stored.items())


def vectors(arch: Architecture, devices: int) -> int:
    """Returns a device's bytes for norms, biases and routers in float32, and for the matrices' places in stacks."""
    cuts = partition(arch, devices).cuts
    shares = ((vector, cuts[vector.sharded_with]) for vector in arch.sharded_vectors)
    elsewhere = sum(math.prod(v.shape) * (cut.rows - cut.share) // cut.rows for v, cut in shares if cut.axis == "rows")
    # Each is stacked over all layers, those that lack it included.
    per_layer = 4 * (sum(map(math.prod, arch.vectors.values())) - elsewhere) + 8 * len(arch.slots)
    return arch.layers * per_layer + 4 * arch.end_vector_parameters


def cache(arch: Architecture, devices: int, context: int, batch: int, packed: int | None = None) -> int:
    """Returns a device's bytes of KV cache at 16 bits, with any recurrent state; or its share of `packed` bytes."""
    local = partition(arch, devices).states
    if packed is not None:
        (state,) = local.values()
        return caches.device_bytes(caches.extent(arch, context, batch), state.heads, packed)

    def of_sequence(state: State) -> int:
        if isinstance(state, KvState):
            return 2 * cache_capacity(context) * state.values_per_token
        return 4 * state.values_per_sequence

    return batch * sum(len(layers) * of_sequence(local[state]) for state, layers in arch.states.items())


def parts(
    arch: Architecture,
    devices: int,
    held: int,
    table_bytes: Mapping[str, int],
    context: int,
    batch: int,
    packed: int | None = None,
) -> dict[str, int]:
    """Returns a device's bytes by use, given `held` bytes of the blocks' matrices and the tables' stored sizes."""
    return {
        "weights": held + tables(arch, devices, table_bytes) + vectors(arch, devices),
        "kv_cache": cache(arch, devices, context, batch, packed),
        "activations": activation_bytes(arch, devices, batch, PREFILL_CHUNK),
    }


def serving_bytes(
    arch: Architecture,
    block_formats: BlockFormats,
    table_format: Format | None,
    cards: int,
    positions: int,
    codec: Codec | None = None,
    batch: int = 1,
    salient_rows: int = 0,
) -> int:
    """Returns each device's planned bytes for serving a finished artifact, on a machine with so many GPUs."""
    count = arch.shards if arch.shards <= cards else 1
    table = arch.table_bytes(table_format, salient_rows)
    packed = caches.extent(arch, positions, batch).nbytes(codec) if codec else None
    planned = parts(arch, count, blocks(arch, count, block_formats), table, positions, batch, packed)
    return sum(planned.values()) + overhead(cards)


def overhead(cards: int) -> int:
    """Returns the part of `serving_bytes` that a process takes whatever its models."""
    return GPU_OVERHEAD if cards else CPU_OVERHEAD
