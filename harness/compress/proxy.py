"""Predicts a recipe's KL without compressing the model.

The recipe runs for real, at every width, on the profile's sampled rows. What it costs there, per unit
of sensitivity, is its distortion curve; the profile carries that curve to every other layer.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from harness.compress import allocate, quantize, sizes
from harness.compress.profile import Profile, Sample
from harness.compress.recipe import Recipe, Steps
from harness.models.architecture import MATRICES
from harness.workspace import store
from harness_kernels import WIDTHS

_VERSION = 1
_IDEAL_CURVE = 4.0 ** -np.array(WIDTHS)  # For a matrix whose samples are all dead.


@dataclasses.dataclass(frozen=True)
class Design:
    """A recipe with a width for each matrix: all that the sweep needs, and what it is predicted to give."""

    recipe: Recipe
    bits: np.ndarray  # [layers, matrices]
    losses: np.ndarray  # [layers, matrices]: predicted KL.
    stored_bytes: int  # Of the blocks' matrices.
    bytes_per_token: int  # What decoding reads of them.
    gap: float  # The allocation's predicted KL is at most this share above the best possible.

    @property
    def predicted_kl(self) -> float:
        return float(self.losses.sum())


class Proxy:
    """Recipes that share a class's steps share the work for it."""

    def __init__(self, workspace: store.Workspace, profile: Profile, seed: int) -> None:
        self.profile = profile
        self._workspace = workspace
        self._seed = seed

    def losses(self, recipe: Recipe) -> np.ndarray:
        """Predicted KL, [layers, matrices, widths]."""
        by_matrix = []
        for i, matrix in enumerate(MATRICES):
            steps = recipe.steps(matrix)
            by_matrix.append(
                np.outer(self.profile.sensitivity[:, i, int(steps.rounding.feedback)], self._curve(matrix, steps))
            )
        return np.stack(by_matrix, axis=1)

    def design(self, recipe: Recipe, budget: int) -> Design:
        """The recipe's best widths within `budget` bytes, which must be at least its size at 2 bits."""
        arch, losses = self.profile.arch, self.losses(recipe)
        costs = np.broadcast_to(sizes.layer(arch, recipe), losses.shape)
        solver = allocate.uniform if recipe.allocation == "uniform" else allocate.knapsack
        choice, gap = solver(losses.reshape(-1, len(WIDTHS)), costs.reshape(-1, len(WIDTHS)), budget)
        choice = choice.reshape(arch.layers, len(MATRICES), 1)
        losses, costs = (np.take_along_axis(table, choice, axis=2)[..., 0] for table in (losses, costs))
        moved = costs @ [arch.active_share(matrix) for matrix in MATRICES]
        return Design(recipe, np.array(WIDTHS)[choice[..., 0]], losses, int(costs.sum()), int(moved.sum()), gap)

    def _curve(self, matrix: str, steps: Steps) -> list[float]:
        def measure() -> list[float]:
            samples, kind = self.profile.samples[matrix], int(steps.rounding.feedback)
            ratios = [sample_losses(steps, s, self._seed) / s.sensitivity[kind] for s in samples if s.is_live]
            return np.exp(np.log(np.maximum(ratios or [_IDEAL_CURVE], 1e-30)).mean(0)).tolist()

        return self._workspace.fact(store.key("curve", _VERSION, self.profile.key, matrix, steps), measure)


def sample_losses(steps: Steps, sample: Sample, seed: int) -> np.ndarray:
    """The KL that the sampled matrix would cost at each width. All widths are rounded in one batch."""
    rows, columns = sample.rows.shape
    batch = np.tile(sample.rows, (len(WIDTHS), 1))
    solution = quantize.solve(steps, batch, sample.column_rms, sample.moment, np.repeat(WIDTHS, rows), seed)
    costs = _row_costs(quantize.restore(steps, solution, columns), batch, sample.curvature)
    return np.asarray(costs, np.float64).reshape(len(WIDTHS), rows).mean(1)


@jax.jit
def _row_costs(restored: jax.Array, original: jax.Array, curvature: jax.Array) -> jax.Array:
    errors = (restored - original) * jax.lax.rsqrt(jnp.mean(original**2, axis=1, keepdims=True) + 1e-30)
    return (jnp.matmul(errors, curvature, precision="highest") * errors).sum(1)
