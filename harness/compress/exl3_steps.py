"""Turns a recipe's operators into those that give exllamav3's format."""

from collections.abc import Sequence

from harness.compress.operators import Correct, Gptq, Hadamard, Pool, RowHadamard, Scale, Shrink, Sinks, Trellis
from harness.compress.operators.base import Operator, Rounding
from harness.compress.operators.exl3 import Exl3, Exl3Padding, TileGptq
from harness.models.architecture import Architecture
from harness.storage import exl3_layout
from harness_kernels import EXL3_BLOCK, TILE

_HELD = (Pool, Shrink, Correct, Sinks, Scale, Rounding)
_HEAD = (Shrink(strength=2), Scale(), Gptq())


def confined(operators: Sequence[Operator]) -> list[Operator]:
    """Returns the nearest operators that the format holds. It always has both rotations and a trellis."""
    is_weighted = any(isinstance(step, RowHadamard) and step.weighted for step in operators)
    widen = next((step.widen for step in operators if isinstance(step, Trellis)), Trellis().widen)
    held = (step for step in operators if isinstance(step, _HELD))
    return [
        *(step.model_copy(update={"block": TILE}) if isinstance(step, Gptq) else step for step in held),
        Hadamard(block=EXL3_BLOCK),
        RowHadamard(block=EXL3_BLOCK, weighted=is_weighted),
        Trellis(widen=widen),
    ]


def fitted(operators: Sequence[Operator], arch: Architecture, matrix: str) -> list[Operator]:
    """Returns what one of a model's matrices gets for some `confined` operators."""

    def replaced(step: Operator) -> Operator:
        if isinstance(step, Trellis):
            return Exl3(widen=step.widen, code=exl3_layout.code(arch, matrix))
        return TileGptq(**step.model_dump(exclude={"op"})) if isinstance(step, Gptq) else step

    is_joined = any(matrix in names for names in exl3_layout.joined(arch))
    return [Exl3Padding(joined=is_joined), *map(replaced, operators)]


def of_head(arch: Architecture) -> list[Operator]:
    """Returns the head's operators."""
    return fitted(confined(_HEAD), arch, "head")
