"""Quick 8-bit copies of whole models, which need no text."""

import numpy as np

import harness_kernels as kernels
from harness import progress
from harness.compress import quantize, sizes, tables
from harness.models import artifact
from harness.models.checkpoint import Checkpoint
from harness.models.decoder import Decoder
from harness.models.mixed import Mixed
from harness.models.spread import spread


def eight_bit_decoder(checkpoint: Checkpoint, title: str) -> Decoder:
    """A near copy that is a quarter of the size of float32, and faster: for writing text, not for measuring."""
    arch, steps, blocks = checkpoint.arch, sizes.QUICK_STEPS, []

    def pack(weight: np.ndarray) -> kernels.Packed:
        return quantize.quantize(steps, weight, None, 8, 0)[0]

    for layer in progress.track(range(arch.layers), title):
        weights: dict[str, Mixed | np.ndarray] = {}
        for name, value in checkpoint.block_arrays(layer).items():
            is_matrix = name in arch.matrices
            weights[name] = Mixed.of(list(spread(pack, value))) if is_matrix else value
        blocks.append(artifact.flatten(weights))
    block = {name: (steps.format(8),) * count for name, (count, _, _) in arch.matrices.items()}
    formats = artifact.Formats((block,) * arch.layers, steps.format(8))
    return artifact.PackedModel(arch, formats, blocks.__getitem__, lambda: tables.pack_ends(checkpoint, 8)).decoder()
