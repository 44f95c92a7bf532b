import os
import platform
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

from harness_kernels import WIDTHS, Format, default_backend, fallback_reason, matmul, native

from .backends import needs_cpu
from .dense_oracle import random_stack

pytestmark = needs_cpu

DIGEST_OF_RESULTS = """
import hashlib
import numpy as np
import harness  # In a checkout that is not installed, it finds the kernels.
import harness_kernels as kernels
from harness_kernels.kv import format as kv, samples

rng = np.random.default_rng(0)
q, k = rng.standard_normal((2, 2, 200, 4, 32), np.float32)
results = []
for format in kernels.Format(4, 64), kernels.Format(3, code="trellis", row_hadamard=64):
    arrays = {name: rng.integers(2**31, size=a.shape).astype(a.dtype) for name, a in format.arrays(500, 640).items()}
    stack = kernels.Packed(**arrays, format=format, rows=500, columns=640)
    for m in 1, 200:
        results.append(kernels.matmul(rng.standard_normal((2, m, 640)), stack, np.zeros(2, int), backend="cpu"))
results.append(kernels.attention(q, k, k, 150, backend="cpu"))
results.append(kernels.attention(q[:1, :40], k[:1, :40, :1], k[:1, :40, :1], 7, backend="cpu"))  # Few heads.
codec = samples.codec(kv.CacheFormat(sinks=4, span=64), np.array([[3, 2]]), 1, 32)
x, cache = q.reshape(1, 1600, 1, 32), kv.empty(codec, 1, 1616)
for start, t in (0, 1600), (1600, 1):
    mixed, cache = kernels.packed_attention(*[x[:, :t]] * 3, 2000, codec, cache, 0, start, t, backend="cpu")
    results += [mixed, cache.words]
print(hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest())
"""


def test_the_compiled_kernels_are_the_default():
    assert fallback_reason() is None
    assert default_backend() == "cpu"


@pytest.mark.parametrize(("file", "reason"), [("absent.so", "were not built"), ("py.typed", "do not load")])
def test_without_the_library_the_default_falls_back_and_a_named_choice_raises(monkeypatch, file, reason):
    monkeypatch.setattr(native, "_LIBRARY", file)
    monkeypatch.setattr(native, "load", native.load.__wrapped__)
    assert default_backend() == "xla"
    assert reason in fallback_reason()
    stack, _ = random_stack(np.random.default_rng(0), Format(4), 16, 32)
    with pytest.raises(RuntimeError, match=f"{reason}.*reinstall"):
        matmul(np.ones((1, 1, 32)), stack, np.zeros(1, int), backend="cpu")


def test_results_do_not_depend_on_the_number_of_threads():
    def digest(threads):
        environment = {**os.environ, "PJRT_NPROC": str(threads)}
        return subprocess.check_output([sys.executable, "-c", DIGEST_OF_RESULTS], env=environment)

    assert digest(1) == digest(7)


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs x86's objdump")
def test_the_compiler_has_kept_the_prefetches():
    """GCC once dropped them, and the variants that differ in how far ahead they look were all one."""
    code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", native._path()], text=True)
    builds, kernels_that_read = 3, 4  # A grid and a trellis, each for one row and for many.
    assert code.count("prefetcht0") >= builds * kernels_that_read * sum(WIDTHS)


def test_a_loop_that_switches_between_stacks_copies_none_of_them():
    rng = np.random.default_rng(0)
    formats = (
        Format(3, 32, symmetric=False),
        Format(4, 32, scaled=True),
        Format(2, code="trellis", row_hadamard=64, outliers=100, rank=2),
        Format(4, code="table", sparse=True),
    )
    stacks = [random_stack(rng, format, 64, 64)[0] for format in formats]
    stacks = jax.tree.map(lambda a: jax.ShapeDtypeStruct((4096, *a.shape[1:]), a.dtype), stacks)

    def layers(x, stacks):
        def layer(i, x):
            return jax.lax.switch(i % len(stacks), [lambda stack=stack: matmul(x, stack, i[None]) for stack in stacks])

        return jax.lax.fori_loop(0, 30, layer, x)

    memory = jax.jit(layers).lower(np.ones((1, 1, 64), np.float32), stacks).compile().memory_analysis()
    assert memory.temp_size_in_bytes < min(array.size for array in jax.tree.leaves(stacks))
