"""Shares, alignment and the plan's count of them, from shapes alone."""

import os

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from tiny import MATRICES

from harness.compress import recipe, sizes
from harness.compress.operators import OPERATORS, Nearest
from harness.models import families
from harness.models.partition import partition
from harness.plan import device_memory, devices, local


def qwen(shards, heads=64, kv_heads=4, head_dim=128, inner=1536):
    shapes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "hidden_size": 4096, "vocab_size": 151936}
    experts = {"moe_intermediate_size": inner, "num_experts": 8, "num_experts_per_tok": 2}
    return families.from_config(config | shapes | experts, shards)


def test_one_shard_leaves_a_recipe_as_it_is():
    default = recipe.shipped("default")
    for matrix in MATRICES:
        for variant in default.variants:
            assert default.fitted(qwen(1, inner=72), matrix, variant) == default.steps(
                qwen(1).matrices[matrix].role
            ).variant(variant)


def test_groups_are_narrowed_only_where_they_would_cross_a_boundary():
    gptq, arch = recipe.shipped("gptq"), qwen(2, inner=384)
    grouped = gptq.model_copy(update=dict.fromkeys(recipe.CLASSES, sizes.QUICK_STEPS))
    down = grouped.fitted(arch, "down").format(4)
    assert (down.group, down.hadamard) == (64, 64)
    assert partition(arch, 2).cuts["down"].windows(down) == ((0, 192), 192)
    assert all(grouped.fitted(arch, matrix) == sizes.QUICK_STEPS for matrix in MATRICES[:-1])


@pytest.mark.parametrize("name", [name for name, operator in OPERATORS.items() if "group" in operator.model_fields])
def test_every_codebook_with_groups_is_aligned(name):
    steps = recipe.Steps.of([OPERATORS[name](group=128), Nearest()])
    grouped = recipe.shipped("rtn").model_copy(update={"down": steps})
    assert grouped.fitted(qwen(2, inner=384), "down").format(4).group == 64


def test_the_large_model_halves_exactly_in_every_variant():
    default, arch = recipe.shipped("default"), qwen(2)
    assert default.fitted(arch, "down").format(4).hadamard == 256
    for matrix, cut in partition(arch, 2).cuts.items():
        for variant in default.variants:
            half = cut.length // 2
            assert cut.windows(default.fitted(arch, matrix, variant).format(4)) == ((0, half), half)


@hypothesis.given(
    st.integers(1, 9), st.integers(1, 6), st.integers(1, 6), st.sampled_from([24, 64]), st.integers(1, 1600)
)
def test_any_shapes_divide_and_the_plan_bounds_what_is_held(count, kv_heads, group, head_dim, inner):
    arch, default = qwen(count, kv_heads * group, kv_heads, head_dim, inner), recipe.shipped("default")
    default = default.model_copy(update=dict.fromkeys(recipe.FURTHER_RATES, bool(group % 2)))
    cuts, rng = partition(arch, count).cuts, np.random.default_rng(inner)
    assert all(cut.firsts[-1] + cut.share >= cut.length for cut in cuts.values())
    for queries, keys in zip(cuts["q"].firsts, cuts["k"].firsts, strict=True):
        heads = np.arange(cuts["q"].share // head_dim)
        used = keys // head_dim + heads // (cuts["q"].share // cuts["k"].share)
        assert ((queries // head_dim + heads) // group == used).all()

    def draw(matrix):
        steps = default.fitted(arch, matrix, rng.choice(default.variants))
        return steps.format(recipe.as_rate(rng.choice(steps.widths(default.widths))))

    formats = [{name: [draw(name)] * n for name, (n, _, _) in arch.shapes.items()} for _ in range(2)]
    bound = device_memory.Bound(arch, count, sizes.footprint(arch, default, [8]).formats)
    stored, held = (device_memory.blocks(arch, n, formats) for n in (1, count))
    assert held <= bound.held(stored) + 1
    assert stored <= bound.stored(bound.held(stored)) + 1
    if count == 1:
        assert bound.held(stored) == bound.stored(stored) == stored


def test_segments_across_boundaries_are_counted():
    arch, trellis = qwen(4), recipe.shipped("moe-salient-aq")
    gate = trellis.fitted(arch, "gate").format(4)
    assert partition(arch, 4).cuts["gate"].windows(gate) == ((0, 256, 768, 1024), 512)
    assert partition(qwen(8), 8).cuts["gate"].share == 256


def test_jax_claims_what_the_plan_counts_on(monkeypatch):
    arch, card, format = qwen(2), devices.CATALOGUE["a100-80gb"], sizes.QUICK_STEPS.format(4)
    blocks = [{name: [format] * n for name, (n, _, _) in arch.shapes.items()}] * arch.layers
    alone, shared = (device_memory.serving_bytes(arch, blocks, format, cards, 4096) for cards in (1, 2))
    assert shared - card.overhead == pytest.approx((alone - card.overhead) / 2, rel=0.15)
    monkeypatch.setattr(local, "gpu", lambda: card)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for asked, pool in {shared: shared, card.memory: card.memory - card.overhead}.items():
        monkeypatch.setattr(os, "environ", {})
        local.start_jax(asked)
        assert 0 <= float(os.environ["XLA_CLIENT_MEM_FRACTION"]) - pool / card.memory < 2e-4
        assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
    local.start_jax(shared, shared=True)
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
