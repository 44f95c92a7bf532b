"""Which back ends the kernels' tests run on this machine.

The Pallas kernels are compiled on a GPU and interpreted elsewhere. The C++ kernels run only where JAX uses the CPU.
"""

from typing import NamedTuple

import jax
import pytest

from harness_kernels import native, triton_missing

CPU_BUILDS = ("cpu", "avx2", "portable")


class Machine(NamedTuple):
    platform: str  # JAX's default back end.
    no_library: str | None  # Why the C++ kernels do not load, if they do not.
    no_triton: str | None  # Why JAX has no Triton back end, if it has none.

    @property
    def pallas(self):
        """The back end on which the Pallas kernels are tested."""
        return "triton" if self.platform == "gpu" else "interpret"

    def reason_to_skip(self, version):
        """Says why a back end, or a build of the CPU's, cannot run. Returns None if it can."""
        if version in CPU_BUILDS:
            return self.no_library if self.platform == "cpu" else f"JAX runs on the {self.platform.upper()}"
        return self.no_triton if version in ("triton", "interpret") else None

    def needs(self, version):
        """Returns a mark that skips a test where this version cannot run."""
        reason = self.reason_to_skip(version)
        return pytest.mark.skipif(reason is not None, reason=reason or "")


HERE = Machine(jax.default_backend(), native.load(), triton_missing())
ON_GPU, PALLAS = HERE.platform == "gpu", HERE.pallas
needs_cpu, needs_pallas = HERE.needs("cpu"), HERE.needs(PALLAS)


def case(version, *others):
    """Returns a test's parameters, marked to skip where the first of them cannot run."""
    return pytest.param(version, *others, marks=HERE.needs(version))


def each(versions):
    return [case(version) for version in versions]


def runnable(versions):
    return [version for version in versions if HERE.reason_to_skip(version) is None]


def skip_module_without_pallas():
    """Call this before importing a Triton kernel's module."""
    if HERE.no_triton:
        pytest.skip(HERE.no_triton, allow_module_level=True)
