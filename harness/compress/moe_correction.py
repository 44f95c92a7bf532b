"""Makes up for the error that earlier layers leave in an MoE's input: in its router, and in all its experts at once.

`inputs` are the quantized model's, [tokens, hidden], and `error` is the original's less those.
"""

import jax
import jax.numpy as jnp
import numpy as np

from harness.compress import quantize
from harness.compress.calibration import hessians
from harness.compress.operators import Correct, Shrink
from harness.compress.recipe import Steps
from harness.models.sublayers import Moe
from harness.models.weights import Matrix
from harness.runtime.streamed_block import StreamedBlock


def _corrected(weight: np.ndarray, correct: Correct, inputs: np.ndarray, output_error: np.ndarray) -> np.ndarray:
    """Returns a matrix that is refitted to cancel an error in its outputs, as far as `correct` trusts the evidence."""
    statistics = hessians.statistics(inputs, target_error=output_error)
    posed = quantize.pose(weight, quantize.column_rms(weight), statistics, 0)
    return np.asarray(correct.apply(Shrink().apply(posed)).weight)[: len(weight), : weight.shape[1]]


def with_aligned_router(layer: StreamedBlock, moe: Moe, inputs: np.ndarray, error: np.ndarray) -> StreamedBlock:
    """Refits the router to give the original's scores."""
    router = np.asarray(layer.block.vectors[moe.router.name])
    inputs, error = (np.asarray(moe.router_inputs(part, layer.block.vectors)) for part in (inputs, error))
    aligned = _corrected(router, Correct(strength=1), inputs, error @ router.astype(np.float32).T)
    return layer.replaced(vectors={moe.router.name: jnp.asarray(aligned.astype(router.dtype))})


def shared_correction(steps: Steps, matrix: Matrix) -> Correct | None:
    """Returns the `correct` of a matrix's steps, if all experts are to share it. Only their inputs are the same."""
    correct = next((step for step in steps.root if isinstance(step, Correct) and step.shared), None)
    return correct if matrix.experts and not matrix.writes_stream else None


def input_map(layer: StreamedBlock, moe: Moe, correct: Correct, inputs: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Returns the matrix [hidden, hidden] that best turns the experts' inputs into the original's.

    An expert that is multiplied by it is corrected. It is fitted to all tokens, where one expert sees only a few.
    """
    vectors = jax.device_get({vector.name: layer.block.vectors[vector.name] for vector in moe.vectors})
    inputs, error = (np.asarray(moe.reader_inputs(part, vectors)) for part in (inputs, error))
    return _corrected(np.eye(inputs.shape[1], dtype=np.float32), correct, inputs, error)
