"""The first stage: whole matrices, with the statistics that the profile has stored. No text goes through the model.

A recipe sees a matrix's Hessian on calibration text. Its error is scored by the curvature on the search text, and by
the Fisher information of the outputs. The profile's sensitivities then carry that loss to the other layers.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.cascade import bound
from harness.cascade.scores import LEAST_KL, Measurement, Setting
from harness.compress import sizes
from harness.compress.custom import running
from harness.compress.operators.base import Importance
from harness.compress.quantize import QuantizeTask
from harness.compress.recipe import FURTHER_RATES, Recipe
from harness.compress.sensitivity import importance, profile
from harness.compress.sensitivity.profile import Sample
from harness.models.weights import Matrix
from harness.plan.runtimes import OWN
from harness.runtime.streamed_block import StreamedBlock
from harness.workspace import store

_VERSION = 2
_WEIGHTS = 8_000_000  # Each matrix is taken from as many layers as stay within this, and from one at least.


@dataclasses.dataclass(frozen=True)
class _Pick:
    """One matrix of a sampled layer, or the sampled expert's."""

    setting: Setting
    read_layer: Callable[[int], StreamedBlock]
    matrix: Matrix
    layer: int
    sample: Sample
    scale: float  # From its loss to its part of the whole model's.

    @functools.cached_property
    def expert(self) -> int:
        workspace = self.setting.job.workspace
        return profile.sampled_expert(workspace, self.setting.profile, self.layer) if self.matrix.experts else 0

    @functools.cached_property
    def weight(self) -> np.ndarray:
        return np.asarray(self.read_layer(self.layer).matrices[self.matrix.name](self.expert), np.float32)

    @functools.cached_property
    def _row_rms(self) -> np.ndarray:
        return np.sqrt(np.square(self.weight, dtype=np.float64).mean(1))

    def importance(self, broad: bool) -> Importance:
        of = profile.importances(self.setting.job.workspace, self.setting.profile, self.layer, self.matrix.name)
        return of(self.matrix.name, self.expert, broad)

    @functools.cached_property
    def _fisher(self) -> Importance:
        """The outputs' Fisher, at the scale at which errors that are in proportion to their rows cost the curvature."""
        diagonal, factors = (np.asarray(part, np.float64) for part in self.importance(broad=True))
        total = (diagonal + np.square(factors).sum(1)) @ self._row_rms**2 + 1e-300
        return Importance(diagonal / total, factors / np.sqrt(total))

    def loss(self, error: np.ndarray) -> float:
        """Returns the KL that an error in this matrix is predicted to cost."""
        diagonal, factors = self._fisher
        size = float(np.abs(error).max()) or 1.0  # Or a wild error would overflow.
        curved = (error / size) @ self.sample.curvature
        by_row = np.einsum("rc,rc->r", curved, error, dtype=np.float64)
        return size * float(diagonal @ by_row + np.vdot(factors.T @ curved, factors.T @ error))

    def bound(self) -> bound.Curve:
        """Returns the bound for Gaussian weights that have this matrix's row and column scales."""
        job = self.setting.job

        def spectra() -> list[list[float]]:
            diagonal, factors = self._fisher
            factors = factors * self._row_rms[:, None]
            rows = np.diag(diagonal * self._row_rms**2) + factors @ factors.T
            columns = self.sample.curvature * np.outer(*[self.sample.column_rms.astype(np.float64)] * 2)
            # A direction that the text happened to miss is not free of cost.
            columns += np.diag(np.diag(columns) * profile.SHRINKAGE * len(columns) / job.search.size)
            return [bound.spectrum(rows).tolist(), bound.spectrum(columns).tolist()]

        key = store.key("spectra", _VERSION, self.setting.profile.key, self.layer, self.matrix.name)
        rows, columns = map(np.array, job.workspace.fact(key, spectra))
        return bound.Curve.of(rows, columns, self.weight.size)


