"""The Sensitivity Profile: what an error in each matrix costs, whatever the recipe.

One forward and one backward sweep give each matrix the KL that noise as large as its weights would cost: if its
entries were independent, and if feedback had shaped it perfectly. They also find which of its outputs matter. A few
layers and the tables keep a sample of rows with their statistics, on which a recipe can be tried quickly.
"""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from harness.compress import gradients, importance, moments
from harness.compress.job import Job
from harness.compress.operators.base import Importance
from harness.compress.original import NORM_OF, Original
from harness.compress.quantize import Moment, column_rms, unit_rows
from harness.compress.recipe import CLASS_OF, CLASSES
from harness.models import stream
from harness.models.architecture import MATRICES, MLP, Architecture
from harness.models.block import Block
from harness.models.checkpoint import as_float32
from harness.workspace import arrays, store
from harness.workspace.arrays import Arrays
from harness.workspace.scan import scan

SAMPLED_LAYERS = 4
SAMPLED_ROWS = 128
_VERSION = 3
_SHRINKAGE = 0.25  # As in the `shrink` operator: without it, few tokens would make feedback look perfect.
_FLOOR = 1e-3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample:
    """Rows of one matrix. A recipe is fitted to `moment`, and scored by `curvature`, which is from other text."""

    rows: np.ndarray  # Each with an RMS of 1.
    column_rms: np.ndarray
    norm: np.ndarray  # The weights of the norm before it, or ones.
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
    row_gains: np.ndarray  # [layers, matrices, treatments]: see `importance.gains`.
    samples: dict[str, list[Sample]]  # By matrix or table.
    checkpoint_reads: float  # The bytes that measuring it read, over the checkpoint's.


