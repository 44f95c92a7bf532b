"""The operator library. A new operator is a class, and its place in `AnyOperator`."""

import typing

from harness.compress.operators.base import Operator
from harness.compress.operators.grid import Grid
from harness.compress.operators.native import Native
from harness.compress.operators.residuals import LowRank, Outliers
from harness.compress.operators.rounding import Gptq, Nearest
from harness.compress.operators.sparsity import Sparse
from harness.compress.operators.statistics import Correct, Pool, Shrink, Sinks
from harness.compress.operators.table import Table
from harness.compress.operators.transforms import Hadamard, RowHadamard, Scale
from harness.compress.operators.trellis import Trellis
from harness.compress.operators.written import Clip, Levels, Saliency, Written

# In the order in which they apply.
AnyOperator = (
    Pool | Shrink | Correct | Sinks | Outliers | Scale | Saliency | Hadamard | RowHadamard | Sparse | Clip
    | Grid | Table | Levels | Trellis | Native
    | Nearest | Gptq
    | LowRank
)  # fmt: skip

OPERATORS: dict[str, type[Operator]] = {
    operator.model_fields["op"].default: operator for operator in typing.get_args(AnyOperator)
}
SEARCHED = {name: operator for name, operator in OPERATORS.items() if operator.searched}
WRITTEN = {name: operator for name, operator in OPERATORS.items() if issubclass(operator, Written)}
