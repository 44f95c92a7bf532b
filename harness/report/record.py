"""The report's `record` and `environment`: what another machine needs to repeat a run. See docs/reports.md."""

import base64
import importlib.metadata
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pydantic
from pydantic import Field

from harness.common import installation
from harness.common.errors import InputError
from harness.compress.compressed import Compressed
from harness.compress.kv_cache.recipe import CacheRecipe
from harness.compress.operators import Trellis
from harness.compress.recipe import CLASSES, EDITION, Recipe, as_rate
from harness.data import VERSION as TEXT_VERSION
from harness.data import pinned, sources, tasks
from harness.plan import local
from harness.plan.cost import Effort
from harness.plan.devices import Device
from harness.plan.memory import Deployment, Limits
from harness.plan.rates import Rates
from harness.report import Section
from harness.report.schema.run import Environment
from harness.spec.schema import HUB_TEXT, SELF, Spec
from harness.workspace import store
from harness_kernels import trellis

_PRUNED = "-"
_OPTIONAL = ("encoded_bytes", "recipe_files")
KNOWLEDGE = "search.knowledge"

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


def environment() -> Environment:
    """Returns the versions and the machine, without starting JAX, which a planned run has no use for."""
    version = importlib.metadata.version
    return {
        "harness": installation.version(),
        "jax": version("jax"),
        "jaxlib": version("jaxlib"),
        "numpy": version("numpy"),
        "scipy": version("scipy"),
        "optax": version("optax"),
        "transformers": version("transformers"),
        "tokenizers": version("tokenizers"),
        "python": platform.python_version(),
        "system": platform.system(),
        "processor": platform.machine(),
        "device": local.device_name(),
        "cores": local.cores(),
        "threads": local.threads(),
        "memory_bytes": local.cpu().memory,
    }


