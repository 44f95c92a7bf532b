"""The examples of docs/architecture.md, put where it says in a copy of the package, and run in another process."""

import dataclasses
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pages
import pytest
import tiny

import harness
from harness.common.errors import InputError
from harness.common.quantities import MIB
from harness.models import families
from harness.models.families import FAMILIES
from harness.plan import runtimes

MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
MULTIPLIERS |= {"attention_multiplier": 0.1, "logits_scaling": 2.0}


def patch(path, diff):
    """It has one line of context, and then those to be added."""
    source, (context, *added) = path.read_text(), (line[1:] for line in diff.splitlines(keepends=True))
    assert source.count(context) == 1
    path.write_text(source.replace(context, "".join([context, *added])))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    page = pages.ROOT / "docs/architecture.md"
    operator, recipe, family, device, command = pages.blocks(page, "python", "json", "diff", "sh")
    folder = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(harness.__file__).parent, folder / "harness")
    shutil.copytree(pages.ROOT / "specs", folder / "specs")
    (package / "compress/operators/floor.py").write_text(operator)
    (package / "compress/recipes/floored.json").write_text(recipe)
    (package / "models/families/granite.py").write_text(family)
    patch(package / "plan/devices.py", device)

    model = tiny.model("granite", mlp_bias=True, **MULTIPLIERS)
    model.save_pretrained(folder / "model")
    np.save(folder / "tokens.npy", tokens := tiny.tokens(1, 40))
    child = [sys.executable, Path(__file__).with_name("extending_child.py"), *shlex.split(command)[1:]]
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}  # This process may hold the GPU.
    printed = subprocess.run(child, cwd=folder, env=on_cpu, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed) | {"logits": np.load(folder / "logits.npy"), "expected": tiny.logits(model, tokens)}


def test_the_operator_spares_the_quiet_inputs(found):
    with_floor, without = found["quiet_errors"]
    assert with_floor < without / 2


def test_the_search_reaches_the_operator(found):
    assert {"add floor", "remove floor", "floor.share: 0.3 -> 0.1"} <= set(found["edits"])
    assert any(found["uses"]["graph"]) and any(found["uses"]["random"])


def test_the_family_has_the_logits_of_transformers_and_fits_the_targets(found):
    np.testing.assert_allclose(found["logits"], found["expected"], atol=1e-4)
    assert found["objections"] == [None, None, "it does not load the family granite"]


def test_a_family_that_names_no_gguf_architecture_is_refused_for_llama_cpp(monkeypatch):
    monkeypatch.setitem(FAMILIES, "new", dataclasses.replace(FAMILIES["llama"], model_type="new", gguf=None))
    with pytest.raises(InputError, match="no GGUF for the family new"):
        runtimes.check("llama.cpp", families.from_config(tiny.SHAPES | {"model_type": "new"}))


def test_the_device_is_planned_for_named_in_a_goal_and_detected(found):
    plan, hardware = found["plan"], found["goal"]
    assert plan["fits"] and (plan["capacity_bytes"], len(plan["device_bytes"])) == (49_140 * MIB, 4)
    assert plan["device"] == hardware["device"] == found["detected"] == "rtx-6000-ada" and hardware["count"] == 2
