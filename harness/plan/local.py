"""This machine. It is looked at without starting JAX, which would claim a GPU's memory."""

import math
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import psutil

from harness.errors import InputError
from harness.plan import devices
from harness.plan.devices import GB, Device
from harness.quantities import MIB

_BANDWIDTH_PER_CORE = 14 * GB  # Assumptions, for predicted speeds only.
_MOST_CPU_BANDWIDTH = 60 * GB
_UNKNOWN_GPU_BANDWIDTH = 500 * GB
_CPU_INFO, _CPU_CACHES = Path("/proc/cpuinfo"), Path("/sys/devices/system/cpu")
_LEAST_CACHE, _MOST_CACHE = 32 * MIB, 256 * MIB
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))  # v2, v1
GPU_FLAGS = "--xla_gpu_exclude_nondeterministic_ops=true --xla_gpu_autotune_level=0"  # So that results repeat.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads() -> int:
    """The size of XLA's pool, on which the CPU kernels run."""
    given = os.environ.get("PJRT_NPROC", os.environ.get("NPROC", ""))
    return max(int(given), 1) if given.isdigit() else cores()


def cache_bytes() -> int:
    """All last-level caches together, within the bounds that timing needs."""
    caches = {
        (folder / "shared_cpu_list").read_text(): int((folder / "size").read_text().strip().removesuffix("K")) * 1024
        for folder in _CPU_CACHES.glob("cpu*/cache/index3")
    }
    return min(max(sum(caches.values()), _LEAST_CACHE), _MOST_CACHE)


def _cpu_info() -> dict[str, str]:
    return dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", _CPU_INFO.read_text())) if _CPU_INFO.exists() else {}


def cpu_multiplies_bfloat16() -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_cpu_info().get("flags", "").split())


def cpu() -> Device:
    limits = (path.read_text().strip() for path in _CGROUP_LIMITS if path.exists())
    memory = min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))])
    return Device("local", memory, min(cores() * _BANDWIDTH_PER_CORE, _MOST_CPU_BANDWIDTH), is_gpu=False)


def _card() -> tuple[str, int] | None:
    """The product name and the memory of the first NVIDIA GPU that the environment lets this process use."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if os.environ.get("JAX_PLATFORMS") == "cpu" or first in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", f"--id={first}", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    product, _, mebibytes = subprocess.run(query, capture_output=True, text=True, check=False).stdout.rpartition(",")
    return (product, int(mebibytes) * MIB) if mebibytes.strip().isdigit() else None


def gpu() -> Device | None:
    if (card := _card()) is None:
        return None
    known = devices.nearest(*card)
    return Device("local", card[1], known.bandwidth if known else _UNKNOWN_GPU_BANDWIDTH)


def device_name() -> str:
    """What timings are filed under. A GPU has its name in the catalogue, if it is there."""
    if card := _card():
        known = devices.nearest(*card)
        return known.name if known else card[0]
    info = _cpu_info()
    model = f" ({info['cpu family']}-{info['model']})" if {"cpu family", "model"} <= info.keys() else ""
    return f"{info.get('model name', platform.machine())}{model}, {threads()} thread{'s' * (threads() > 1)}"


def device() -> Device:
    return gpu() or cpu()


def start_jax(device_bytes: int | None = None, *, shared: bool = False) -> None:
    """Call before the first computation.

    JAX claims all of each card that plans count on, which is all but the overhead. A process that only serves a model
    may pass `memory.serving_bytes`, and claims no more than that. If the cards are `shared` with other processes,
    memory is taken only as it is needed.
    """
    import jax
    import scipy.linalg  # noqa: F401 (JAX factors matrices with its LAPACK, which must be loaded to be limited)
    import threadpoolctl

    # OpenBLAS's threads spin as they wait. With one on each core beside XLA's, factoring can take 50 times as long.
    threadpoolctl.threadpool_limits(max(cores() // 2, 1), "blas")
    card = gpu()
    if card is None:
        return
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to have both, and with neither takes 75%.
        pool = min(device_bytes or card.memory, card.memory - card.overhead)
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", f"{math.ceil(1e4 * pool / card.memory) / 1e4}")
    if shared:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ["XLA_FLAGS"] = f"{GPU_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    if jax.default_backend() != "gpu":
        raise InputError(
            "This machine has a GPU that JAX cannot use. Install harness with its `cuda` extra "
            "(pip install '.[cuda]'), or set JAX_PLATFORMS=cpu to run on the CPU."
        )
