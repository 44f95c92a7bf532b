"""A folder of named arrays, each a checksummed zarr3 array in TensorStore."""

import json
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from harness.errors import InputError
from harness.quantities import MIB

Arrays = dict[str, np.ndarray]

_INDEX = "arrays.json"
_CHUNK_BYTES = 256 * MIB


class DamagedError(InputError):
    """Stored data is missing or fails its checksum."""

    def __init__(self, damage: str) -> None:
        super().__init__(f"{damage}. Run its spec again to rebuild it.")
        self.damage = damage


def _spec(folder: Path, name: str) -> dict[str, Any]:
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": f"{folder.resolve()}/{name}/"},
        # By default a lost chunk would read as zeros.
        "fill_missing_data_reads": False,
        "store_data_equal_to_fill_value": True,
    }


def _metadata(array: np.ndarray) -> dict[str, Any]:
    chunk = [max(length, 1) for length in array.shape]
    if array.nbytes > _CHUNK_BYTES:  # Chunks are stored whole, so their length must divide the array's.
        parts = next(
            n for n in range(min(array.nbytes // _CHUNK_BYTES + 1, chunk[0]), chunk[0] + 1) if chunk[0] % n == 0
        )
        chunk[0] //= parts
    return {
        "shape": list(array.shape),
        "data_type": array.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }


def write(folder: Path, arrays: Mapping[str, Any]) -> None:
    """The same arrays always give the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    values = {name: np.asarray(array) for name, array in arrays.items()}
    try:
        opening = [ts.open(_spec(folder, name) | {"metadata": _metadata(a)}, create=True) for name, a in values.items()]
        for writing in [store.result().write(a) for store, a in zip(opening, values.values(), strict=True)]:
            writing.result()
    except ValueError as error:  # TensorStore's type for a full disk too.
        raise OSError(f"cannot write {folder}: {_brief(error)}") from None
    (folder / _INDEX).write_text(json.dumps(sorted(values)))


def link(source: Path, folder: Path, names: Collection[str]) -> None:
    """What `write` would store of some arrays of another folder. On one disk, they take no more room."""

    def share(existing: str, new: str) -> None:
        try:
            os.link(existing, new)
        except OSError:
            shutil.copyfile(existing, new)

    for name in names:
        shutil.copytree(source / name, folder / name, copy_function=share)
    (folder / _INDEX).write_text(json.dumps(sorted(names)))


def read(folder: Path, only: Collection[str] | None = None) -> Arrays:
    """All of the arrays, or those that are among `only`."""
    try:
        names = [name for name in json.loads((folder / _INDEX).read_text()) if only is None or name in only]
        opening = [ts.open(_spec(folder, name), read=True) for name in names]
        reading = [store.result().read() for store in opening]
        return {name: array.result() for name, array in zip(names, reading, strict=True)}
    except (ValueError, FileNotFoundError) as error:
        raise DamagedError(f"{folder} is damaged ({_brief(error)})") from None


def _brief(error: Exception) -> str:
    return str(error).partition(" [")[0]


def select(arrays: Mapping[str, np.ndarray], prefix: str) -> Arrays:
    """The arrays named `prefix.x`, by `x`."""
    return {name.removeprefix(f"{prefix}."): a for name, a in arrays.items() if name.startswith(f"{prefix}.")}
