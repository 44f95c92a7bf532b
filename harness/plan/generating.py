"""How a model is held while it generates replies for an evaluation, and how long that takes."""

import math
from typing import Literal

from harness.models.architecture import Architecture
from harness.plan.machine import Machine
from harness.plan.rates import assumed, sequence_bytes
from harness.plan.run_memory import WORKING_BYTES, is_streamed, shards_on
from harness.plan.work import READ_RATE, Work

# How an unpacked checkpoint generates. All but "8-bit" compute with its own weights, in float32.
Form = Literal["float32", "stored", "8-bit", "streamed"]

_WEIGHTS_SHARE = 0.7  # Of a device's memory. The KV caches may fill it up to `_TOTAL_SHARE`.
_TOTAL_SHARE = 0.85
_CPU_SLOTS = 16
_GPU_SLOTS = 32
_STREAMED_SLOTS = 512  # Each step reads the whole checkpoint, so it should serve as many replies as fit.
_CPU_BANDWIDTH_PER_CORE = 10e9
_SLOT_LAYER_SECONDS = 30e-6  # On a CPU, each sequence has an attention call of its own in each layer.


def _room(machine: Machine, share: float) -> float:
    """Returns the bytes that one device can spare. A host keeps half of its memory for other work."""
    memory = machine.card.memory if machine.card else (machine.host_memory or math.inf) / 2
    return share * memory - WORKING_BYTES


def held_bytes(arch: Architecture, machine: Machine, form: Form) -> int:
    """Returns the bytes of weights that a device holds while a checkpoint generates in that form."""
    return {
        "float32": 4 * arch.parameters,
        "stored": arch.original_itemsize * arch.parameters,
        "8-bit": arch.parameters // shards_on(arch, machine),
        "streamed": arch.original_itemsize * (arch.table_weights + 2 * arch.largest_block_weights),
    }[form]


def form_of(arch: Architecture, machine: Machine) -> Form:
    """Returns the best form that fits: the checkpoint's own weights, else an 8-bit copy, else one block at a time."""
    forms: list[Form] = ["stored"] if machine.cards else ["float32", "stored"]  # A CPU is slow to widen weights.
    if WORKING_BYTES + arch.parameters <= (machine.host_memory or math.inf):  # The copy is made on the host.
        forms.append("8-bit")
    room = _room(machine, _WEIGHTS_SHARE)
    return next((form for form in forms if held_bytes(arch, machine, form) <= room), "streamed")


def slots(arch: Architecture, machine: Machine, weight_bytes: int, positions: int, *, streamed: bool = False) -> int:
    """Returns how many replies are generated at once, given the weights on a device and the tokens of the longest."""
    most = _STREAMED_SLOTS if streamed else _GPU_SLOTS if machine.cards else _CPU_SLOTS
    fitting = (_room(machine, _TOTAL_SHARE) - weight_bytes) / sequence_bytes(arch, positions)
    return int(max(min(most, fitting), 1))


def seconds(
    work: Work,
    replies: int,
    prompt_tokens: int,
    reply_tokens: int,
    packed_bytes: int | None = None,
    *,
    is_exl3: bool = False,
) -> float:
    """Predicts one model's time for replies of these mean lengths: a packed one of that size, or else the original."""
    arch, machine = work.arch, work.machine
    if not replies:
        return 0.0
    form = None if packed_bytes else form_of(arch, machine)
    weight_bytes = held_bytes(arch, machine, form) if form else (packed_bytes or 0) // shards_on(arch, machine)
    streamed = is_streamed(arch, packed_bytes, machine, work.window) if packed_bytes else form == "streamed"
    weight_bytes = held_bytes(arch, machine, "streamed") if streamed else weight_bytes
    one_reading = packed_bytes / READ_RATE if packed_bytes else work.reading
    batch = slots(arch, machine, weight_bytes, prompt_tokens + 2 * reply_tokens, streamed=streamed)
    steps = (replies / batch + 1) * reply_tokens  # The last replies finish in a batch that is partly empty.
    if machine.card:
        card = assumed(machine.card, machine.figures)
        bandwidth = card.bandwidth
        between_matmuls = steps * card.fixed_seconds(arch, batch, shards_on(arch, machine))
    else:
        bandwidth = _CPU_BANDWIDTH_PER_CORE * machine.cores
        between_matmuls = replies * reply_tokens * arch.layers * _SLOT_LAYER_SECONDS
    reading = steps * (one_reading if streamed else weight_bytes / bandwidth)
    matmuls = work.generation_matmuls(replies * prompt_tokens, replies * reply_tokens)
    matmuls += work.exl3_decoding(steps + replies, batch) if is_exl3 else 0
    return (weight_bytes / READ_RATE if packed_bytes else work.reading) + reading + between_matmuls + matmuls
