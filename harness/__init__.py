"""Evolves a compression method that fits a language model to a hardware budget."""

import importlib.util
import sys
from pathlib import Path

# In a checkout that was never installed, the kernels' package lies in a folder that is not on the path.
if importlib.util.find_spec("harness_kernels") is None:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "kernels"))
