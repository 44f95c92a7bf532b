"""What the decoder cannot run faithfully is refused by name."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import tiny

from harness.errors import InputError
from harness.models import architecture, source
from harness.models.checkpoint import Checkpoint

LLAMA = tiny.SHAPES | {"model_type": "llama"}


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 128}, "sliding_window"),
        ({"residual_multiplier": 0.5}, "residual_multiplier"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "mrope"}}, "mrope"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0, "alpha": 9}}, "alpha"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "qwen3_moe", "moe_intermediate_size": 8, "mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_configs(changes, name):
    with pytest.raises(InputError, match=name):
        architecture.from_config(LLAMA | changes)


def test_older_configs_and_harmless_keys_mean_the_same():
    old = {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}, "is_llama_config": True}
    new = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}}
    assert architecture.from_config(LLAMA | old) == architecture.from_config(LLAMA | new)


@pytest.mark.parametrize("family", architecture.FAMILIES)
def test_omitted_keys_default_as_in_transformers(family):
    import transformers

    needed = ["hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers", "num_attention_heads"]
    full = transformers.AutoConfig.for_model(family).to_dict()
    bare = {key: full[key] for key in ["model_type", "vocab_size", *needed] if key in full}
    assert architecture.from_config(bare) == architecture.from_config(full)


UP = "model.layers.1.mlp.up_proj.weight"


def rewrite(change):
    def damage(path):
        tensors = safetensors.numpy.load_file(path)
        change(tensors)
        safetensors.numpy.save_file(tensors, path)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "model.safetensors is damaged"),
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), "pickled"),
        (rewrite(lambda t: t.pop(UP)), f"lacks the tensor {UP}"),
        (rewrite(lambda t: t.update({UP: t[UP][1:]})), f"{UP} .* has shape"),
        (rewrite(lambda t: t.update({UP: t[UP].astype(np.int8)})), f"{UP} .* is I8"),
        (rewrite(lambda t: t.update({"model.layers.1.mlp.up_proj.bias": t[UP][0]})), "up_proj.bias"),
        (rewrite(lambda t: np.put(t[UP], 5, np.nan)), f"{UP} .* NaN"),
    ],
)
def test_checkpoints(llama, tmp_path, damage, message):
    folder = shutil.copytree(llama, tmp_path / "model")
    damage(folder / "model.safetensors")
    with pytest.raises(InputError, match=message):
        Checkpoint(folder).layer(1)


def test_a_mistyped_folder(tmp_path):
    with pytest.raises(InputError, match="neither a folder nor a hub id"):
        source.config(str(tmp_path / "missing"))
