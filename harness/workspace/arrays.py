"""A folder of named arrays, each a checksummed zarr3 array in TensorStore."""

import contextlib
import errno
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tensorstore as ts

from harness.common import progress
from harness.common.errors import FaultError, InputError
from harness.common.quantities import MIB
from harness.workspace import files

Arrays = dict[str, np.ndarray]
T = TypeVar("T")

INDEX = "arrays.json"
_CHUNK_BYTES = 256 * MIB
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_CHECKSUM_BYTES = 4
_PINNED = ".checksums.json"  # In a folder whose chunks have hard links elsewhere.
_NOT_THE_DATAS_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EACCES)


class DamagedError(InputError):
    """Stored data is missing or fails its checksum."""

    def __init__(self, damage: str) -> None:
        super().__init__(f"{damage}. Run its spec again to rebuild it.")
        self.damage = damage


def check_path(folder: Path) -> None:
    """Raises `InputError` for a path that TensorStore would misread: it takes a backslash for a slash, for one."""
    if match := re.search(r"\\|[\udc80-\udcff]|\.__lock(/|$)", folder.resolve().as_posix()):
        raise InputError(f"Arrays cannot be stored under {str(folder.resolve())!a}. Use a path with no {match[0]!a}.")


def _spec(metadata: dict[str, Any]) -> ts.Spec:
    # By default a lost chunk would read as zeros.
    exact = {"fill_missing_data_reads": False, "store_data_equal_to_fill_value": True}
    return ts.Spec({"driver": "zarr3", "metadata": metadata, **exact})


def _opened(folder: Path, specs: Mapping[str, ts.Spec], *, create: bool = False) -> list[ts.TensorStore]:
    """Opens some of a folder's arrays at once. They share what they can, since a model has thousands."""
    check_path(folder)
    context = ts.Context()
    root = ts.KvStore.open({"driver": "file", "path": f"{folder.resolve()}/"}, context=context).result()
    mode: dict[str, Any] = {"create": True} if create else {"read": True}
    opening = [ts.open(spec, kvstore=root / f"{name}/", context=context, **mode) for name, spec in specs.items()]
    return [store.result() for store in opening]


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
    """Writes arrays into a folder. The same arrays always give the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    values = {name: np.asarray(array) for name, array in arrays.items()}
    try:
        stores = _opened(folder, {name: _spec(_metadata(array)) for name, array in values.items()}, create=True)
        for writing in [store.write(array) for store, array in zip(stores, values.values(), strict=True)]:
            writing.result()
    except ValueError as error:  # TensorStore's type for a full disk too.
        raise _system_error(error, folder) or OSError(f"cannot write {folder}: {_short_message(error)}") from None
    (folder / INDEX).write_text(json.dumps(sorted(values)))


def link(source: Path, folder: Path, names: Collection[str]) -> None:
    """Gives `folder` some arrays of another folder, as `write` would store them, without taking more disk if it can.

    A chunk is hard-linked only while it has no other link, so no two folders that are made this way share a file.
    """

    def link_or_copy(existing: str, new: str) -> None:
        if Path(existing).name.startswith("c") and Path(existing).stat().st_nlink == 1:
            with contextlib.suppress(OSError):  # The two may be on different disks.
                os.link(existing, new)
                return
        shutil.copyfile(existing, new)

    pin_checksums(source)
    for name in names:
        shutil.copytree(source / name, folder / name, copy_function=link_or_copy)
    (folder / INDEX).write_text(json.dumps(sorted(names)))


def pin_checksums(folder: Path) -> None:
    """Records the chunks' checksums, so that `read` notices even a valid chunk that was written through a hard link."""
    if not (folder / _PINNED).exists():
        files.write_text(folder / _PINNED, json.dumps(_checksums(folder)))


def has_unpinned_links(folder: Path) -> bool:
    """Returns whether a chunk could have been replaced through a hard link, without `read` noticing."""
    return not (folder / _PINNED).exists() and any(chunk.stat().st_nlink > 1 for chunk in chunks(folder))


