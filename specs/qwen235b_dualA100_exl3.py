"""Qwen3-235B-A22B for exllamav3 on two A100 80GB, with a context of 32,768 tokens and as many bits as the cards hold.

    harness run specs/qwen235b_dualA100_exl3.py
    harness export runs/qwen235b_dualA100_exl3 exported --format exl3

The export's README.md has the code that loads it. All else is as in qwen235b_dualA100.py. docs/scale.md has the plan's
figures.
"""

import runpy
from pathlib import Path

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    c = runpy.run_path(str(Path(__file__).with_name("qwen235b_dualA100.py")))["get_config"]()
    c.target = "exllamav3"
    c.budget.bits_per_weight = None  # As many as memory allows.
    c.budget.memory = "76 GiB"  # exllamav3 divides a model by whole layers, so a card may leave room for one unused.
    c.budget.embedding_bits = 6  # The head's, as in exllamav3's own converter.
    c.budget.time = "20 h"  # The encoder searches eight times as many windows as for harness's own trellis.
    c.search.start = "default"
    return c
