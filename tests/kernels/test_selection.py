"""The kernels' tests choose the back ends that a machine can run."""

import pytest

from .backends import CPU_BUILDS, Machine


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (Machine("cpu", None, None), [*CPU_BUILDS, "xla", "interpret"]),
        (Machine("cpu", "not built", None), ["xla", "interpret"]),
        (Machine("cpu", None, "no Triton"), [*CPU_BUILDS, "xla"]),
        (Machine("gpu", None, None), ["xla", "triton"]),
        (Machine("gpu", "not built", None), ["xla", "triton"]),
        (Machine("gpu", None, "no Triton"), ["xla"]),
    ],
)
def test_a_machine_runs_the_back_ends_that_it_has(machine, expected):
    marks = {version: machine.needs(version) for version in (*CPU_BUILDS, "xla", machine.pallas)}
    assert [version for version, mark in marks.items() if not mark.args[0]] == expected


def test_a_skip_gives_its_reason():
    assert Machine("gpu", None, None).needs("avx2").kwargs["reason"] == "JAX runs on the GPU"
    assert Machine("cpu", "not built", None).needs("cpu").kwargs["reason"] == "not built"
    assert Machine("gpu", None, "no Triton").needs("triton").kwargs["reason"] == "no Triton"
