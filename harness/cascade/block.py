"""The second stage: the KL of the original model with one block quantized, on the search text.

It sees what the first stage cannot: errors that add up or cancel within a block, and all that is not quadratic.
"""

import functools
import time

import numpy as np

from harness.cascade import matrices
from harness.cascade.scores import Measurement, Setting
from harness.compress import blockwise
from harness.compress.allocation.bit_allocation import BitAllocation
from harness.compress.compressed import Compressed
from harness.compress.custom import running
from harness.compress.recipe import Recipe
from harness.compress.sensitivity import profile
from harness.data import mixture
from harness.evaluate import quality
from harness.runtime import stream
from harness.storage.encoded import EncodedMatrix
from harness.workspace import store
from harness.workspace.arrays import Arrays

_VERSION = 2
# What only a whole model can have.
_LEFT_OUT: dict[str, object] = {"block_tuning": None, "distillation": None, "model_hook": None, "prior": None}
_LEFT_OUT |= {"alternatives": (), "allocation": "uniform"}
_SWITCHED_OFF = dict.fromkeys(
    ("fold", "long_calibration", "first_tokens", "distance_protection", "expert_allocation"), False
)


def _layer(setting: Setting) -> int:
    """Returns the middle one of the sampled layers, of those that have experts if any have."""
    arch = setting.job.arch
    layers = profile.sampled_layers(arch)
    layers = [layer for layer in layers if layer in arch.moe_layers] or layers
    return layers[len(layers) // 2]


def _inputs(setting: Setting, number: int) -> Arrays:
    """Returns the original's stream before a layer, on the drafts' calibration text and on the search text."""
    job = setting.job
    texts = {"calibration": job.brief().calibration, "search": job.search}

    def run() -> Arrays:
        ends = job.checkpoint.ends()
        states = {role: stream.embed(ends, windows) for role, windows in texts.items()}
        for layer in map(job.checkpoint.layer, range(number)):
            states = {role: stream.advance(layer, values) for role, values in states.items()}
        return states

    return job.workspace.arrays(store.key("block inputs", _VERSION, job.model, texts, number), run)


def _even_allocation(setting: Setting, recipe: Recipe, bits: float) -> BitAllocation:
    arch = setting.job.arch
    columns = [list(arch.matrices).index(name) for name, _ in arch.slots]
    widths = np.array([recipe.fitted(arch, name).widths([bits])[0] for name in arch.matrices])
    table = (arch.present * widths)[:, columns]
    return BitAllocation.unpredicted(arch, recipe, table, np.full(table.shape, "own"), setting.limits.table_bits)


def measure(setting: Setting, recipe: Recipe) -> Measurement:
    """Quantizes the block at `even_bits`. Its KL is scaled up by its share of the model's sensitivity."""
    bits = matrices.even_bits(setting, recipe)
    recipe = recipe.model_copy(update=_LEFT_OUT | _SWITCHED_OFF)
    key = store.key("block scores", _VERSION, setting.profile.key, recipe, bits)
    return setting.job.workspace.fact(key, functools.partial(_measure, setting, recipe, bits))


def _measure(setting: Setting, recipe: Recipe, bits: float) -> Measurement:
    job = setting.job
    number = _layer(setting)
    inputs = _inputs(setting, number)
    model = Compressed(job.brief(), setting.profile, _even_allocation(setting, recipe, bits))
    started = time.perf_counter()
    layer, stored = blockwise.quantize_alone(model, number, inputs["calibration"])
    seconds = time.perf_counter() - started

    states = stream.advance(layer, inputs["search"])
    for later in range(number + 1, job.arch.layers):
        states = stream.advance(job.checkpoint.layer(later), states)
    head = job.checkpoint.float32_head()
    kl = quality.compare(head, states, head, job.evaluator.reference(job.search), job.search)["kl"]
    sensitivity = setting.profile.sensitivity[..., 1].sum(1) + 1e-300
    decoding = stored[0].decoder.seconds if isinstance(stored[0], EncodedMatrix) else None
    return {
        "kl": (np.array(kl) * sensitivity.sum() / sensitivity[number]).tolist(),
        "groups": list(job.search_kinds or [mixture.NAMED] * len(kl)),
        "bytes": sum(map(running.stored_bytes, stored)),
        "weights": sum(int(np.prod(matrix.shape)) for matrix in stored),
        "seconds": seconds - (decoding or 0),
        "decode_seconds": decoding,
        "details": {"layer": number, "layer_kl": float(np.mean(kl))},
    }
