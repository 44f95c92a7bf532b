"""Linear attention: the chunked delta rule against its definition, and the state that a server keeps and reuses."""

import functools
import re

import jax
import numpy as np
import pytest
import tiny

from harness.models import delta_rule
from harness.models.mixed_matrix import Formats
from harness.plan import device_memory
from harness.runtime.batch import Batch
from harness.storage import synthetic
from harness_kernels import Format

from .test_batch import on_cpu, together_and_alone
from .test_fused import dequantized


def by_definition(tokens, memory):
    """The rule in float64, one token and one head at a time."""
    queries, keys, values, log_decays, strengths = (np.asarray(part, np.float64) for part in tokens)
    memory, outputs = np.array(memory, np.float64), np.zeros(values.shape)
    for sequence, position, head, member in np.ndindex(values.shape[:-1]):
        here, held = (sequence, position, head, member), memory[sequence, head, member]
        key = keys[sequence, position, head, 0]
        held *= np.exp(log_decays[here])
        held += np.outer(key, strengths[here] * (values[here] - key @ held))
        outputs[here] = queries[sequence, position, head, 0] @ held
    return outputs, memory


@pytest.mark.parametrize(("t", "decay"), [(1, 1), (150, 0.01), (150, 30)])
def test_the_delta_rule_in_chunks_is_the_rule_token_by_token(t, decay):
    rng = np.random.default_rng(t)
    queries, keys = rng.standard_normal((2, 2, t, 2, 1, 8), np.float32)
    keys[0] = keys[0, 0]  # A repeated token makes the triangular system as far from diagonal as it gets.
    tokens = delta_rule.Tokens(
        queries,
        keys / np.linalg.norm(keys, axis=-1, keepdims=True),
        rng.standard_normal((2, t, 2, 3, 5), np.float32),
        -decay * rng.random((2, t, 2, 3, 1), np.float32),
        rng.random((2, t, 2, 3, 1), np.float32),
    )
    memory = rng.standard_normal((2, 2, 3, 8, 5), np.float32)
    for found, expected in zip(jax.jit(delta_rule.run)(tokens, memory), by_definition(tokens, memory), strict=True):
        np.testing.assert_allclose(found, expected, atol=5e-4)
    gradients = jax.jit(jax.grad(lambda tokens: delta_rule.run(tokens, memory)[0].sum()))(tokens)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@on_cpu
def test_lapack_gets_one_system_at_a_time():
    """A batch of them can deadlock XLA's thread pool, but only now and then."""
    tokens = delta_rule.Tokens(*(np.ones((2, 70, 2, 1, width), np.float32) for width in (8, 8, 5, 1, 1)))
    gradient = jax.jit(jax.grad(lambda tokens: delta_rule.run(tokens, np.ones((2, 2, 1, 8, 5), np.float32))[0].sum()))
    matrices = re.findall(r"trsm.* : \(tensor<(\w+)>", gradient.lower(tokens).as_text())
    assert set(matrices) == {"64x64xf32"}


@functools.cache
def hybrid():
    arch = tiny.architecture("qwen3_5_text")
    return synthetic.packed(arch, Formats.uniform(arch, Format(4, 32), Format(8, 32)))


def read(batch, prompt):
    """Returns the logits after a prompt, and how many of its tokens were reused. A reply then follows it."""
    slot = batch.claim(prompt[:-1])
    reused = batch.length(slot)
    while batch.length(slot) < len(prompt):
        logits, _ = batch.read(slot, prompt)
    batch.step([slot], [5])
    batch.release(slot)
    return logits, reused


def test_slots_that_decode_together_keep_their_states_apart():
    for together, alone in together_and_alone(hybrid().decoder()):
        np.testing.assert_allclose(together, alone, atol=0.01 * alone.std())


@on_cpu
def test_the_next_turn_and_a_shared_system_prompt_go_on_from_snapshots_with_the_same_bits():
    system, first, second, third = (tiny.tokens(length, seed=length).tolist() for length in (140, 150, 151, 60))
    batch = Batch(hybrid().decoder(), 1, 512)
    assert batch.cache_bytes == device_memory.cache(hybrid().arch, 1, 512, 1)
    prompts = [system + first, system + first[:-3] + third, system + second, system + third]
    results = [read(batch, prompt) for prompt in prompts]
    assert [reused for _, reused in results] == [0, 256, 0, 128]
    for prompt, (logits, _) in zip(prompts, results, strict=True):
        batch.release(batch.claim(()), forget=True)
        np.testing.assert_array_equal(logits, read(batch, prompt)[0])
    expected = np.asarray(hybrid().bound_ends().logits(dequantized(hybrid(), np.array([prompts[1]]))))[0, -1]
    np.testing.assert_allclose(results[1][0], expected, atol=0.01 * expected.std())


def test_a_chat_goes_on_from_the_state_after_its_reply():
    batch = Batch(hybrid().decoder(), 1, 512, exact=False)
    prompt = tiny.tokens(30).tolist()
    read(batch, prompt)
    logits, reused = read(batch, [*prompt, 5, 6, 7])
    batch.release(batch.claim(()), forget=True)
    expected, none_reused = read(batch, [*prompt, 5, 6, 7])
    assert (reused, none_reused) == (31, 0)
    np.testing.assert_allclose(logits, expected, atol=0.01 * expected.std())
