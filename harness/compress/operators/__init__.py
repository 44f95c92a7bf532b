"""The operator library: every class in this folder that has an `op`. docs/architecture.md shows how to add one."""

import functools
import importlib
import operator
import pkgutil
from typing import TYPE_CHECKING

from harness.compress.operators.base import Operator
from harness.compress.operators.custom import FromFile
from harness.compress.operators.exl3 import Exl3, Exl3Padding, TileGptq
from harness.compress.operators.ggml_types import GgmlTypes
from harness.compress.operators.grid import Grid
from harness.compress.operators.keep import Keep
from harness.compress.operators.native import Native
from harness.compress.operators.residuals import LowRank, Outliers
from harness.compress.operators.rounding import Gptq, Nearest
from harness.compress.operators.sparsity import Sparse
from harness.compress.operators.statistics import Correct, Pool, Shrink, Sinks
from harness.compress.operators.table import Table
from harness.compress.operators.transforms import Hadamard, PlainHadamard, RowHadamard, Scale
from harness.compress.operators.trellis import Trellis
from harness.compress.operators.written import Clip, Levels, Saliency, Written

# The operators that other code names. An operator works without being listed here.
__all__ = [
    "Clip", "Correct", "Exl3", "GgmlTypes", "Gptq", "Grid", "Hadamard", "Keep", "Levels", "LowRank", "Native",
    "Nearest", "Outliers", "PlainHadamard", "Pool", "RowHadamard", "Saliency", "Scale", "Shrink", "Sinks", "Sparse",
    "Table", "Trellis",
]  # fmt: skip


def _find_operators() -> dict[str, type[Operator]]:
    """Imports this folder's modules and returns their operators by name, in the order in which they apply."""
    by_name: dict[str, type[Operator]] = {}
    for module in pkgutil.iter_modules(__path__):
        for kind in vars(importlib.import_module(f"{__name__}.{module.name}")).values():
            is_operator = isinstance(kind, type(Operator)) and issubclass(kind, Operator)
            if is_operator and (name := kind.model_fields["op"].default) and by_name.setdefault(name, kind) is not kind:
                raise TypeError(f"{by_name[name].__name__} and {kind.__name__} both have the op {name!r}. Rename one.")
    return {name: by_name[name] for name in sorted(by_name, key=lambda name: (by_name[name].order, name))}


OPERATORS = _find_operators()  # In the order in which they apply.
FOR_EXL3 = (Exl3, Exl3Padding, TileGptq)
# By a file.
NAMEABLE = [name for name, kind in OPERATORS.items() if not issubclass(kind, (FromFile, Keep, Native, *FOR_EXL3))]
SEARCHED = {name: kind for name, kind in OPERATORS.items() if kind.searched}
WRITTEN = {name: kind for name, kind in OPERATORS.items() if issubclass(kind, Written)}
if TYPE_CHECKING:
    AnyOperator = Operator
else:
    AnyOperator = functools.reduce(operator.or_, OPERATORS.values())
