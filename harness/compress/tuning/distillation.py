"""Tunes all blocks' gains and the final norm together, on the KL to the original, one window at a time.

Beside the gains of its rows and columns, each matrix has one for the whole of it. A few windows show that one, where
the others take many. Like every other stage this holds one block at a time, unless all of them fit a CPU's memory.
"""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.compress.compressed import Compressed, block_entry
from harness.compress.tuning import block_tuning
from harness.compress.tuning.gains import BlockGains, Gains, no_gains, tied
from harness.evaluate.quality import LOGIT_ROWS
from harness.models.block import Block
from harness.plan import local, run_memory
from harness.runtime import stream
from harness.runtime.decoder import EmbedAndHead
from harness.runtime.streamed_block import exact
from harness.storage.artifact import PackedModel
from harness.storage.checkpoint import as_float32
from harness.workspace import arrays, store
from harness.workspace.arrays import Arrays
from harness.workspace.scan import scan

_WHOLE = "whole"  # Beside "rows" and "columns" in `Gains`: the log of a gain for each expert's whole matrix.
_WHOLE_RATE = 2.5  # Its step, over that of a row. Larger steps for the rows add more noise than they remove error.
_NORM = "norm"  # The final norm is tuned like a matrix with a row for each channel.


def _with_whole(gains: Gains) -> Gains:
    return {name: axes | {_WHOLE: jnp.zeros((len(axes["columns"]), 1))} for name, axes in gains.items()}


def _step_sizes(movable: Gains) -> Gains:
    """Adds the whole matrices to a mask of the gains. One can move if its rows can."""
    return {name: axes | {_WHOLE: _WHOLE_RATE * axes["rows"].max()} for name, axes in movable.items()}


def _merged(gains: Gains) -> Gains:
    """Moves each matrix's own gain into those of its rows."""
    return {name: {"rows": axes["rows"] + axes[_WHOLE], "columns": axes["columns"]} for name, axes in gains.items()}


@jax.jit
def _forward(block: Block, gains: Gains, x: jax.Array) -> jax.Array:
    return block_tuning.run(block, _merged(gains), x)


@jax.jit
def _backward(block: Block, gains: Gains, x: jax.Array, gradient: jax.Array) -> tuple[Gains, jax.Array]:
    return jax.vjp(functools.partial(_forward, block), gains, x)[1](gradient)


def _norm_factors(gains: Gains) -> jax.Array:
    return jnp.exp(_merged(gains)[_NORM]["rows"][0])


@jax.jit
def _head_backward(
    ends: EmbedAndHead, original: EmbedAndHead, gains: Gains, x: jax.Array, reference: jax.Array
) -> tuple[Gains, jax.Array]:
    """Returns the KL's gradient in the final norm's gains, and in the quantized model's last hidden states `x`."""
    logits, pull_back = jax.vjp(lambda gains, x: ends.head(ends.normed(x) * _norm_factors(gains)), gains, x)
    return pull_back(jax.nn.softmax(logits) - jax.nn.softmax(original.logits(reference)))


def distil(compressed: Compressed) -> None:
    """Stores the tuned blocks and final norm; or the untuned ones, if those have the lower KL on the search text."""
    job = compressed.job
    base = compressed.undistilled
    workspace = job.workspace
    if all(map(workspace.has, [*compressed.blocks, compressed.final_norm])):
        return
    model = base.model()
    untuned_kl = base.search_kl("Checking the untuned model").mean()
    block_gains, norm_gains = _Training(compressed, model).run(max(float(untuned_kl), 0))

    def tuned(layer: int) -> Arrays:
        matrices, vectors = model.block(layer)
        packed = BlockGains.of(compressed.allocation.recipe, job.arch, layer, matrices)
        return block_entry(packed.applied(_merged(block_gains[layer])), vectors)

    norm = job.arch.final_norm
    untuned_norm = {norm.name: np.asarray(model.bound_ends().vectors[norm.name])}
    weights = norm.gains(untuned_norm) * np.asarray(_norm_factors(norm_gains)) - norm.offset
    tuned_norm = {norm.name: weights.astype(untuned_norm[norm.name].dtype)}
    trial = compressed.packed(tuned, lambda: tuned_norm)
    kl = job.evaluator.streamed_kl(store.key("trial", 1, compressed.key), trial, job.search, "Checking the tuned model")
    helps = kl.mean() < untuned_kl
    workspace.put(compressed.final_norm, tuned_norm if helps else untuned_norm)
    for layer, block in enumerate(compressed.blocks):
        workspace.put(block, tuned(layer) if helps else workspace.get(base.blocks[layer]))


