"""Every registered family against transformers, on a tiny random model with all of the family's options on."""

import ast
import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from pages import ROOT

from harness.compress import recipe, sizes, targets
from harness.compress.allocation.bit_allocation import allocate_bits
from harness.compress.blockwise import quantize_blocks
from harness.compress.compressed import Compressed
from harness.compress.sensitivity import fisher, profile, rerouting
from harness.compress.sensitivity.distortion import ProbeSampling
from harness.compress.sensitivity.proxy import Proxy
from harness.data.tasks.multiple_choice import LikelihoodRequest
from harness.evaluate import forward, scored_model, trees
from harness.evaluate.steppers import BlockStepper
from harness.export import hf
from harness.models import families, llama_block
from harness.models.families import FAMILIES
from harness.models.mixed_matrix import Formats
from harness.models.sublayers import FeedForward, GatedMlp, Layer, Sublayer
from harness.plan.memory import Limits
from harness.runtime import layer_stack, stream
from harness.storage import artifact, synthetic, tensor_names
from harness.storage.checkpoint import Checkpoint
from harness_kernels import Format

EVERY_FAMILY = pytest.mark.parametrize("family", FAMILIES)
# For costly tests: between them, these have every kind of sublayer and of cache.
_UNLIKE = ("gemma3_text", "granitemoe", "olmo2", "gpt_oss", "gemma4_text", "qwen3_next", "deepseek_v3")
UNLIKE_FAMILIES = pytest.mark.parametrize("family", tiny.sampled(FAMILIES, _UNLIKE))
TOKENS = tiny.tokens(2, 24)  # Longer than the sliding window.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's folder."""
    return functools.cache(lambda family: tiny.save(tmp_path_factory.mktemp(family), family, **tiny.options(family)))


@jax.jit
def run(decoder, *arguments):
    return decoder(*arguments)


def streamed(ends, layer):
    return stream.run(ends, layer, TOKENS, "test")["states"]


def assert_close(found, expected, tolerance):
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@EVERY_FAMILY
def test_streaming_and_cached_decoding_give_the_logits_of_transformers(family, saved):
    checkpoint = Checkpoint(saved(family))
    expected = tiny.logits(saved(family), TOKENS)
    ends = checkpoint.ends()
    np.testing.assert_allclose(ends.logits(streamed(ends, checkpoint.layer)), expected, atol=2e-4)

    decoder = checkpoint.float32_decoder()
    states, cache = run(decoder, TOKENS[:, :20], decoder.empty_cache(2, 32, jnp.float32), 0)
    for position in range(20, 24):
        state, cache = run(decoder, TOKENS[:, position, None], cache, position)
        states = jnp.concatenate([states, state], axis=1)
    np.testing.assert_allclose(ends.logits(states), expected, atol=2e-4)


@pytest.mark.slow
@UNLIKE_FAMILIES
def test_the_original_writes_block_by_block_what_transformers_does(family, saved):
    """Sequences start at different times, one in the slot that another has left."""
    expected = tiny.logits(saved(family), TOKENS)
    stepper = BlockStepper(Checkpoint(saved(family)), 2, 32, keep=True, widen=True)
    stepper.advance({7: TOKENS[1, ::-1].tolist()}, {})
    found = [
        stepper.advance({0: TOKENS[0, :20].tolist()}, {7: 1}),
        stepper.advance({}, {0: TOKENS[0, 20]}),
        stepper.advance({1: TOKENS[1, :9].tolist()}, {0: TOKENS[0, 21]}),
        stepper.advance({}, {0: TOKENS[0, 22], 1: TOKENS[1, 9]}),
    ]
    assert_close(np.stack([logits[0] for logits in found]), expected[0, 19:23], 5e-3)
    assert_close(np.stack([logits[1] for logits in found[2:]]), expected[1, 8:10], 5e-3)


def weight_gradients(layer, trace):
    """Yields each matrix's name, expert and gradient, from the inputs and output gradients that the profile uses."""
    for sublayer in layer.declaration.sublayers:
        op = sublayer.op
        x = trace[sublayer.input_tap]
        if isinstance(op, FeedForward):
            for expert, (rows, gates) in enumerate(layer.routes(op, x)):
                at_output = np.zeros_like(x)
                at_output[rows] = trace[sublayer.output_tap][rows] * gates[:, None]
                by_matrix = jax.jit(fisher.expert_gradients, static_argnums=0)(
                    op, layer.expert(op, expert), x, at_output
                )
                yield from ((name, expert, np.dot(g.T, inputs)) for name, (inputs, g) in by_matrix.items())
        else:
            for matrix in op.matrices:
                inputs = trace[sublayer.tap_before(matrix)]
                yield matrix.name, 0, trace[fisher.output_tap(sublayer, matrix)].T @ inputs


