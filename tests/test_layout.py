"""A part of the program imports only from those before it."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
ORDER = [
    *("errors", "quantities", "progress", "spec", "sweeps", "spec_file"),
    *("workspace", "models", "plan", "data", "evaluate", "compress", "evolve", "export", "report"),
    *(
        "compiling",
        "bench",
        "planning",
        "caching",
        "long_context",
        "measurement",
        "rehearsal",
        "preflight",
        "shipping",
        "pipeline",
        "study",
        "replicate",
        "publish",
        "serve",
        "lm_eval_model",
        "commands",
        "cli",
        "__main__",
    ),
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "harness")


def test_imports_go_one_way():
    for path in (ROOT / "harness").rglob("*.py"):
        own = path.relative_to(ROOT / "harness").parts[0].removesuffix(".py")
        assert all(ORDER.index(part) <= ORDER.index(own) for part in imported_parts(path)), path
    assert not [part for path in (ROOT / "kernels").rglob("*.py") for part in imported_parts(path)]
