"""A recipe: for each class of tensor, an ordered list of operators. It says how to compress, not to how many bits."""

import functools
import importlib.resources
import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal, Self

import pydantic

from harness.compress.operators import OPERATORS, AnyOperator, Grid, Hadamard, Nearest
from harness.compress.operators.base import Codebook, Operator, Rounding, Transform
from harness.errors import InputError, choices
from harness_kernels import Format

# The matrices of a class share their input. In a mixture of experts, the last two are the experts'.
CLASSES: Mapping[str, tuple[str, ...]] = {
    "qkv": ("q", "k", "v"),
    "o": ("o",),
    "gate_up": ("gate", "up"),
    "down": ("down",),
}
CLASS_OF = {matrix: name for name, matrices in CLASSES.items() for matrix in matrices}

_SHIPPED = importlib.resources.files(__package__) / "recipes"


class Steps(pydantic.RootModel[tuple[Annotated[AnyOperator, pydantic.Field(discriminator="op")], ...]]):
    """Any transforms, then one codebook, then one rounding."""

    model_config = pydantic.ConfigDict(frozen=True)

    @pydantic.model_validator(mode="after")
    def _well_ordered(self) -> Self:
        names = [step.op for step in self.root]
        if names != [name for name in OPERATORS if name in names]:
            raise ValueError(f"operators apply at most once each, in the order {', '.join(OPERATORS)}")
        for kind in (Codebook, Rounding):
            if sum(isinstance(step, kind) for step in self.root) != 1:
                raise ValueError(f"there must be exactly one {kind.__name__.lower()} operator")
        return self

    @classmethod
    def of(cls, operators: Iterable[Operator]) -> Self:
        """Puts the operators in their order."""
        order = list(OPERATORS.values())
        return cls.model_validate(sorted(operators, key=lambda operator: order.index(type(operator))))

    @property
    def transforms(self) -> list[Transform]:
        return [step for step in self.root if isinstance(step, Transform)]

    @property
    def codebook(self) -> Codebook:
        return next(step for step in self.root if isinstance(step, Codebook))

    @property
    def rounding(self) -> Rounding:
        return next(step for step in self.root if isinstance(step, Rounding))

    @property
    def calibrated(self) -> bool:
        return any(step.calibrated for step in self.root)

    def format(self, bits: int) -> Format:
        return functools.reduce(lambda format, step: step.shape_format(format), self.root, Format(bits))

    def __str__(self) -> str:
        def call(step: AnyOperator) -> str:
            settings = ", ".join(f"{k}={json.dumps(v)}" for k, v in step.model_dump(exclude={"op"}).items())
            return f"{step.op}({settings})" if settings else step.op

        return " > ".join(map(call, self.root))


class Recipe(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    allocation: Literal["uniform", "profile"]  # One width for all matrices, or each its own from the profile.
    qkv: Steps
    o: Steps
    gate_up: Steps
    down: Steps

    def steps(self, tensors: str) -> Steps:
        """The operators for a class of tensor, or for one matrix by its name."""
        return getattr(self, CLASS_OF.get(tensors, tensors))


def data_free_steps(bits: int) -> Steps:
    """For the embedding and the head, and for quick copies of whole models."""
    return Steps.of([Hadamard(block=128), Grid(group=128, clip="none" if bits >= 7 else "weights"), Nearest()])


def shipped(name: str) -> Recipe:
    files = {file.name.removesuffix(".json"): file for file in _SHIPPED.iterdir()}
    if name not in files:
        raise InputError(f"There is no recipe named {name!r}. {choices(name, sorted(files))}")
    described = json.loads(files[name].read_text())
    everywhere = described.pop("all", None)  # A file may give the steps that most classes share just once.
    return Recipe.model_validate(dict.fromkeys(CLASSES, everywhere) | described)