@EVERY_FAMILY
def test_the_profiles_gradients_are_those_of_torchs_autograd_on_the_whole_model(family, saved):
    import torch

    checkpoint = Checkpoint(saved(family))
    arch = checkpoint.arch
    direction = np.random.default_rng(0).standard_normal((*TOKENS.shape, arch.vocabulary), np.float32)
    model = tiny.model(family, **tiny.options(family))
    (model(torch.tensor(TOKENS).long()).logits * torch.tensor(direction)).sum().backward()
    by_tensor = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
    by_tensor |= {name: buffer.numpy() for name, buffer in model.named_buffers()}

    ends = checkpoint.ends()
    states = [stream.embed(ends, TOKENS)]
    for number in range(arch.layers):
        states.append(stream.advance(checkpoint.layer(number), states[-1]))
    gradient = np.asarray(jax.vjp(ends.logits, states[-1])[1](direction)[0])
    for number in reversed(range(arch.layers)):
        layer = checkpoint.layer(number)
        gradient, trace = fisher.backward(layer, states[number], gradient)
        expected = tensor_names.gather(tensor_names.find_block(arch, number, by_tensor.__contains__), by_tensor.get)
        found = {(name, expert): values for name, expert, values in weight_gradients(layer, trace)}
        assert found.keys() == {slot for slot in arch.slots if slot[0] in layer.declaration.matrices}
        for (name, expert), values in found.items():
            np.testing.assert_allclose(values, expected[name][expert], atol=1e-3 * np.abs(expected[name]).max())


def random_packed(arch):
    return synthetic.packed(arch, Formats.uniform(arch, Format(4, 32), Format(8, 32)))


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "loop"])
@EVERY_FAMILY
def test_the_packed_kernels_agree_with_the_dequantized_weights(family, fused, saved, monkeypatch):
    packed = random_packed(Checkpoint(saved(family)).arch)
    if fused and not layer_stack.has_instructions(packed.arch):
        pytest.skip("the fused kernel lacks some of its maths")
    if not fused:
        monkeypatch.setattr(layer_stack, "has_instructions", lambda arch: False)
    decoder = packed.decoder()
    assert decoder.is_fused == (fused and jax.default_backend() == "cpu")
    found = jax.jit(lambda decoder: decoder(TOKENS, decoder.empty_cache(2, 32, jnp.float32))[0])(decoder)
    assert_close(found, streamed(packed.bound_ends(), packed.layer), 2e-3 if jax.default_backend() == "cpu" else 3e-2)


@pytest.mark.slow
@UNLIKE_FAMILIES
def test_it_compresses_as_predicted_and_transformers_loads_the_export(family, saved, workspace, make_job, tmp_path):
    job = make_job(workspace, saved(family))
    arch = job.arch
    method = recipe.shipped("qep").model_copy(update={"allocation": "profile", "fold": True, "expert_allocation": True})
    method = targets.confined(method, arch, "harness")
    proxy = Proxy(workspace, profile.build(job), 0, ProbeSampling(stride=2, rows=32, widths=(5, 6)))
    budget = sum(sizes.totals(arch, method)[3:5]) // 2
    allocation = allocate_bits(proxy, method, Limits(block_bytes=budget, table_bits=16, table_widths=(16,)))
    quantize_blocks([compressed := Compressed(job, proxy.profile, allocation)])
    assert 0.98 * budget < compressed.model().block_bytes == allocation.stored_bytes <= budget
    experts = proxy.profile.experts
    rerouting_kl = rerouting.predict(arch, experts.rerouting[:, 0], allocation.losses) if experts else 0
    # So short a text has only a few tokens that a router sends elsewhere, or none.
    kl = np.median(compressed.search_kl("test"))
    assert 0.4 * allocation.predicted_kl < kl < 2.5 * (allocation.predicted_kl + rerouting_kl)

    (tmp_path / "artifact").mkdir()
    compressed.model().save(tmp_path / "artifact", job.checkpoint.support_files, {"recipe": {"fold": method.fold}})
    hf.export(tmp_path / "artifact", tmp_path / "hf", "float32")
    packed = artifact.load(tmp_path / "artifact")
    ends = packed.bound_ends()
    expected = tiny.logits(tmp_path / "hf", TOKENS)
    np.testing.assert_allclose(ends.logits(streamed(ends, packed.layer)), expected, atol=1e-3)
    forest = trees.build_forest([[LikelihoodRequest(tuple(TOKENS[0]), TOKENS.shape[1] - 1)]])
    (states,) = forward.run(scored_model.of_packed(compressed.key, packed), ends, [forest], 512, "test")
    # The way that tasks are scored. Its rounding can tip one token's choice between two close experts.
    found = np.asarray(ends.logits(states[forest.scored[0][0]]))
    misses = np.linalg.norm(found - expected[0, :-1], axis=-1)
    steady = np.argsort(misses)[: len(misses) - bool(arch.experts)]
    assert_close(found[steady], expected[0, steady], 0.02)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClampedMlp(GatedMlp):
    """Maths of its own, for which it gives no instructions."""

    def activations(self, x, project, vectors):
        return jnp.clip(super().activations(x, project, vectors), -0.1, 0.1)


