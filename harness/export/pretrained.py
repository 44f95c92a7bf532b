"""Writes a folder in transformers' layout, with one shard for each layer so that only one is in memory at a time."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy

from harness import progress
from harness.export import card, destination
from harness.models import artifact, source, tokenizer
from harness.workspace.arrays import Arrays


def write(
    folder: Path,
    target: Path,
    shard: Callable[[int], Arrays],
    shards: int,
    nbytes: int,
    settings: Mapping[str, Any],
    its_card: str,
) -> None:
    """`folder` is the artifact's, whose config gets `settings`. `nbytes` is about what the shards will take."""
    with destination.folder(target, nbytes, last=source.CONFIG) as partial:
        shard_of, total = dict[str, str](), 0
        for number in progress.track(range(shards), "Exporting"):
            name, values = f"model-{number + 1:05d}-of-{shards:05d}.safetensors", shard(number)
            safetensors.numpy.save_file(values, partial / name, metadata={"format": "pt"})
            shutil.copymode(folder / artifact.MANIFEST, partial / name)  # safetensors leaves it private.
            shard_of |= dict.fromkeys(values, name)
            total += sum(value.nbytes for value in values.values())
            del values
        index = {"metadata": {"total_size": total}, "weight_map": shard_of}
        (partial / source.INDEX).write_text(json.dumps(index, indent=2))
        tokenizer.copy_support_files(folder, partial)
        (partial / card.NAME).write_text(its_card, encoding="utf-8")
        config = source.read_json(folder / source.CONFIG) | dict(settings)
        (partial / source.CONFIG).write_text(json.dumps(config, indent=2))
