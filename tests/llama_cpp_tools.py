"""Runs the programs of the llama.cpp that `scripts/llm-server --install` installs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_PATH = f"{Path(sys.prefix, 'llm/llama.cpp/bin')}:{os.environ['PATH']}"
needed = pytest.mark.skipif(
    not shutil.which("llama-results", path=_PATH), reason="no llama.cpp: run scripts/llm-server --install"
)


def run(program, *arguments):
    """Returns the program's output and its log."""
    done = subprocess.run(
        [shutil.which(program, path=_PATH), *arguments], capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout, done.stderr
