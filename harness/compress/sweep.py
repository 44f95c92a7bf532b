"""The streamed sweep: compresses the model block by block, for several designs at once.

Statistics come from the original model's activations. So all designs share them, and a packed block
depends on no other block's widths: it is stored under its own steps and widths, and found again by
any design that has the same.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

import harness_kernels as kernels
from harness.compress import data_free, moments, quantize, sizes
from harness.compress.job import Job
from harness.compress.proxy import Design
from harness.compress.recipe import CLASSES, Steps
from harness.models import artifact, stream
from harness.models.architecture import MATRICES
from harness.models.block import Block
from harness.workspace import store
from harness.workspace.arrays import Arrays
from harness.workspace.scan import scan

_VERSION = 1
_NOTES = "notes"  # Stored beside a block's arrays, as lines of UTF-8.

Treatment = tuple[str, Steps, int]  # A matrix, its steps and its width.


@dataclasses.dataclass(frozen=True)
class Compressed:
    """A design, and the keys under which its packed weights are stored."""

    job: Job
    design: Design
    embedding_bits: int

    def treatments(self, layer: int) -> list[Treatment]:
        widths = self.design.bits[layer].tolist()
        return [(name, self.design.recipe.steps(name), bits) for name, bits in zip(MATRICES, widths, strict=True)]

    @functools.cached_property
    def blocks(self) -> list[store.Key]:
        return [self.job.key("block", _VERSION, i, self.treatments(i)) for i in range(self.job.arch.layers)]

    @property
    def ends(self) -> store.Key:
        return store.key("ends", _VERSION, self.job.model, self.embedding_bits)

    @property
    def key(self) -> store.Key:
        return store.key("compressed", 1, self.blocks, self.ends)

    def model(self) -> artifact.PackedModel:
        """The packed weights, after `sweep` has stored them."""
        job = self.job

        def block(layer: int) -> Arrays:
            return {name: a for name, a in job.workspace.get(self.blocks[layer]).items() if name != _NOTES}

        def ends() -> Arrays:
            return job.workspace.arrays(self.ends, lambda: data_free.pack_ends(job.checkpoint, self.embedding_bits))

        blocks = ({name: s.format(bits) for name, s, bits in self.treatments(i)} for i in range(job.arch.layers))
        formats = artifact.Formats(tuple(blocks), sizes.table_format(self.embedding_bits))
        return artifact.PackedModel(job.arch, formats, block, ends)

    def notes(self) -> list[str]:
        """What the sweep had to work around."""
        workspace = self.job.workspace

        def count() -> dict[str, int]:
            texts = (workspace.get(key).get(_NOTES, np.empty(0)).tobytes().decode() for key in self.blocks)
            return collections.Counter(line for text in texts for line in text.splitlines())

        counts = workspace.fact(store.key("workarounds", 1, self.key), count)
        total = self.job.arch.layers * sum(count for count, _, _ in self.job.arch.matrices.values())
        return [f"In {count} of {total} matrices, {note}." for note, count in sorted(counts.items())]


def sweep(job: Job, wanted: Sequence[Compressed]) -> None:
    """Stores whichever of their blocks are not stored yet."""
    calibrated = any(steps.calibrated for one in wanted for _, steps, _ in one.treatments(0))

    def first() -> Arrays:
        return {"states": stream.embed(job.checkpoint.ends(), job.calibration)} if calibrated else {}

    def step(layer: int, state: Arrays) -> Arrays:
        block = job.checkpoint.block(layer)
        missing = {
            one.blocks[layer]: one.treatments(layer) for one in wanted if not job.workspace.has(one.blocks[layer])
        }
        inputs = None
        if calibrated:
            state["states"], inputs = moments.trace(block, state["states"])
        if missing:
            _compress_block(job, block, inputs, missing)
        return state

    outputs = [[one.blocks[layer] for one in wanted] for layer in range(job.arch.layers)]
    scan(job.workspace, "Compressing", outputs, first, step)


def _compress_block(
    job: Job, block: Block, inputs: moments.Trace | None, missing: Mapping[store.Key, list[Treatment]]
) -> None:
    parts: dict[Treatment, list[tuple[kernels.Packed, str | None]]] = {t: [] for ts in missing.values() for t in ts}
    for tensors, expert, moment in _statistics(block, inputs):
        for (name, steps, bits), results in parts.items():
            if name in CLASSES[tensors]:
                weight = np.asarray(block.weight(name, expert))
                results.append(quantize.quantize(steps, weight, moment if steps.calibrated else None, bits, job.seed))
    for key, treatments in missing.items():
        matrices = {t[0]: quantize.join([packed for packed, _ in parts[t]]) for t in treatments}
        stored = artifact.flatten(matrices) | block.vectors
        if notes := "\n".join(note for t in treatments for _, note in parts[t] if note):
            stored[_NOTES] = np.frombuffer(notes.encode(), np.uint8)
        job.workspace.put(key, stored)


def _statistics(block: Block, inputs: moments.Trace | None) -> Iterator[tuple[str, int, quantize.Moment | None]]:
    if inputs is not None:
        return moments.moments(block, inputs)
    counts = {tensors: block.arch.matrices[matrices[0]][0] for tensors, matrices in CLASSES.items()}
    return ((tensors, expert, None) for tensors, count in counts.items() for expert in range(count))
