"""Quantizes a model block by block, holding one block at a time.

Where Hessians come from the original model's activations, one sweep over the layers serves any number of models. A
recipe that corrects or tunes has a sweep of its own, with a second stream of activations from the blocks done so far.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from harness.compress import batching, moe_correction
from harness.compress.allocation.bit_allocation import Treatment
from harness.compress.calibration import hessians
from harness.compress.calibration.hessians import Trace
from harness.compress.compressed import Compressed, block_entry
from harness.compress.custom import hooks, running
from harness.compress.custom.hook_api import BlockInSweep
from harness.compress.operators import Correct, Keep, Pool
from harness.compress.operators.base import AnyArray, Importance
from harness.compress.quantize import HessianStats, QuantizeTask
from harness.compress.sensitivity import profile
from harness.compress.sensitivity.importance import at_distance, is_broad
from harness.compress.tuning import block_tuning, distillation
from harness.compress.tuning.gains import BlockGains
from harness.models.mixed_matrix import MixedMatrix
from harness.models.sublayers import Layer, Moe, Sublayer
from harness.models.weights import Matrix
from harness.plan import run_memory
from harness.runtime import stream
from harness.runtime.streamed_block import OUTPUT, StreamedBlock
from harness.storage.quantized.weight import Weight
from harness.workspace.arrays import Arrays
from harness.workspace.scan import scan

_NOT_KEPT = "the checkpoint lacked the codes that its config describes, so the weights were rounded to nearest"
_ORDINARY = 3.0  # Times the median token's norm.
_LEAST_GAIN_SHARE = 1e-4  # Of the mean squared gain of a norm: what a channel that it silences is taken to have.


def quantize_blocks(models: Sequence[Compressed]) -> None:
    """Quantizes and stores whichever of the models' blocks are not stored yet. They must share a job and a profile."""
    undistilled = [model.undistilled for model in models]
    sharing = collections.defaultdict(list)
    for model in undistilled:
        if not (recipe := model.allocation.recipe).sequential:
            shared = recipe.fold, recipe.distance_protection, recipe.encoder, model.calibration.tobytes()
            sharing[shared].append(model)
    for together in sharing.values():
        _sweep_independent(together)
    for model, base in zip(models, undistilled, strict=True):
        if model.allocation.recipe.sequential:
            _sweep_sequential(base)
        if model.allocation.recipe.distillation:
            distillation.distil(model.before_model_hook)
        if model.allocation.recipe.model_hook:
            hooks.refine_model(model)


