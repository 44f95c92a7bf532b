"""The streamed sweeps, which compress a model block by block.

Where statistics come from the original model's activations, one sweep serves any number of designs. A recipe that
corrects or tunes has a sweep of its own, with a second stream of activations from the blocks packed so far.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness.compress import distillation, moments, profile, quantize, tuning
from harness.compress.compressed import Compressed, block_entry
from harness.compress.design import Treatment
from harness.compress.importance import is_broad
from harness.compress.operators.base import Importance
from harness.compress.quantize import Moment
from harness.compress.recipe import CLASSES
from harness.models import stream
from harness.models.block import Block
from harness.models.linear import dequantized
from harness.workspace.arrays import Arrays
from harness.workspace.scan import scan


def sweep(wanted: Sequence[Compressed]) -> None:
    """Stores whichever of their blocks are not stored yet. They must have one job and one profile."""
    swept = [one.undistilled for one in wanted]
    for fold in (False, True):
        if together := [one for one in swept if one.design.recipe.fold == fold and not one.design.recipe.sequential]:
            _independent(together)
    for one, base in zip(wanted, swept, strict=True):
        if one.design.recipe.sequential:
            _sequential(base)
        if one.design.recipe.distillation:
            distillation.distil(one)


@dataclasses.dataclass
class _Layer:
    """Packs the matrices of one block, each treatment once."""

    one: Compressed
    number: int

    def __post_init__(self) -> None:
        self.block = self.one.original.block(self.number)
        self.packed: dict[Treatment, kernels.Packed] = {}
        self._notes: dict[Treatment, list[str]] = {}
        self._importances = functools.cache(
            functools.partial(profile.importances, self.one.job.workspace, self.one.profile, self.number)
        )

    def importance(self, matrix: str, expert: int, broad: bool = False) -> Importance:
        own, fold = Importance(*(array[expert] for array in self._importances(broad)[matrix])), self.one.original.fold
        return fold.importance(matrix, own) if fold else own

    def pack(self, treatments: Iterable[Treatment], statistics: Iterable[tuple[int, Moment | None]]) -> None:
        """Treatments of one class of tensor, given each expert's moment in turn."""
        parts: dict[Treatment, list[tuple[kernels.Packed, str | None]]] = {t: [] for t in treatments}
        for expert, shared in statistics:
            for (name, steps, bits), results in parts.items():
                weight, moment = self.block.weight(name, expert), shared if steps.calibrated else None
                if moment and moment.drift is not None and name not in ("o", "down"):  # It is the inputs' drift.
                    moment = moment._replace(drift=jnp.matmul(weight, moment.drift, precision="highest"))
                importance = self.importance(name, expert, is_broad(steps))
                results.append(quantize.quantize(steps, weight, moment, bits, self.one.job.seed, importance))
        for treatment, results in parts.items():
            self.packed[treatment] = quantize.join([packed for packed, _ in results])
            self._notes[treatment] = [note for _, note in results if note]

    def entry(self, treatments: Sequence[Treatment]) -> Arrays:
        notes = (note for t in treatments for note in self._notes[t])
        return block_entry({t.matrix: self.packed[t] for t in treatments}, self.block.vectors, notes)


def _independent(wanted: Sequence[Compressed]) -> None:
    job, layers = wanted[0].job, range(wanted[0].job.arch.layers)
    calibrated = any(t.steps.calibrated for one in wanted for i in layers for t in one.design.treatments(i))

    def first() -> Arrays:
        return {"states": wanted[0].original.embed(job.calibration)} if calibrated else {}

    def step(number: int, state: Arrays) -> Arrays:
        layer, inputs = _Layer(wanted[0], number), {}
        designs = {one.blocks[number]: one.design.treatments(number) for one in wanted}
        missing = {key: treatments for key, treatments in designs.items() if not job.workspace.has(key)}
        if calibrated:
            inputs = moments.trace(layer.block, state["states"])
            state = {"states": inputs["output"].reshape(state["states"].shape)}
        for tensors, matrices in CLASSES.items() if missing else ():
            no_statistics = ((expert, None) for expert in range(job.arch.matrices[matrices[0]][0]))
            layer.pack(
                (t for treatments in missing.values() for t in treatments if t.matrix in matrices),
                moments.moments(layer.block, tensors, inputs, job.calibration.shape[1])
                if calibrated
                else no_statistics,
            )
        for key, treatments in missing.items():
            job.workspace.put(key, layer.entry(treatments))
        return state

    scan(job.workspace, "Compressing", [[one.blocks[layer] for one in wanted] for layer in layers], first, step)


