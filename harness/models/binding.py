"""The compile stage: binds stored weights to the kernels and the devices."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from harness.models import mixed
from harness.models.decoder import Decoder, Ends, Tower
from harness.models.linear import Quantized
from harness.models.mixed import ExpertFormats, Mixed
from harness.workspace.arrays import Arrays


def decoder(
    ends: Ends,
    formats: Sequence[Mapping[str, ExpertFormats]],
    block: Callable[[int], tuple[dict[str, Mixed], Arrays]],
) -> Decoder:
    arch, blocks = ends.arch, [block(layer) for layer in range(len(formats))]
    matrices = {name: _stack([packed.pop(name) for packed, _ in blocks]) for name in arch.matrices}
    vectors = {name: jnp.asarray(np.stack([own[name] for _, own in blocks]), jnp.float32) for name in arch.vectors}
    return Decoder(ends, Tower(arch, matrices, vectors))


def _stack(layers: Sequence[Mixed]) -> Quantized:
    """One matrix of every layer, gathered into a stack for each format."""
    formats = [format for layer in layers for format in layer.formats]
    stacks, (stack, place) = [], np.full((2, len(formats)), -1, np.int32)
    for number, format in enumerate(mixed.distinct(formats)):
        members = mixed.members(formats, format)
        stack[members], place[members] = number, np.arange(len(members))
        stacks.append(jax.device_put(mixed.join([layer.stacks[format] for layer in layers if format in layer.stacks])))
    return Quantized(stacks, stack.reshape(len(layers), -1), place.reshape(len(layers), -1))
