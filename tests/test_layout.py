"""The tree shows the flow: a package imports only from those before it, and nothing lies loose."""

import ast
import collections
import graphlib
import importlib.util

import pytest
from pages import ROOT

ORDERS = {
    "harness": [
        *("common", "spec", "workspace", "sandbox", "models", "runtime", "storage", "markup", "plan", "data"),
        *("evaluate", "compress", "cascade", "llm", "goal", "evolve", "peers", "export", "report", "task_suite"),
        *("bench", "pipeline", "attempt", "campaign", "compare", "study", "replicate", "publish", "serve"),
        *("lm_eval_model", "check", "api", "cli", "__main__"),
    ],
    "harness_kernels": [
        *("cards", "native", "backends", "memory", "ggml", "formats", "layout", "trellis", "slicing", "samples"),
        *("mosaic", "rotate", "encode", "exl3", "lattice", "packing", "product", "attend", "kv", "glue"),
        *("instructions", "layers"),
    ],
}
MOST_MODULES_IN_A_FOLDER = 27
FILES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in (ROOT / "harness", ROOT / "kernels/harness_kernels")
    for path in package.rglob("*.py")
}
IMPORTERS = ("import_module", "__import__")
# They import by a computed name, and only from their own folder or from `commands/`.
FINDERS = {"harness.cli", "harness.compress.operators", "harness.models.families", "harness_kernels.product.variants"}


def named(source, package):
    """The modules and their members that some code imports, at any depth. "?" stands for a computed name."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                base = importlib.util.resolve_name("." * level + (module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in names)
            case ast.Call(ast.Name(call) | ast.Attribute(_, call), [name, *_]) if call in IMPORTERS:
                yield importlib.util.resolve_name(name.value, package) if isinstance(name, ast.Constant) else "?"


def imports(module, source):
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    names = (name if name in (*FILES, "?") else name.rpartition(".")[0] for name in named(source, package))
    return {name for name in names if name == "?" or name.partition(".")[0] in ORDERS} - {module}


IMPORTS = {module: imports(module, path.read_text(encoding="utf-8")) for module, path in FILES.items()}
IMPORTS["harness"] -= {"harness.api", "harness.spec"}  # Only a user's access to the Python API imports them.


def rank(module):
    """The kernels come first, and their `__init__` is the last of them. harness's own is the first of its parts."""
    package, part, *_ = *module.split("."), None
    if part is None:
        return 1, -1 - (package == "harness_kernels")
    return package == "harness", ORDERS[package].index(part)


def forbidden(module, imported):
    return {name for name in imported if (module not in FINDERS if name == "?" else rank(name) > rank(module))}


@pytest.mark.parametrize("package", ORDERS)
def test_the_order_names_each_part_once(package):
    parts = {module.split(".")[1] for module in FILES if module.startswith(f"{package}.")}
    assert sorted(ORDERS[package]) == sorted(parts)


def test_imports_go_one_way():
    assert not {module: found for module, imported in IMPORTS.items() if (found := forbidden(module, imported))}


def test_no_module_lies_loose_and_no_folder_is_crowded():
    assert {path.name for path in (ROOT / "harness").glob("*.py")} == {"__init__.py", "__main__.py"}
    folder, count = collections.Counter(path.parent for path in FILES.values()).most_common(1)[0]
    assert count <= MOST_MODULES_IN_A_FOLDER, folder


def test_planning_imports_neither_the_search_nor_the_report():
    reached, pending = set(), {"harness.pipeline.planning"}
    while pending:
        reached |= pending
        pending = {name for module in pending for name in IMPORTS.get(module, ())} - reached
    assert "harness.plan.memory" in reached
    assert not {name for name in reached if name.startswith(("harness.evolve", "harness.report"))}


def test_no_modules_import_each_other():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= set(FILES)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("harness.models.block", "import harness.pipeline.flow"),
        ("harness.models.block", "def f():\n from harness import pipeline"),
        ("harness.models.block", "from ..compress.recipe import Recipe"),
        ("harness.models", "from .. import plan"),
        ("harness.models.block", "importlib.import_module('harness.cli')"),
        ("harness.models.block", "__import__(name)"),
        ("harness", "from harness.spec import schema"),
        ("harness_kernels", "import harness"),
        ("harness_kernels.formats", "from harness_kernels import matmul"),
        ("harness_kernels.rotate.api", "from ..product import api"),
    ],
)
def test_an_import_from_a_later_part_is_seen_however_it_is_written(module, source):
    assert forbidden(module, imports(module, source))