@dataclasses.dataclass
class _BlockQuantizer:
    """Quantizes the matrices of one block, each treatment once."""

    model: Compressed
    number: int

    def __post_init__(self) -> None:
        self.original = self.model.original.layer(self.number)
        self._declared = self.original.declaration.matrices
        self._packed: dict[Treatment, tuple[running.Stored, str | None]] = {}
        self._decoder = running.new_decoder(self.model.allocation.recipe)
        self._coverage: list[int] = []
        self._importances = profile.importances(self.model.job.workspace, self.model.profile, self.number)

    def importance(self, matrix: Matrix, expert: int, broad: bool = False) -> Importance:
        """Returns how much each of a matrix's outputs matters, in the recipe's basis."""
        importance = self._importances(matrix.name, expert, broad)
        if matrix.feeds_scores and self.model.growth is not None:
            importance = at_distance(importance, self.model.growth[self.number])
        fold = self.model.original.fold
        return fold.importance(matrix, importance) if fold else importance

    @functools.cached_property
    def _published(self) -> Mapping[str, Sequence[Weight]]:
        return self.model.job.checkpoint.quantized_matrices(self.number)

    def _keep(self, treatment: Treatment) -> bool:
        """Repacks a matrix that is to keep its published codes, and returns whether it did."""
        if not isinstance(keep := treatment.steps.codebook, Keep) or treatment.matrix not in self._published:
            return False
        if packed := keep.repack(self._published[treatment.matrix][treatment.expert]):
            self._packed[treatment] = packed, None
        return bool(packed)

    def _task(
        self, treatment: Treatment, statistics: HessianStats | None, input_map: np.ndarray | None = None
    ) -> QuantizeTask:
        name, steps, bits, expert = treatment
        matrix = self._declared[name]
        weight = self.original.matrices[name](expert)
        if input_map is not None:
            weight = _product(weight, input_map)
        if statistics and not matrix.writes_stream:
            statistics = _with_output_drift(weight, statistics)
        importance = self.importance(matrix, expert, is_broad(steps))
        statistics = statistics if steps.calibrated else None
        return QuantizeTask(steps, weight, statistics, bits, self.model.job.seed, importance)

    def quantize(
        self,
        group: Sequence[Matrix],
        treatments: Iterable[Treatment],
        layer: StreamedBlock,
        inputs: Trace | None,
        target_error: np.ndarray | None = None,
    ) -> None:
        """Does the treatments of matrices that share an input. `inputs` is a trace of `layer`, if there is any text."""
        first = group[0]
        wanted = [each for each in dict.fromkeys(treatments) if self._declared[each.matrix] in group]
        wanted = [each for each in wanted if not self._keep(each)]
        if not wanted:
            return
        wanted.sort(key=lambda each: each.expert)
        by_expert = {expert: list(same) for expert, same in itertools.groupby(wanted, lambda each: each.expert)}
        statistics: Iterable[tuple[int, HessianStats | None]] = dict.fromkeys(by_expert).items()
        input_map = None
        if inputs:
            sublayer = layer.declaration.sublayer_of(first)
            target_error = target_error if any(each.steps.has(Correct) for each in wanted) else None
            if target_error is not None and (shared := moe_correction.shared_correction(wanted[0].steps, first)):
                assert isinstance(sublayer.op, Moe)
                input_map = moe_correction.input_map(
                    layer, sublayer.op, shared, inputs[sublayer.input_tap], target_error
                )
                target_error = None
            pool = any(each.steps.has(Pool) for each in wanted)
            window = self.model.calibration.shape[1]
            statistics = hessians.by_expert(layer, first, inputs, window, target_error, list(by_expert), pool)
            if isinstance(sublayer.op, Moe) and not first.writes_stream:
                self._coverage = [len(tokens) for tokens, _ in layer.routes(sublayer.op, inputs[sublayer.input_tap])]
        needs_room = not first.experts and any(run_memory.is_wide(matrix.rows, matrix.columns) for matrix in group)
        statistics = list(statistics) if needs_room else statistics  # While the layer is on the device.
        tasks = (self._task(each, hessian, input_map) for expert, hessian in statistics for each in by_expert[expert])
        lanes = batching.device_lanes(min(map(run_memory.lanes, group)))
        with contextlib.ExitStack() as room:
            if needs_room:
                room.enter_context(layer.unloaded())
                room.enter_context(self.original.unloaded())
            results = self.model.job.workers(functools.partial(running.fill, lanes=lanes), _batches(tasks, lanes))
            self._packed |= zip(wanted, itertools.chain.from_iterable(results), strict=True)
        self._packed |= {each: (self._packed[each][0], _NOT_KEPT) for each in wanted if each.steps.has(Keep)}

    def matrices(self, treatments: Sequence[Treatment]) -> dict[str, MixedMatrix]:
        """Returns the packed matrices of treatments that have been done."""
        packed = {(each.matrix, each.expert): self._packed[each][0] for each in treatments}
        declared = {each.matrix: self._declared[each.matrix] for each in treatments}
        return {
            name: running.joined(matrix, [packed.get((name, e)) for e in range(matrix.count)], self._decoder)
            for name, matrix in declared.items()
        }

    def refined(
        self, matrices: Mapping[str, MixedMatrix], layer: StreamedBlock, inputs: np.ndarray, targets: np.ndarray
    ) -> tuple[StreamedBlock, Mapping[str, MixedMatrix]]:
        """Returns the dequantized block and its matrices after the recipe's hook for a block, if it has one."""
        if not (hook := self.model.allocation.recipe.block_hook):
            return layer, matrices
        treatments = self.model.allocation.treatments(self.number)
        tasks = {(each.matrix, each.expert): self._task(each, None) for each in treatments}
        vectors = {name: np.asarray(vector) for name, vector in layer.block.vectors.items()}
        block = BlockInSweep(layer.arch, self.number, dict(matrices), vectors, inputs, targets, tasks)
        matrices, vectors = hooks.refine_block(hook, block)
        readers = {name: matrix.dequantize for name, matrix in matrices.items()}
        return layer.replaced(readers, {name: jnp.asarray(vector) for name, vector in vectors.items()}), matrices

    def entry(
        self, treatments: Sequence[Treatment], matrices: Mapping[str, MixedMatrix], layer: StreamedBlock
    ) -> Arrays:
        """Returns the block as the workspace stores it."""
        notes = filter(None, (self._packed[each][1] for each in treatments))
        coverage = self._coverage if any(each.steps.calibrated for each in treatments) else ()
        vectors = dict(layer.block.vectors)
        for name, matrix in matrices.items():  # A pruned expert adds nothing, not even a bias.
            if (bias := self._declared[name].bias) and None in matrix.formats:
                vectors[bias.name] *= np.array([[format is not None] for format in matrix.formats])
        return block_entry(matrices, vectors, notes, coverage)