def clamped_layer(arch, number):
    return llama_block.layer(arch, llama_block.attention(arch), ClampedMlp(hidden=arch.hidden, inner=arch.mlp))


def three_sublayers(arch, number):
    """An MLP of another size comes before attention, and the experts have a norm after them."""
    attention, experts = FAMILIES["mixtral"].declare_layer(arch, number).sublayers
    first = Sublayer(
        arch.norm("first_norm", "first.weight"), llama_block.mlp(arch, inner=64, prefix="first_"), scale=0.5
    )
    return Layer((first, attention, dataclasses.replace(experts, post=arch.norm("post_norm", "post.weight"))))


@pytest.mark.parametrize(
    ("family", "changes", "has_instructions"),
    [
        ("llama", {"declare_layer": clamped_layer}, False),
        ("llama", {"activation": "gelu"}, False),
        ("mixtral", {"declare_layer": three_sublayers}, True),
    ],
    ids=["a subclass", "an activation", "three sublayers"],
)
def test_the_fused_kernel_runs_what_it_knows_and_leaves_the_rest_to_xla(family, changes, has_instructions, saved):
    packed = random_packed(dataclasses.replace(Checkpoint(saved(family)).arch, **changes))
    assert layer_stack.has_instructions(packed.arch) == has_instructions
    tolerance = 2e-3 if jax.default_backend() == "cpu" else 3e-2
    assert_close(run(packed.decoder(), TOKENS)[0], streamed(packed.bound_ends(), packed.layer), tolerance)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [(0, 1, 48)]),
        ({"mlp_only_layers": [0, 1, 2]}, [(0, 1, 3), (3, 1, 45)]),
        ({"decoder_sparse_step": 4}, [(0, 4, 12)]),
        ({"decoder_sparse_step": 2, "mlp_only_layers": [47]}, [(0, 2, 23), (46, 1, 2)]),
    ],
)
def test_layers_that_differ_compile_once_for_each_pattern(changes, expected):
    config = tiny.SHAPES | tiny.EXTRAS["qwen3_moe"] | {"model_type": "qwen3_moe", "num_hidden_layers": 48} | changes
    parts = layer_stack.repeats(families.from_config(config).declarations)
    assert [(part.first, len(part.pattern), part.times) for part in parts] == expected


def test_each_kind_of_layer_is_sampled_through_the_depth():
    config = tiny.SHAPES | tiny.EXTRAS["qwen3_moe"] | {"model_type": "qwen3_moe", "num_hidden_layers": 48}
    assert profile.sampled_layers(families.from_config(config)) == [6, 18, 30, 42]
    assert profile.sampled_layers(families.from_config(config | {"decoder_sparse_step": 2})) == [
        *(6, 7, 18, 19, 30, 31, 42, 43)
    ]


def test_gemmas_published_keys_mean_what_transformers_makes_of_them():
    import transformers

    keys = {"rope_theta": 2e5, "rope_local_base_freq": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    published = tiny.SHAPES | keys | {"sliding_window": 7, "sliding_window_pattern": 2}
    converted = transformers.AutoConfig.for_model("gemma3_text", **published).to_dict()
    arch = families.from_config(published | {"model_type": "gemma3_text"})
    assert arch == families.from_config(converted)
    assert [(rope.rope_theta, rope.factor) for rope in arch.ropes] == [(2e5, 8), (500, None)]
    assert arch.rope.context == tiny.SHAPES["max_position_embeddings"]


def test_only_declarations_recipes_and_name_maps_name_a_matrix():
    names = {name for family in FAMILIES for name in tiny.architecture(family).matrices}
    allowed = (
        "models/families",
        "models/sublayers",
        "models/weights.py",
        "compress/recipe.py",
        "report/pages/wording.py",  # It describes the recipes' classes.
        "storage/gguf_layout.py",
    )
    naming = {
        (str(path.relative_to(ROOT)), node.value)
        for package in (ROOT / "harness", ROOT / "kernels/harness_kernels")
        for path in package.rglob("*.py")
        if not any(path.is_relative_to(package / Path(part)) for part in allowed)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in names
    }
    assert names >= {"q", "down"}
    # Shapes that stand for no model have such labels, and "o" is also matplotlib's round marker.
    assert {path for path, name in naming if (path, name) != ("harness/report/pages/plots.py", "o")} == {
        "harness/bench/suite.py"
    }
