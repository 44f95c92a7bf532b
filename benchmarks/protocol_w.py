"""SmolLM2-135M under Protocol W, which docs/results.md defines. The texts are WikiText-2's raw splits.

    harness run benchmarks/protocol_w.py --config.budget.bits_per_weight=3.3 \
        --config.data.calibration=wiki.valid.raw --config.data.evaluation=wiki.test.raw
"""

from ml_collections import ConfigDict

from harness import spec


def get_config() -> ConfigDict:
    c = spec.defaults()
    c.model.source = "HuggingFaceTB/SmolLM2-135M"
    c.budget.bits_per_weight = 3.3
    c.data.calibration = "wiki.valid.raw"
    c.data.evaluation = "wiki.test.raw"
    c.search.evaluations = 0
    return c
