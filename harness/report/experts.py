"""The report's section on a mixture's experts. Its tables are [layers][experts]."""

from collections.abc import Sequence

import numpy as np

from harness.compress import units
from harness.compress.compressed import Compressed
from harness.models.architecture import MLP
from harness.report import Section


def section(winner: Compressed, agreement: Sequence[float]) -> Section:
    design, experts, tokens = winner.design, winner.profile.experts, np.array(winner.coverage())
    assert experts is not None
    bits = {matrix: design.of_matrix(design.bits, matrix) for matrix in MLP}
    coverage = None
    if tokens.size:
        counts = {"least": int(tokens.min()), "mean": float(tokens.mean()), "unreached": int((tokens == 0).sum())}
        coverage = counts | {"tokens": tokens.tolist()}
    return {
        "coverage": coverage,
        "bits": {matrix: table.tolist() for matrix, table in bits.items()},
        "pruned": np.argwhere(bits["down"] == 0).tolist(),
        "protected": np.argwhere(units.protected(experts, design.recipe)).tolist(),
        "routing_agreement": float(np.mean(agreement)),
        "routing_agreement_by_layer": list(agreement),
    }
