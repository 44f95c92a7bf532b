"""The Arm build of the CPU kernels under an emulator: `scripts/test-arm`, on a selection of its tests."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness_kernels import native

from .backends import needs_cpu

ROOT = Path(__file__).parents[2]
MISSING = [tool for tool in ("aarch64-linux-gnu-g++", "qemu-aarch64", "cmake", "ninja") if not shutil.which(tool)]
TESTS = [
    "tests/kernels/test_ragged.py",
    "tests/kernels/test_ggml.py",
    "tests/kernels/test_matmul.py::test_every_back_end_matches_the_dense_matmul",
    "tests/kernels/test_encode.py::test_outlying_targets_do_not_mislead_the_search_in_16_bits",
]


@pytest.mark.exhaustive
@needs_cpu
@pytest.mark.skipif(platform.machine() != "x86_64" or bool(MISSING), reason=f"needs x86-64 Linux and {MISSING}")
@pytest.mark.parametrize(("cpu", "has_dot_products"), [("neoverse-n1", True), ("cortex-a53", False)])
def test_the_arm_build_passes_the_tests_with_the_bits_of_x86(cpu, has_dot_products):
    if native.lanes() < 8:
        pytest.skip("the portable build has other bits")
    settings = {"HARNESS_PYTHON": sys.executable, "HARNESS_ARM_CPUS": cpu}
    run = subprocess.run([ROOT / "scripts/test-arm", *TESTS], env=os.environ | settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    alike = set(re.findall(r"harness_(\w+) has the bits of x86", run.stdout))
    assert alike >= {"matmul", "ggml_matmul", "attention", "cached_attention", "encode", "hadamard", "lattice"}
    assert f"harness_has_dot_products is {has_dot_products:d}" in run.stdout
