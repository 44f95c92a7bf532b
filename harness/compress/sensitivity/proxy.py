"""Predicts a recipe's KL without compressing the model.

The recipe runs for real on the profile's sampled rows. What it costs there, per unit of sensitivity, is its
distortion curve; the profile carries that curve to every other layer.
"""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from harness.compress import sizes
from harness.compress.operators import Correct, Gptq, Keep, RowHadamard, Trellis
from harness.compress.operators.exl3 import Exl3, TileGptq
from harness.compress.recipe import Recipe, Steps, Variant
from harness.compress.sensitivity import importance
from harness.compress.sensitivity.distortion import DistortionProbe, Measure, ProbeBatch, ProbeSampling
from harness.compress.sensitivity.profile import Profile
from harness.models.architecture import Architecture
from harness.workspace import store
from harness_kernels import WIDTHS

_VERSION = 5
# The share of a table's loss that its salient rows' residuals are taken to leave. The samples cannot show it.
_LEFT_BY_RESIDUALS = 0.5

_CurveRequest = tuple[str, bool, Steps]  # A matrix, whether it is folded, and its operators.


class Proxy:
    """Predicts KL from the profile, and caches the distortion curves.

    Recipes that share a class's steps share those.
    """

    def __init__(
        self, workspace: store.Workspace, profile: Profile, seed: int, sampling: ProbeSampling | None = None
    ) -> None:
        self.profile = profile
        self.meter = DistortionProbe(profile, sampling or ProbeSampling(), seed)
        self._workspace = workspace
        self._logs: dict[tuple[_CurveRequest, bool], list[float]] = {}  # As measured; with True, at 1 bit.

    def sampled(self, sampling: ProbeSampling) -> "Proxy":
        """Returns a proxy that uses another part of the samples."""
        return Proxy(self._workspace, self.profile, self.meter.seed, sampling)

    def prepare(self, recipes: Iterable[Recipe], measure: Measure | None = None) -> None:
        """Measures all that a population's predictions will need, in one batch for each matrix."""
        requests = [
            (wanted, recipe.low_bits)
            for recipe in recipes
            for variant in recipe.variants
            for wanted in self._requests(recipe, variant)
        ]
        self._fetch([wanted for wanted, _ in requests], False, measure)
        self._fetch([wanted for wanted, low_bits in requests if low_bits], True, measure)

    def losses(self, recipe: Recipe, variant: Variant = "own") -> np.ndarray:
        """Returns the predicted KL, [layers, matrices, recipe.widths]."""
        by_matrix = []
        wanted = self._requests(recipe, variant)
        for i, ((name, _, steps), curve) in enumerate(zip(wanted, self._curves(wanted, recipe.widths), strict=True)):
            sensitivity = self.profile.sensitivity[:, i, int(steps.rounding.feedback)]
            row_gains = self.profile.row_gains[:, i, importance.treatment(steps)]
            if isinstance(steps.rounding, TileGptq):  # The sampled rows are whole blocks, with no padding.
                format = steps.format(WIDTHS[0])
                curve = curve * steps.rounding.left_by_padding(format, self.profile.arch.matrices[name].rows)
            by_matrix.append(np.outer(sensitivity * row_gains, curve))
        return np.stack(by_matrix, axis=1)

    def table_losses(self, recipe: Recipe) -> dict[int, float]:
        """Returns the predicted KL of the embedding and the head together, by bits."""
        arch = self.profile.arch
        steps = sizes.table_steps(arch, recipe.target)
        tables = [arch.head_table] if steps.has(Exl3) else arch.tables
        full_proxy = self
        if self.meter.sampling != ProbeSampling():  # Their bits are far from the blocks'.
            full_proxy = self.sampled(ProbeSampling())
        curves = full_proxy._curves([(table, False, sizes.steps_for(table, steps)) for table in tables], WIDTHS)
        is_refined = np.outer(
            np.isin(list(tables), arch.refinable_tables),
            [sizes.salient_rows(arch, bits, recipe) > 0 for bits in WIDTHS],
        )
        costs = np.array(curves) * np.where(is_refined, _LEFT_BY_RESIDUALS, 1)
        losses = np.array([self.profile.samples[table][0].sensitivity[1] for table in tables]) @ costs
        return dict(zip(WIDTHS, losses.tolist(), strict=True)) | {16: 0.0}

    def _requests(self, recipe: Recipe, variant: Variant) -> list[_CurveRequest]:
        arch = self.profile.arch
        return [(matrix, recipe.fold, recipe.fitted(arch, matrix, variant)) for matrix in arch.matrices]

    def _sampling(self, low: bool) -> ProbeSampling:
        return self.meter.sampling.low if low else self.meter.sampling

    def _key(self, wanted: _CurveRequest, low: bool) -> store.Key:
        return store.key("curve", _VERSION, self.profile.key, self._sampling(low), wanted)

    def _fetch(
        self, all_wanted: Iterable[_CurveRequest], low: bool, measure: Measure | None = None
    ) -> list[list[float]]:
        """Returns the logs of the costs at the sampling's widths, or with `low` at 1 bit.

        It measures and stores those that are neither in memory nor in the workspace. There are none for a matrix that
        keeps its codes, and at 1 bit only a trellis has any.
        """
        all_wanted = [
            (matrix, folded, _as_sampled(self.profile.arch, matrix, steps)) for matrix, folded, steps in all_wanted
        ]
        measurable = (wanted for wanted in all_wanted if (wanted[2].has(Trellis) if low else not wanted[2].has(Keep)))
        new = [wanted for wanted in dict.fromkeys(measurable) if (wanted, low) not in self._logs]
        missing = collections.defaultdict(list)
        for wanted in new:
            if self._workspace.recall(self._key(wanted, low)) is None:
                missing[wanted[:2]].append(wanted[2])
        batches = [ProbeBatch(matrix, folded, tuple(steps), low) for (matrix, folded), steps in missing.items()]
        for batch, curves in (measure or self.meter)(batches) if batches else ():
            keys = (self._key((batch.matrix, batch.folded, steps), low) for steps in batch.steps)
            self._workspace.remember(dict(zip(keys, curves, strict=True)))
        self._logs |= {(wanted, low): self._workspace.recall(self._key(wanted, low)) for wanted in new}
        return [self._logs.get((wanted, low), []) for wanted in all_wanted]

    def _curves(self, all_wanted: Sequence[_CurveRequest], widths: Sequence[float]) -> list[np.ndarray]:
        """Returns distortion curves at some widths.

        Their logs are interpolated, and beyond the widths that were tried each bit divides the cost by four. That is
        not relied on under 2 bits, where the error that is fed back nears the weights' own size: 1 bit is measured.
        """
        curves = []
        for (_, _, steps), logs in zip(all_wanted, self._fetch(all_wanted, False), strict=True):
            tried = steps.widths(self.meter.sampling.suiting(steps).widths)
            bits = np.array(steps.widths(widths))
            beyond = bits - np.clip(bits, tried[0], tried[-1])
            curves.append(np.exp(np.interp(bits, tried, logs)) * 4.0**-beyond if logs else np.zeros(len(bits)))
        if widths[0] < WIDTHS[0]:
            for curve, logs in zip(curves, self._fetch(all_wanted, True), strict=True):
                if logs:
                    two = widths.index(WIDTHS[0])
                    curve[:two] = np.geomspace(np.exp(logs[0]), curve[two], two, endpoint=False)
        return curves


def _as_sampled(arch: Architecture, matrix: str, steps: Steps) -> Steps:
    """Drops what makes no difference to a sample, which has no drift and no importance for its rows."""
    operators = [step for step in steps.without(Correct) if step.acts_on(arch, matrix)]
    ignored_settings: dict[type, dict[str, object]] = {
        Gptq: {"outputs": False, "broad": False},
        TileGptq: {"outputs": False, "broad": False},
        RowHadamard: {"weighted": True},
        Trellis: {"lookahead": Trellis().lookahead},
    }
    return Steps.of(step.model_copy(update=ignored_settings.get(type(step))) for step in operators)