def _picks(setting: Setting) -> list[_Pick]:
    """Picks each of the model's matrices in some sampled layers. Neighbouring matrices come from different layers."""
    arch = setting.job.arch
    rounds = max(_WEIGHTS // sum(matrix.rows * matrix.columns for matrix in arch.matrices.values()), 1)
    read_layer = functools.cache(setting.job.checkpoint.layer)
    picks = []
    for column, (name, matrix) in enumerate(arch.matrices.items()):
        layers = [layer for layer in profile.sampled_layers(arch) if name in arch.declarations[layer].matrices]
        sampled = list(zip(layers, setting.profile.samples[name], strict=True))
        live = [(layer, sample) for layer, sample in sampled if sample.is_live] or sampled
        count = min(rounds, len(live))
        chosen = [live[(column + turn * len(live) // count) % len(live)] for turn in range(count)]
        in_all_layers = float(setting.profile.sensitivity[:, column, 1].sum())
        scale = in_all_layers / (sum(float(sample.sensitivity[1]) for _, sample in chosen) + 1e-300)
        picks += [_Pick(setting, read_layer, matrix, layer, sample, scale) for layer, sample in chosen]
    return picks


def even_bits(setting: Setting, recipe: Recipe) -> float:
    """Returns the most bits that all matrices can have within the budget, or else the fewest that there are.

    From 2 on a trellis's are whole, so that recipes with and without half bits are compared at one rate.
    """
    halves = FURTHER_RATES["half_bits"] if recipe.target == OWN else ()
    totals = zip(recipe.widths, sizes.totals(setting.job.arch, recipe), strict=True)
    fitting = (bits for bits, total in totals if total <= setting.limits.block_bytes)
    return max((bits for bits in fitting if bits not in halves), default=recipe.widths[0])


def measure(setting: Setting, recipe: Recipe) -> Measurement:
    """Quantizes the picked matrices at `even_bits`, and predicts the KL of all blocks from their errors."""
    bits = even_bits(setting, recipe)
    arch = setting.job.arch
    steps = {name: importance.as_packed(recipe.fitted(arch, name)) for name in arch.matrices}
    key = store.key("matrix scores", _VERSION, setting.profile.key, steps, bits)
    return setting.job.workspace.fact(key, lambda: _measure(setting, recipe, bits))


def _measure(setting: Setting, recipe: Recipe, bits: float) -> Measurement:
    job = setting.job
    picks = _picks(setting)
    tasks = []
    for pick in picks:
        steps = importance.as_packed(recipe.fitted(job.arch, pick.matrix.name))
        moment = pick.sample.moment if steps.calibrated else None
        fisher = pick.importance(importance.is_broad(steps))
        tasks.append([QuantizeTask(steps, pick.weight, moment, steps.widths([bits])[0], job.seed, fisher)])
    started = time.perf_counter()
    stored = [result for ((result, _),) in job.workers(running.fill, tasks)]
    seconds = time.perf_counter() - started

    decoder = running.new_decoder(recipe)
    rows: list[dict[str, Any]] = []
    counts = []  # How many matrices of the model each one stands for.
    sizes_in_bytes = []
    for pick, result in zip(picks, stored, strict=True):
        matrix = running.joined(pick.matrix, [result], decoder)
        loss = max(pick.loss(np.asarray(matrix.dequantize(0)) - pick.weight), LEAST_KL)
        sizes_in_bytes.append(running.stored_bytes(matrix))
        rate = 8 * sizes_in_bytes[-1] / pick.weight.size
        curve = pick.bound()
        name = pick.matrix.name
        counts.append(job.arch.weight_counts[name] / pick.weight.size / sum(p.matrix.name == name for p in picks))
        rows.append(
            {"matrix": name, "layer": pick.layer, "expert": pick.expert if pick.matrix.experts else None}
            | {"bits_per_weight": rate, "kl": loss * pick.scale, "bound_kl": curve.loss(rate) * pick.scale}
            | {"excess_bits": rate - curve.bits_for(loss)}
        )
    weights = np.multiply(counts, [pick.weight.size for pick in picks])
    limit = sum(row["bound_kl"] for row in rows)
    distance = {
        "kl": limit,
        "ratio": sum(row["kl"] for row in rows) / max(limit, LEAST_KL),
        "excess_bits": float(np.average([row["excess_bits"] for row in rows], weights=weights)),
    }
    return {
        "kl": [len(rows) * row["kl"] for row in rows],
        "groups": [pick.matrix.role for pick in picks],
        "bytes": round(np.dot(counts, sizes_in_bytes)),
        "weights": job.arch.block_weights,
        "seconds": seconds,
        "decode_seconds": decoder.seconds if decoder else None,
        "details": {"bound": distance, "matrices": rows},
    }