def _batches(tasks: Iterator[QuantizeTask], size: int) -> Iterator[list[QuantizeTask]]:
    while batch := list(itertools.islice(tasks, size)):
        yield batch


def _with_output_drift(weight: AnyArray, statistics: HessianStats) -> HessianStats:
    """Turns the drift of a matrix's inputs into that of its outputs."""
    return statistics if statistics.drift is None else statistics._replace(drift=_product(weight, statistics.drift))


def _product(weight: AnyArray, other: AnyArray) -> np.ndarray:
    """Returns `weight @ other` in float32, computed on the device."""
    with batching.reserved(5 * 4 * weight.size + other.nbytes):
        return np.asarray(jnp.matmul(weight.astype(np.float32), other, precision="highest"))


def quantize_alone(model: Compressed, number: int, states: np.ndarray) -> tuple[StreamedBlock, list[MixedMatrix]]:
    """Quantizes one block as if all before it were exact, from its input on some calibration text. It is not tuned.

    Returns the dequantized block and its matrices, and stores neither.
    """
    quantizer = _BlockQuantizer(model, number)
    original = quantizer.original
    treatments = model.allocation.treatments(number)
    if model.allocation.recipe.sequential:
        targets = hessians.trace(original, states, _target_taps(original.declaration))
        layer, packed, _ = _quantize_in_turn(quantizer, treatments, {"theirs": states, "ours": states}, targets)
        layer, packed = quantizer.refined(packed, layer, states, targets[OUTPUT].reshape(states.shape))
        return layer, list(packed.values())
    inputs = hessians.trace(original, states)
    for group in original.declaration.inputs.values():
        quantizer.quantize(group, treatments, original, inputs)
    matrices = quantizer.matrices(treatments)
    return original.replaced({name: matrix.dequantize for name, matrix in matrices.items()}), list(matrices.values())


def _sweep_independent(models: Sequence[Compressed]) -> None:
    """Quantizes several models' blocks by the Hessians of the original's activations."""
    job = models[0].job
    layers = range(job.arch.layers)
    calibrated = any(
        each.steps.calibrated for model in models for i in layers for each in model.allocation.treatments(i)
    )

    def first() -> Arrays:
        return {"states": models[0].original.embed(models[0].calibration)} if calibrated else {}

    def step(number: int, state: Arrays) -> Arrays:
        quantizer = _BlockQuantizer(models[0], number)
        original = quantizer.original
        by_key = {model.blocks[number]: model.allocation.treatments(number) for model in models}
        missing = {key: treatments for key, treatments in by_key.items() if not job.workspace.has(key)}
        inputs = None
        if calibrated:
            inputs = hessians.trace(original, state["states"])
            state = {"states": inputs[OUTPUT].reshape(state["states"].shape)}
        for group in original.declaration.inputs.values() if missing else ():
            quantizer.quantize(group, itertools.chain(*missing.values()), original, inputs)
        for key, treatments in missing.items():
            job.workspace.put(key, quantizer.entry(treatments, quantizer.matrices(treatments), original))
        return state

    scan(job.workspace, "Compressing", [[model.blocks[layer] for model in models] for layer in layers], first, step)


def _first_tokens(calibration: np.ndarray, seed: int) -> np.ndarray:
    """Draws two windows of a text's tokens, each to begin a sequence: by their frequency, and evenly.

    A sequence's first token becomes the attention sink of all the others, but a text has only one in each window.
    """
    rng = np.random.default_rng(seed)
    return np.stack([rng.choice(pool, calibration.shape[1]) for pool in (calibration.ravel(), np.unique(calibration))])


