import os

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import hypothesis
import pytest
import tiny

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny random Llama whose widths no usual group size divides."""
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("moe"), "qwen3_moe")