class _Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_serializer(mode="wrap")
    def _without_unused(self, plain: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out the keys that only a run with recipes of its own has."""
        return {key: value for key, value in plain(self).items() if key not in _OPTIONAL or value not in (None, {})}

    def section(self) -> Section:
        return self.model_dump(mode="json")


class WrittenText(_Part):
    """A sample: the model's own text, or public text in its place. A private model's report has only the hash."""

    dtype: Literal["<u2", "<u4"]
    windows: Annotated[list[str], Field(min_length=1)] | None  # Each is the base64 of its token ids.
    sha256: Digest

    @classmethod
    def of(cls, tokens: np.ndarray) -> Self:
        dtype: Literal["<u2", "<u4"] = "<u2" if tokens.max() < 2**16 else "<u4"
        windows = [base64.b64encode(window.tobytes()).decode() for window in tokens.astype(dtype)]
        return cls(dtype=dtype, windows=windows, sha256=store.array_digest(tokens))

    def tokens(self) -> np.ndarray:
        """Decodes the token ids, as [windows, length]. Raises ValueError if that fails."""
        windows = [np.frombuffer(base64.b64decode(window, validate=True), self.dtype) for window in self.windows or ()]
        return np.stack(windows).astype(np.int32)


class Cache(_Part):
    """A packed KV cache's recipe and bit allocation."""

    recipe: CacheRecipe
    code_rows: list[tuple[int, int]]  # By layer: for the keys and for the values.


def _read_bits(text: str) -> float:
    """Reads bits per weight, as a blueprint writes them. Raises ValueError if they are not."""
    if not re.fullmatch(r"[0-9]{1,2}(\.[0-9]{1,4})?", text):
        raise ValueError(f"its record has {text[:20]!r} in place of a number of bits")
    return as_rate(float(text))


class Blueprint(_Part):
    """All that the search and the allocator decided for a model, which is enough to quantize it again."""

    recipe: Recipe
    # For each layer, a word for each of `arch.slots`: the bits, with `:variant` unless that is "own". Or "-".
    options: list[str]
    table_bits: int
    cache: Cache | None
    encoded_bytes: Annotated[int, Field(ge=0)] | None = None  # What a method's own format took for the blocks.

    @classmethod
    def of(cls, model: Compressed) -> Self:
        allocation = model.allocation
        cache = model.cache
        bits = np.char.mod("%g:", allocation.bits)
        words = np.where(allocation.bits, np.char.add(bits, allocation.variants), _PRUNED)
        return cls(
            recipe=allocation.recipe,
            options=[" ".join(word.removesuffix(":own") for word in layer) for layer in words.tolist()],
            table_bits=allocation.table_bits,
            cache=Cache(recipe=cache.recipe, code_rows=cache.code_rows.tolist()) if cache else None,
            encoded_bytes=allocation.stored_bytes if allocation.recipe.encoder else None,
        )

    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Decodes `options` into a bit allocation's `bits` and `variants`. Raises ValueError if that fails."""
        words = [layer.replace(_PRUNED, "0:pruned").split() for layer in self.options]
        bits = [[_read_bits(word.partition(":")[0]) for word in layer] for layer in words]
        return np.array(bits), np.array([[word.partition(":")[2] or "own" for word in layer] for layer in words])


class Planning(_Part):
    """What the plan took from the machine that it was made on. It is a planned report's whole record."""

    device: Device
    rates: Rates
    recipe_files: dict[str, str] = {}  # The text of each recipe or method that the spec names as a file.
    recipe_edition: Annotated[int, Field(ge=1, le=EDITION)] = 1  # Of the shipped recipes that the spec names.

    @classmethod
    def of_plan(cls, deployment: Deployment, recipe_files: Mapping[str, str]) -> "Planning":
        files = dict(recipe_files)
        return Planning(device=deployment.device, rates=deployment.rates, recipe_files=files, recipe_edition=EDITION)


class Record(Planning):
    """A measured run's record: every choice that depended on its machine, and the hashes of its inputs."""

    can_write_text: bool
    text_version: Annotated[int, Field(ge=1, le=TEXT_VERSION)] = 1  # Of the rules by which texts become windows.
    trellis_version: Annotated[int, Field(ge=1, le=trellis.VERSION)] = 1  # Of the codebooks that it encoded with.
    screened: bool = False  # Whether the run itself withheld all text of models that are not public.
    effort: Effort
    limits: Limits
    cache_bytes: int | None  # If the allocator split the memory.
    inputs: dict[str, Digest]  # The files that the spec names, by its key.
    data_sets: dict[str, str] = {}  # The addresses of those that are on the hub, with their commits.
    public: dict[str, pinned.Pin]  # For readers. A replication trusts only the addresses that it was installed with.
    written: dict[str, WrittenText]  # By the text's role.
    emphasis: float | list[list[float]]  # That the swaps gave the allocator, by layer and matrix.
    winner: Blueprint
    baselines: dict[str, Blueprint]

    def has_earlier_trellis(self, model: Blueprint) -> bool:
        """Whether one of its models may hold a trellis that this harness would encode with other codebooks."""
        recipe = model.recipe
        steps = (recipe.steps(tensors).variant(variant) for tensors in CLASSES for variant in recipe.variants)
        return self.trellis_version < trellis.VERSION and any(option.has(Trellis) for option in steps)

    def samples(self) -> dict[str, np.ndarray] | None:
        """Returns the tokens of the model's own text by role, or None if some are not at hand."""
        if not all(sample.windows for sample in self.written.values()):
            return None
        return {role: sample.tokens() for role, sample in self.written.items()}


def named_files(spec: Spec) -> dict[str, str]:
    """Returns the texts and the knowledge that a spec names, by its key: each a path, a name or an address."""
    named = {f"data.{role}": getattr(spec.data, role) for role in ("calibration", "evaluation", "other", "long")}
    named = {key: name for key, name in named.items() if name not in (None, SELF)}
    return named | ({KNOWLEDGE: spec.search.knowledge} if spec.search.knowledge else {})


def locate(key: str, name: str, text_version: int = TEXT_VERSION) -> sources.Source:
    """Finds the files of an entry of `named_files`."""
    if key != KNOWLEDGE:
        return sources.locate(name, key.removeprefix("data."), text_version)
    if not (path := Path(os.path.expanduser(name))).is_file():
        raise InputError(f"There is no file at {path}. Correct c.{key}.")
    return sources.Source(path.name, name, {path.name: path})


class Inputs(NamedTuple):
    """The record's account of the files that a spec names."""

    text_version: int
    digests: dict[str, str]
    data_sets: dict[str, str]

    @classmethod
    def of(cls, spec: Spec, workspace: store.Workspace, text_version: int) -> Self:
        """Lists and hashes the files. Call it as the texts are read: a folder may gain or lose files later."""
        located = {key: locate(key, name, text_version) for key, name in named_files(spec).items()}
        data_sets = {key: source.name for key, source in located.items() if source.name.startswith(HUB_TEXT)}
        return cls(text_version, {key: source.digest(workspace) for key, source in located.items()}, data_sets)


def of_run(
    spec: Spec,
    deployment: Deployment,
    can_write_text: bool,
    inputs: Inputs,
    effort: Effort,
    written: Mapping[str, np.ndarray],
    emphasis: np.ndarray | float,
    winner: Compressed,
    baselines: Mapping[str, Compressed],
    recipe_files: Mapping[str, str],
) -> Record:
    """Returns the record of a measured run."""
    used = [*named_files(spec).values(), *tasks.pins(spec.evaluation.tasks)]
    samples = {role: WrittenText.of(tokens) for role, tokens in written.items()}
    if not can_write_text and samples:  # The public mixture stood in. Of a data set's text, only the hash is kept.
        used += pinned.MIXTURE
        samples = {role: sample.model_copy(update={"windows": None}) for role, sample in samples.items()}
    return Record(
        device=deployment.device,
        rates=deployment.rates,
        recipe_files=dict(recipe_files),
        recipe_edition=EDITION,
        can_write_text=can_write_text,
        text_version=inputs.text_version,
        trellis_version=trellis.VERSION,
        effort=effort,
        limits=deployment.limits,
        cache_bytes=deployment.cache_choice,
        inputs=inputs.digests,
        data_sets=inputs.data_sets,
        public={name: pinned.CATALOGUE[name] for name in used if name in pinned.CATALOGUE},
        written=samples,
        emphasis=np.asarray(emphasis).tolist(),
        winner=Blueprint.of(winner),
        baselines={name: Blueprint.of(model) for name, model in baselines.items()},
    )