def chunks(folder: Path) -> list[Path]:
    """Returns the files that hold the arrays' values."""
    return sorted(folder.glob("*/c*"))


def checksum(chunk: Path) -> str:
    """Returns the CRC-32C that a chunk ends with, in hexadecimal. Reading the array verifies it."""
    with chunk.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES, 0))
        return file.read().hex()


def _checksums(folder: Path) -> list[str]:
    return list(map(checksum, chunks(folder)))


def read(folder: Path, only: Collection[str] | None = None) -> Arrays:
    """Returns a folder's arrays, or those that are among `only`. Raises `DamagedError` if they are damaged."""
    try:
        if (folder / _PINNED).exists() and json.loads((folder / _PINNED).read_bytes()) != _checksums(folder):
            raise ValueError("a chunk was changed through a hard link")
        names = [name for name in _read_index(folder) if only is None or name in only]
        stores = _opened(folder, dict.fromkeys(names, _spec({"codecs": _CODECS})))
        reading = [_check_chunk_sizes(store, folder / name).read() for name, store in zip(names, stores, strict=True)]
        return {name: array.result() for name, array in zip(names, reading, strict=True)}
    except (ValueError, RecursionError, FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        if (failure := _system_error(error, folder)) and failure.errno in _NOT_THE_DATAS_FAULT:
            raise failure from None
        raise DamagedError(f"{folder} is damaged ({_short_message(error)})") from None


def _read_index(folder: Path) -> list[str]:
    names = json.loads((folder / INDEX).read_bytes())
    if not isinstance(names, list) or not all(isinstance(name, str) and ".." not in name.split("/") for name in names):
        raise ValueError(f"{INDEX} is not a list of names within its folder")
    if {name.partition("/")[0] for name in names} != {path.name for path in folder.glob("[!.]*/")}:
        raise ValueError(f"{INDEX} does not list the arrays that are there")
    return list(dict.fromkeys(names))


def _check_chunk_sizes(store: ts.TensorStore, path: Path) -> ts.TensorStore:
    """Returns the store, once its chunk files are found to have the sizes that its metadata implies.

    TensorStore would allocate the array, and request all its chunks, before it noticed a mismatch.
    """
    chunk = [length or 1 for length in store.chunk_layout.read_chunk.shape or ()]
    with os.scandir(path) as entries:
        sizes = [entry.stat().st_size for entry in entries if entry.name.startswith("c")]
    count = math.prod(-(-length // step) for length, step in zip(store.shape, chunk, strict=True))
    size = math.prod(chunk) * store.dtype.numpy_dtype.itemsize + _CHECKSUM_BYTES
    if len(sizes) != count or set(sizes) - {size}:
        raise ValueError(f"the files of {path.name!r} do not have the size that its zarr.json says")
    return store


def _system_error(error: Exception, folder: Path) -> OSError | None:
    """Returns the OS error behind one of TensorStore's, which gives its number only in the text."""
    match = re.search(r"\[os_error_code='(\d+)'\]", str(error))
    return OSError(int(match[1]), os.strerror(int(match[1])), str(folder)) if match else None


def _short_message(error: Exception) -> str:
    return str(error).partition(" [")[0]


def select(arrays: Mapping[str, np.ndarray], prefix: str) -> Arrays:
    """Returns the arrays named `prefix.x`, keyed by `x`."""
    return {name.removeprefix(f"{prefix}."): a for name, a in arrays.items() if name.startswith(f"{prefix}.")}


def retry_on_corruption(work: Callable[[], T]) -> T:
    """Runs `work` again whenever it meets a damaged entry. The workspace has dropped that, so it is rebuilt."""
    seen = set[str]()
    while True:
        try:
            return work()
        except DamagedError as error:
            if error.damage in seen:
                raise FaultError(f"{error.damage}, even after it was rebuilt. Check the disk.") from None
            seen.add(error.damage)
            progress.say(f"Rebuilding: {error.damage}")
