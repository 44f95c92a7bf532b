"""The Sensitivity Profile: what an error in each matrix costs, whatever the recipe.

One forward and one backward sweep give two figures for each matrix: the KL that noise as large as
the weights would cost if its entries were independent, and if feedback had shaped it perfectly. A
few layers also keep a sample of rows with their statistics, on which a recipe can be tried quickly.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness.compress import gradients, moments
from harness.compress.job import Job
from harness.compress.quantize import Moment, column_rms
from harness.compress.recipe import CLASS_OF
from harness.models import stream
from harness.models.architecture import MATRICES, MLP, Architecture
from harness.models.checkpoint import as_float32
from harness.workspace import arrays, store
from harness.workspace.arrays import Arrays
from harness.workspace.scan import scan

SAMPLED_LAYERS = 4
SAMPLED_ROWS = 64
_VERSION = 1
_SHRINKAGE = 0.25  # As in the `shrink` operator: without it, few tokens would make feedback look perfect.
_FLOOR = 1e-3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample:
    """Rows of one matrix. A recipe is fitted to `moment`, and scored by `curvature`, which is from other text."""

    rows: np.ndarray
    column_rms: np.ndarray
    moment: Moment
    curvature: np.ndarray
    sensitivity: np.ndarray  # [2]: this matrix's, without and with feedback.

    @property
    def is_live(self) -> bool:
        """Rows of zeros, or an output that nothing depends on, say nothing of a recipe."""
        return bool(self.rows.any() and self.sensitivity[0] > 1e-20)


@dataclasses.dataclass(frozen=True)
class Profile:
    key: store.Key
    arch: Architecture
    sensitivity: np.ndarray  # [layers, matrices, 2]: without and with feedback.
    samples: dict[str, list[Sample]]  # By matrix.


def sampled_layers(layers: int) -> list[int]:
    return sorted({(2 * i + 1) * layers // (2 * SAMPLED_LAYERS) for i in range(SAMPLED_LAYERS)})


def build(job: Job) -> Profile:
    """The stored profile, measured first if need be. It does not depend on the budget or the hardware."""
    workspace, layers = job.workspace, range(job.arch.layers)
    key = job.key("profile", _VERSION, job.search)
    activations, results = ([store.key(stage, 1, key, i) for i in layers] for stage in ("activations", "profile"))
    if not all(map(workspace.has, results)):
        _forward(job, activations)
        _backward(job, activations, results)
    for spent in activations:
        workspace.drop(spent)
    stored = [workspace.get(result) for result in results]
    samples = {name: [_sample(stored[layer], name) for layer in sampled_layers(len(layers))] for name in MATRICES}
    return Profile(key, job.arch, np.stack([layer["sensitivity"] for layer in stored]), samples)


def _sample(stored: Arrays, matrix: str) -> Sample:
    own, shared = arrays.select(stored, matrix), arrays.select(stored, f"inputs.{CLASS_OF[matrix]}")
    return Sample(
        rows=own["rows"],
        column_rms=own["column_rms"],
        moment=Moment(shared["hessian"], int(shared["tokens"][0])),
        curvature=own["curvature"],
        sensitivity=own["sensitivity"],
    )


def _forward(job: Job, activations: list[store.Key]) -> None:
    """Stores each layer's output on the search text and, for sampled layers, the calibration statistics."""
    sampled = sampled_layers(job.arch.layers)

    def first() -> Arrays:
        ends = job.checkpoint.ends()
        return {"calibration": stream.embed(ends, job.calibration), "search": stream.embed(ends, job.search)}

    def step(layer: int, state: Arrays) -> Arrays:
        block, calibration = job.checkpoint.block(layer), state["calibration"]
        search, search_inputs = moments.trace(block, state["search"])
        stored = {"output": search}
        if layer in sampled:
            busiest = np.argmax([len(tokens) for tokens, _ in moments.routes(block, search_inputs["mlp_in"])])
            calibration, inputs = moments.trace(block, calibration)
            stored["expert"] = np.array([busiest])
            for tensors, _, moment in moments.moments(block, inputs, only=int(busiest)):
                stored[f"inputs.{tensors}.hessian"] = np.asarray(moment.hessian)
                stored[f"inputs.{tensors}.tokens"] = np.array([moment.tokens])
        elif layer < sampled[-1]:
            calibration = stream.advance(block, calibration)
        job.workspace.put(activations[layer], stored)
        return {"calibration": calibration, "search": search}

    scan(job.workspace, "Profiling, forwards", [[key] for key in activations], first, step)


def _backward(job: Job, activations: list[store.Key], results: list[store.Key]) -> None:
    workspace, last = job.workspace, job.arch.layers - 1

    def first() -> Arrays:
        output = workspace.get(activations[last])["output"]
        return {"gradient": gradients.at_output(as_float32(job.checkpoint.ends()), output, job.seed)}

    def step(from_top: int, state: Arrays) -> Arrays:
        layer = last - from_top
        block, stored = job.checkpoint.block(layer), workspace.get(activations[layer])
        x = (
            workspace.get(activations[layer - 1])["output"]
            if layer
            else stream.embed(job.checkpoint.ends(), job.search)
        )
        gradient, trace = gradients.backward(block, x, state["gradient"])
        del stored["output"]
        sensitivity = np.zeros((len(MATRICES), 2))
        for matrix, expert, tokens, curvature in gradients.curvatures(block, trace):
            own = stream.checked(_sensitivity(curvature, _SHRINKAGE * len(curvature) / max(tokens, 1)))
            sensitivity[MATRICES.index(matrix)] += own
            if layer in sampled_layers(last + 1) and (matrix not in MLP or expert == stored["expert"][0]):
                sample = _sample_rows(block.weight(matrix, expert), job.seed)
                sample |= {"curvature": curvature, "sensitivity": own}
                stored |= {f"{matrix}.{name}": array for name, array in sample.items()}
        workspace.put(results[layer], stored | {"sensitivity": sensitivity})
        return {"gradient": gradient}

    scan(workspace, "Profiling, backwards", [[key] for key in reversed(results)], first, step)


def _sample_rows(weight: jax.Array, seed: int) -> dict[str, Any]:
    picked = np.random.default_rng(seed).choice(len(weight), SAMPLED_ROWS, replace=len(weight) < SAMPLED_ROWS)
    return {"rows": np.asarray(weight)[picked].astype(np.float32), "column_rms": column_rms(weight)}


@jax.jit
def _sensitivity(curvature: jax.Array, shrinkage: float) -> jax.Array:
    """Independent noise meets the curvature's mean eigenvalue; perfect feedback, their geometric mean."""
    diagonal = jnp.diag(curvature)
    diagonal += _FLOOR * jnp.median(diagonal) + 1e-30
    spread = jax.lax.rsqrt(diagonal)
    correlation = curvature * spread * spread[:, None] + (shrinkage + _FLOOR) * jnp.eye(len(curvature))
    log_determinant = 2 * jnp.log(jnp.diag(jnp.linalg.cholesky(correlation))).sum() + jnp.log(diagonal).sum()
    independent = diagonal.sum()
    return jnp.stack([independent, jnp.fmin(len(curvature) * jnp.exp(log_determinant / len(curvature)), independent)])
