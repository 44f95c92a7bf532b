"""Slots that decode together, against each sequence alone."""

import ctypes
import mmap
import sys

import jax
import numpy as np
import pytest
import tiny

from harness.compress import sizes
from harness.models.mixed_matrix import Formats
from harness.runtime import paging
from harness.runtime.batch import Batch
from harness.runtime.generation import Generator
from harness.storage import artifact, synthetic
from harness_kernels import CacheFormat, Format, layers
from harness_kernels.kv import samples

from .test_fused import model

PROMPTS = [tiny.tokens(length, seed=length).tolist() for length in (40, 3, 29)]
# Slots join and leave. In a batch of four, three of them make a step with padding.
STEPS = [(0,), (0, 1, 2), (2, 0, 1), (1, 2, 0), (2,), (0, 1, 2)]

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX is not running on the CPU")


def turned(family):
    """With the rotations that lie outside the layers: a real table's, and a folded one."""
    plain = model(family)
    packed = synthetic.packed(plain.arch, Formats(plain.formats.blocks, sizes.table_format(8)))
    ends = packed._ends() | {"signs": np.random.default_rng(0).choice(np.float32([-1, 1]), packed.arch.hidden)}
    return artifact.PackedModel(packed.arch, packed.formats, packed._block, lambda: ends)


def with_packed_cache(decoder):
    arch, format = decoder.arch, CacheFormat(page=16, sinks=2, span=64)
    rows = 2 + np.arange(2 * arch.layers).reshape(-1, 2) % 2
    return decoder.with_codec(samples.codec(format, rows, arch.kv_heads, arch.head_dim))


def decoded(batch, steps):
    """Each sequence's logits. A fourth slot is in the middle of its own work, and lends its cache to the padding."""
    slots = [batch.claim(()) for _ in range(4)]
    logits = [[batch.read(slot, prompt)[0]] for slot, prompt in zip(slots, [*PROMPTS, PROMPTS[0]], strict=True)]
    for step in [*steps, (3,)]:
        for i, row in zip(step, batch.step([slots[i] for i in step], [len(logits[i]) for i in step]), strict=True):
            logits[i].append(row)
    for slot in slots:
        batch.release(slot, forget=True)
    return [np.stack(rows) for rows in logits]


def together_and_alone(decoder):
    batch = Batch(decoder, 4, 128)
    return zip(decoded(batch, STEPS), decoded(batch, [(i,) for step in STEPS for i in step]), strict=True)


@on_cpu
@pytest.mark.parametrize(("family", "packs"), [("qwen2", False), ("granitemoe", False), ("llama", True)])
def test_fused_layers_give_a_sequence_the_same_bits_in_any_company(family, packs):
    decoder = turned(family).decoder()
    decoder = with_packed_cache(decoder) if packs else decoder
    found = list(together_and_alone(decoder))
    for together, alone in found:
        np.testing.assert_array_equal(together, alone)
    generator = Generator(decoder, 128)
    expected = [generator.start(np.array([PROMPTS[2]])), *(generator.step(np.array([i])) for i in range(1, 6))]
    np.testing.assert_allclose(found[2][0], np.concatenate(expected), atol=1e-3 * found[2][0].std())


@pytest.mark.parametrize("packs", [False, True])
def test_the_loop_agrees_with_each_sequence_alone(packs, monkeypatch):
    monkeypatch.setattr(layers, "can_run", lambda _: False)
    decoder = model("llama", (Format(4),)).decoder()
    for together, alone in together_and_alone(with_packed_cache(decoder) if packs else decoder):
        np.testing.assert_allclose(together, alone, atol=0.01 * alone.std())


def checked_and_stepped(batch):
    """The logits of the same tokens: checked a few at a time among wrong ones that are taken back, and one by one."""
    checking, stepping = batch.claim(()), batch.claim(())
    for slot in (checking, stepping):
        batch.read(slot, PROMPTS[0])
    checked, stepped = [], []
    for right, wrong in [(2, 0), (1, 7), (3, 1), (8, 0), (1, 2), (5, 0)]:
        tokens = tiny.tokens(right + wrong, seed=len(checked)).tolist()
        checked += list(batch.check(checking, tokens)[:right])
        stepped += [batch.step([stepping], [token])[0] for token in tokens[:right]]
        batch.drop_after(checking, batch.length(stepping))
    return np.stack(checked), np.stack(stepped)


@on_cpu
@pytest.mark.parametrize("family", ["granitemoe", pytest.param("qwen2", marks=pytest.mark.exhaustive)])
def test_fused_layers_check_tokens_with_the_bits_of_their_steps(family):
    batch = Batch(turned(family).decoder(), 2, 128)
    assert batch.checks_exactly
    np.testing.assert_array_equal(*checked_and_stepped(batch))
    assert not Batch(with_packed_cache(turned(family).decoder()), 1, 128).can_check


