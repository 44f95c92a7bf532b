"""A decoder of EXL3 in plain NumPy. It follows exllamav3's source, and shares no code with harness."""

import json
import shutil

import ml_dtypes  # noqa: F401  # With it, safetensors reads bfloat16.
import numpy as np
import safetensors.numpy
import scipy.linalg

HADAMARD = scipy.linalg.hadamard(128) / np.sqrt(128)
# The input and the output of each place on a tile's path. Eight places are one thread's part of a tensor core's tile.
PLACES = [
    (thread % 4 * 2 + down, thread // 4 + right) for thread in range(32) for right in (0, 8) for down in (0, 1, 8, 9)
]
PARTS = ("trellis", "suh", "svh", "mul1")


def codebook():
    products = (np.arange(2**16, dtype=np.uint64) * 0x83DCD12D).astype(np.uint32)
    sums = (0x6400 + products.view(np.uint8).reshape(-1, 4).sum(1)).astype(np.uint16).view(np.float16)
    factor, term = np.array([0x1EEE, 0xC931], np.uint16).view(np.float16).astype(float)
    return (sums.astype(float) * factor + term).astype(np.float16).astype(float)


def windows(trellis):
    """Reads each tile's 256 windows from int16 [..., 16 * bits]."""
    ring = np.unpackbits(trellis.view("<u4").astype(">u4").view(np.uint8), axis=-1)
    rate = trellis.shape[-1] / 16
    result = np.zeros((*trellis.shape[:-1], 256), np.uint16)
    ends = np.floor(np.arange(1, 257) * rate).astype(int)
    for back in range(16):
        result |= ring[..., (ends - 1 - back) % ring.shape[-1]].astype(np.uint16) << back
    return result


def matrix(trellis, suh, svh, mul1):
    """Returns the padded weights, [outputs, inputs]."""
    assert (trellis.dtype, suh.dtype, svh.dtype, mul1.dtype) == (np.int16, np.float16, np.float16, np.int32)
    assert trellis.shape[:2] == (len(suh) // 16, len(svh) // 16)
    tiles = np.zeros((*trellis.shape[:2], 16, 16))
    tiles[(..., *np.transpose(PLACES))] = codebook()[windows(trellis)]
    inner = tiles.swapaxes(1, 2).reshape(-1, 128, len(svh))
    rotated = ((HADAMARD @ inner).reshape(-1, 128) @ HADAMARD).reshape(len(suh), len(svh))
    return (rotated * suh[:, None] * svh).T.astype(np.float32)


def tensors(folder):
    return {k: v for path in sorted(folder.glob("*.safetensors")) for k, v in safetensors.numpy.load_file(path).items()}


def decoded(folder, decode=matrix):
    """Returns an export's tensors in float32, with a padded `weight` for each packed matrix."""
    stored = tensors(folder)
    for module in [name.removesuffix(".trellis") for name in stored if name.endswith(".trellis")]:
        stored[f"{module}.weight"] = decode(*(stored.pop(f"{module}.{part}") for part in PARTS))
    return {name: values.astype(np.float32) for name, values in stored.items()}


def to_transformers(folder, destination, decode=matrix):
    """Writes an export as a plain checkpoint. As in exllamav3, padded outputs are dropped and inputs are zero."""
    import torch
    import transformers

    shutil.copytree(folder, destination, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (destination / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(destination))
    found = {
        name.lstrip(".").replace("model.language_model.", "model."): values
        for name, values in decoded(folder, decode).items()
    }
    state = {name: _gathered(found, name, tuple(like.shape), model.config) for name, like in model.state_dict().items()}
    assert not any(values.any() for values in found.values()), f"transformers has no use for {list(found)}"
    state = {name: np.ascontiguousarray(values) for name, values in state.items() if values is not None}
    safetensors.numpy.save_file(state, destination / "model.safetensors", metadata={"format": "pt"})
    return destination


def _gathered(found, name, shape, config):
    """Takes out of `found` the tensor that transformers holds under a name, joining what exllamav3 keeps apart."""

    def take(name, *shape):
        for old, new in {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.items():
            if config.model_type in ("mixtral", "minimax_m2"):
                name = name.replace(old, new).replace(".mlp.", ".block_sparse_moe.")
        return found.pop(name.replace("moe.e_score", "moe.gate.e_score"))[tuple(map(slice, shape))]

    module, _, last = name.rpartition(".")
    if name == "lm_head.weight" and config.tie_word_embeddings:
        return None
    if module.endswith("experts") and last.startswith(("gate_up_proj", "down_proj")):
        kind = "bias" if last.endswith("_bias") else "weight"
        parts = ("gate_proj", "up_proj") if last.startswith("gate") else ("down_proj",)
        is_oss = config.model_type == "gpt_oss"  # Its gates and ups alternate, and its matrices are transposed.
        rows, *columns = shape[:0:-1] if is_oss else shape[1:]
        stacks = [
            [take(f"{module}.{e}.{p}.{kind}", rows // len(parts), *columns) for p in parts] for e in range(shape[0])
        ]
        joined = np.stack([np.stack(each, int(is_oss)).reshape(rows, *columns) for each in stacks])
        return joined.swapaxes(1, 2) if is_oss and columns else joined
    if config.model_type == "phi3" and module.endswith(("qkv_proj", "gate_up_proj")):
        keys = config.num_key_value_heads * config.head_dim if module.endswith("qkv_proj") else 0
        rows = (
            {"q": shape[0] - 2 * keys, "k": keys, "v": keys} if keys else dict.fromkeys(("gate", "up"), shape[0] // 2)
        )
        parent = module.rpartition(".")[0]
        return np.concatenate([take(f"{parent}.{part}_proj.weight", n, shape[1]) for part, n in rows.items()])
    return take(name, *shape)
