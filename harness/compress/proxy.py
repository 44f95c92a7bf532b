"""Predicts a recipe's KL without compressing the model.

The recipe runs for real on the profile's sampled rows. What it costs there, per unit of sensitivity, is its
distortion curve; the profile carries that curve to every other layer.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from harness.compress import importance, quantize, sizes
from harness.compress.original import Fold
from harness.compress.profile import Profile, Sample
from harness.compress.recipe import Recipe, Steps, Variant
from harness.models.architecture import MATRICES
from harness.workspace import store
from harness_kernels import WIDTHS

_VERSION = 2
_TRIED = (2, 3, 4, 6, 8)  # The other widths are interpolated.
_IDEAL_CURVE = 4.0 ** -np.array(_TRIED)  # For a matrix whose samples are all dead.


class Proxy:
    """Recipes that share a class's steps share the work for it."""

    def __init__(self, workspace: store.Workspace, profile: Profile, seed: int) -> None:
        self.profile = profile
        self._workspace = workspace
        self._seed = seed

    def losses(self, recipe: Recipe, variant: Variant = "own") -> np.ndarray:
        """Predicted KL, [layers, matrices, widths]."""
        by_matrix, draft = [], recipe.draft()
        for i, matrix in enumerate(MATRICES):
            steps = draft.steps(matrix).variant(variant)
            sensitivity = self.profile.sensitivity[:, i, int(steps.rounding.feedback)]
            row_gains = self.profile.row_gains[:, i, importance.treatment(steps)]
            by_matrix.append(np.outer(sensitivity * row_gains, self._curve(matrix, steps, recipe.fold)))
        return np.stack(by_matrix, axis=1)

    def table_losses(self) -> dict[int, float]:
        """Predicted KL of the embedding and the head together, by width."""
        losses = sum(
            self.profile.samples[table][0].sensitivity[1] * self._curve(table, sizes.TABLE_STEPS, False)
            for table in self.profile.arch.tables
        )
        return dict(zip(WIDTHS, np.asarray(losses).tolist(), strict=True)) | {16: 0.0}

    def _curve(self, matrix: str, steps: Steps, folded: bool) -> np.ndarray:
        def measure() -> list[float]:
            samples, kind = [s for s in self.profile.samples[matrix] if s.is_live], int(steps.rounding.feedback)
            if folded:
                samples = [_folded(sample, matrix, Fold(self.profile.arch, self._seed)) for sample in samples]
            ratios = [_sample_losses(steps, s, self._seed) / s.sensitivity[kind] for s in samples]
            return np.log(np.mean(ratios or [_IDEAL_CURVE], axis=0) + 1e-30).tolist()

        key = store.key("curve", _VERSION, self.profile.key, matrix, steps, folded)
        return np.exp(np.interp(WIDTHS, _TRIED, self._workspace.fact(key, measure)))


def _folded(sample: Sample, matrix: str, fold: Fold) -> Sample:
    undo = np.divide(1, sample.norm, out=np.zeros_like(sample.norm), where=np.abs(sample.norm) > 1e-12)

    def both_sides(moment: quantize.Array) -> np.ndarray:
        return fold.columns(matrix, fold.columns(matrix, moment, undo).T, undo)

    rows = fold.columns(matrix, sample.rows, sample.norm)
    return dataclasses.replace(
        sample,
        rows=rows,
        column_rms=np.asarray(quantize.column_rms(rows)),
        moment=sample.moment._replace(hessian=both_sides(sample.moment.hessian)),
        curvature=both_sides(sample.curvature),
    )


def _sample_losses(steps: Steps, sample: Sample, seed: int) -> np.ndarray:
    """The KL that the sampled matrix would cost at each tried width, if all its rows were alike."""
    solutions = quantize.solve(steps, sample.rows, sample.column_rms, sample.moment, _TRIED, seed)
    return np.array([_cost(quantize.error(solution), sample.curvature) for solution in solutions], np.float64)


@jax.jit
def _cost(errors: jax.Array, curvature: jax.Array) -> jax.Array:
    return (jnp.matmul(errors, curvature, precision="highest") * errors).sum(1).mean()
