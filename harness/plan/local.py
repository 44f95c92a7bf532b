"""Inspects this machine without starting JAX, which would claim a GPU's memory."""

import math
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Literal

import psutil

from harness.common import cgroups, cpus
from harness.common.cpus import cores, threads
from harness.common.errors import InputError
from harness.common.quantities import MIB, format_size
from harness.plan import devices
from harness.plan.devices import CORE_BANDWIDTH, GB, Device

_MOST_CPU_BANDWIDTH = 60 * GB  # Assumptions, for predicted speeds only.
_UNKNOWN_GPU_BANDWIDTH = 500 * GB
_CPU_INFO = Path("/proc/cpuinfo")
_CPU_CACHES = Path("/sys/devices/system/cpu")
_LEAST_CACHE = 32 * MIB
_MOST_CACHE = 256 * MIB
_MOST_FOR_TIMING = 1 / 8  # Of the memory: three such arrays are held at once, and a container sees its host's caches.
_CUDA_CONTEXT_BYTES = 640 * MIB  # An allowance for what CUDA allocates on a card outside XLA's pool.
CACHES_TO_OUTGROW = 4
FREE_A_GPU = "Stop the programs that use it, or choose other GPUs with CUDA_VISIBLE_DEVICES."
GPU_FLAGS = "--xla_gpu_exclude_nondeterministic_ops=true --xla_gpu_autotune_level=0"  # So that results repeat.


def cache_bytes() -> int:
    """Returns the total size of the CPU's last-level caches, within the bounds that timing needs."""
    caches = {
        (folder / "shared_cpu_list").read_text(): int((folder / "size").read_text().strip().removesuffix("K")) * 1024
        for folder in _CPU_CACHES.glob("cpu*/cache/index3")
        if (folder / "size").exists()  # Some ARM machines do not report it.
    }
    return min(max(sum(caches.values()), _LEAST_CACHE), _MOST_CACHE)


def timing_bytes() -> int:
    """Returns the size of an array that is too large for the CPU's caches, for timing the memory."""
    return min(CACHES_TO_OUTGROW * cache_bytes(), int(_MOST_FOR_TIMING * cpu().memory))


def _cpu_info() -> dict[str, str]:
    return dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", _CPU_INFO.read_text())) if _CPU_INFO.exists() else {}


def cpu_multiplies_bfloat16() -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_cpu_info().get("flags", "").split())


def cpu() -> Device:
    """Returns this machine's CPU, with the memory that its container allows."""
    total = psutil.virtual_memory().total
    memory = min(total, cgroups.memory_limit() or total)
    return Device("local", memory, min(cores() * CORE_BANDWIDTH, _MOST_CPU_BANDWIDTH), is_gpu=False)


def free_memory(*, with_swap: bool = False) -> int:
    """Returns the bytes of host memory that this process can still allocate, within its container's limits."""
    free = psutil.virtual_memory().available
    if with_swap:  # macOS adds swap files as it needs them.
        free += shutil.disk_usage("/").free if platform.system() == "Darwin" else psutil.swap_memory().free
    return free if (in_container := cgroups.free_memory()) is None else min(free, in_container)


def _ask_driver(fields: str, cards: str | None) -> list[str]:
    """Returns a line of nvidia-smi's answer for each of some GPUs, or for all."""
    selection = [f"--id={cards}"] if cards else []
    query = ["nvidia-smi", *selection, f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    return subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()


def _card() -> tuple[str, int] | None:
    """Returns the product name and the memory of the first NVIDIA GPU that the environment lets this process use."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if os.environ.get("JAX_PLATFORMS") == "cpu" or first in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    product, _, mebibytes = "".join(_ask_driver("name,memory.total", first)).rpartition(",")
    return (product, int(mebibytes) * MIB) if mebibytes.strip().isdigit() else None


def card_memory(field: Literal["free", "reserved"]) -> list[int]:
    """Returns the bytes that are free, or that the driver reserves, on each GPU that this process may use."""
    lines = _ask_driver(f"memory.{field}", os.environ.get("CUDA_VISIBLE_DEVICES")) if _card() else []
    return [int(line) * MIB for line in lines if line.strip().isdigit()]


def gpu() -> Device | None:
    """Returns the first NVIDIA GPU that this process may use, if there is one."""
    if (card := _card()) is None:
        return None
    known = devices.nearest(*card)
    bandwidth, chip = (known.bandwidth, known.chip) if known else (_UNKNOWN_GPU_BANDWIDTH, None)
    return Device("local", card[1], bandwidth, chip=chip)


def device_name() -> str:
    """Returns the name under which timings are stored. A GPU has its name in the catalogue, if it is there."""
    if card := _card():
        known = devices.nearest(*card)
        return known.name if known else card[0]
    info = _cpu_info()
    model = f" ({info['cpu family']}-{info['model']})" if {"cpu family", "model"} <= info.keys() else ""
    return (
        f"{info.get('model name', platform.machine())}{model}, {threads()} {'threads' if threads() > 1 else 'thread'}"
    )


def device() -> Device:
    """Returns this machine's GPU, or else its CPU."""
    return gpu() or cpu()


def _pool_fraction(card: Device, wanted: int) -> float:
    """Returns the share of each card for XLA's pool: the bytes wanted, within what plans count on and what is free.

    XLA multiplies it by CUDA's total, which is nvidia-smi's less what the driver reserves.
    """
    free = min(card_memory("free"), default=card.memory)
    pool = min(wanted, card.memory - card.overhead, free - _CUDA_CONTEXT_BYTES)
    if pool <= 0:
        raise InputError(f"A GPU has only {format_size(free)} free. {FREE_A_GPU}")
    return math.ceil(1e4 * pool / (card.memory - max(card_memory("reserved"), default=0))) / 1e4


def start_jax(device_bytes: int | None = None, *, shared: bool = False, factors: bool = True) -> None:
    """Sets JAX's threads and its GPU memory. Call it before the first computation.

    Args:
        device_bytes: What to claim of each card at once, as one pool that cannot fragment. Without it, memory is
            taken as it is needed. Neither exceeds what plans count on, or what is free.
        shared: Whether other processes need the cards too, so that memory is only ever taken as it is needed.
        factors: Whether matrices may be factored or inverted. If not, SciPy need not be imported.
    """
    cpus.limit_threads()
    import jax
    import threadpoolctl

    if factors:
        import scipy.linalg  # noqa: F401 (JAX factors matrices with its LAPACK, which must be loaded to be limited)
    # OpenBLAS's threads spin as they wait. With one on each core beside XLA's, factoring can take 50 times as long.
    threadpoolctl.threadpool_limits(max(cores() // 2, 1), "blas")
    card = gpu()
    if card is None:
        return
    # A setting that is there already wins. It may also be an earlier call's, whose pool now fills the card.
    if os.environ.keys().isdisjoint(("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(_pool_fraction(card, device_bytes or card.memory))
    if shared or device_bytes is None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ["XLA_FLAGS"] = f"{GPU_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    if jax.default_backend() != "gpu":
        raise InputError(
            "This machine has a GPU that JAX cannot use. Install harness with its `cuda` extra "
            "(pip install '.[cuda]'), or set JAX_PLATFORMS=cpu to run on the CPU."
        )
