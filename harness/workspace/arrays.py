"""A folder of named arrays, each a checksummed zarr3 array in TensorStore."""

import errno
import json
import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from harness.errors import InputError
from harness.quantities import MIB

Arrays = dict[str, np.ndarray]

INDEX = "arrays.json"
_CHUNK_BYTES = 256 * MIB
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
CHECKSUM_BYTES = 4
_NOT_THE_DATAS_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EACCES)


class DamagedError(InputError):
    """Stored data is missing or fails its checksum."""

    def __init__(self, damage: str) -> None:
        super().__init__(f"{damage}. Run its spec again to rebuild it.")
        self.damage = damage


def check_path(folder: Path) -> None:
    """TensorStore would take a backslash for a slash, and so write elsewhere."""
    if found := re.search(r"\\|[\udc80-\udcff]|\.__lock(/|$)", folder.resolve().as_posix()):
        raise InputError(f"Arrays cannot be stored under {str(folder.resolve())!a}. Use a path with no {found[0]!a}.")


def _spec(folder: Path, name: str) -> dict[str, Any]:
    check_path(folder)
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
        "codecs": _CODECS,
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
        raise _system_error(error, folder) or OSError(f"cannot write {folder}: {_brief(error)}") from None
    (folder / INDEX).write_text(json.dumps(sorted(values)))


def read(folder: Path, only: Collection[str] | None = None) -> Arrays:
    """All of the arrays, or those that are among `only`."""
    try:
        names = [name for name in _listed(folder) if only is None or name in only]
        opening = [ts.open(_spec(folder, name) | {"metadata": {"codecs": _CODECS}}, read=True) for name in names]
        reading = [_sized(store.result(), folder / name).read() for name, store in zip(names, opening, strict=True)]
        return {name: array.result() for name, array in zip(names, reading, strict=True)}
    except (ValueError, RecursionError, FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        if (failure := _system_error(error, folder)) and failure.errno in _NOT_THE_DATAS_FAULT:
            raise failure from None
        raise DamagedError(f"{folder} is damaged ({_brief(error)})") from None


def _listed(folder: Path) -> list[str]:
    names = json.loads((folder / INDEX).read_bytes())
    if not isinstance(names, list) or not all(isinstance(name, str) and ".." not in name.split("/") for name in names):
        raise ValueError(f"{INDEX} is not a list of names within its folder")
    if {name.partition("/")[0] for name in names} != {path.name for path in folder.glob("[!.]*/")}:
        raise ValueError(f"{INDEX} does not list the arrays that are there")
    return names


def _sized(store: ts.TensorStore, path: Path) -> ts.TensorStore:
    """TensorStore allocates an array, and sends for all its chunks, before it finds that the files are not theirs."""
    chunk = [length or 1 for length in store.chunk_layout.read_chunk.shape or ()]
    sizes = [file.stat().st_size for file in path.glob("c*")]
    count = math.prod(-(-length // step) for length, step in zip(store.shape, chunk, strict=True))
    size = math.prod(chunk) * store.dtype.numpy_dtype.itemsize + CHECKSUM_BYTES
    if len(sizes) != count or set(sizes) - {size}:
        raise ValueError(f"the files of {path.name!r} do not have the size that its zarr.json says")
    return store


def _system_error(error: Exception, folder: Path) -> OSError | None:
    """TensorStore gives its number only in the text."""
    found = re.search(r"\[os_error_code='(\d+)'\]", str(error))
    return OSError(int(found[1]), os.strerror(int(found[1])), str(folder)) if found else None


def _brief(error: Exception) -> str:
    return str(error).partition(" [")[0]


def select(arrays: Mapping[str, np.ndarray], prefix: str) -> Arrays:
    """The arrays named `prefix.x`, by `x`."""
    return {name.removeprefix(f"{prefix}."): a for name, a in arrays.items() if name.startswith(f"{prefix}.")}
