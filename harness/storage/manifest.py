"""An artifact's `manifest.json`: how it describes formats, and its reader."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field, NonNegativeInt

from harness.common.errors import InputError
from harness.models import mixed_matrix
from harness.models.architecture import Architecture
from harness.models.mixed_matrix import ExpertFormats
from harness.models.wrappers import Naming
from harness.storage import source
from harness.workspace.arrays import DamagedError
from harness_kernels import CacheFormat, Format

FORMAT_VERSION = 5
OLDEST_VERSION = 4  # The oldest that still opens.
MANIFEST = "manifest.json"


def matrix_entry(formats: ExpertFormats) -> dict[str, Any]:
    """Returns a matrix's entry in the manifest: one format, or a format for each expert."""
    used = mixed_matrix.distinct(formats)
    if len(set(formats)) == 1:
        return dataclasses.asdict(used[0])
    return {"formats": list(map(dataclasses.asdict, used)), "experts": [f and used.index(f) for f in formats]}


class _Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid")


class _ByExpert(_Part):
    formats: list[Format]
    experts: list[NonNegativeInt | None]

    @pydantic.model_validator(mode="after")
    def _refers_to_its_formats(self) -> Self:
        if not self.formats or set(self.experts) - {None} != set(range(len(self.formats))):
            raise ValueError("the experts must use each of the formats, and no other")
        return self


_Matrix = Annotated[
    Annotated[Format, pydantic.Tag("format")] | Annotated[_ByExpert, pydantic.Tag("by expert")],
    pydantic.Discriminator(lambda entry: "by expert" if isinstance(entry, dict) and "experts" in entry else "format"),
]


class _Formats(_Part):
    blocks: list[dict[str, _Matrix]]
    tables: Format | None
    salient_rows: NonNegativeInt = 0
    cache: CacheFormat | None = None

    @pydantic.model_validator(mode="after")
    def _has_rows_to_look_up(self) -> Self:
        if self.tables and not (self.tables.rows_apart or self.tables.is_exl3):
            raise ValueError("the tables' format does not store their rows apart")
        if self.salient_rows and not (self.tables and self.tables.rows_apart):
            raise ValueError("tables of floats or in EXL3 have no salient rows")
        return self


class Method(_Part):
    """The Python file that decodes the blocks' matrices, if they are in a method's own format."""

    name: str = Field(pattern=r"^[^\x00-\x1f/]{1,255}$")
    source: str
    blocks: list[dict[str, NonNegativeInt]]  # By layer, the length of each matrix's `encoded` array.


class Manifest(_Part):
    """The part of the manifest that loading needs."""

    model_config = pydantic.ConfigDict(extra="ignore")

    formats: _Formats
    shards: Annotated[int, Field(ge=1, le=1024)]
    recipe: dict[str, Any] = {}
    original_sha256: dict[str, str] = {}
    naming: Naming | None = None  # That of the original's tensors, unless it is the published one of its type.
    carried_sha256: str | None = None
    method: Method | None = None  # With one, `formats` lists no blocks.

    def names_other_weights(self, digests: Mapping[str, str]) -> bool:
        """Whether it records an original, and that has other weight files than a checkpoint with these digests."""
        recorded, given = (
            {digest for name, digest in files.items() if name.endswith(".safetensors")}
            for files in (self.original_sha256, digests)
        )
        return bool(recorded) and recorded != given

    @property
    def rotates_stream(self) -> bool:
        """Whether the residual stream is rotated at run time.

        Only a recipe for another runtime names a target, and that folds its rotation into the embedding and the head.
        """
        return self.recipe.get("fold") is True and "target" not in self.recipe

    def blocks(self, arch: Architecture) -> tuple[dict[str, ExpertFormats], ...]:
        """Returns each layer's formats by matrix. Raises `ValueError` unless they fit this model."""

        def of_experts(entry: Format | _ByExpert, count: int) -> ExpertFormats:
            if isinstance(entry, Format):
                return (entry,) * count
            if len(entry.experts) != count:
                raise ValueError(f"it lists {len(entry.experts)} experts for a matrix that has {count}")
            return tuple(None if number is None else entry.formats[number] for number in entry.experts)

        blocks = self.formats.blocks
        declared = [layer.matrices for layer in arch.declarations]
        if [block.keys() for block in blocks] != [matrices.keys() for matrices in declared]:
            raise ValueError(f"it must give {', '.join(arch.matrices)} for each of {arch.layers} layers that has them")
        return tuple(
            {name: of_experts(block[name], matrix.count) for name, matrix in matrices.items()}
            for block, matrices in zip(blocks, declared, strict=True)
        )


def _with_earlier_trellis(part: Any) -> Any:
    """Returns part of a version 4 manifest, with its trellises under the name that their codebooks have now."""
    if isinstance(part, list):
        return list(map(_with_earlier_trellis, part))
    if not isinstance(part, dict):
        return part
    if part.get("code") == "trellis":
        return part | {"code": "trellis_v1"}
    return {key: _with_earlier_trellis(value) for key, value in part.items()}


def read(folder: Path) -> Manifest:
    """Reads an artifact's manifest, and refuses one that is damaged or has a format version that does not open."""
    path = folder / MANIFEST
    document = source.read_json(path)
    if type(version := document.get("format_version")) is not int or version < 1:
        raise DamagedError(f"{path} has no format_version, so harness did not write it")
    if not OLDEST_VERSION <= version <= FORMAT_VERSION:
        fix = "Upgrade harness" if version > FORMAT_VERSION else "Run its spec again"
        raise InputError(
            f"The artifact {folder} has format version {version}, and this harness reads {OLDEST_VERSION} to "
            f"{FORMAT_VERSION}. {fix}."
        )
    if version == 4:
        document["formats"] = _with_earlier_trellis(document.get("formats"))
    try:
        # Only from JSON does a strict model fill dataclasses.
        contents = Manifest.model_validate_json(json.dumps(document))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise DamagedError(f"{path} is damaged ({'.'.join(map(str, problem['loc']))}: {problem['msg']})") from None
    if contents.formats.model_dump(serialize_as_any=True) != {"cache": None, "salient_rows": 0} | document["formats"]:
        raise DamagedError(f"{path} is damaged (a format lacks one of its keys)")  # The default may fit the arrays too.
    return contents
