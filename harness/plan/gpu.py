"""How long work takes on a GPU: the constants, with their sources, and the counts that they multiply."""

import dataclasses
import math
from typing import NamedTuple

from harness.plan.devices import A100, GB, Device
from harness_kernels import CHUNK
from harness_kernels.trellis import SEGMENT

LOOKAHEAD = 24  # The rows past a band that a trellis search sees, unless a recipe asks for more.
LANES = 8  # The most matrices of one shape that are rounded side by side.

_ISSUED_PER_CYCLE = 128  # By a multiprocessor: an instruction for each thread of four warps.
_CUBES_TO_DIAGONALIZE = 8  # Operations, over the cube of the rows.
_UNITS = {"": 1, "%": 0.01, "µs": 1e-6, "ms": 1e-3, "GB/s": GB}


class Constant(NamedTuple):
    """A figure that a GPU's times rest on, in `unit`s."""

    meaning: str
    expected: float
    source: str
    unit: str = ""
    ends: tuple[float, float] | None = None  # Of its range: the quick one, and the slow one.


_COMPILED = "counted in the compiler's output for an A100"
CONSTANTS = {
    "layer_launches": Constant("launches in a layer of decoding, without all-reduces", 24, _COMPILED),
    "grid_instructions": Constant("instructions to decode a weight of a grid, at 4 bits", 4.7, _COMPILED),
    "trellis_instructions": Constant("the same for a trellis", 4.9, _COMPILED),
    "table_instructions": Constant("the same for a table or 2:4", 10, "assumed: they have no matrix-vector kernel"),
    "step_launches": Constant(
        "launches in a serial step of rounding", 19, "counted likewise; it varies with the shape", ends=(16, 20)
    ),
    "search_cycles": Constant(
        "a multiprocessor's cycles for one weight of a trellis search",
        450,
        "counted likewise: 225 instructions in each of 8 warps, of which 4 issue at a time",
    ),
    "search_latency_cycles": Constant(
        "cycles from one weight of that search to the next", 800, "assumed", ends=(600, 1100)
    ),
    "exl3_instructions": Constant(
        "instructions for one window of EXL3's search, which XLA compiles", 8, "assumed", ends=(6, 14)
    ),
    "launch_seconds": Constant(
        "a small kernel, from its launch to the next",
        3,
        "[CUDA.jl's manual](https://cuda.juliagpu.org/dev/usage/graphs/) has 3.3 µs, and 0.9 in a CUDA graph",
        "µs",
        (2, 5),
    ),
    "all_reduce_seconds": Constant(
        "an all-reduce of one token's stream",
        20,
        "nccl-tests took [6 µs](https://github.com/NVIDIA/nccl/issues/1259) on two H100s, with NVLink and in a CUDA "
        "graph. What other links and separate launches add is assumed",
        "µs",
        (10, 40),
    ),
    "decoding_share": Constant(
        "what decoding reaches of the peak bandwidth, or rate of instructions",
        60,
        "[gpt-fast](https://github.com/pytorch-labs/gpt-fast) on A100s, launches included: 42% and 54% for Llama 2 "
        "7B and 70B at 4 bits, and up to 73% at 16",
        "%",
        (80, 45),
    ),
    "float32_share": Constant("what a whole run reaches of the peak float32 arithmetic", 25, "assumed", "%", (50, 15)),
    "host_rate": Constant(
        "moving activations and Hessians to or from a card",
        3,
        "JAX moved [2.7 GB/s](https://github.com/jax-ml/jax/issues/21438) from an H100 to its host",
        "GB/s",
        (6, 2),
    ),
    "matrix_seconds": Constant(
        "the small programs that transform, check and pack a matrix", 30, "assumed", "ms", (15, 60)
    ),
}


@dataclasses.dataclass(frozen=True)
class Figures:
    """One value of each of `CONSTANTS`, in seconds and bytes."""

    layer_launches: float
    grid_instructions: float
    trellis_instructions: float
    table_instructions: float
    step_launches: float
    search_cycles: float
    search_latency_cycles: float
    exl3_instructions: float
    launch_seconds: float
    all_reduce_seconds: float
    decoding_share: float
    float32_share: float
    host_rate: float
    matrix_seconds: float


