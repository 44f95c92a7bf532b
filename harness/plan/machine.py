"""The machine that does a run: this one, or one that has the spec's hardware."""

import dataclasses
import os
import subprocess

from harness.plan import local
from harness.plan.devices import Device
from harness.quantities import MIB


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    cores: int = 1  # They count only where there are no cards.
    host_memory: int | None = None  # None where it is not known.
    cards: int = 0
    card: Device | None = None


def here() -> Machine:
    card = local.gpu()
    cards = max(len(free_card_memory()), 1) if card else 0
    return Machine(cores=local.cores(), host_memory=local.cpu().memory, cards=cards, card=card)


def free_card_memory() -> list[int]:
    """For each GPU that the environment lets this process use. JAX claims nearly all of it on starting."""
    if local.gpu() is None:
        return []
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    query += [f"--id={visible}"] if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) else []
    lines = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    return [int(line) * MIB for line in lines if line.strip().isdigit()]
