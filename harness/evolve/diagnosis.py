"""How strongly each known fault shows in a candidate, from 0 to 1. `knowledge.json` names the faults."""

import numpy as np

from harness.compress.profile import Profile, Sample
from harness.compress.recipe import CLASSES
from harness.evolve.candidate import Member
from harness.models.architecture import MATRICES


def _saturating(value: float, half: float) -> float:
    return max(value, 0.0) / (max(value, 0.0) + half)


def _in_sample(sample: Sample) -> dict[str, float]:
    energy = np.diag(sample.moment.hessian).astype(np.float64) + 1e-30
    squares = sample.rows.astype(np.float64) ** 2 + 1e-60
    kurtosis = ((squares**2).mean(1) / squares.mean(1) ** 2).mean()
    return {
        "activation-outliers": 1 - np.exp(np.log(energy).mean()) / energy.mean(),
        "weight-outliers": _saturating(kurtosis - 3, 2),
        "correlated-inputs": 1 - sample.sensitivity[1] / sample.sensitivity[0],
        "thin-statistics": _saturating(len(energy) / max(sample.moment.tokens, 1), 0.1),
    }


class Doctor:
    def __init__(self, profile: Profile) -> None:
        self._arch = profile.arch
        self._in_model = {}
        for tensors, matrices in CLASSES.items():
            found = [_in_sample(sample) for matrix in matrices for sample in profile.samples[matrix]]
            self._in_model[tensors] = {fault: float(np.mean([one[fault] for one in found])) for fault in found[0]}
            gains = profile.row_gains[:, [MATRICES.index(matrix) for matrix in matrices]]
            self._in_model[tensors]["uneven-outputs"] = float(1 - gains.min(-1).mean())

    def faults(self, member: Member, tensors: str) -> dict[str, float]:
        _, rows, columns = self._arch.matrices[CLASSES[tensors][0]]
        overhead = 8 * member.recipe.steps(tensors).format(4).nbytes(rows, columns) / (rows * columns) - 4
        return self._in_model[tensors] | {
            "metadata-overhead": _saturating(overhead, 0.1),
            "coarse-grid": min(2 / member.metrics.class_bits[tensors], 1),
            "uneven-sensitivity": _saturating(member.metrics.allocation_gap, 0.1),
        }
