"""How many CPU cores this process may use, and the thread pools that must keep to that."""

import math
import os
import platform
import re
from pathlib import Path

from harness.common import cgroups

_CPU_INFO = Path("/proc/cpuinfo")
_MODEL_LINE = re.compile(r"(?m)^(?:model|cpu family|flags|Features|CPU ).*$")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")  # The last is the tokenizers'.


def _schedulable_cores() -> int:
    """Returns how many cores this process may be scheduled on. macOS has no CPU affinity."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores() -> int:
    """Returns how many cores this process can keep busy, given its CPU affinity and its container's quota.

    A quota is rounded down: the kernels' threads spin as they wait, and overrunning it stalls all of them.
    """
    return max(math.floor(min(_schedulable_cores(), cgroups.cpu_quota() or math.inf)), 1)


def model() -> str:
    """Returns a text that is the same on two machines only if one can run the code that was compiled for the other.

    That is the CPU's model and instruction sets, or the machine's name where the system does not list those.
    """
    lines = _MODEL_LINE.findall(_CPU_INFO.read_text()) if _CPU_INFO.exists() else []
    return "\n".join([platform.system(), platform.machine(), *(sorted(set(lines)) or [platform.node()])])


def limit_threads() -> None:
    """Sizes the libraries' thread pools to a container's CPU quota, which they would not notice themselves.

    Each pool reads its variable when it starts, so call this first. Variables that the user has set are kept.
    """
    if (count := cores()) < _schedulable_cores():
        os.environ.setdefault("PJRT_NPROC", str(threads()))
        for name in _THREAD_VARIABLES:
            os.environ.setdefault(name, str(count))


def threads() -> int:
    """Returns the size of XLA's thread pool, on which the CPU kernels run."""
    given = os.environ.get("PJRT_NPROC", os.environ.get("NPROC", ""))
    return max(int(given), 1) if given.isdigit() else cores()
