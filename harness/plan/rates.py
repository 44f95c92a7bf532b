"""How fast a device decodes: measured on it and kept in the workspace, or else assumed."""

import dataclasses
import math
from typing import NamedTuple

import pydantic

from harness.common.quantities import MIB
from harness.models.architecture import Architecture
from harness.plan import gpu, local
from harness.plan.device_memory import BlockFormats
from harness.plan.devices import CORE_BANDWIDTH, Device
from harness.spec.schema import Spec
from harness.workspace import store
from harness_kernels import WIDTHS, Format

SHORT_CONTEXT = 64  # The positions that a token sees, on average, while decoding is timed.

_LEAST_TIMED_BYTES = 64 * MIB
_CPU_SHARE = 0.9  # Of the peak bandwidth.
_CPU_LAYER_SECONDS = 40e-6
_CORE_MULTIPLY_ADDS = 40e9


class Decoding(NamedTuple):
    """The time that decoding spends on a weight, by codebook and bits, as the bytes that could be read meanwhile."""

    grid: tuple[float, ...]
    trellis: tuple[float, ...]
    table: tuple[float, ...]
    sparse: tuple[float, ...]

    @classmethod
    def at_any_bits(cls, *by_kind: float) -> "Decoding":
        """Returns costs that depend on the codebook alone."""
        return cls(*((cost,) * len(WIDTHS) for cost in by_kind))

    def of(self, format: Format) -> float:
        """Returns a format's cost. A half bit is taken to add nothing, and fewer than 2 bits to save nothing."""
        code = "trellis" if format.is_trellis or format.is_exl3 else "table" if format.block_type else format.code
        costs = self.sparse if format.sparse else getattr(self, code)
        return costs[WIDTHS.index(max(format.whole_bits, WIDTHS[0]))]

    def step_bytes(self, format: Format, rows: int, columns: int) -> float:
        """Returns a one-row matmul's time in bytes read. It waits for memory or arithmetic, whichever is slower."""
        return max(format.nbytes(rows, columns), rows * columns * self.of(format))


ASSUMED_DECODING = Decoding.at_any_bits(0.33, 0.8, 1.0, 1.0)  # Stands for any GPU, where speed is no objective.
# From 6 bits on, a trellis's codebook is a polynomial, which takes longer than a byte sum.
_CPU_DECODING = Decoding.at_any_bits(0.36, 0.8, 1.3, 1.8)._replace(trellis=(0.8, 0.8, 0.8, 0.8, 1.1, 1.1, 1.1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rates:
    """The rates from which a device's decoding speed is predicted."""

    bandwidth: float  # Bytes per second that a matmul reaches.
    decoding: Decoding
    layer_seconds: float = 0  # For all that lies between a layer's matmuls.
    product_seconds: float = 0  # For a weight and each further input row.
    all_reduce_seconds: float = 0  # For each sublayer, on several devices.
    measured: bool = False

    def fixed_seconds(self, arch: Architecture, batch: int, devices: int) -> float:
        """Returns the part of a step's time that no format shortens."""
        weights = arch.active_weights + arch.vocabulary * arch.hidden
        all_reduces = sum(len(layer.sublayers) for layer in arch.declarations) if devices > 1 else 0
        between_matmuls = arch.layers * self.layer_seconds + all_reduces * self.all_reduce_seconds
        return between_matmuls + (batch - 1) * weights * self.product_seconds / devices

    def tokens_per_second(
        self,
        arch: Architecture,
        blocks: BlockFormats,
        head: Format | None,
        devices: int = 1,
        *,
        positions: int = SHORT_CONTEXT,
        salient_rows: int = 0,
    ) -> float:
        """Predicts the decoding speed of a model in these formats, for one sequence of so many `positions`."""
        read = read_per_token(arch, blocks, head, self.decoding, salient_rows) + state_traffic(arch, positions)
        return 1 / (read / (self.bandwidth * devices) + self.fixed_seconds(arch, 1, devices))


def kv_bytes_per_token(arch: Architecture) -> int:
    """Returns a token's size in a 16-bit KV cache."""
    return 2 * arch.cached_values_per_token


def sequence_bytes(arch: Architecture, positions: int) -> int:
    """Returns what a sequence keeps: its tokens in a 16-bit KV cache, and any recurrent state."""
    return positions * kv_bytes_per_token(arch) + 4 * arch.recurrent_values


def state_traffic(arch: Architecture, positions: float) -> float:
    """Returns the bytes of a sequence's cache that a step moves. A recurrent state is read and written whole."""
    return positions * 2 * arch.attended_values_per_token + 2 * 4 * arch.recurrent_values


def read_per_token(
    arch: Architecture,
    blocks: BlockFormats,
    head: Format | None,
    decoding: Decoding | None = None,
    salient_rows: int = 0,
) -> float:
    """Returns the bytes of weights that a token reads, if all experts are equally likely.

    With `decoding`, returns its time, in bytes read.
    """
    cost = decoding.step_bytes if decoding else Format.nbytes
    total = cost(head, arch.vocabulary, arch.hidden) if head else 2 * arch.vocabulary * arch.hidden
    if head and salient_rows:
        total += cost(head, salient_rows, arch.hidden)
    for name, (_, rows, columns) in arch.shapes.items():
        formats = [format for block in blocks for format in block.get(name, ()) if format]
        matrix_cost = math.fsum(formats.count(format) * cost(format, rows, columns) for format in set(formats))
        total += matrix_cost * arch.active_share(name)
    return total + 4 * arch.vector_parameters


def assumed(device: Device, figures: gpu.Figures = gpu.EXPECTED) -> Rates:
    """Returns the rates of a device that has not been measured."""
    if device.is_gpu:
        instructions = figures.grid_instructions, figures.trellis_instructions, *[figures.table_instructions] * 2
        return Rates(
            bandwidth=figures.decoding_share * device.bandwidth,
            decoding=Decoding.at_any_bits(*(count * gpu.Gpu(device).bytes_per_instruction for count in instructions)),
            layer_seconds=figures.layer_launches * figures.launch_seconds,
            all_reduce_seconds=figures.all_reduce_seconds,
        )
    reach = device.cores * CORE_BANDWIDTH if device.cores else math.inf  # A Mac's memory outruns its CPU cores.
    return Rates(
        bandwidth=_CPU_SHARE * min(device.bandwidth, reach),
        decoding=_CPU_DECODING,
        layer_seconds=_CPU_LAYER_SECONDS,
        product_seconds=1 / (_CORE_MULTIPLY_ADDS * (device.cores or local.threads())),
    )


def are_timed(spec: Spec, arch: Architecture) -> bool:
    """Returns whether a run uses measured rates: not if the spec states a bandwidth, or the model fits in a cache."""
    return not spec.hardware.bandwidth and 2 * arch.parameters >= _LEAST_TIMED_BYTES


def key_of(device: str) -> store.Key:
    """Returns the workspace's key for a device's rates. `device` is "local", or a name in the catalogue."""
    return store.key("rates", 2, local.device_name() if device == "local" else device)


def recall(workspace: store.Workspace, key: store.Key | None = None) -> Rates | None:
    """Returns the stored rates, if there are any. By default they are this machine's."""
    stored = workspace.recall(key or key_of("local"))
    return stored and pydantic.TypeAdapter(Rates).validate_python(stored)


def remember(workspace: store.Workspace, rates: Rates, key: store.Key | None = None) -> None:
    """Stores rates in place of any earlier ones."""
    workspace.revise(key or key_of("local"), dataclasses.asdict(rates))
