"""Narrows a matrix's groups and rotations, so that none reaches from one device's share into the next."""

from collections.abc import Iterable

from harness.compress.operators import Grid, Hadamard, Levels, RowHadamard, Table
from harness.compress.operators.base import Operator
from harness_kernels import Format

# The setting of each operator that becomes a field of the format.
_SETTINGS: dict[type[Operator], tuple[str, str]] = {
    Grid: ("group", "group"),
    Table: ("group", "group"),
    Levels: ("group", "group"),
    Hadamard: ("block", "hadamard"),
    RowHadamard: ("block", "row_hadamard"),
}


def narrowed(operators: Iterable[Operator], aligned: Format) -> list[Operator]:
    """The same operators, set to give the groups and blocks of `aligned`."""

    def narrow(operator: Operator) -> Operator:
        if type(operator) not in _SETTINGS:
            return operator
        setting, field = _SETTINGS[type(operator)]
        return operator.model_copy(update={setting: getattr(aligned, field)})

    return [narrow(operator) for operator in operators]
