from pathlib import Path

import pytest

from harness import spec_file
from harness.compress import profile, sizes
from harness.compress.proxy import Proxy
from harness.compress.recipe import shipped
from harness.evolve.search import Search
from harness.plan.memory import Limits
from harness.workspace import store


@pytest.fixture(scope="session")
def profiled(tmp_path_factory, make_job, llama):
    """The tiny Llama's profile."""
    with store.open_workspace(tmp_path_factory.mktemp("profiled")) as workspace:
        return profile.build(make_job(workspace, llama))


@pytest.fixture
def search(profiled, spec_path, tmp_path):
    """Runs a search from `rtn`. Calls that name the same workspace share it."""

    def run(evaluations, *, workspace="workspace", **overrides):
        spec = spec_file.load(Path(spec_path), [f"--config.{k.replace('__', '.')}={v}" for k, v in overrides.items()])
        with store.open_workspace(tmp_path / workspace) as opened:
            budget = sizes.totals(profiled.arch, shipped("rtn"))[1]
            limits = Limits(block_bytes=budget, table_bits=8, table_widths=(8,), kl=spec.budget.kl)
            result = Search(spec, opened, Proxy(opened, profiled, 0), shipped("rtn"), limits)
            result.run(evaluations)
        return result

    return run
