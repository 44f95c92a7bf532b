"""A quantized model: a bit allocation, and its packed weights in the workspace."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from harness.compress import embeddings
from harness.compress.allocation.bit_allocation import BitAllocation
from harness.compress.calibration.context import CalibrationContext
from harness.compress.calibration.original import Original
from harness.compress.kv_cache.allocation import CacheAllocation
from harness.compress.sensitivity.profile import Profile
from harness.data import mixture
from harness.evaluate import quality, scored_model
from harness.models.mixed_matrix import MixedMatrix
from harness.plan.runtimes import OWN
from harness.runtime import stream
from harness.sandbox import code
from harness.storage import artifact
from harness.workspace import store
from harness.workspace.arrays import Arrays

_VERSION = 6
_STRETCHES = 8
# Stored beside a block's arrays, and left out of the artifact.
_NOTES = "notes"  # Lines of UTF-8.
_COVERAGE = "coverage"


def block_entry(
    matrices: Mapping[str, MixedMatrix],
    vectors: Mapping[str, object],
    notes: Iterable[str] = (),
    coverage: Sequence[int] = (),
) -> Arrays:
    """Returns a packed block as it is stored, with notes on workarounds and each expert's calibration tokens."""
    stored = artifact.flatten(matrices) | {name: np.asarray(vector) for name, vector in vectors.items()}
    beside: Arrays = {_NOTES: np.frombuffer("\n".join(notes).encode(), np.uint8), _COVERAGE: np.array(coverage, int)}
    return stored | {name: array for name, array in beside.items() if array.size}


