"""Writes a folder in transformers' layout, with one shard for each layer so that only one is in memory at a time."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy

from harness.common import progress
from harness.export import card, destination
from harness.models import families
from harness.models.wrappers import TEXT_CONFIG, Naming
from harness.storage import artifact, manifest, source, tensor_files, tokenizer_files
from harness.storage.quantized import methods
from harness.storage.tensor_files import Outgoing
from harness.storage.tokenizer import Tokenizer
from harness.workspace.arrays import Arrays

# transformers reads these from a wrapper's own config, and exllamav3 the last.
_OUTER_KEYS = ("dtype", "torch_dtype", "quantization_config", "architectures", "layer_types")
_IS_BYTE_LEVEL = {  # By transformers' class.
    **dict.fromkeys(("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer"), False),
    **dict.fromkeys(("GPT2Tokenizer", "Qwen2Tokenizer"), True),
}


def naming(folder: Path) -> Naming:
    """Returns the naming of the checkpoint that the artifact in `folder` was made from. Its exports keep it."""
    return manifest.read(folder).naming or families.published_naming(source.read_json(folder / source.CONFIG))


def write(
    folder: Path,
    target: Path,
    shard: Callable[[int], Arrays],
    shards: int,
    nbytes: int,
    settings: Mapping[str, Any],
    model_card: str,
    carried: Mapping[str, Outgoing],
) -> None:
    """Exports the artifact in `folder`, with `settings` added to its config. `nbytes` is about the shards' size.

    The `carried` tensors get a further shard.
    """
    carried_bytes = sum(tensor.nbytes for tensor in carried.values())
    count = shards + bool(carried)
    stops = Tokenizer(folder).stop_tokens if tokenizer_files.has_tokenizer(folder) else set()
    with destination.folder(target, nbytes + carried_bytes, last=source.CONFIG) as partial:
        shard_of = dict[str, str]()
        total = carried_bytes
        for number in progress.track(range(shards), "Exporting"):
            name = f"model-{number + 1:05d}-of-{count:05d}.safetensors"
            values = shard(number)
            safetensors.numpy.save_file(values, partial / name, metadata={"format": "pt"})
            shutil.copymode(folder / artifact.MANIFEST, partial / name)  # safetensors leaves it private.
            shard_of |= dict.fromkeys(values, name)
            total += sum(value.nbytes for value in values.values())
            del values
        if carried:
            name = f"model-{count:05d}-of-{count:05d}.safetensors"
            tensor_files.write_safetensors(partial / name, carried)
            shard_of |= dict.fromkeys(carried, name)
        index = {"metadata": {"total_size": total}, "weight_map": shard_of}
        (partial / source.INDEX).write_text(json.dumps(index, indent=2))
        tokenizer_files.copy_support_files(folder, partial)
        _correct_tokenizer_class(partial)
        (partial / card.NAME).write_text(model_card, encoding="utf-8")
        config = _config(source.read_json(folder / source.CONFIG), settings)
        (partial / source.CONFIG).write_text(json.dumps(config, indent=2))
        _list_end_tokens(partial, stops)


def _config(original: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the export's config. In a multimodal model's, the language model's settings go into `text_config`."""
    config = methods.without_settings(original)
    config.pop("auto_map", None)  # It names the original's own code, which is not copied.
    if (model_type := str(config.get("model_type"))) in families.ALIASES:
        config["model_type"] = families.ALIASES[model_type]
    if not families.wrapper_of(config):
        return config | dict(settings)
    outer = {key: value for key, value in settings.items() if key in _OUTER_KEYS}
    inner = {key: value for key, value in settings.items() if key not in (*methods.CONFIG_KEYS, "architectures")}
    # A wrapper has a default of its own.
    outer["tie_word_embeddings"] = settings.get("tie_word_embeddings", families.from_config(config).tied)
    return config | outer | {TEXT_CONFIG: _config(config[TEXT_CONFIG], inner)}


def _list_end_tokens(folder: Path, stops: set[int]) -> None:
    """Adds any of `stops` that transformers would not stop at to the one file in which it looks for them."""
    settings = source.read_json(path := source.generation_settings(folder))
    if missing := sorted(stops.difference(listed := source.end_tokens(settings))):
        path.write_text(json.dumps(settings | {"eos_token_id": listed + missing}, indent=2))


def _correct_tokenizer_class(folder: Path) -> None:
    """Relabels a tokenizer whose class does not fit its tokenizer.json. transformers may lose its spaces otherwise."""
    path = folder / "tokenizer_config.json"
    described = folder / "tokenizer.json"
    if not (path.exists() and described.exists()):
        return
    settings = source.read_json(path)
    expected = _IS_BYTE_LEVEL.get(str(settings.get("tokenizer_class")).removesuffix("Fast"))
    if expected is None or not (decoder := source.read_json(described).get("decoder")):
        return
    if ("ByteLevel" in json.dumps(decoder)) != expected:
        path.write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}, indent=2))
