"""The matmuls that a packed model computes, and the autotuned kernel variants that are bound to them."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from pydantic import PositiveInt

import harness_kernels as kernels
from harness.models.architecture import Architecture
from harness.models.expert_dispatch import expert_tiles
from harness.models.mixed_matrix import Formats
from harness.models.partition import partition
from harness.runtime.decoder import Decoder
from harness.runtime.layer_stack import has_instructions
from harness.runtime.prefill import longest_chunk
from harness_kernels import Format, Packed, layers, variants

_MOST_IN_DECODING = 8
_MOST_IN_PREFILL = 4
_ANY_CAPACITY = 2**30


@dataclasses.dataclass(frozen=True, order=True)
class MatmulProblem:
    """The shape of a matmul: `batch` different matrices, each with `m` rows of input."""

    format: Format
    rows: int
    columns: int
    batch: PositiveInt = 1
    m: PositiveInt = 1

    @property
    def weights(self) -> int:
        return self.batch * self.rows * self.columns

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.rows, self.columns, self.batch)

    def __str__(self) -> str:
        shape = f"{self.rows} x {self.columns}"
        matrices = f"{self.batch} of {shape}" if self.batch > 1 else shape
        return f"{label(self.format)}, {matrices}, {self.m} {'rows' if self.m > 1 else 'row'}"


def label(format: Format) -> str:
    """Describes a format in a few words."""
    extras = {"2:4": format.sparse, "outliers": format.outliers, "low rank": format.rank}
    extras |= {f"groups of {format.group}": format.group, "rotated": format.hadamard > 1}
    return ", ".join([f"{format.bits}-bit {format.code}", *(name for name, has in extras.items() if has)])


def _is_packed(part: object) -> bool:
    return isinstance(part, Packed)


def problems(arch: Architecture, formats: Formats, devices: int, batch: int) -> list[MatmulProblem]:
    """Returns the matmuls that take a device longest, in decoding `batch` sequences and then in prefill."""
    parts = partition(arch, devices)
    counts = collections.Counter(
        (n, f) for block in formats.blocks for n, experts in block.items() for f in experts if f
    )
    fused = devices == 1 and has_instructions(arch) and layers.can_run(format for _, format in counts)
    costliest = list[MatmulProblem]()
    for tokens, most in (
        (batch, _MOST_IN_DECODING),
        (batch * longest_chunk(arch, _ANY_CAPACITY, fused, batch), _MOST_IN_PREFILL),
    ):
        costs = collections.Counter[MatmulProblem]()
        for (name, format), count in counts.items():
            entries = 1
            m = tokens
            if arch.matrices[name].experts:
                entries, m = expert_tiles(tokens * arch.active_experts, arch.experts)
                if fused:
                    entries = arch.active_experts
                    m = -(-tokens * arch.active_experts // arch.experts)
            layout = parts.cuts[name].layout(format) if devices > 1 else (format, *arch.shapes[name][1:])
            problem = MatmulProblem(*layout, entries, m)
            costs[problem] += int(count * arch.active_share(name) * problem.nbytes / entries)
        if formats.tables and tokens == batch:
            problem = MatmulProblem(
                formats.tables, parts.tokens if devices > 1 else arch.vocabulary, arch.hidden, 1, batch
            )
            costs[problem] += problem.nbytes
        costliest += [problem for problem, _ in costs.most_common(most) if problem.format.has_kernels]
    return costliest


def bind_variants(decoder: Decoder, chosen: Iterable[tuple[MatmulProblem, Mapping[str, int]]]) -> Decoder:
    """Returns the decoder with the chosen kernel variant bound to each of some matmuls."""
    by_matrix: dict[tuple[Format, int, int], dict[tuple[int, int], variants.Knobs]] = collections.defaultdict(dict)
    for problem, knobs in chosen:
        by_matrix[problem.format, problem.rows, problem.columns][problem.batch, problem.m] = knobs

    def bind(part: Any) -> Any:
        if not _is_packed(part):
            return part
        return variants.bind(part, kernels.default_backend(), by_matrix[part.format, part.rows, part.columns])

    return jax.tree.map(bind, decoder, is_leaf=_is_packed)
