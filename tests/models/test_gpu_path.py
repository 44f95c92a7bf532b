"""A packed model as a GPU runs it, against its dequantized weights. Without a GPU, the kernels are interpreted."""

import types

import jax
import numpy as np
import pytest
import tiny

import harness_kernels as kernels
from harness.models import expert_dispatch, families
from harness.runtime import prefill
from harness.runtime.batch import Batch
from harness.runtime.generation import Generator
from harness_kernels import Format, backends, layers
from harness_kernels.product import api as product

from .test_fused import dequantized, model

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
INTERPRETED = "mosaic-interpret" if kernels.triton_missing() else "interpret"


def use_pallas(monkeypatch):
    if jax.default_backend() != "gpu":
        for module in (backends, layers, kernels):
            monkeypatch.setattr(module, "default_backend", lambda: INTERPRETED)
        # The products have their own tests, and interpreting them would take most of the time.
        monkeypatch.setattr(product, "choose_backend", lambda _: "xla")


def assert_logits_close(found, expected):
    """A GPU's products take bfloat16 inputs. A wrong position or slot would give an error of about 1."""
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


UNUSUAL = [
    *(pytest.param(family, marks=pytest.mark.slow) for family in ("gemma4_text", "qwen3_next", "deepseek_v3")),
    *(pytest.param(family, marks=pytest.mark.exhaustive) for family in ("olmo2", "ministral3", "gpt_oss")),
]


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", *UNUSUAL])
def test_slots_share_a_cache_and_reuse_prefixes(family, monkeypatch):
    packed, tokens = model(family, (Format(4),)), tiny.tokens(3, 48)
    expected = np.asarray(packed.bound_ends().logits(dequantized(packed, tokens)))
    use_pallas(monkeypatch)
    batch, lengths = Batch(packed.decoder(), 4, 128), [40, 3, 29]
    assert len(batch._caches) == 1
    slots = [batch.claim(()) for _ in lengths]
    for slot, length in zip(slots, lengths, strict=True):
        assert_logits_close(batch.read(slot, tokens[slot, :length].tolist())[0], expected[slot, length - 1])
    for order in ([0, 1, 2], [2, 0, 1]):  # Each step has a fourth row, of padding.
        positions = [batch.length(slot) for slot in order]
        assert_logits_close(batch.step(order, tokens[order, positions].tolist()), expected[order, positions])

    if family == "qwen3_moe":
        assert_logits_close(batch.check(1, tokens[1, 5:10].tolist()), expected[1, 5:10])

    batch.release(2)
    prompt = tokens[2].tolist()
    kept = 31 if packed.arch.recurrent_values else 20  # A recurrent state goes on only from its end, or a snapshot.
    assert (batch.claim(prompt[:kept]), batch.length(2)) == (2, kept)
    assert_logits_close(batch.read(2, prompt)[0], expected[2, -1])


def test_a_long_prompt_is_read_in_long_chunks_and_its_end_in_short_ones(monkeypatch):
    packed, tokens = model("llama", (Format(4),)), tiny.tokens(1, 530)
    expected = np.asarray(packed.bound_ends().logits(dequantized(packed, tokens)))[0]
    use_pallas(monkeypatch)
    batch = Batch(packed.decoder(), 2, 640)
    slot, prompt = batch.claim(()), tokens[0].tolist()
    for size, length in ((512, 512), (128, 530)):
        logits, states = batch.read(slot, prompt)
        assert (len(states), batch.length(slot)) == (size, length)
        assert_logits_close(logits, expected[length - 1])
    if jax.default_backend() == "gpu":  # Interpreted, this would double the test's time for the same kernels.
        assert_logits_close(Generator(packed.decoder(), 640).start(tokens)[0], expected[-1])


def test_a_long_chunk_fills_the_experts_tiles_if_each_card_has_room():
    mixture = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8}
    arch = families.from_config(tiny.SHAPES | tiny.EXTRAS["qwen3_moe"] | mixture)
    assert expert_dispatch.expert_tiles(prefill.gpu_chunk(arch, 32768) * 8, 128)[1] == 64
    assert prefill.gpu_chunk(arch, 256) == prefill.gpu_chunk(arch, 32768, batch=4) == 256

    def card(spare):
        return types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 10**9 + spare, "bytes_in_use": 10**9})

    for chunk in (1024, 512, 256):
        needed = prefill.activation_bytes(arch, 2, 1, chunk)
        assert prefill.affordable_chunk(arch, 1024, 1, [card(10**10), card(needed)]) == chunk
        assert prefill.affordable_chunk(arch, 1024, 1, [card(10**10), card(needed - 1)]) == chunk // 2
    assert prefill.affordable_chunk(arch, 640, 1, [card(0)]) == prefill.PREFILL_CHUNK
