"""ggml's block types, with their lattices, sub-scales and minimums. For llama.cpp they take a grid's place."""

from typing import ClassVar, Literal, cast

from harness.compress.operators import ggml_rounding
from harness.compress.operators.base import Alphabet, Problem
from harness.compress.operators.native import Native
from harness.plan import runtimes
from harness_kernels import ggml


class GgmlTypes(Native):
    """Its bits are a type's exact bits per weight, so that types of one width are told apart.

    `widen` leaves a block's multiples room to grow under feedback. With a `clip` of "none" they are not searched.
    """

    op: Literal["ggml"] = "ggml"  # type: ignore[assignment]
    order: ClassVar[int] = 241

    @property
    def rates(self) -> tuple[float, ...]:
        """The bits per weight of its types, ascending."""
        return tuple(ggml.TYPES[name].rate for name in self.schemes)

    def block_type(self, bits: float) -> ggml.BlockType:
        """Returns the smallest type that has at least this many bits per weight."""
        return next(ggml.TYPES[name] for name in self.schemes if ggml.TYPES[name].rate >= bits)

    def scheme(self, bits: float) -> runtimes.Scheme:
        return runtimes.BLOCK_SCHEMES[self.block_type(bits).name]

    def real_bits(self, wanted: int | float) -> int | float:
        return self.block_type(wanted).rate

    def fit(self, problem: Problem, bits: float) -> Alphabet:
        kind = self.block_type(bits)
        scales = ggml_rounding.fit_scales(problem.weight, self.widen, kind)
        # The roundings know this alphabet by the problem's format, and round it group by group.
        return cast(Alphabet, ggml_rounding.BlockScales(kind, scales, self.clip != "none"))
