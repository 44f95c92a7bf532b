"""A part of the program imports only from those before it, in the order of docs/architecture.md."""

import ast
import graphlib
import importlib.util
import re

import pytest
from pages import ROOT

MANUAL = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
FIRST_CELLS = " ".join(re.findall(r"(?m)^\| (`.*?) \|", MANUAL))
ORDERS = {
    "harness": re.findall(r"`(\w+)(?:\.py|/)`", FIRST_CELLS),
    "harness_kernels": re.findall(r"`(\w+)`", re.search(r"(?s)kernels' own order is (.*?)\.\n", MANUAL)[1]),
}
FILES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in (ROOT / "harness", ROOT / "kernels/harness_kernels")
    for path in package.rglob("*.py")
}
IMPORTERS = ("import_module", "__import__")
# They import by a computed name, and only from their own folder or from `commands/`.
FINDERS = {"harness.cli", "harness.compress.operators", "harness_kernels.product.variants"}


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


def rank(module):
    """The kernels come first, and their `__init__` is the last of them. harness's own is the first of its parts."""
    package, part, *_ = *module.split("."), None
    if part is None:
        return 1, -1 - (package == "harness_kernels")
    return package == "harness", ORDERS[package].index(part)


def forbidden(module, imported):
    return {name for name in imported if (module not in FINDERS if name == "?" else rank(name) > rank(module))}


@pytest.mark.parametrize("package", ORDERS)
def test_the_manual_names_each_part_once(package):
    parts = {module.split(".")[1] for module in FILES if module.startswith(f"{package}.")}
    assert sorted(ORDERS[package]) == sorted(parts)


def test_imports_go_one_way():
    assert not {module: found for module, imported in IMPORTS.items() if (found := forbidden(module, imported))}


def test_no_modules_import_each_other():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= set(FILES)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("harness.models.block", "import harness.pipeline"),
        ("harness.models.block", "def f():\n from harness import pipeline"),
        ("harness.models.block", "from ..compress.recipe import Recipe"),
        ("harness.models", "from .. import plan"),
        ("harness.models.block", "importlib.import_module('harness.cli')"),
        ("harness.models.block", "__import__(name)"),
        ("harness", "from harness import spec"),
        ("harness_kernels", "import harness"),
        ("harness_kernels.formats", "from harness_kernels import matmul"),
        ("harness_kernels.rotate.api", "from ..product import api"),
    ],
)
def test_an_import_from_a_later_part_is_seen_however_it_is_written(module, source):
    assert forbidden(module, imports(module, source))