@dataclasses.dataclass(frozen=True)
class Compressed:
    """A bit allocation, and the keys under which its packed weights are stored.

    A block that depends on no other is stored under its own steps and bits, and found again by any allocation that has
    the same. Otherwise its key also covers what it depends on.
    """

    job: CalibrationContext
    profile: Profile
    allocation: BitAllocation
    cache: CacheAllocation | None = None  # None for 16 bits. The weights do not depend on it.

    def with_cache(self, cache: CacheAllocation | None) -> "Compressed":
        return dataclasses.replace(self, cache=cache)

    @property
    def calibration(self) -> np.ndarray:
        return self.job.long_text.calibration if self.allocation.recipe.long_calibration else self.job.calibration

    @property
    def growth(self) -> np.ndarray | None:
        """Returns `Profile.growth`, if the recipe uses it."""
        return self.profile.growth if self.allocation.recipe.distance_protection else None

    @property
    def original(self) -> Original:
        return Original(self.job, self.allocation.recipe.fold)

    @property
    def undistilled(self) -> "Compressed":
        """Returns the model as it is before distillation and any hook for the model, with a 16-bit cache."""
        return self._without("distillation", "model_hook")

    @property
    def before_model_hook(self) -> "Compressed":
        """Returns the model that a method's `refine_model` starts from, with a 16-bit cache."""
        return self._without("model_hook")

    def _without(self, *fields: str) -> "Compressed":
        recipe = self.allocation.recipe.model_copy(update=dict.fromkeys(fields))
        return dataclasses.replace(self, allocation=dataclasses.replace(self.allocation, recipe=recipe), cache=None)

    @functools.cached_property
    def blocks(self) -> list[store.Key]:
        """Returns each block's key in the workspace."""
        job = self.job
        recipe = self.allocation.recipe
        layers = range(self.job.arch.layers)
        if recipe.model_hook:
            before = self.before_model_hook.key
            return [store.key("block", 1, before, recipe.model_hook, layer) for layer in layers]
        if recipe.distillation:
            swept = self.undistilled.key
            return [store.key("block", 2, swept, recipe.distillation, layer) for layer in layers]
        settings: list[object] = [recipe.fold, recipe.block_tuning, recipe.router_alignment]
        if recipe.long_calibration or recipe.distance_protection:
            settings += [self.calibration, self.growth]
        if recipe.first_tokens:
            settings.append("first tokens")
        if recipe.block_hook:
            settings.append(recipe.block_hook)
        keys = [self.ends]
        common = job.key("blocks", _VERSION, self.profile.key, *settings)
        for layer in layers:
            keys.append(
                store.key("block", 1, common, layer, self.allocation.treatments(layer), recipe.sequential and keys[-1])
            )
        return keys[1:]

    @property
    def ends(self) -> store.Key:
        """Returns the key of the packed embedding and head."""
        recipe = self.allocation.recipe
        native = () if recipe.target == OWN else (self.allocation.table_steps, recipe.fold)
        salient = (count,) if (count := self.allocation.salient_rows) else ()
        return store.key("ends", _VERSION, self.profile.key, self.allocation.table_bits, *native, *salient)

    @property
    def final_norm(self) -> store.Key:
        """Returns the key of the final norm as distillation leaves it."""
        return store.key("final norm", 1, self.before_model_hook.blocks)

    @property
    def entries(self) -> list[store.Key]:
        """Returns the keys of all that the packed model is read from."""
        return [*self.blocks, self.ends, *[self.final_norm] * bool(self.allocation.recipe.distillation)]

    @property
    def key(self) -> store.Key:
        return store.key("compressed", 1, self.blocks, self.ends, *[self.cache.key] if self.cache else ())

    def model(self) -> artifact.PackedModel:
        """Returns the packed model. Its blocks must have been stored before they are read."""
        workspace = self.job.workspace

        def block(layer: int) -> Arrays:
            stored = workspace.get(self.blocks[layer])
            return {name: array for name, array in stored.items() if name not in (_NOTES, _COVERAGE)}

        return self.packed(block, lambda: workspace.get(self.final_norm) if self.allocation.recipe.distillation else {})

    def packed(self, block: Callable[[int], Arrays], tuned_vectors: Callable[[], Arrays]) -> artifact.PackedModel:
        """Returns a packed model with these blocks, and with some of the vectors outside the layers replaced."""
        job = self.job
        fold = self.original.fold
        bits = self.allocation.table_bits
        salient_rows = self.allocation.salient_rows

        def ends() -> Arrays:
            # Another runtime cannot rotate the residual stream, so its embedding and head are rotated instead.
            signs = fold.signs if fold and self.allocation.recipe.target != OWN else None
            steps = self.allocation.table_steps
            samples = self.profile.samples

            def pack() -> Arrays:
                salient = embeddings.salient_tokens(job, salient_rows) if salient_rows else None
                return embeddings.pack_ends(job.checkpoint, bits, samples, steps, signs, salient)

            stored = job.workspace.arrays(self.ends, pack) | tuned_vectors()
            return stored | {"signs": fold.signs} if fold and signs is None else stored

        codec = self.cache.codec(fold) if self.cache else None
        if encoder := self.allocation.recipe.encoder:
            return artifact.EncodedModel(
                job.arch, self.allocation.formats.tables, block, ends, codec, code.find(encoder.code), salient_rows
            )
        return artifact.PackedModel(job.arch, self.allocation.formats, block, ends, codec)

    def counted(self) -> "Compressed":
        """Returns the model with the bytes that it really stores. A method's encoder may not keep to its allowance."""
        allocation = self.allocation
        if not allocation.recipe.encoder:
            return self
        stored = self.model().block_bytes
        total = allocation.total_bytes - allocation.stored_bytes + stored
        return dataclasses.replace(
            self, allocation=dataclasses.replace(allocation, stored_bytes=stored, total_bytes=total)
        )

    def search_kl(self, title: str, count: int | None = None) -> np.ndarray:
        """Returns the KL on each window of the search text, or on `count` of them, or more so as to have every kind."""
        search = self.job.search
        kinds = self.job.search_kinds or [mixture.NAMED] * len(search)
        rows = mixture.stratified(kinds, max(count or len(search), len(set(kinds))))
        return self.job.evaluator.streamed_kl(self.key, self.model(), search[rows], title)

    def long_search_kl(self, title: str) -> np.ndarray:
        """Returns the KL on each of a few stretches of the long search window."""
        evaluator = self.job.evaluator
        window = self.job.long_text.search[:1]
        kl = evaluator.long_kl(
            scored_model.of_packed(self.key, self.model()), window, title, quality.stride(window.shape[1])
        )[0]
        return np.array([part.mean() for part in np.array_split(kl, min(_STRETCHES, len(kl)))])

    def errors_by_depth(self) -> np.ndarray:
        """Returns the median token's relative squared error in the residual stream after each layer, on one window."""

        def measure() -> list[float]:
            model = self.model()
            window = self.job.search[:1]
            errors = []
            original_states = self.original.embed(window)
            states = stream.embed(model.bound_ends(), window)
            for layer in range(self.job.arch.layers):
                original_states = stream.advance(self.original.layer(layer), original_states)
                states = stream.advance(model.layer(layer), states)
                expected, found = (x[..., : self.job.arch.hidden] for x in (original_states, states))
                errors.append(float(np.median(((found - expected) ** 2).sum(-1) / ((expected**2).sum(-1) + 1e-30))))
            return errors

        return np.array(self.job.workspace.fact(store.key("errors by depth", 1, self.key, self.job.search), measure))

    def _records(self) -> dict[str, Any]:
        """Gathers the notes and the expert coverage that are stored beside the blocks."""
        workspace = self.job.workspace
        swept = self.undistilled

        def gather() -> dict[str, Any]:
            notes = collections.Counter[str]()
            coverage = []
            for stored in (workspace.get(block, (_NOTES, _COVERAGE)) for block in swept.blocks):
                notes.update(stored.get(_NOTES, np.empty(0)).tobytes().decode().splitlines())
                coverage.append(stored.get(_COVERAGE, np.empty(0)).tolist())
            return {_NOTES: notes, _COVERAGE: coverage}

        return workspace.fact(store.key("records", 1, swept.key), gather)

    def notes(self) -> list[str]:
        """Returns notes on what quantization had to work around."""
        total = self.job.arch.matrix_count
        return [f"In {count} of {total} matrices, {note}." for note, count in sorted(self._records()[_NOTES].items())]

    def coverage(self) -> list[list[int]]:
        """Returns the calibration tokens that reached each MoE layer's experts; none if it had no text."""
        return [self._records()[_COVERAGE][layer] for layer in self.job.arch.moe_layers]