def _sequential(one: Compressed) -> None:
    job, model = one.job, one.model()

    def first() -> Arrays:
        return {
            "theirs": one.original.embed(job.calibration),
            "ours": stream.embed(model.bound_ends(), job.calibration),
        }

    def step(number: int, state: Arrays) -> Arrays:
        layer, treatments, shape = _Layer(one, number), one.design.treatments(number), state["ours"].shape
        theirs = moments.trace(layer.block, state["theirs"], ("attention_in", "o", "mlp_in", "output"))
        goal = theirs["output"].reshape(shape)
        known: dict[str, np.ndarray] = {}
        if not job.workspace.has(one.blocks[number]):
            block, known = _pack_in_turn(layer, treatments, state, theirs)
            if settings := one.design.recipe.block_tuning:
                weights = np.mean([layer.importance("down", e).diagonal for e in range(job.arch.experts or 1)], axis=0)
                matrices = {t.matrix: layer.packed[t] for t in treatments}
                known.clear()
                tuned = tuning.tune_block(block, matrices, state["ours"], goal, weights, settings, job.seed)
                layer.packed |= {t: tuned[t.matrix] for t in treatments}
            job.workspace.put(one.blocks[number], layer.entry(treatments))
        block = model.dense_block(number)
        if not (known or one.design.recipe.block_tuning):
            known = _retraced(block, state["ours"])
        ours = moments.trace(block, state["ours"], ("output",), known)["output"]
        return {"theirs": goal, "ours": ours.reshape(shape)}

    scan(job.workspace, "Compressing", [[key] for key in one.blocks], first, step)


def _retraced(block: Block, x: np.ndarray) -> dict[str, np.ndarray]:
    """The taps of a block that was stored already. They take the same programs as below, and so have the same bits."""
    taps = moments.trace(block, x, ("o", "mlp_in"), {"mixed": moments.trace(block, x, ("mixed", "o"))["mixed"]})
    taps |= moments.trace(block, x, ("middle", "output"), taps)
    del taps["output"]
    return taps


def _pack_in_turn(
    layer: _Layer, treatments: Sequence[Treatment], state: Arrays, theirs: dict[str, np.ndarray]
) -> tuple[Block, dict[str, np.ndarray]]:
    """Each class sees the inputs that the packed ones before it give. Returns the block, and taps that still hold.

    A matrix that reads the residual stream makes up for what its inputs lack. One that writes to it makes up for all
    that the stream lacks after it.
    """
    block, x, scale = layer.block, state["ours"], layer.block.arch.residual_scale

    def pack(tensors: str, inputs: moments.Trace, lack: np.ndarray) -> Block:
        own = [t for t in treatments if t.matrix in CLASSES[tensors]]
        layer.pack(own, moments.moments(block, tensors, inputs, x.shape[1], lack))
        return block.with_matrices({t.matrix: dequantized(jax.device_put(layer.packed[t])) for t in own})

    taps = moments.trace(block, x, ("attention_in",))
    block = pack("qkv", taps, theirs.pop("attention_in") - taps["attention_in"])
    taps = moments.trace(block, x, ("mixed", "o"))
    lack = (state["theirs"] - x).reshape(-1, x.shape[2]) / scale + theirs.pop("o") - taps.pop("o")
    block = pack("o", taps, lack)
    taps = moments.trace(block, x, ("o", "mlp_in"), taps)
    block = pack("gate_up", taps, theirs.pop("mlp_in") - taps["mlp_in"])
    taps |= moments.trace(block, x, ("middle", "output"), taps)
    lack = (theirs["output"] - taps.pop("output")) / scale
    return pack("down", taps, lack), taps
