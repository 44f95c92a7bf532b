"""How long EXL3's encoder takes. It searches 65,536 windows for each weight, which outweighs all other rounding."""

import math
from typing import NamedTuple

from harness.plan.gpu import Gpu
from harness_kernels import EXL3_BLOCK, TILE, round_up
from harness_kernels.exl3 import code, encoder

# At a CPU's whole-run rate of arithmetic, from measured times.
FLOPS_TO_ENCODE = 1.4e5
FLOPS_TO_MULTIPLY = 150  # By a weight, which XLA decodes anew in every step of generation.

_USUAL_BITS = 3
_PLACES = code.PATH + 2 * encoder.seam_reach(_USUAL_BITS)  # That are searched for each tile.
_LAUNCHES_PER_PLACE = 2  # One to relax the costs, and one on the way back.


def padded_weights(rows: int, columns: int) -> int:
    return round_up(rows, EXL3_BLOCK) * round_up(columns, EXL3_BLOCK)


def _tiles(length: int) -> int:
    return round_up(length, EXL3_BLOCK) // TILE


class TileSchedule(NamedTuple):
    """The order in which a matrix's tiles are rounded. It stands in for a `gpu.Schedule`."""

    along_columns: bool  # Whether there is feedback along the columns,
    along_rows: bool  # and along the rows too.

    def _fronts(self, rows: int, columns: int) -> tuple[int, int]:
        """Returns the number of serial steps, and the tiles that a GPU searches in each."""
        down, across = _tiles(rows), _tiles(columns)
        if self.along_rows:
            return down + across - 1, min(down, across)
        return (across, down) if self.along_columns else (1, down * across)

    def serial_steps(self, rows: int, columns: int) -> int:
        return self._fronts(rows, columns)[0]

    def operations(self, rows: int, columns: int) -> float:
        """Returns the arithmetic of factoring a matrix's statistics, and of feeding its errors back."""
        steps, tiles = self._fronts(rows, columns)
        sides = [columns] * self.along_columns + [rows] * self.along_rows
        return sum(side**3 / 3 + 2 * steps * tiles * code.PATH * side for side in sides)

    def seconds(self, gpu: Gpu, rows: int, columns: int, *, trellis: bool = True, lanes: int = 1) -> float:
        """Predicts the time of the searches for `lanes` matrices of one shape, side by side."""
        figures = gpu.figures
        steps, tiles = self._fronts(rows, columns)
        parts = math.ceil(lanes * tiles / encoder.paths_at_once(_USUAL_BITS))
        launches = figures.step_launches + parts * _PLACES * _LAUNCHES_PER_PLACE
        instructions = lanes * tiles * _PLACES * code.WINDOWS * figures.exl3_instructions
        return steps * (launches * figures.launch_seconds + instructions / gpu.instruction_rate)