def sampled_layers(layers: int) -> list[int]:
    return sorted({(2 * i + 1) * layers // (2 * SAMPLED_LAYERS) for i in range(SAMPLED_LAYERS)})


def _result(profile: store.Key, layer: int) -> store.Key:
    return store.key("profile", 1, profile, layer)


def build(job: Job) -> Profile:
    """The stored profile, measured first if need be. It does not depend on the budget or the hardware."""
    workspace, arch, key = job.workspace, job.arch, job.key("profile", _VERSION, job.search)
    results = [_result(key, layer) for layer in range(arch.layers)]
    activations = [store.key("activations", 1, key, layer) for layer in range(arch.layers)]
    if not all(map(workspace.has, results)):
        _forward(job, activations)
        _backward(job, activations, results)
    for spent in activations:
        workspace.drop(spent)
    sensitivity, row_gains, read = [], [], 0
    samples: dict[str, list[Sample]] = {name: [] for name in MATRICES}
    for layer, result in enumerate(results):
        stored = workspace.get(result)
        sensitivity.append(stored["sensitivity"])
        row_gains.append(stored["row_gains"])
        read += int(stored["read"][0])
        if layer == 0:
            samples |= {table: [_sample(stored, table, table)] for table in arch.tables}
        for name in MATRICES if layer in sampled_layers(arch.layers) else ():
            samples[name].append(_sample(stored, name, CLASS_OF[name]))
    return Profile(key, arch, np.stack(sensitivity), np.stack(row_gains), samples, read / job.checkpoint.nbytes)


def importances(workspace: store.Workspace, profile: Profile, layer: int, broad: bool = False) -> dict[str, Importance]:
    """One layer's, with a first axis for the experts. They are read when needed: all layers' would be large."""
    stored, kind = workspace.get(_result(profile.key, layer)), "broad" if broad else "importance"
    return {name: Importance(**arrays.select(stored, f"{kind}.{name}")) for name in MATRICES}


def _sample(stored: Arrays, matrix: str, tensors: str) -> Sample:
    inputs = arrays.select(stored, f"inputs.{tensors}")
    moment = Moment(inputs["hessian"], int(inputs["tokens"][0]), starts=inputs.get("starts"))
    return Sample(**arrays.select(stored, matrix), moment=moment)


def _inputs(tensors: str, moment: Moment) -> Arrays:
    parts = {"hessian": moment.hessian, "tokens": np.array([moment.tokens]), "starts": moment.starts}
    return {f"inputs.{tensors}.{name}": np.asarray(part) for name, part in parts.items() if part is not None}


def _forward(job: Job, activations: list[store.Key]) -> None:
    """Stores each layer's input on the search text and, for sampled layers, the statistics that a draft gets."""
    sampled, checkpoint = sampled_layers(job.arch.layers), job.checkpoint

    def first() -> Arrays:
        before, ends = checkpoint.bytes_read, checkpoint.ends()
        states = {"calibration": stream.embed(ends, job.brief().calibration), "search": stream.embed(ends, job.search)}
        return states | {"read": np.array([checkpoint.bytes_read - before])}

    def step(layer: int, state: Arrays) -> Arrays:
        before, block, calibration = checkpoint.bytes_read, Original(job, False).block(layer), state["calibration"]
        search = moments.trace(block, state["search"])
        output = search["output"].reshape(state["search"].shape)
        stored = {"input": state["search"], "read": state["read"] + checkpoint.bytes_read - before}
        if layer == job.arch.layers - 1:
            stored["output"] = output
        if layer in sampled:
            busiest = int(np.argmax([len(tokens) for tokens, _ in moments.routes(block, search["mlp_in"])]))
            inputs, stored["expert"] = moments.trace(block, calibration), np.array([busiest])
            calibration = inputs["output"].reshape(calibration.shape)
            for tensors in CLASSES:
                ((_, moment),) = moments.moments(block, tensors, inputs, job.calibration.shape[1], only=busiest)
                stored |= _inputs(tensors, moment)
        elif layer < sampled[-1]:
            calibration = stream.advance(block, calibration)
        job.workspace.put(activations[layer], stored)
        return {"calibration": calibration, "search": output, "read": np.array([0])}

    scan(job.workspace, "Profiling, forwards", [[key] for key in activations], first, step)


def _backward(job: Job, activations: list[store.Key], results: list[store.Key]) -> None:
    workspace, checkpoint, arch, last = job.workspace, job.checkpoint, job.arch, job.arch.layers - 1

    def first() -> Arrays:
        before, ends = checkpoint.bytes_read, as_float32(checkpoint.ends())
        gradient, head = gradients.at_output(ends, workspace.get(activations[last])["output"], job.seed)
        state = {"gradient": gradient, "head_inputs": stream.checked(head)}
        for table in arch.tables:
            state |= _sample_rows(table, ends.tables[table].weight[0], None, job.seed)
        return state | {"read": np.array([checkpoint.bytes_read - before])}

    def step(from_top: int, state: Arrays) -> Arrays:
        layer, before = last - from_top, checkpoint.bytes_read
        block, stored = Original(job, False).block(layer), workspace.get(activations[layer])
        stored.pop("output", None)
        x = stored.pop("input")
        gradient, trace = gradients.backward(block, x, state["gradient"])
        stored["read"] = stored["read"] + state["read"] + checkpoint.bytes_read - before
        stored |= _measure(job, block, trace, int(stored["expert"][0]) if "expert" in stored else None)
        if layer == 0:
            stored |= _tables(job, state, gradients.at_embedding(x, gradient))
        workspace.put(results[layer], stored)
        return state | {"gradient": gradient, "read": np.array([0])}

    scan(workspace, "Profiling, backwards", [[key] for key in reversed(results)], first, step)


def _measure(job: Job, block: Block, trace: moments.Trace, sampled_expert: int | None) -> Arrays:
    """One layer's part of the profile. An expert's row gains count by its sensitivity."""
    stored: Arrays = {}
    sensitivity, gains = np.zeros((len(MATRICES), 2)), np.zeros((len(MATRICES), len(importance.TREATMENTS)))
    found: dict[str, list[Importance]] = collections.defaultdict(list)
    for matrix, expert, tokens, inputs, outputs, broad in gradients.curvatures(block, trace, job.search.shape[1]):
        own = stream.checked(_sensitivity(inputs, _SHRINKAGE * len(inputs) / max(tokens, 1)))
        i, weight = MATRICES.index(matrix), block.weight(matrix, expert)
        sensitivity[i] += own
        its_gains = importance.gains(weight, stream.checked(outputs), broad, tokens, job.arch.hidden)
        gains[i] += float(own[0]) * its_gains.astype(np.float64)
        narrow = importance.summarize(outputs.sum(0), tokens)
        found[f"importance.{matrix}"].append(narrow)
        found[f"broad.{matrix}"].append(
            importance.broaden(narrow, broad.whole, tokens / job.arch.hidden) if broad else narrow
        )
        if sampled_expert is not None and (matrix not in MLP or expert == sampled_expert):
            stored |= _sample_rows(matrix, weight, block.vectors.get(NORM_OF.get(matrix, "")), job.seed)
            stored |= {f"{matrix}.curvature": np.asarray(inputs), f"{matrix}.sensitivity": own}
    for name, experts in found.items():
        for field, parts in zip(Importance._fields, zip(*experts, strict=True), strict=True):
            stored[f"{name}.{field}"] = np.stack(parts)
    return stored | {"sensitivity": sensitivity, "row_gains": gains / sensitivity[:, :1]}


def _tables(job: Job, state: Arrays, embedding: np.ndarray) -> Arrays:
    """The tables' samples. Their curvature also serves as their Hessian; a tied table has both of its uses in it."""
    head = state["head_inputs"]
    curvatures = {"embedding": embedding + head} if job.arch.tied else {"embedding": embedding, "head": head}
    stored = {name: array for name, array in state.items() if name.partition(".")[0] in curvatures}
    for table, curvature in curvatures.items():
        own = np.asarray(_sensitivity(curvature, _SHRINKAGE * len(curvature) / job.search.size))
        stored |= {f"{table}.curvature": curvature, f"{table}.sensitivity": own}
        stored |= _inputs(table, Moment(curvature, job.search.size))
    return stored


def _sample_rows(name: str, weight: jax.Array, norm: jax.Array | None, seed: int) -> Arrays:
    picked = np.random.default_rng(seed).choice(len(weight), SAMPLED_ROWS, replace=len(weight) < SAMPLED_ROWS)
    return {
        f"{name}.rows": np.asarray(unit_rows(np.asarray(weight)[picked])),
        f"{name}.column_rms": np.asarray(column_rms(weight)),
        f"{name}.norm": np.ones(weight.shape[1], np.float32) if norm is None else np.asarray(norm, np.float32),
    }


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