def _figures(end: int | None) -> Figures:
    """Returns the constants' expected values, or those at one end of their ranges."""
    values = {}
    for name, constant in CONSTANTS.items():
        value = constant.ends[end] if constant.ends and end is not None else constant.expected
        values[name] = value * _UNITS[constant.unit]
    return Figures(**values)


EXPECTED, QUICK, SLOW = map(_figures, (None, 0, 1))


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A card's rates, by some figures. One that the catalogue lacks is given an A100's chip."""

    card: Device
    figures: Figures = EXPECTED

    @property
    def hertz(self) -> float:
        return (self.card.chip or A100).gigahertz * 1e9

    @property
    def multiprocessors(self) -> int:
        return (self.card.chip or A100).multiprocessors

    @property
    def flops(self) -> float:
        """The float32 operations that it does in a second, over a whole run."""
        lanes = self.multiprocessors * (self.card.chip or A100).float32_lanes
        return self.figures.float32_share * 2 * lanes * self.hertz

    @property
    def instruction_rate(self) -> float:
        """The instructions of single threads that a long kernel issues in a second."""
        return self.figures.decoding_share * self.multiprocessors * _ISSUED_PER_CYCLE * self.hertz

    @property
    def bytes_per_instruction(self) -> float:
        """What its memory can supply while it issues one thread's instruction."""
        return self.card.bandwidth / (self.multiprocessors * _ISSUED_PER_CYCLE * self.hertz)

    def diagonalizing_seconds(self, rows: int) -> float:
        """Predicts the time to find all eigenvectors. Each row's reduction is a few launches, and reads the rest."""
        reading = 4 * rows**3 / 6 / (self.figures.decoding_share * self.card.bandwidth)
        return 4 * rows * self.figures.launch_seconds + reading + _CUBES_TO_DIAGONALIZE * rows**3 / self.flops


class Schedule(NamedTuple):
    """The order in which a matrix is rounded."""

    block: int  # The columns that are rounded at once.
    band: int | None = None  # The rows that are rounded at once, if there is feedback along the rows too.
    lookahead: int = LOOKAHEAD
    sweeps: int = 1  # Without a `band`: how often the columns are gone through, each time for other rows.

    def serial_steps(self, rows: int, columns: int) -> int:
        """Returns the number of rounding steps of which each waits for the one before."""
        if self.band is None:
            return self.sweeps * math.ceil(columns / self.block)
        tile_steps = math.ceil(columns / CHUNK) + math.ceil(rows / SEGMENT) - 1
        return tile_steps * (CHUNK // self.block + SEGMENT // self.band - 1)

    def operations(self, rows: int, columns: int) -> float:
        """Returns the arithmetic of factoring a matrix's statistics, and of feeding its errors back."""
        along_columns = columns**3 / 3 + 2 * rows * columns**2 if self.block < columns else 0
        return along_columns + (rows**3 / 3 + 2 * columns * rows**2 if self.band else 0)

    def seconds(self, gpu: Gpu, rows: int, columns: int, *, trellis: bool, lanes: int = 1) -> float:
        """Predicts the time of the serial steps in which `lanes` matrices of one shape are rounded side by side."""
        figures = gpu.figures
        segments = lanes * self.block * math.ceil(rows / SEGMENT)

        def viterbi_seconds(paths: int, length: int) -> float:
            cycles = max(figures.search_latency_cycles, paths * figures.search_cycles / gpu.multiprocessors)
            return length * cycles / gpu.hertz

        if self.band is None:
            paths = viterbi_seconds(segments, min(rows, SEGMENT))
        else:
            paths = viterbi_seconds(segments * SEGMENT // self.band, self.band + self.lookahead)
        seams = viterbi_seconds(segments, 2 * self.lookahead)
        search = paths + seams if trellis else 0.0
        return self.serial_steps(rows, columns) * (figures.step_launches * figures.launch_seconds + search)
