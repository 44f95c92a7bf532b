"""Quantizes and packs the embedding and the head."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

import harness_kernels as kernels
from harness.compress import quantize, sizes
from harness.compress.calibration.context import CalibrationContext
from harness.compress.operators.base import AnyArray
from harness.compress.recipe import Steps
from harness.compress.sensitivity.profile import Sample
from harness.evaluate.quality import LOGIT_ROWS
from harness.models import rotation
from harness.runtime.decoder import EmbedAndHead
from harness.storage import artifact, inventory
from harness.storage.checkpoint import StreamedModel
from harness.workspace.arrays import Arrays

_ROWS = 8192  # At a time, to bound memory. A multiple of the tile, and of any rotation of rows.
_READ_WEIGHT = 0.25  # A token that is read counts as much as a prediction can: the largest p (1 - p).


@jax.jit
def _curvature_by_token(head: EmbedAndHead, states: Float[jax.Array, "t hidden"]) -> Float[jax.Array, " vocabulary"]:
    """Returns the KL's curvature in each token's logit, `p (1 - p)`, summed over positions."""
    probabilities = jax.nn.softmax(head.logits(states))
    return (probabilities * (1 - probabilities)).sum(0)


def salient_tokens(job: CalibrationContext, count: int) -> dict[str, np.ndarray]:
    """Returns the `count` tokens whose rows' errors cost most, ascending, for each of `arch.refinable_tables`.

    A head's row counts by its logit's curvature on the search text (after SoftWater, arXiv 2608.12026), and an
    embedding's also by how often it is read. Errors grow with a row's size. The windows' square roots are summed, so
    that a token which many passages need comes before one that a single passage repeats.
    """
    arch = job.arch
    head = job.checkpoint.float32_head()
    roots = {name: np.zeros(arch.vocabulary) for name in arch.refinable_tables}
    for window, states in zip(job.search, job.evaluator.reference(job.search), strict=True):
        parts = (_curvature_by_token(head, states[i : i + LOGIT_ROWS]) for i in range(0, len(states), LOGIT_ROWS))
        predicted = np.sum([np.asarray(part) for part in parts], axis=0)
        read = _READ_WEIGHT * np.bincount(window, minlength=arch.vocabulary)
        for name, total in roots.items():
            total += np.sqrt(predicted + read if name == "embedding" else predicted)
    del head
    stored = job.checkpoint.ends_arrays()
    salient = {}
    for name, total in roots.items():
        strips = np.split(stored[name][0], range(_ROWS, arch.vocabulary, _ROWS))
        norms = np.concatenate([np.linalg.norm(strip.astype(np.float32), axis=1) for strip in strips])
        salient[name] = np.sort(np.argsort(-total * norms, kind="stable")[:count]).astype(np.int32)
    return salient


def _pack_table(
    weight: Float[np.ndarray, "vocabulary columns"], bits: int, sample: Sample | None, steps: Steps, strip: int
) -> kernels.Packed:
    """Quantizes a table by the profile's statistics, if there are any."""
    if sample:
        return quantize.pack_in_strips(steps, weight, sample.column_rms, sample.moment, bits, strip)
    moment = quantize.white_noise(weight.shape[1]) if steps.calibrated else quantize.NO_STATISTICS
    return quantize.pack_in_strips(steps, weight, np.ones(weight.shape[1], np.float32), moment, bits, strip)


def _fold_rotation(
    stored: Arrays, samples: Mapping[str, Sample], signs: np.ndarray
) -> tuple[Arrays, dict[str, Sample]]:
    """Folds the residual stream's Hadamard rotation into an untied embedding and head, and into their samples.

    The head absorbs the final norm.
    """

    def rotate(rows: AnyArray, factors: np.ndarray) -> np.ndarray:
        parts = (rows[i : i + _ROWS].astype(np.float32) * factors for i in range(0, len(rows), _ROWS))
        return np.concatenate([rotation.rotate(jnp.asarray(part), jnp.asarray(signs)) for part in parts])

    norm = stored["norm"].astype(np.float32)
    weights = {"norm": np.ones_like(stored["norm"])}
    rotated_samples = {}
    for name, factors in (("embedding", np.ones_like(norm)), ("head", norm)):
        weights[name] = rotate(stored[name][0], factors)[None]
        if sample := samples.get(name):
            undo = np.divide(1, factors, out=np.zeros_like(factors), where=np.abs(factors) > 1e-12)
            moment = sample.moment._replace(hessian=rotate(rotate(sample.moment.hessian, undo).T, undo))
            rotated_samples[name] = dataclasses.replace(sample, moment=moment)
    return weights, rotated_samples


def pack_ends(
    checkpoint: StreamedModel,
    bits: int,
    samples: Mapping[str, list[Sample]] | None = None,
    steps: Steps = sizes.QUICK_STEPS,
    signs: np.ndarray | None = None,
    salient: Mapping[str, np.ndarray] | None = None,
) -> Arrays:
    """Quantizes the embeddings and the head, and returns their arrays with the vectors outside the layers.

    Args:
        checkpoint: The original model.
        bits: Bits per weight; 16 leaves them unquantized.
        samples: The profile's samples. With them, errors are steered away from the directions of the head's inputs.
        steps: The operators to quantize with.
        signs: Those of the residual stream's Hadamard rotation, which is then folded in.
        salient: By table, the tokens whose rows' errors are quantized in turn, to a residual in the same format.
    """
    weights: dict[str, kernels.Packed | np.ndarray] = {}
    stored = checkpoint.ends_arrays()
    arch = checkpoint.arch
    sample_of = {name: samples[name][0] for name in ("embedding", arch.head_table) if samples}
    if signs is not None:
        stored, sample_of = _fold_rotation(stored, sample_of, signs)
    formats = arch.table_formats(sizes.table_format(bits, steps))
    if "head" in formats and arch.tied:
        stored = stored | {"head": stored["embedding"]}
        sample_of |= {"head": sample_of["embedding"]} if sample_of else {}
    for name, value in stored.items():
        if name not in formats:
            weights[name] = value
        elif not formats[name]:
            weights[name] = value if value.itemsize == 2 else value.astype(jnp.bfloat16)
        else:
            strip = kernels.round_up(-(-_ROWS * arch.hidden // arch.table_columns(name)), kernels.TILE)
            settings = bits, sample_of.get(name), sizes.steps_for(name, steps), strip
            weights[name] = packed = _pack_table(value[0], *settings)
            if salient and name in salient:
                tokens = weights[inventory.SALIENT + name] = salient[name]
                rounded = np.asarray(kernels.take_rows(jax.device_put(packed), jnp.asarray(tokens), backend="xla"))
                weights[inventory.RESIDUAL + name] = _pack_table(
                    value[0][tokens].astype(np.float32) - rounded, *settings
                )
    return artifact.flatten(weights)