@on_cpu
def test_a_prompt_that_a_slot_holds_is_not_read_again_and_gives_the_same_bits():
    batch = Batch(turned("qwen2").decoder(), 4, 128)
    slot = batch.claim(())
    batch.read(slot, PROMPTS[0])
    for token in (5, 6, 7):
        batch.step([slot], [token])
    batch.release(slot)

    stranger = batch.claim(PROMPTS[0][:4] + PROMPTS[2])
    prompt = [*PROMPTS[0], 5, 6, 9, 9]
    assert (batch.claim(prompt), batch.length(slot), batch.length(stranger)) == (slot, 42, 0)
    np.testing.assert_array_equal(batch.read(slot, prompt)[0], batch.read(stranger, prompt)[0])


@on_cpu
def test_the_library_refuses_a_further_cache_of_another_shape():
    decoder = model("llama").decoder()
    cache = decoder.empty_cache(1, 16)
    caches, zeros = [cache, jax.tree.map(lambda array: array[:1], cache)], np.zeros(2, np.int32)
    with pytest.raises(Exception, match="another number of layers"):
        jax.jit(type(decoder).step_apart)(decoder, zeros, caches, zeros, 2)[0].block_until_ready()


@pytest.mark.parametrize("packs", [False, True])
def test_inexact_reuse_goes_on_from_any_cache(packs, monkeypatch):
    monkeypatch.setattr(layers, "can_run", lambda _: False)
    decoder = model("llama", (Format(4),)).decoder()
    batch = Batch(with_packed_cache(decoder) if packs else decoder, 1, 128, exact=False)
    prompt = [*PROMPTS[0], 5, *PROMPTS[2]]
    expected = batch.read(batch.claim(()), prompt)[0]
    batch.release(0, forget=True)
    batch.read(batch.claim(()), PROMPTS[0])
    batch.step([0], [5])
    batch.release(0)
    assert batch.length(batch.claim(prompt)) == 41
    np.testing.assert_allclose(batch.read(0, prompt)[0], expected, atol=0.01 * expected.std())
    batch.release(0)
    assert batch.length(batch.claim(prompt[:50])) == (0 if packs else 50)


def resident_bytes(batch):
    """Of the caches, as the kernel counts them."""
    total = 0
    for array in jax.tree.leaves(batch._caches):
        start = array.block_until_ready().unsafe_buffer_pointer() // mmap.PAGESIZE * mmap.PAGESIZE
        pages = np.zeros(-(-array.nbytes // mmap.PAGESIZE), np.uint8)
        arguments = ctypes.c_void_p(start), ctypes.c_size_t(array.nbytes), ctypes.c_void_p(pages.ctypes.data)
        assert ctypes.CDLL(None).mincore(*arguments) == 0
        total += int((pages & 1).sum()) * mmap.PAGESIZE
    return total


@on_cpu
@pytest.mark.skipif(sys.platform != "linux", reason="other systems free pages only when memory runs short")
@pytest.mark.parametrize(("fused", "packs"), [(True, False), (True, True), (False, False)])
def test_a_cache_takes_memory_as_its_sequence_grows(fused, packs, monkeypatch):
    if not fused:
        monkeypatch.setattr(layers, "can_run", lambda _: False)
    decoder = model("llama", (Format(4),)).decoder()
    decoder = with_packed_cache(decoder) if packs else decoder
    batch, prompt = Batch(decoder, 2, 2**16), tiny.tokens(1500).tolist()
    empty, slot = resident_bytes(batch), batch.claim(())
    while batch.length(slot) < len(prompt):
        batch.read(slot, prompt)
    logits = batch.step([slot], [5])
    used = resident_bytes(batch)
    assert empty + 0.8 * len(prompt) * batch.cache_bytes / 2**17 < used < batch.cache_bytes / 10
    batch.release(slot, forget=True)
    assert resident_bytes(batch) <= empty + 8 * mmap.PAGESIZE

    generator = Generator(decoder, len(prompt) + 1)  # Its cache is not paged.
    generator.start(np.array([prompt]))
    np.testing.assert_allclose(logits, generator.step(np.array([5])), atol=0.01 * logits.std())


@on_cpu
def test_a_small_constant_of_a_cache_is_never_discarded():
    """It may cover a whole page in one slot and none in another, as the rotary table of a packed cache can."""
    constants = [jax.numpy.ones(size, np.uint8) for size in (1, mmap.PAGESIZE, 2 * mmap.PAGESIZE - 64)]
    assert paging.blank_arrays([*constants, jax.numpy.zeros(4 * mmap.PAGESIZE)]) == [3]


@on_cpu
@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "packs"), [("qwen2", False), ("qwen2", True), ("qwen3_next", False)])
def test_programs_from_the_users_cache_give_the_same_bits(family, packs, kept_programs, monkeypatch):
    decoder = with_packed_cache(turned(family).decoder()) if packs else turned(family).decoder()

    def logits(keep_programs):
        batch = Batch(decoder, 2, 128, keep_programs=keep_programs)
        slots = [batch.claim(()), batch.claim(())]
        rows = [batch.read(slot, [5, 6, 7, slot])[0] for slot in slots]
        return np.vstack([*rows, batch.step(slots, [8, 9]), batch.step(slots[:1], [3])])

    expected = logits(keep_programs=False)
    np.testing.assert_array_equal(logits(keep_programs=True), expected)
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda _: pytest.fail("a program was compiled again"))
    np.testing.assert_array_equal(logits(keep_programs=True), expected)
