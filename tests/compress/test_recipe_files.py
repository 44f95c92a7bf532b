"""Reading the recipes and methods that a spec names as files."""

import json
from pathlib import Path

import methods
import pytest

from harness.common.errors import InputError
from harness.compress import recipe
from harness.compress.custom import files
from harness.compress.recipe import Recipe
from harness.spec import loading

pytestmark = pytest.mark.usefixtures("no_trusted_code")


def read(folder, name, text):
    return files.weights_recipe(methods.write(folder, name, text))


@pytest.mark.parametrize("name", ["default", "q-enhance", "moe-salient-aq"])
def test_a_copy_of_a_shipped_recipe_is_that_recipe(tmp_path, name):
    path = methods.write(tmp_path, "copy.json", "\ufeff" + json.dumps(recipe.shipped_file(name)))
    assert files.weights_recipe(path) == recipe.shipped(name)
    assert files.kv_recipe(path) == files.kv_recipe(name)


def test_an_earlier_edition_has_the_recipes_of_its_time(tmp_path):
    mine = methods.write(tmp_path, "mine.json", '{"like": "default"}')
    with recipe.of_edition(1):
        earlier = recipe.shipped("default"), files.weights_recipe(mine), recipe.shipped("gptq")
    assert earlier == (recipe.shipped("default-0.1"), recipe.shipped("default-0.1"), recipe.shipped("gptq"))
    assert files.weights_recipe(mine) == recipe.shipped("default") != earlier[0]


@pytest.mark.parametrize("name", ["default", "moe-salient-aq"])
def test_a_recipe_is_where_its_lineage_ends(tmp_path, name):
    steps = json.loads((Path(recipe.__file__).parent / "lineages" / f"{name}.json").read_text())["steps"]
    first, last = (read(tmp_path, f"{i}.json", steps[i]["source"]) for i in (0, -1))
    assert first == recipe.shipped(f"{name}-0.1")
    assert last.model_copy(update={"salient_rows": True}) == recipe.shipped(name)
    assert all(step["model_written"] and step["origin"] in ("published", "new") for step in steps[1:])


def test_the_default_distils_only_on_enough_text():
    default = recipe.shipped("default")
    assert default.for_text(32 * 512).distillation and not default.for_text(31 * 512).distillation
    assert recipe.shipped("tuned").for_text(1) == recipe.shipped("tuned")


def test_operators_are_added_replaced_and_removed(tmp_path):
    described = {"like": "fast", "with": [{"op": "trellis"}, {"op": "shrink", "strength": 3}], "without": ["scale"]}
    steps = read(tmp_path, "mine.json", json.dumps(described)).down
    assert [step.op for step in steps.root] == ["shrink", "hadamard", "trellis", "gptq"]
    assert steps.root[0].strength == 3


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "{", "a.json is not valid"),
        ("a.json", "[]", "not an object"),
        ("a.json", '{"like": "gtpq"}', "Did you mean 'gptq'"),
        ("a.json", '{"allocation": "uniform"}', "must be a list of operators"),
        ("a.json", '{"like": "rtn", "with": [{"op": "hadamrd"}]}', "Did you mean 'hadamard'"),
        ("a.json", '{"like": "rtn", "with": [{"op": "encode"}]}', "no operator 'encode'"),
        ("a.json", '{"like": "rtn", "with": [{"op": "grid", "grup": 32}]}', "grup"),
        ("a.json", '{"like": "rtn", "without": ["gptq"]}', "does not have"),
        ("a.json", '{"like": "rtn", "target": "vllm"}', "c.target"),
        ("a.py", "def encode(:", "SyntaxError"),
        ("a.py", "x = 1", "defines neither"),
        ("a.py", "def encode(w, b, s): ...", "both encode"),
        ("a.py", methods.CODEC + "RECIPE = {'like': 'tuned'}", "tuning"),
        ("a.py", methods.CODEC + "RECIPE = {'like': 'eora'}", "no outliers, sparsity or repair"),
    ],
    ids=range(14),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, text)


@pytest.mark.slow
def test_a_files_operators_become_plain_data_in_their_order(tmp_path):
    mine = read(tmp_path, "mine.py", methods.OPERATOR.partition("RECIPE")[0])
    assert str(mine.qkv).startswith("shrink(strength=4.0) > damp(share=0.05) > correct")
    assert Recipe.model_validate_json(mine.model_dump_json()) == mine


def test_a_specs_files_start_from_its_folder_and_overrides_from_here(tmp_path):
    (folder := tmp_path / "my specs").mkdir()
    lines = 'c.model.source = "a/b"; c.search.start = "mine.py"; c.evaluation.baselines = ("rtn", "b.json")'
    spec = methods.write(
        folder, "s.py", f"from harness import spec\ndef get_config(): c = spec.defaults(); {lines}; return c"
    )
    loaded = loading.load(folder / spec)
    assert loaded.search.start == str(folder / "mine.py")
    assert loaded.evaluation.named_baselines == {"rtn": "rtn", "b.json": str(folder / "b.json")}
    loaded = loading.load(folder / spec, ["--config.evaluation.baselines=rtn,x/c.json"])
    assert loaded.evaluation.baselines == ("rtn", "x/c.json")
