"""Tells the files that make up an artifact from those that the user has put beside them, such as a licence."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.common.quantities import GIB
from harness.storage import source
from harness.storage.manifest import MANIFEST
from harness.workspace import arrays, files

SEAL = "seal.json"
CARRIED = "carried.safetensors"  # See `carried`.
# Blocks that take this many bytes are hard-linked from the workspace. Smaller ones are copied.
LINKED_FROM = 32 * GIB

_ARRAY_FILE = re.compile(r"(blocks/\d+|ends|cache)/(arrays\.json|[^/]+/(zarr\.json|(?P<chunk>c(\.\d+)*)))")
_OLDER_VOCABULARY = ("vocab.json", "merges.txt")  # `tokenizer.json` makes them redundant.
VOCABULARY = ("tokenizer.json", "tokenizer.model", source.TIKTOKEN, "added_tokens.json", *_OLDER_VOCABULARY)


def support(folder: Path) -> dict[str, Path]:
    """Returns the config and tokenizer files that an artifact takes from a model, by their relative names."""
    paths = source.support_files(folder)
    redundant = _OLDER_VOCABULARY if "tokenizer.json" in paths else ()
    return {name: path for name, path in paths.items() if name not in redundant and path.is_file()}


def support_name(path: Path) -> str:
    """Returns the relative name of a config or tokenizer file, in a model's folder as in an artifact."""
    return f"{path.parent.name}/{path.name}" if path.parent.name == source.NAMED_TEMPLATES else path.name


def copy_support(path: Path, folder: Path) -> None:
    """Copies one of a model's config or tokenizer files into an artifact."""
    (copy := folder / support_name(path)).parent.mkdir(exist_ok=True)
    shutil.copyfile(path, copy)


def weights(folder: Path) -> list[str]:
    """Returns the relative names of the manifest and of the arrays' files."""
    names = [MANIFEST] if (folder / MANIFEST).is_file() else []
    for part, depth in {"blocks": 3, "ends": 2, "cache": 2}.items():
        names += filter(holds_weights, _files_under(str(folder / part), part, depth))
    return names


def _files_under(folder: str, name: str, depth: int) -> Iterator[str]:
    """Yields the files up to so many levels below a folder, through links. `glob` takes five times as long."""
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return
    for entry in entries:
        with contextlib.suppress(OSError):  # A link may lead in a circle.
            if entry.is_file():
                yield f"{name}/{entry.name}"
            elif depth > 1:
                yield from _files_under(entry.path, f"{name}/{entry.name}", depth - 1)


def digested_files(folder: Path) -> list[str]:
    """Returns the relative names of the files that the artifact's digest covers."""
    return [*weights(folder), *support(folder), *[CARRIED] * (folder / CARRIED).is_file()]


def user_files(folder: Path) -> list[str]:
    """Returns the relative names of the files that have no bearing on the model."""
    names = [SEAL, CARRIED, *weights(folder), *source.support_files(folder)]
    taken = {part for name in names for part in (Path(name), *Path(name).parents)}  # A folder may be a link.
    return [name for name in all_files(folder) if Path(name) not in taken]


def all_files(folder: Path) -> list[str]:
    """Returns the relative names of all files, and of all links to folders."""
    names = []
    for parent, folders, plain in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        within = Path(parent).relative_to(folder)
        names += [(within / name).as_posix() for name in (*plain, *links)]
    return names


def unshare(path: Path, entries: Sequence[Path] = ()) -> None:
    """Copies each of an artifact's hard-linked files, unless its only other name is in one of the `entries`."""
    shared_inodes = set[int]()
    for entry in filter(Path.is_dir, entries):
        arrays.pin_checksums(entry)
        shared_inodes |= {status.st_ino for status in map(Path.stat, arrays.chunks(entry)) if status.st_nlink == 2}
    for name in weights(path):
        if (path / name).stat().st_ino not in shared_inodes:
            files.unshare(path / name)


def is_chunk(name: str) -> bool:
    """Whether the file holds an array's values, followed by their CRC-32C."""
    return bool((match := _ARRAY_FILE.fullmatch(name)) and match["chunk"])


def holds_weights(name: str) -> bool:
    """Whether the file is the manifest, or part of an array."""
    return name == MANIFEST or bool(_ARRAY_FILE.fullmatch(name))
