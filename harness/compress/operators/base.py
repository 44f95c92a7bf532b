"""The quantization problem that operators work on, and the kinds of operator."""

import abc
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import jax
import numpy as np
import pydantic
from jaxtyping import Float, Int, Shaped

from harness.common.settings import Settings
from harness.models.architecture import Architecture
from harness_kernels import WIDTHS, Format

AnyArray = jax.Array | np.ndarray
TINY = 1e-30


class Importance(NamedTuple):
    """The Fisher information of a matrix's outputs, as `diag(diagonal) + factors @ factors.T`.

    It says how the model's KL depends on errors in those outputs.
    """

    diagonal: Float[AnyArray, " rows"]
    factors: Float[AnyArray, "rows rank"]


class Problem(NamedTuple):
    """A matrix to quantize and its statistics, in the basis in which it will be stored. Rows and columns are padded."""

    weight: Float[jax.Array, "rows columns"]
    hessian: Float[jax.Array, "columns columns"]  # The second moment of the inputs, at any scale. See `calibrated`.
    column_rms: Float[jax.Array, " columns"]  # Of the whole matrix, even when `weight` is a sample of its rows.
    multipliers: Float[jax.Array, " columns"]  # What the kernel must multiply the inputs by.
    row_multipliers: Float[jax.Array, " rows"]  # What it must multiply the outputs by.
    shape: tuple[int, int]  # Before padding.
    format: Format  # Its `bits` is a placeholder.
    tokens: int  # How many inputs the Hessian has seen.
    seed: int
    drift: Float[AnyArray, "2 rows columns"] | None  # See `HessianStats`.
    importance: Importance | None  # In the original basis.
    starts: Float[AnyArray, "columns columns"] | None = None  # See `HessianStats`.
    pooled: Float[AnyArray, "columns columns"] | None = None  # Likewise.
    counted: Shaped[AnyArray, "#rows #columns"] = np.ones((1, 1), np.float32)  # 0 where 2:4 will probably prune.
    residuals: Mapping[str, jax.Array] = {}  # By their field in `Packed`.
    clipping: Callable[[float], jax.Array] | None = None  # From bits to factors on the scales, [groups, rows].
    balanced: bool = False  # Whether a rotation first evens out the columns, however far apart they are.


class Rounded(NamedTuple):
    """Codes, and the values that they stand for."""

    codes: jax.Array
    values: jax.Array


@runtime_checkable
class BandRounder(Protocol):
    """A pytree that rounds one band of rows at a time. Its targets are some columns of a matrix, transposed."""

    def extend(
        self,
        targets: Float[jax.Array, "columns rows"],
        columns: Int[jax.Array, " columns"],
        codes: Int[jax.Array, "columns rows"],
        start: Int[jax.Array, ""],
        size: int,
    ) -> Rounded:
        """Returns the codes with the least squared error for `size` rows from `start`, given earlier rows' `codes`."""


@runtime_checkable
class Alphabet(BandRounder, Protocol):
    """A codebook that has been fitted to one matrix: the values that its codes can stand for."""

    def nearest(self, targets: Float[jax.Array, "columns rows"], columns: Int[jax.Array, " columns"]) -> Rounded:
        """Returns the codes with the least squared error, for all rows at once."""

    def tile(
        self,
        targets: Float[jax.Array, "block tile_rows"],
        columns: Int[jax.Array, " columns"],
        rows: Int[jax.Array, " tile_rows"],
    ) -> BandRounder:
        """Restricts the alphabet to some columns and one segment of rows, and numbers both from 0.

        `targets` are those of the columns whose first band comes next. `rows` may run past the matrix's end.
        """

    def stored(self) -> dict[str, jax.Array]:
        """Returns the arrays that `pack` needs beside the codes."""


def as_stored(values: jax.Array) -> jax.Array:
    """Rounds to bfloat16. Codes must be chosen for scales and multipliers as they are stored."""
    return jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)


def setting(default: Any, choices: list[Any], description: str, **limits: Any) -> Any:
    """Declares an operator's field. Proposers pick from `choices`; a written recipe may use any valid value."""
    return pydantic.Field(default=default, examples=choices, description=description, **limits)


class Operator(Settings, abc.ABC):
    """One step of a quantization recipe. Subclasses narrow `op` to a literal, their name in a recipe."""

    op: str = ""
    order: ClassVar[int]  # Lower ones apply first. Codebooks start at 200, roundings at 300 and repairs at 400.
    searched: ClassVar[bool] = True  # False if a sample of rows cannot show its effect: the search leaves it as it is.

    @property
    def sort_key(self) -> tuple[int, str]:
        """Its place among a recipe's steps, and its name."""
        return self.order, self.op

    def shown(self) -> tuple[str, dict[str, object]]:
        """Returns its name and its settings, as they are shown."""
        return self.op, self.model_dump(exclude={"op"})

    def shape_format(self, format: Format) -> Format:
        """Returns the format, extended with whatever this operator needs to store."""
        return format

    def narrowed(self, aligned: Format) -> Self:
        """Returns a copy with the group or block size of `aligned`, in which none straddles two devices' shards."""
        return self.model_copy(update={"group": aligned.group}) if "group" in type(self).model_fields else self

    @property
    def calibrated(self) -> bool:
        """Whether it reads calibration statistics. If none of a matrix's operators does, its Hessian is empty."""
        return True

    def acts_on(self, arch: Architecture, matrix: str) -> bool:
        return True


class Transform(Operator):
    """Changes the weights, their basis or their statistics, before there are any codes."""

    @abc.abstractmethod
    def apply(self, problem: Problem) -> Problem: ...


class Codebook(Operator):
    """Chooses the values that codes stand for."""

    def real_bits(self, wanted: int | float) -> int | float:
        """Returns the bits that it gives when asked for so many: the next higher, if it lacks those."""
        return self.shape_format(Format(max(math.ceil(wanted), WIDTHS[0]))).whole_bits

    def bare_format(self, bits: int | float) -> Format:
        """Returns the format at `bits` that a list's operators then shape, this one among them."""
        return Format(bits)

    @abc.abstractmethod
    def fit(self, problem: Problem, bits: int) -> Alphabet: ...


class Rounding(Operator):
    """Chooses the codes."""

    feedback: ClassVar[bool]  # Whether errors cancel across columns; it selects the profile's sensitivity.

    @abc.abstractmethod
    def prepare(self, problem: Problem) -> tuple[Callable[[Alphabet], Rounded], str | None]:
        """Returns a function that rounds the matrix to any alphabet, and a note on anything it had to work around."""


class Repair(Operator):
    """Stores a part of the error that rounding has left."""

    @abc.abstractmethod
    def fit(self, problem: Problem, values: Float[jax.Array, "rows columns"]) -> Mapping[str, jax.Array]:
        """Returns residuals in the original basis, by their field in `Packed`. `values` is the rounded matrix."""