def _sweep_sequential(model: Compressed) -> None:
    """Quantizes each block on the activations of the quantized blocks before it, aiming at the original's.

    The state has the original's residual stream as "theirs", and the quantized model's as "ours".
    """
    job = model.job
    packed = model.model()
    tuning = model.allocation.recipe.block_tuning
    hook = model.allocation.recipe.block_hook
    text = slice(len(model.calibration))
    lone = _first_tokens(model.calibration, job.seed) if model.allocation.recipe.first_tokens else model.calibration[:0]

    def first() -> Arrays:
        windows = np.concatenate([model.calibration, lone])
        return {"theirs": model.original.embed(windows), "ours": stream.embed(packed.bound_ends(), windows)}

    def store(number: int, state: Arrays) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Returns the original's output, and any taps of the stored block that are known."""
        quantizer = _BlockQuantizer(model, number)
        quantizer.original = quantizer.original.with_lone_windows(len(lone))
        treatments = model.allocation.treatments(number)
        declaration = quantizer.original.declaration
        targets = hessians.trace(quantizer.original, state["theirs"], _target_taps(declaration))
        goal = targets[OUTPUT].reshape(state["ours"].shape)
        known: dict[str, np.ndarray] = {}
        if not job.workspace.has(model.blocks[number]):
            layer, matrices, known = _quantize_in_turn(quantizer, treatments, state, targets)
            if tuning:
                last = declaration.sublayers[-1]
                writer = last.op.writer
                weights = np.mean([quantizer.importance(writer, e).diagonal for e in range(writer.count)], axis=0)
                if (
                    post := last.joint or last.post
                ):  # The importance is that before this norm, and the goal is after it.
                    squares = np.square(post.gains(layer.block.vectors))
                    weights = weights / np.maximum(squares, _LEAST_GAIN_SHARE * squares.mean() + 1e-30)
                known.clear()
                to_tune = BlockGains.of(model.allocation.recipe, job.arch, number, matrices)
                matrices = block_tuning.tune_block(
                    layer, to_tune, state["ours"][text], goal[text], weights, tuning, job.seed
                )
            if hook:
                known.clear()
                layer, matrices = quantizer.refined(matrices, layer, state["ours"][text], goal[text])
            job.workspace.put(model.blocks[number], quantizer.entry(treatments, matrices, layer))
        return goal, known

    def step(number: int, state: Arrays) -> Arrays:
        goal, known = store(number, state)
        layer = packed.layer(number).with_lone_windows(len(lone))
        if not (
            known or tuning or hook
        ):  # It was stored already. The same programs give the same bits as they did then.
            known = _trace_in_turn(layer, state["ours"], lambda layer, *_: layer)[1]
        output = hessians.trace(layer, state["ours"], [OUTPUT], known)[OUTPUT]
        return {"theirs": goal, "ours": output.reshape(goal.shape)}

    scan(job.workspace, "Compressing", [[key] for key in model.blocks], first, step)


def _result_taps(layer: Layer, sublayer: Sublayer) -> list[str]:
    """Returns the taps from which the error that a sublayer's writer should correct follows."""
    if sublayer.is_normed_after or sublayer is layer.sublayers[0]:
        return [sublayer.output_tap]
    is_last = sublayer is layer.feed_forward and layer.ends_in_sum
    return [OUTPUT] if is_last else [sublayer.output_tap, sublayer.stream_tap]


def _target_taps(layer: Layer) -> list[str]:
    """Returns the original's taps that a sequential sweep aims at."""
    taps: list[str] = []
    for sublayer in layer.sublayers:
        taps += [sublayer.tap_before(matrix) for matrix in sublayer.op.matrices if not matrix.writes_stream]
        taps += _result_taps(layer, sublayer)
    return list(dict.fromkeys([*taps, OUTPUT]))


# Is given a block, a sublayer, matrices that share an input, and their taps. It may replace those in the block.
_Visitor = Callable[[StreamedBlock, Sublayer, Sequence[Matrix], dict[str, np.ndarray]], StreamedBlock]


