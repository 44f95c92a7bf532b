"""Prints the pins that select the oldest or the newest dependencies that pyproject.toml allows.

    python .ci/pins.py oldest|newest

Run it with the Python that they are for; it needs uv and packaging. Installing with the pins fails if they cannot all
be had together, where a resolver left to itself would quietly take other releases.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def dependencies() -> list[Requirement]:
    """The direct dependencies that apply to this Python."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    return [one for one in map(Requirement, project["dependencies"]) if not one.marker or one.marker.evaluate()]


def oldest() -> str:
    """Pins each dependency to its lower bound. It must have exactly one."""
    pins = []
    for one in dependencies():
        (bound,) = (specifier.version for specifier in one.specifier if specifier.operator == ">=")
        pins.append(f"{one.name}=={bound}")
    return "\n".join(pins)


def newest() -> str:
    """Pins jax to the newest release in its range, whatever the other dependencies say of it. They are left free."""
    (jax,) = (str(one) for one in dependencies() if one.name == "jax")
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--python", sys.executable, "--no-deps"]
    return subprocess.check_output([*command, "--no-header", "--no-annotate"], input=jax, text=True)


if __name__ == "__main__":
    print({"oldest": oldest, "newest": newest}[sys.argv[1]]())
