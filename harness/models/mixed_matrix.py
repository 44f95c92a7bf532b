"""One matrix of a layer in packed form. Each expert has its own format, or none if it was pruned."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.models.architecture import Architecture

ExpertFormats = tuple[kernels.Format | None, ...]  # A dense matrix is a single expert.


def distinct(formats: Sequence[kernels.Format | None]) -> list[kernels.Format]:
    """Returns the formats in use, once each and sorted."""
    return sorted({format for format in formats if format})


def stack_names(name: str, formats: ExpertFormats) -> dict[kernels.Format, str]:
    """Returns the name under which each format's stack of a matrix is stored."""
    return {f: f"{name}.{i}" if len(set(formats)) > 1 else name for i, f in enumerate(distinct(formats))}


def members(formats: Sequence[kernels.Format | None], format: kernels.Format) -> np.ndarray:
    """Returns the experts that have a format, in the order in which its stack holds them."""
    return np.flatnonzero([expert_format == format for expert_format in formats])


def join(parts: Sequence[kernels.Packed]) -> kernels.Packed:
    """Joins matrices of one shape and format into one stack, in host memory."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


@dataclasses.dataclass(frozen=True)
class MixedMatrix:
    """A matrix's packed experts, with a stack for each format. At least one expert is not pruned."""

    formats: ExpertFormats
    stacks: Mapping[kernels.Format, kernels.Packed]  # In the order of `distinct`.

    @classmethod
    def of(cls, experts: Sequence[kernels.Packed | None]) -> "MixedMatrix":
        """Stacks packed experts by format. None stands for a pruned expert."""
        formats = tuple(expert.format if expert else None for expert in experts)
        return cls(
            formats,
            {f: join([expert for expert in experts if expert and expert.format == f]) for f in distinct(formats)},
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        stack = next(iter(self.stacks.values()))
        return len(self.formats), stack.rows, stack.columns

    def expert(self, number: int) -> kernels.Packed | None:
        """Returns one expert as a stack of one, or None if it was pruned."""
        if (format := self.formats[number]) is None:
            return None
        place = self.formats[:number].count(format)
        return jax.tree.map(lambda array: array[place : place + 1], self.stacks[format])

    def dequantize(self, expert: int) -> jax.Array:
        """Returns an expert's matrix [rows, columns] in float32. A pruned expert's is all zeros."""
        packed = self.expert(expert)
        return kernels.dequantize(packed) if packed else jnp.zeros(self.shape[1:])

    def map(self, change: Callable[[kernels.Packed, np.ndarray], kernels.Packed]) -> "MixedMatrix":
        """Applies `change` to each stack and the numbers of its experts."""
        return MixedMatrix(
            self.formats, {f: change(stack, members(self.formats, f)) for f, stack in self.stacks.items()}
        )


@dataclasses.dataclass(frozen=True)
class Formats:
    """The format of every packed matrix of a model."""

    blocks: tuple[Mapping[str, ExpertFormats], ...]  # For each layer, the matrices that it has.
    tables: kernels.Format | None  # None keeps the embedding and the head in 16-bit floats. See `table_formats`.
    salient_rows: int = 0  # How many rows of each of those have a residual, in the same format.

    @classmethod
    def uniform(cls, arch: Architecture, format: kernels.Format, tables: kernels.Format | None) -> "Formats":
        """Gives all of the blocks' matrices one format."""
        layers = (layer.matrices for layer in arch.declarations)
        return cls(
            tuple({name: (format,) * matrix.count for name, matrix in layer.items()} for layer in layers), tables
        )
