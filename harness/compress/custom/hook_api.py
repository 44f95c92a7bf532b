"""What a method's `refine_block` and `refine_model` are given, inside the sandbox. docs/try.md describes them.

A hook changes these objects in place. Only the packed arrays and the vectors go back, and their sizes are fixed.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from harness.compress import quantize
from harness.compress.calibration import hessians
from harness.compress.custom import hosted
from harness.compress.operators import Pool
from harness.compress.operators.base import AnyArray
from harness.compress.quantize import QuantizeTask
from harness.compress.tuning import block_tuning
from harness.compress.tuning.gains import with_gains
from harness.models.architecture import Architecture
from harness.models.block import Block
from harness.models.linear import Dense
from harness.models.mixed_matrix import MixedMatrix
from harness.runtime.decoder import EmbedAndHead
from harness.runtime.streamed_block import StreamedBlock
from harness.sandbox.code import MethodError
from harness.sandbox.wire import Message
from harness.storage import artifact
from harness.workspace.arrays import Arrays


@dataclasses.dataclass
class PackedBlock:
    """One quantized layer."""

    arch: Architecture
    number: int
    matrices: dict[str, MixedMatrix]
    vectors: Arrays  # Norms, biases and routers.

    def weights(self) -> dict[str, Float[jax.Array, "experts rows columns"]]:
        """Returns the dequantized matrices. A dense one is a single expert."""
        return {
            name: jnp.stack([matrix.dequantize(expert) for expert in range(matrix.shape[0])])
            for name, matrix in self.matrices.items()
        }

    def run(self, weights: Mapping[str, jax.Array], x: Float[jax.Array, "t hidden"]) -> Float[jax.Array, "t hidden"]:
        """Runs a window through the layer, differentiably. `weights` has every matrix, and any vectors to replace."""
        matrices = {name: Dense(weights[name]) for name in self.matrices}
        vectors = {name: weights.get(name, vector) for name, vector in self.vectors.items()}
        return block_tuning.run(Block.of(self.arch, self.number, matrices, vectors), {}, x)

    def scale(self, name: str, rows: AnyArray | float = 1.0, columns: AnyArray | float = 1.0) -> None:
        """Multiplies a matrix's rows and columns by positive factors, which its stored scales absorb."""
        matrix = self.matrices[name]
        count, height, width = matrix.shape
        logs = {
            "rows": jnp.log(jnp.ones((count, height)) * rows),
            "columns": jnp.log(jnp.ones((count, width)) * columns),
        }
        if logs["columns"].any() and not all(format.scaled for format in matrix.stacks):
            raise MethodError(f"{name} stores no factors for its columns. Give the recipe the operator `scale`")
        self.matrices[name] = with_gains(matrix, logs)

    def _arrays(self, like: Arrays) -> Arrays:
        """Returns all that is stored of the layer, with the vectors in the types of `like`."""
        vectors = {name: np.asarray(self.vectors[name]).astype(vector.dtype) for name, vector in like.items()}
        return artifact.flatten(self.matrices) | vectors


@dataclasses.dataclass
class BlockInSweep(PackedBlock):
    """The layer that has just been quantized, with the calibration text as it gets there."""

    inputs: Float[np.ndarray, "windows t hidden"]  # From the quantized layers before it.
    targets: Float[np.ndarray, "windows t hidden"]  # The original model's stream after this layer.
    tasks: dict[tuple[str, int], QuantizeTask]  # By matrix and expert, without statistics. A pruned expert has none.

    def original(self, name: str, expert: int = 0) -> Float[np.ndarray, "rows columns"]:
        """Returns a matrix as it was before quantization."""
        return np.asarray(self.tasks[name, expert].weight, np.float32)

    def requantize(self, name: str, weight: Float[AnyArray, "rows columns"], expert: int = 0) -> None:
        """Stores `weight` in place of a matrix, by the same steps and bits, for the inputs that it now gets."""
        task = self.tasks[name, expert]
        readers = {each: matrix.dequantize for each, matrix in self.matrices.items()}
        layer = StreamedBlock(self.arch, self.number, readers, self.vectors)
        moment = None
        if task.steps.calibrated:
            taps = hessians.trace(layer, self.inputs, hessians.input_taps(layer.declaration))
            declared = layer.declaration.matrices[name]
            window = self.inputs.shape[1]
            ((_, moment),) = hessians.by_expert(layer, declared, taps, window, None, [expert], task.steps.has(Pool))
        ((packed, _),) = quantize.fill([task._replace(weight=np.asarray(weight, np.float32), moment=moment)])
        old = self.matrices[name]
        self.matrices[name] = MixedMatrix.of([packed if e == expert else old.expert(e) for e in range(old.shape[0])])


@dataclasses.dataclass
class QuantizedModel:
    """All quantized layers, with the calibration text at both ends."""

    blocks: Sequence[PackedBlock]
    inputs: Float[np.ndarray, "windows t hidden"]  # The first layer's.
    targets: Float[np.ndarray, "windows t hidden"]  # The original model's stream after its last layer.
    head: EmbedAndHead
    original_head: EmbedAndHead

    def kl(self, x: Float[jax.Array, "t hidden"], target: Float[jax.Array, "t hidden"]) -> jax.Array:
        """Returns the mean KL to the original, differentiably, from the last layer's output and a row of `targets`."""
        expected = jax.nn.log_softmax(self.original_head.logits(target))
        return (jnp.exp(expected) * (expected - jax.nn.log_softmax(self.head.logits(x)))).sum(-1).mean()


def refine_block(module: ModuleType, block: BlockInSweep) -> Message:
    """Calls the file's hook, and returns the layer's arrays."""
    vectors = dict(block.vectors)
    block.tasks = {key: task._replace(steps=hosted.real_steps(module, task.steps)) for key, task in block.tasks.items()}
    module.refine_block(block)
    return Message(None, block._arrays(vectors))


def refine_model(module: ModuleType, model: QuantizedModel) -> Message:
    """Calls the file's hook, and returns all layers' arrays, each under its layer's number."""
    before = [(block, dict(block.vectors)) for block in model.blocks]
    model.head, model.original_head = jax.device_put((model.head, model.original_head))
    module.refine_model(model)
    layers = ((block.number, block._arrays(vectors)) for block, vectors in before)
    return Message(None, {f"{number}.{name}": array for number, arrays in layers for name, array in arrays.items()})
