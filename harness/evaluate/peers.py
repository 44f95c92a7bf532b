"""Other tools' models: dequantized transformers folders, each with a `peer.json` that gives its name and true size."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import pydantic

from harness.errors import InputError
from harness.models.architecture import Architecture
from harness.models.checkpoint import Checkpoint

_LABEL = "peer.json"
_EXAMPLE = '{"name": "llama.cpp IQ2_M", "bits_per_weight": 2.63}'


class _Label(pydantic.BaseModel):
    name: Annotated[str, pydantic.StringConstraints(strip_whitespace=True, max_length=80, pattern=r"^\P{Cc}+$")]
    bits_per_weight: Annotated[float, pydantic.Field(gt=0, le=64, strict=True)]


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    bits_per_weight: float
    checkpoint: Checkpoint


def _label(folder: Path) -> _Label:
    path = folder / _LABEL
    if not path.is_file():
        raise InputError(f"The peer {folder} needs to be a model's folder with a {_LABEL} such as {_EXAMPLE}.")
    try:
        return _Label.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"]), problem["msg"]])
        raise InputError(f"{path} is not valid ({cause}). It should look like {_EXAMPLE}.") from None


def _shapes(arch: Architecture) -> object:
    return arch.layers, arch.vocabulary, arch.matrices


def load(folders: Iterable[str], original: Architecture | None, taken: Iterable[str]) -> list[Peer]:
    """Reads no weights. `taken` are the names of the report's other models."""
    found, names = [], set(taken)
    for folder in (Path(os.path.expanduser(folder)) for folder in folders):
        label, checkpoint = _label(folder), Checkpoint(folder)
        if label.name in names:
            raise InputError(f"Two models are called {label.name!r}. Change the name in {folder / _LABEL}.")
        if original and _shapes(checkpoint.arch) != _shapes(original):
            raise InputError(
                f"The peer {folder} has other shapes than c.model.source. Name a peer that was made from that model."
            )
        names.add(label.name)
        found.append(Peer(label.name, label.bits_per_weight, checkpoint))
    return found