class _Stacked:
    """The gains of some layers with Adam's state, as arrays that have a row for each layer."""

    def __init__(self, start: Gains, layers: int) -> None:
        leaves, self._structure = jax.tree.flatten((start, block_tuning.ADAM.init(start)))
        self.arrays: Arrays = {str(i): np.stack([leaf] * layers) for i, leaf in enumerate(leaves)}

    def load(self, stored: Arrays) -> None:
        self.arrays = {name: np.array(stored[name]) for name in self.arrays}

    def _of_layer(self, layer: int) -> tuple[Gains, Any]:
        return jax.tree.unflatten(self._structure, [array[layer] for array in self.arrays.values()])

    def gains(self, layer: int) -> Gains:
        return self._of_layer(layer)[0]

    def descend(self, layer: int, gradients: list[Gains], free: Gains, rate: float) -> None:
        """Does `block_tuning.descend` for one layer."""
        leaves = jax.tree.leaves(block_tuning.descend(*self._of_layer(layer), gradients, free, rate))
        for array, leaf in zip(self.arrays.values(), leaves, strict=True):
            array[layer] = leaf


@dataclasses.dataclass
class _Training:
    """Trains the gains that turn `model` into `compressed`. Every step is stored, so that it can resume."""

    compressed: Compressed
    model: PackedModel

    def __post_init__(self) -> None:
        job = self.compressed.job
        self._layers = range(job.arch.layers)
        start = _with_whole(no_gains(job.arch.shapes))
        self._blocks = _Stacked(start, len(self._layers))
        self._norm = _Stacked(_with_whole(no_gains({_NORM: (1, job.arch.hidden, 1)})), 1)
        fixed = jax.tree.map(lambda _: jnp.zeros(()), start)  # For a matrix that a layer lacks.
        self._free = []
        self._sharing = []
        for layer in self._layers:
            packed = BlockGains.of(self.compressed.allocation.recipe, job.arch, layer, self.model.block(layer)[0])
            self._free.append(fixed | _step_sizes(packed.movable()))
            self._sharing.append(packed.sharing)
        self._ends = as_float32(self.model.bound_ends(lambda table: exact(kernels.dequantize(table))))
        self._original_head = job.checkpoint.float32_head()
        self._block: Callable[[int], Block] = lambda layer: self.model.layer(layer).whole()
        if jax.default_backend() == "cpu" and run_memory.kept_block_bytes(job.arch, local.cpu().memory):
            self._block = functools.cache(self._block)

    def run(self, kl: float) -> tuple[list[Gains], Gains]:
        """Returns each layer's gains, and the final norm's. `kl` is that of the untuned model."""
        job = self.compressed.job
        settings = self.compressed.allocation.recipe.distillation
        assert settings
        if settings.at_kl:
            settings = settings.model_copy(update={"rate": settings.rate * (kl / settings.at_kl) ** 0.5})
        steps = block_tuning.schedule(settings, np.arange(len(job.calibration)), job.seed, batch=1)
        used = np.unique([windows[0] for windows, _ in steps])
        reference = dict(zip(used, job.evaluator.reference(job.calibration[used]), strict=True)) if steps else {}
        done = [store.key("distilled", 2, self.compressed.key, i) for i in range(len(steps))]

        def step(number: int, state: Arrays) -> Arrays:
            self._load(state)
            (window,), rate = steps[number]
            self._step(job.calibration[window], reference[window], rate)
            job.workspace.put(done[number], self._state() if number == len(steps) - 1 else {"step": np.array([number])})
            return self._state()

        scan(job.workspace, "Distilling", [[key] for key in done], self._state, step)
        if steps:
            self._load(job.workspace.get(done[-1]))
        return [self._blocks.gains(layer) for layer in self._layers], self._norm.gains(0)

    def _state(self) -> Arrays:
        parts = {"blocks": self._blocks, "norm": self._norm}
        return {f"{part}.{name}": array for part, stacked in parts.items() for name, array in stacked.arrays.items()}

    def _load(self, state: Arrays) -> None:
        self._blocks.load(arrays.select(state, "blocks"))
        self._norm.load(arrays.select(state, "norm"))

    def _step(self, tokens: np.ndarray, reference: np.ndarray, rate: float) -> None:
        job = self.compressed.job
        with tempfile.TemporaryFile(dir=job.workspace.root) as spill:  # Every layer's input, for the way back.
            x = stream.embed(self._ends, tokens[None])[0]
            offsets = []
            for layer in self._layers:
                offsets.append(spill.tell())
                np.save(spill, x)
                x = np.asarray(_forward(self._block(layer), self._blocks.gains(layer), x))
            gradient = self._step_at_head(x, reference, rate)
            for layer in reversed(self._layers):
                spill.seek(offsets[layer])
                at_gains, gradient = _backward(self._block(layer), self._blocks.gains(layer), np.load(spill), gradient)
                self._blocks.descend(layer, [tied(at_gains, self._sharing[layer])], self._free[layer], rate)

    def _step_at_head(self, x: np.ndarray, reference: np.ndarray, rate: float) -> jax.Array:
        """Moves the final norm's gains, and returns the KL's gradient at `x`. It takes a few rows of logits at once."""
        gains = self._norm.gains(0)
        parts = (slice(i, i + LOGIT_ROWS) for i in range(0, len(x), LOGIT_ROWS))
        results = [_head_backward(self._ends, self._original_head, gains, x[part], reference[part]) for part in parts]
        free = _step_sizes(jax.tree.map(jnp.ones_like, gains))
        self._norm.descend(0, [at_gains for at_gains, _ in results], free, rate)
        return jnp.concatenate([at_x for _, at_x in results])
