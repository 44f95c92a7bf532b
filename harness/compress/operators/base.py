"""What operators work on, and the kinds of operator."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import pydantic

from harness_kernels import Format


class Problem(NamedTuple):
    """A matrix on its way to codes, in the basis in which it will be stored. Columns are padded."""

    weight: jax.Array  # [rows, columns]
    hessian: jax.Array  # [columns, columns]: the second moment of the inputs, at any scale.
    column_rms: jax.Array  # [columns]: of the whole original matrix, even when `weight` is a sample of its rows.
    multipliers: jax.Array  # [columns]: what the kernel must multiply the inputs by.
    tokens: int  # How many inputs the Hessian has seen.
    seed: int


class Levels(NamedTuple):
    """Evenly spaced values for each group: `scale * (code - zero)`, for codes from 0 to `top`."""

    scales: jax.Array  # [rows, groups]
    zeros: jax.Array  # [rows, groups]
    top: jax.Array  # [rows]
    group_of: jax.Array  # [columns]


def setting(default: Any, choices: list[Any], description: str, **limits: Any) -> Any:
    """An operator's field. Proposers pick from `choices`; a written recipe may use any valid value."""
    return pydantic.Field(default=default, examples=choices, description=description, **limits)


class Operator(pydantic.BaseModel, abc.ABC):
    """Subclasses add a literal `op`, their name in a recipe."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def shape_format(self, format: Format) -> Format:
        """What this operator needs the stored format to hold."""
        return format

    @property
    def calibrated(self) -> bool:
        """Whether it reads the Hessian."""
        return True


class Transform(Operator):
    """Changes the problem without changing what the layer computes."""

    @abc.abstractmethod
    def apply(self, problem: Problem) -> Problem: ...


class Codebook(Operator):
    """Chooses the values that codes stand for."""

    @abc.abstractmethod
    def fit(self, problem: Problem, bits: jax.Array) -> Levels:
        """`bits` has a width for each row, so one call can try several."""


class Rounding(Operator):
    """Chooses the codes."""

    feedback: ClassVar[bool]  # Whether errors cancel across columns; it selects the profile's sensitivity.

    @abc.abstractmethod
    def round(self, problem: Problem, levels: Levels) -> tuple[jax.Array, str | None]:
        """The codes [rows, columns], and what had to be worked around, if anything."""
