"""Runs lists of operators on the profile's sampled rows. It needs no workspace, so it can be sent to other machines."""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from harness.compress import batching, quantize
from harness.compress.calibration.original import Fold
from harness.compress.custom import running
from harness.compress.operators import GgmlTypes
from harness.compress.operators.base import AnyArray
from harness.compress.recipe import Steps
from harness.compress.sensitivity.profile import SAMPLED_ROWS, Profile, Sample
from harness.models.weights import Matrix
from harness.plan import local, run_memory
from harness_kernels import RATES, WIDTHS

_MOST_THREADS = 4  # Each holds the Hessians of a whole batch.
_METADATA_BITS = 0.3


@dataclasses.dataclass(frozen=True)
class ProbeSampling:
    """How much of the samples is used."""

    stride: int = 1  # Through the sampled layers. Neighbouring matrices get different ones.
    rows: int = SAMPLED_ROWS
    widths: tuple[float, ...] = (2, 3, 4, 6, 8)

    @classmethod
    def near(cls, bits_per_weight: float | None, thorough: bool) -> "ProbeSampling":
        """Returns a sampling that tells recipes apart at one size, if that is known."""
        low = int(np.clip((bits_per_weight or 0) - _METADATA_BITS, WIDTHS[0], WIDTHS[-2]))
        widths = (low, low + 1) if bits_per_weight else (3, 5)
        return cls(widths=widths) if thorough else cls(stride=2, rows=SAMPLED_ROWS // 2, widths=widths)

    @property
    def low(self) -> "ProbeSampling":
        """The same samples, at a trellis's lowest rate."""
        return dataclasses.replace(self, widths=RATES[:1])

    def suiting(self, steps: Steps) -> "ProbeSampling":
        """Returns the sampling for some steps. ggml's types lie on no one curve, so each within reach is measured."""
        if not isinstance(codebook := steps.codebook, GgmlTypes):
            return self
        reach = range(int(self.widths[0]), int(self.widths[-1]) + 1)
        return dataclasses.replace(self, widths=tuple(rate for rate in codebook.rates if int(rate) in reach))


class ProbeBatch(NamedTuple):
    """The lists of operators that a population needs measured on one matrix."""

    matrix: str
    folded: bool
    steps: tuple[Steps, ...]
    low: bool = False  # Whether it is for a trellis's lowest rate, in place of the sampling's widths.


Curves = list[list[float]]  # For each list of operators and number of bits: the log of its KL over sensitivity.


class Measure(Protocol):
    """Measures distortion curves, here or on other machines."""

    def __call__(self, batches: Sequence[ProbeBatch]) -> Iterator[tuple[ProbeBatch, Curves]]:
        """Yields each batch once with its curves, in any order."""


@dataclasses.dataclass(frozen=True)
class DistortionProbe:
    """Measures distortion curves on this machine."""

    profile: Profile
    sampling: ProbeSampling
    seed: int
    lanes: int | None = None  # By default, what suits the device.

    def __call__(self, batches: Sequence[ProbeBatch]) -> Iterator[tuple[ProbeBatch, Curves]]:
        """Yields each batch with its curves.

        A few run at once, as one's programs are too small to fill several cores.
        """
        pool = concurrent.futures.ThreadPoolExecutor(min(local.cores(), _MOST_THREADS))
        try:
            started = {pool.submit(self.curves, batch): batch for batch in reversed(batches)}  # The last are slowest.
            yield from ((started[future], future.result()) for future in concurrent.futures.as_completed(started))
        finally:
            pool.shutdown(cancel_futures=True)

    def curves(self, batch: ProbeBatch) -> Curves:
        """Returns a batch's curves, averaged over the sampled layers."""
        if batch.low:
            return dataclasses.replace(self, sampling=self.sampling.low).curves(batch._replace(low=False))
        by_sampling = collections.defaultdict(list)
        for steps in batch.steps:
            by_sampling[self.sampling.suiting(steps)].append(steps)
        curves: dict[Steps, list[float]] = {}
        for sampling, alike in by_sampling.items():
            measured = dataclasses.replace(self, sampling=sampling)._curves(batch._replace(steps=tuple(alike)))
            curves |= zip(alike, measured, strict=True)
        return [curves[steps] for steps in batch.steps]

    def _curves(self, batch: ProbeBatch) -> Curves:
        live = [s for s in self.profile.samples[batch.matrix] if s.is_live]
        stride = self.sampling.stride
        samples = live[list(self.profile.samples).index(batch.matrix) % stride :: stride] or live
        if batch.folded:
            arch = self.profile.arch
            samples = [_folded(sample, arch.matrices[batch.matrix], Fold(arch, self.seed)) for sample in samples]
        ideal = np.tile(4.0 ** -np.array(self.sampling.widths), (len(batch.steps), 1))  # If all samples are dead.
        return np.log(np.mean([self._costs(batch.steps, s) for s in samples] or [ideal], axis=0) + 1e-30).tolist()

    def _costs(self, step_lists: Sequence[Steps], sample: Sample) -> np.ndarray:
        """Returns the KL that the sampled matrix would cost if all its rows were alike, over its sensitivity."""
        shape = self.sampling.rows, len(sample.curvature)
        at_once = run_memory.batch_size(*shape)
        lanes = self.lanes or batching.device_lanes(at_once)
        with batching.reserved(max(min(at_once, len(step_lists)), lanes) * run_memory.rounding_bytes(*shape)):
            batches = (step_lists[i : i + at_once] for i in range(0, len(step_lists), at_once))
            return np.concatenate([self._batch_costs(batch, sample, lanes) for batch in batches])

    def _batch_costs(self, step_lists: Sequence[Steps], sample: Sample, lanes: int) -> np.ndarray:
        rows = sample.rows[: self.sampling.rows]
        widths = self.sampling.widths
        posed = quantize.pose(rows, sample.column_rms, sample.moment, self.seed)
        solved = iter(quantize.solve_all(posed, [steps for steps in step_lists if not steps.code], widths, lanes))
        curvature = jnp.asarray(sample.curvature)

        def errors(steps: Steps) -> Iterable[AnyArray]:
            if steps.code:
                return running.sample_errors(steps, rows, sample.column_rms, sample.moment, widths, self.seed)
            return map(quantize.error, next(solved))

        costs = [[_cost(error, curvature) for error in errors(steps)] for steps in step_lists]
        return (
            np.array(costs, np.float64) / sample.sensitivity[[[int(steps.rounding.feedback)] for steps in step_lists]]
        )


def _folded(sample: Sample, matrix: Matrix, fold: Fold) -> Sample:
    """Returns the sample as it would be with rotations folded into the model."""
    undo = np.divide(1, sample.norm, out=np.zeros_like(sample.norm), where=np.abs(sample.norm) > 1e-12)

    def both_sides(moment: AnyArray) -> np.ndarray:
        return fold.columns(matrix, fold.columns(matrix, moment, undo).T, undo)

    rows = fold.columns(matrix, sample.rows, sample.norm)
    parts = {name: getattr(sample.moment, name) for name in ("hessian", "starts", "pooled")}
    rotated: dict[str, Any] = {name: both_sides(part) for name, part in parts.items() if part is not None}
    return dataclasses.replace(
        sample,
        rows=rows,
        column_rms=np.asarray(quantize.column_rms(rows)),
        moment=sample.moment._replace(**rotated),
        curvature=both_sides(sample.curvature),
    )


@jax.jit
def _cost(errors: jax.Array, curvature: jax.Array) -> jax.Array:
    return (jnp.matmul(errors, curvature, precision="highest") * errors).sum(1).mean()
