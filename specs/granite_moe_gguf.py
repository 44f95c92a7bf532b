"""Granite 3.1 1B-A400M as a GGUF for llama.cpp, at the 2.63 bits per weight of that tool's own IQ2_M.

    harness run specs/granite_moe_gguf.py --out runs/granite
    harness export runs/granite granite.gguf --format gguf

It applies the recipe `gguf-moe` with no search. docs/results.md has its time and its quality.
"""

from ml_collections import ConfigDict

from harness import spec


def get_config() -> ConfigDict:
    c = spec.defaults()
    c.model.source = "ibm-granite/granite-3.1-1b-a400m-instruct"
    c.target = "llama.cpp"
    c.budget.bits_per_weight = 2.63

    c.evaluation.baselines = ()
    c.search.evaluations = 0
    c.search.swaps = 0
    return c
