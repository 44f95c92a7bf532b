"""The operator library. A new operator is a class, and its place in `AnyOperator`."""

import typing

from harness.compress.operators.base import Operator
from harness.compress.operators.grid import Grid
from harness.compress.operators.rounding import Gptq, Nearest
from harness.compress.operators.transforms import Hadamard, Scale, Shrink

AnyOperator = Shrink | Scale | Hadamard | Grid | Nearest | Gptq  # In the order in which they apply.

OPERATORS: dict[str, type[Operator]] = {
    operator.model_fields["op"].default: operator for operator in typing.get_args(AnyOperator)
}
