"""Operators that choose the codes: round-to-nearest (RTN), and GPTQ in its LDLQ form."""

import functools
from collections.abc import Callable
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from harness.compress.operators import common, feedback, ggml_rounding, sparsity, wavefront
from harness.compress.operators.base import Alphabet, Problem, Rounded, Rounding, setting

_MORE_DAMPING = (0.01, 0.1, 1.0)


class Nearest(Rounding):
    """Rounds each weight to its nearest level."""

    op: Literal["nearest"] = "nearest"
    order: ClassVar[int] = 300
    feedback: ClassVar[bool] = False

    @property
    def calibrated(self) -> bool:
        return False

    def prepare(self, problem: Problem) -> tuple[Callable[[Alphabet], Rounded], str | None]:
        if problem.format.block_type:  # Its scales and points are chosen by the inputs' sizes, if those are known.
            lower = jnp.diag(jnp.sqrt(common.error_weights(problem, bool(problem.hessian.size))[0]))
            lower = jnp.where(jnp.isfinite(lower).all(), lower, jnp.eye(len(lower)))
            order = np.arange(len(lower))
            return functools.partial(ggml_rounding.round_matrix, problem.weight, order, lower, None), None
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
        prepare = self._prepare_groups if problem.format.block_type else self._prepare_columns
        for damping in (self.damping, *(more for more in _MORE_DAMPING if more > self.damping)):
            if round_to := prepare(problem, damping):
                return round_to, None if damping == self.damping else "a singular Hessian needed more damping"
        return Nearest().prepare(problem)[0], "a Hessian could not be factored, so rounding was to the nearest"

    def _column_order(self, problem: Problem, run: int) -> np.ndarray:
        """Returns the order of rounding. Act-order goes by the Hessian's diagonal, and keeps each `run` together."""
        order = np.arange(len(problem.hessian))
        if not self.ordered:
            return order
        energy = np.asarray(jnp.diag(problem.hessian)).reshape(-1, run).sum(1)
        return order.reshape(-1, run)[np.argsort(-energy, kind="stable")].reshape(-1)

    def _prepare_columns(self, problem: Problem, damping: float) -> Callable[[Alphabet], Rounded] | None:
        """Returns the function that rounds to fixed scales, or None if the Hessian needs more damping."""
        run = sparsity.RUN if problem.format.sparse else 1
        block = max(self.block, run)
        order = self._column_order(problem, run)
        coupling, factored = feedback.coupling(problem.hessian, order, damping, block)
        if not factored:
            return None
        row_bands = self._row_coupling(problem)
        by_tiles = row_bands is not None and wavefront.suits_device()
        round_matrix = wavefront.round_tiles if by_tiles else feedback.round_columns
        return functools.partial(round_matrix, problem.weight, order, coupling, row_bands, block)

    def _prepare_groups(self, problem: Problem, damping: float) -> Callable[[Alphabet], Rounded] | None:
        """Does the same for ggml's block types, whose codes set how many columns are rounded at once."""
        energy = np.asarray(jnp.diag(problem.hessian))
        order = ggml_rounding.column_order(energy) if self.ordered else np.arange(len(energy))
        lower, factored = ggml_rounding.factor(problem.hessian, order, damping)
        if not factored:
            return None
        bands = ggml_rounding.row_bands(problem.importance) if self._feeds_rows(problem) else None
        return functools.partial(ggml_rounding.round_matrix, problem.weight, order, lower, bands)

    def _feeds_rows(self, problem: Problem) -> bool:
        return bool((self.outputs or self.broad) and problem.importance and problem.importance.factors.size)

    def _row_coupling(self, problem: Problem) -> Float[Array, "bands band rows"] | None:
        """Returns the coupling for feedback along the rows, or None if that is off or there is no Fisher."""
        if not self._feeds_rows(problem):
            return None
        block = problem.format.row_hadamard_block(problem.shape[0])
        return feedback.row_coupling(problem.importance, problem.row_multipliers, block, self.broad)