def _trace_in_turn(layer: StreamedBlock, x: np.ndarray, visit: _Visitor) -> tuple[StreamedBlock, dict[str, np.ndarray]]:
    """Visits each group of matrices that share an input, in order, with the activations that the block then gives.

    Returns the block after the last visit, and taps that still hold for it. Those save tracing from the start again.
    """
    known: dict[str, np.ndarray] = {}
    previous: Sublayer | None = None
    for sublayer in layer.declaration.sublayers:
        wanted = [previous.output_tap, sublayer.input_tap] if previous else [sublayer.input_tap]
        taps = hessians.trace(layer, x, wanted, known)
        outputs = {earlier.output_tap for earlier in layer.declaration.sublayers}
        known = {name: values for name, values in known.items() if name in outputs} | taps if previous else {}
        layer = visit(layer, sublayer, sublayer.op.readers, taps)
        for matrix in (matrix for matrix in sublayer.op.matrices if matrix.latent):
            layer = visit(layer, sublayer, [matrix], hessians.trace(layer, x, [sublayer.tap_before(matrix)], known))
        results = _result_taps(layer.declaration, sublayer)
        taps = known | hessians.trace(layer, x, [sublayer.inner_tap, *results], known)
        layer = visit(layer, sublayer, [sublayer.op.writer], taps)
        known = {name: values for name, values in taps.items() if name not in results}
        previous = sublayer
    return layer, known


def _token_weights(*streams: np.ndarray) -> np.ndarray:
    """Returns weights [tokens, 1] that play down tokens with massive activations in the error correction.

    Every reader normalizes the stream. Such a token has a vast error that hardly matters, and a fit to it would ruin
    the others.
    """
    sizes = np.max([np.linalg.norm(x, axis=-1).reshape(-1, 1) for x in streams], axis=0)
    return np.minimum(_ORDINARY * np.median(sizes) / (sizes + 1e-30), 1) ** 2


def _quantize_in_turn(
    quantizer: _BlockQuantizer, treatments: Sequence[Treatment], state: Arrays, targets: dict[str, np.ndarray]
) -> tuple[StreamedBlock, Mapping[str, MixedMatrix], dict[str, np.ndarray]]:
    """Quantizes each group of matrices on the inputs that the quantized ones before it give.

    A reader corrects the error in its input. A writer corrects all the error of the residual stream after it, unless a
    norm follows it: it then corrects only its own output's. `targets` is the original's trace, and is used up.

    Returns:
        The dequantized block, its packed matrices, and taps that still hold for it.
    """
    declaration = quantizer.original.declaration
    matrices: dict[str, MixedMatrix] = {}
    hidden = quantizer.original.arch.hidden
    token_weights = _token_weights(state["theirs"][..., :hidden], targets[OUTPUT][..., :hidden])

    def writer_error(sublayer: Sublayer, taps: dict[str, np.ndarray]) -> np.ndarray:
        if sublayer.is_normed_after:
            return targets.pop(sublayer.output_tap) - taps.pop(sublayer.output_tap)
        if OUTPUT in _result_taps(declaration, sublayer):
            return (targets[OUTPUT] - taps.pop(OUTPUT)) / sublayer.scale
        if sublayer is declaration.sublayers[0]:
            drift = (state["theirs"] - state["ours"]).reshape(targets[OUTPUT].shape)
        else:
            drift = targets.pop(sublayer.stream_tap) - taps.pop(sublayer.stream_tap)
        return drift / sublayer.scale + targets.pop(sublayer.output_tap) - taps.pop(sublayer.output_tap)

    def visit(
        layer: StreamedBlock, sublayer: Sublayer, group: Sequence[Matrix], taps: dict[str, np.ndarray]
    ) -> StreamedBlock:
        if group[0].writes_stream:
            error = writer_error(sublayer, taps) * token_weights
        else:
            tap = sublayer.tap_before(group[0])
            error = targets.pop(tap) - taps[tap]
            if isinstance(sublayer.op, Moe) and quantizer.model.allocation.recipe.router_alignment:
                layer = moe_correction.with_aligned_router(layer, sublayer.op, taps[sublayer.input_tap], error)
        quantizer.quantize(group, treatments, layer, taps, error)
        packed = quantizer.matrices([each for each in treatments if declaration.matrices[each.matrix] in group])
        matrices.update(packed)
        return layer.replaced({name: matrix.dequantize for name, matrix in packed.items()})

    layer, known = _trace_in_turn(quantizer.original, state["ours"], visit)
    return layer, matrices, known
