"""The context limit that each RoPE scaling gives."""

import pytest

from harness.models.rope import Rope

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
LONGROPE = {"rope_type": "longrope", "short_factor": [1], "long_factor": [2]}


@pytest.mark.parametrize(
    ("scaling", "original", "limit", "expected"),
    [
        ({}, 4096, 8192, 8192),
        (LLAMA3 | {"factor": 8}, 8192, 131072, 131072),  # Llama 3.1
        (LLAMA3 | {"factor": 32}, 8192, 131072, 131072),  # Llama 3.2
        (LLAMA3 | {"factor": 32}, 8192, 8192, 8192),
        (LONGROPE, 4096, 131072, 131072),
        (LONGROPE | {"factor": 64}, 4096, 131072, 131072),
        ({"rope_type": "yarn", "factor": 4}, 32768, 40960, 131072),  # Qwen3, as its card says to extend it.
        ({"rope_type": "yarn", "factor": 4}, 32768, 131072, 131072),
        ({"rope_type": "linear", "factor": 4}, 4096, 4096, 16384),
        ({"rope_type": "dynamic", "factor": 2}, 4096, 4096, 8192),
    ],
)
def test_the_limit_counts_a_factor_only_where_that_extends_it(scaling, original, limit, expected):
    rope = Rope(rope_theta=1e4, original_max_position_embeddings=original, max_position_embeddings=limit, **scaling)
    assert rope.context == expected
