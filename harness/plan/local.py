"""This machine. It is looked at without starting JAX, which would claim a GPU's memory."""

import os
import shutil
import subprocess
from pathlib import Path

import psutil

from harness.errors import InputError
from harness.plan import devices
from harness.plan.devices import GB, Device
from harness.quantities import MIB

_BANDWIDTH_PER_CORE = 12 * GB  # Assumptions, for predicted speeds only.
_MOST_CPU_BANDWIDTH = 60 * GB
_UNKNOWN_GPU_BANDWIDTH = 500 * GB
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_REPEATABLE = "--xla_gpu_exclude_nondeterministic_ops=true --xla_gpu_autotune_level=0"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu() -> Device:
    memory = psutil.virtual_memory().total
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    return Device("local", memory, min(cores() * _BANDWIDTH_PER_CORE, _MOST_CPU_BANDWIDTH), is_gpu=False)


def gpu() -> Device | None:
    """The first NVIDIA GPU that the environment lets this process use."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if os.environ.get("JAX_PLATFORMS") == "cpu" or first in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", f"--id={first}", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    product, _, mebibytes = subprocess.run(query, capture_output=True, text=True, check=False).stdout.rpartition(",")
    if not mebibytes.strip().isdigit():
        return None
    known = devices.nearest(product, int(mebibytes) * MIB)
    return Device("local", int(mebibytes) * MIB, known.bandwidth if known else _UNKNOWN_GPU_BANDWIDTH)


def device() -> Device:
    return gpu() or cpu()


def start_jax() -> None:
    """Call before the first computation."""
    import jax
    import scipy.linalg  # noqa: F401 (JAX factors matrices with its LAPACK, which must be loaded to be limited)
    import threadpoolctl

    # OpenBLAS's threads spin as they wait. With one on each core beside XLA's, factoring can take 50 times as long.
    threadpoolctl.threadpool_limits(max(cores() // 2, 1), "blas")
    card = gpu()
    if card is None:
        return
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX would take 75%; plans count on all but the overhead.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", f"{1 - card.overhead / card.memory:.3f}")
    os.environ["XLA_FLAGS"] = f"{_REPEATABLE} {os.environ.get('XLA_FLAGS', '')}"
    if jax.default_backend() != "gpu":
        raise InputError(
            "This machine has a GPU that JAX cannot use. Install harness with its `cuda` extra "
            "(pip install '.[cuda]'), or set JAX_PLATFORMS=cpu to run on the CPU."
        )
