"""Operators that choose the codes: round-to-nearest (RTN), and GPTQ in its LDLQ form."""

import functools
from collections.abc import Callable
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from harness.compress.operators import feedback, sparsity, wavefront
from harness.compress.operators.base import Alphabet, Problem, Rounded, Rounding, setting

MORE_DAMPING = (0.01, 0.1, 1.0)


class Nearest(Rounding):
    """Rounds each weight to its nearest level."""

    op: Literal["nearest"] = "nearest"
    order: ClassVar[int] = 300
    feedback: ClassVar[bool] = False

    @property
    def calibrated(self) -> bool:
        return False

    def prepare(self, problem: Problem) -> tuple[Callable[[Alphabet], Rounded], str | None]:
        return functools.partial(_nearest, problem.weight), None


@jax.jit
def _nearest(weight: Float[Array, "rows columns"], alphabet: Alphabet) -> Rounded:
    return jax.tree.map(jnp.transpose, alphabet.nearest(weight.T, jnp.arange(weight.shape[1])))


class Gptq(Rounding):
    """Lets later columns cancel the output error of earlier ones (GPTQ, arXiv 2210.17323).

    This is its block LDL form (QuIP#, arXiv 2402.04396), which needs one factorisation and no inverse. With `outputs`,
    later rows also cancel what earlier ones do to the whole model's output (YAQA, arXiv 2505.22988).
    """

    op: Literal["gptq"] = "gptq"
    order: ClassVar[int] = 310
    feedback: ClassVar[bool] = True
    damping: float = setting(0.01, [0.001, 0.01, 0.03, 0.1], "share of the mean diagonal added", gt=0, le=10)
    ordered: bool = setting(True, [True, False], "columns with the largest inputs go first")
    block: Literal[1, 2, 4, 8, 16, 32] = setting(1, [1, 4, 16], "columns rounded at once; more are quicker")
    outputs: bool = setting(False, [False, True], "attention's rows cancel one another's effect on the model too")
    broad: bool = setting(False, [False, True], "the same in many more directions, and in up and down as well")

    def prepare(self, problem: Problem) -> tuple[Callable[[Alphabet], Rounded], str | None]:
        run = sparsity.RUN if problem.format.sparse else 1
        block = max(self.block, run)
        order = np.arange(len(problem.hessian))
        if self.ordered:  # Act-order: by the Hessian's diagonal, with 2:4's runs of columns kept together.
            energy = np.asarray(jnp.diag(problem.hessian)).reshape(-1, run).sum(1)
            order = order.reshape(-1, run)[np.argsort(-energy, kind="stable")].reshape(-1)
        for damping in (self.damping, *(more for more in MORE_DAMPING if more > self.damping)):
            coupling, factored = feedback.coupling(problem.hessian, order, damping, block)
            if factored:
                note = None if damping == self.damping else "a singular Hessian needed more damping"
                row_bands = self._row_coupling(problem)
                by_tiles = row_bands is not None and wavefront.suits_device()
                round_matrix = wavefront.round_tiles if by_tiles else feedback.round_columns
                return functools.partial(round_matrix, problem.weight, order, coupling, row_bands, block), note
        return Nearest().prepare(problem)[0], "a Hessian could not be factored, so rounding was to the nearest"

    def _row_coupling(self, problem: Problem) -> Float[Array, "bands band rows"] | None:
        """Returns the coupling for feedback along the rows, or None if that is off or there is no Fisher."""
        if not ((self.outputs or self.broad) and problem.importance and problem.importance.factors.size):
            return None
        block = problem.format.row_hadamard_block(problem.shape[0])
        return feedback.row_coupling(problem.importance, problem.row_multipliers, block, self.broad)
