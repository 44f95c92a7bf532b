"""Finds a model's files: in a folder, or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub.utils
from huggingface_hub import errors as hub_errors

from harness.errors import InputError
from harness.models import hub

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
# What inference needs besides the weights. No code is ever fetched.
SUPPORT_FILES = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path.parent} has no {path.name}. A model is a folder saved by transformers.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore the file.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object. Restore the file.")
    return value


def is_local(source: str) -> bool:
    return Path(os.path.expanduser(source)).is_dir()


def canonical(source: str) -> str:
    """One spelling for a model, however its folder was named."""
    return str(Path(source).expanduser().resolve()) if is_local(source) else source


def config(source: str, revision: str | None = None) -> dict[str, Any]:
    """The model's config; no weights are fetched."""
    return read_json(_small_files(source, revision, [CONFIG]) / CONFIG)


def fetch(source: str, revision: str | None = None) -> Path:
    """The folder with the whole checkpoint. The hub's own cache sees to it that it is downloaded once."""
    folder = _small_files(source, revision, [*SUPPORT_FILES, INDEX])
    # Naming the shards leaves out the second copy of the weights that some repositories hold.
    missing = [path.relative_to(folder).as_posix() for path in shards(folder) if not path.exists()]
    return _download(source, folder.name, missing) if missing else folder


def shards(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [folder / SINGLE]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{folder / INDEX} has no weight_map. Restore the file.")
    return [folder / name for name in sorted(set(map(str, weight_map.values())))]


def revision(source: str, folder: Path) -> str | None:
    """The hub's commit for a fetched model."""
    return None if is_local(source) else folder.name


def cached_bytes(source: str, revision: str | None) -> int:
    """How much of the checkpoint is in the hub's cache on this machine. It needs no network."""
    try:
        found = huggingface_hub.try_to_load_from_cache(source, CONFIG, revision=revision)
    except hub_errors.HFValidationError:
        return 0
    if not isinstance(found, str):
        return 0
    return sum(path.stat().st_size for path in Path(found).parent.glob("*.safetensors"))


def _small_files(source: str, revision: str | None, names: list[str]) -> Path:
    with huggingface_hub.utils.disable_progress_bars():
        return _download(source, revision, names)


def _download(source: str, revision: str | None, names: list[str]) -> Path:
    if is_local(source):
        return Path(source).expanduser()
    with hub.errors_named(source, "model", revision):
        return Path(str(huggingface_hub.snapshot_download(source, revision=revision, allow_patterns=names)))
