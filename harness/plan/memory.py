"""The memory that serving a packed model takes on each device, and the bits that leaves for its weights."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from harness.common.quantities import GIB, MIB, format_size
from harness.models.architecture import Architecture
from harness.plan import caches, device_memory, gpu, rates, run_memory
from harness.plan.devices import Device
from harness.plan.rates import ASSUMED_DECODING, Decoding, Rates
from harness.spec.schema import Spec
from harness.storage.published import Published
from harness_kernels import Format
from harness_kernels.kv.format import Extent

_DEFAULT_CONTEXT = 4096
_HOST_SHARE = 0.85  # The rest of a host's memory is left to its system and its other programs.
_MOST_DEVICES = 64  # That a plan suggests. A mesh has the devices of one machine.
_TABLE_LEAD = 2  # Assumed until the profile decides: the embedding's and the head's bits beyond the blocks'.
_CACHE_LEAD = 1  # Likewise: a cache loses what weights would with so many bits more.
_SPARE_BITS = 0.25  # Of a cache's budget, that are worth a note.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Footprint:
    """What the formats store, in bytes. The plan needs to know nothing else of them."""

    stored: Sequence[int]  # The blocks' matrices, all at each number of bits in turn.
    times: Sequence[float]  # To multiply by all of them, in bytes read; likewise.
    least_time: float  # With the quickest codebooks that the recipe allows.
    tables: Mapping[int, int]  # The embedding, or the head, at each number of bits that it may have.
    table_sizes: Mapping[int, Mapping[str, int]]  # Likewise, for each of `Architecture.tables`.
    formats: Mapping[str, Sequence[Format]]  # What each matrix may get, at these bits or more, before alignment.
    gaps: Sequence[tuple[int, int]] = ()  # No design has a size that lies strictly between such a pair.
    excess: float = 1.0  # Under a target those are its runtime's bytes. The artifact has about this many for each.

    @property
    def least(self) -> int:
        return self.stored[0]

    @property
    def most(self) -> int:
        return self.stored[-1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits that a bit allocation must keep to."""

    block_bytes: int  # For the blocks' matrices, beside an embedding and a head of `table_bits`.
    table_bits: int
    table_widths: tuple[int, ...]  # The bits that those two may have, by trading bytes with the blocks.
    step_bytes: int | None = None  # The time that a step of decoding may spend on weights, in bytes read.
    decoding: Decoding = ASSUMED_DECODING  # The device's only where speed matters, so that no clock sways the rest.
    batch: int = 1
    kl: float | None = None  # If set, the design is the smallest that is predicted to lose no more.

    def of_size(self, block_bytes: int, table_bits: int) -> "Limits":
        """Returns limits on size alone, with fixed bits for the embedding and the head."""
        return Limits(block_bytes=block_bytes, table_bits=table_bits, table_widths=(table_bits,), batch=self.batch)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Deployment:
    """A model and its workload on some devices, laid out as `partition` says."""

    arch: Architecture
    footprint: Footprint
    device: Device
    rates: Rates
    wants_speed: bool
    count: int
    memory_limit: int | None
    context: int
    batch: int
    window: int  # Of the texts on which a run scores the model.
    bits_limit: float | None
    speed_floor: float | None
    kl_ceiling: float | None
    kv_limit: float | None = None  # Below 16.
    packings: Callable[[Extent], Sequence[caches.CacheShape]] | None = None  # None keeps the cache at 16 bits.
    spare_packings: Callable[[Extent], Sequence[caches.CacheShape]] | None = (
        None  # What `c.budget.kv_bits` would bring.
    )
    cache_choice: int | None = None  # Its bytes, once the allocator has split the memory.
    published: Published | None = None  # The checkpoint. By default it is the language model alone, in floats.

    @property
    def capacity(self) -> int:
        """The bytes that each device may fill."""
        return min(self.memory_limit or self.device.memory, self.device.memory)

    @property
    def extent(self) -> Extent:
        return caches.extent(self.arch, self.context, self.batch)

    @property
    def _shapes(self) -> Sequence[caches.CacheShape]:
        return self.packings(self.extent) if self.packings else ()

    @functools.cached_property
    def _cache_sizes(self) -> list[int]:
        return caches.sizes(self.extent, self._shapes, self.kv_limit) if self.packings else [2 * self._cached_values]

    @property
    def _cached_values(self) -> int:
        return self.arch.cached_values_per_token * self.batch * self.extent.capacity

    def with_cache(self, nbytes: int) -> "Deployment":
        return dataclasses.replace(self, cache_choice=nbytes)

    def splits(self) -> list["Deployment"]:
        """Returns the useful ways to split memory between weights and cache, from the smallest cache to the largest."""
        fitting = list(itertools.takewhile(lambda split: split.fits, map(self.with_cache, self._cache_sizes)))
        if self.kl_ceiling:  # Bytes are then worth saving for their own sake.
            return fitting
        return list({split.limits: split for split in fitting}.values())

    @functools.cached_property
    def cache_bytes(self) -> int:
        """The unsharded cache's size. Until the allocator has a profile, each bit is taken to divide a loss by four."""

        def assumed_loss(split: Deployment) -> float:
            return 4 ** -self.arch.bits_per_weight(split.block_bytes) + 4 ** -(split.kv_bits + _CACHE_LEAD)

        if self.cache_choice is not None:
            return self.cache_choice
        if len(self._cache_sizes) > 1 and (splits := self.splits()):
            return min(splits, key=assumed_loss).cache_bytes
        return min(self._cache_sizes or [shape.least for shape in self._shapes])

    @property
    def kv_bits(self) -> float:
        return 8 * self.cache_bytes / self._cached_values if self.packs_cache else 16.0

    @property
    def packs_cache(self) -> bool:
        return self.cache_bytes != 2 * self._cached_values

    @property
    def kv_bytes_per_token(self) -> int:
        return round(self.cache_bytes / (self.batch * self.extent.capacity))

    @functools.cached_property
    def _blocks(self) -> device_memory.Bound:
        return device_memory.Bound(self.arch, self.count, self.footprint.formats)

    def parts(self, block_bytes: int, table_bits: int | None = None) -> dict[str, int]:
        """Returns the bytes on each device, by use."""
        return self._parts(self._blocks.held(block_bytes), table_bits or self.table_bits)

    @property
    def depends_on_division(self) -> bool:
        """Whether two designs of one stored size can take different amounts of a device's memory."""
        return self.count > 1 and self.footprint.excess == 1  # Another runtime divides its own formats.

    def holds(self, blocks: device_memory.BlockFormats, table_bits: int) -> bool:
        """Returns whether each device has room for its share of a model with exactly these formats."""
        return (
            sum(self._parts(device_memory.blocks(self.arch, self.count, blocks), table_bits).values()) <= self.capacity
        )

    def _parts(self, device_block_bytes: int, table_bits: int) -> dict[str, int]:
        table = self.footprint.table_sizes[table_bits]
        packed = self.cache_bytes if self.packs_cache else None
        parts = device_memory.parts(self.arch, self.count, device_block_bytes, table, self.context, self.batch, packed)
        return parts | {"overhead": self.device.overhead}

    @functools.cached_property
    def table_bits(self) -> int:
        """The most bits for the embedding and the head that leave the blocks within `_TABLE_LEAD` bits of them."""

        def affordable(bits: int) -> bool:
            wanted = max(self.footprint.least, (bits - _TABLE_LEAD) * self.arch.block_weights // 8)
            return min(self._blocks_within_memory(bits), self._blocks_within_speed(bits)) >= wanted

        return max(filter(affordable, self.footprint.tables), default=min(self.footprint.tables))

    def _blocks_within_memory(self, table_bits: int) -> int:
        """Returns the most that the blocks can store beside an embedding and a head of `table_bits`."""
        served = self._blocks.stored(self.capacity - sum(self._parts(0, table_bits).values()))
        if not self.device.hosts_run:
            return served
        room = (int(self._run_share * self.device.memory) - self.scoring_bytes(0, self.count)) * self.count
        return min(served, math.floor(room / self.footprint.excess) - self.artifact_bytes(0, table_bits))

    @property
    def _run_share(self) -> float:
        """The part of the device's memory that a run may plan to fill."""
        return 1 if self.device.is_gpu else _HOST_SHARE

    def artifact_bytes(self, block_bytes: int, table_bits: int) -> int:
        """Returns the size of the whole packed model."""
        return block_bytes + sum(self.footprint.table_sizes[table_bits].values()) + 2 * self.arch.vector_parameters

    def scoring_bytes(self, artifact_bytes: int, shards: int) -> int:
        """Returns what a device holds while a run scores the whole packed model."""
        return run_memory.whole_model_bytes(
            self.arch, round(artifact_bytes * self.footprint.excess), shards, self.window
        )

    def hosting_run(self) -> "Deployment":
        """Returns this deployment with only as many bits as leave room on its devices for scoring the packed model."""
        return dataclasses.replace(self, device=dataclasses.replace(self.device, hosts_run=True))

    @property
    def _memory_allows(self) -> int:
        return self._blocks_within_memory(self.table_bits)

    @property
    def _read_share(self) -> float:
        """The part of the blocks' weights that a step reads."""
        sizes = self.arch.weight_counts
        read = sum(n * self.arch.active_share(name, self.batch) for name, n in sizes.items())
        return read / sum(sizes.values())

    def _speed(self, weights: float, positions: float, other_rates: Rates | None = None) -> float:
        """Predicts tokens per second, if a step's weights take the time of reading so many bytes.

        A packed cache is given the time of a 16-bit one: unpacking takes back some of what reading saves.
        """
        read = weights + rates.state_traffic(self.arch, positions) * self.batch
        device_rates = other_rates or self.rates
        fixed = device_rates.fixed_seconds(self.arch, self.batch, self.count)
        return self.batch / (read / (device_rates.bandwidth * self.count) + fixed)

    @property
    def _step_bytes(self) -> int | None:
        """The bytes of weights that a step may read under the floor on speed, with the context half full."""
        if self.speed_floor is None:
            return None
        seconds = self.batch / self.speed_floor - self.batch / self._speed(0, self.context / 2)
        return int(seconds * self.rates.bandwidth * self.count)

    def _least_step_bytes(self, table_bits: int) -> float:
        return self.footprint.least_time * self._read_share + self.footprint.tables[table_bits]

    def _blocks_within_speed(self, table_bits: int) -> int:
        """Returns the most that the blocks can store under the floor on speed, with all spare bytes in the experts."""
        least = self.footprint.least
        if self._step_bytes is None:
            return self.footprint.most
        if self._step_bytes < self._least_step_bytes(table_bits):
            return 0
        spare = self._step_bytes - self.footprint.tables[table_bits] - least * self._read_share
        return least + math.floor(spare / self.arch.expert_share(self.batch))

    @property
    def _speed_allows(self) -> int:
        return self._blocks_within_speed(self.table_bits)

    @property
    def _bits_allow(self) -> int:
        return self.footprint.most if self.bits_limit is None else int(self.bits_limit * self.arch.block_weights / 8)

    @property
    def fits(self) -> bool:
        """Whether the smallest model meets the limits on memory, bits and speed."""
        allowed = min(self._memory_allows, self._bits_allow, self._speed_allows)
        return allowed >= self.footprint.least and bool(self._cache_sizes)

    @property
    def block_bytes(self) -> int:
        """The budget for the blocks' matrices: the tightest of the limits. If nothing fits, the least they need."""
        allowed = min(self._memory_allows, self._bits_allow, self._speed_allows, self.footprint.most)
        allowed = next((low for low, high in self.footprint.gaps if low < allowed < high), allowed)
        return max(allowed, self.footprint.least)

    @property
    def limits(self) -> Limits:
        return Limits(
            block_bytes=self.block_bytes,
            table_bits=self.table_bits,
            table_widths=tuple(self.footprint.tables),
            step_bytes=self._step_bytes,
            decoding=self.rates.decoding if self.wants_speed else ASSUMED_DECODING,
            batch=self.batch,
            kl=self.kl_ceiling,
        )

    @property
    def _step_weights(self) -> float:
        """The time that a step spends on weights, in bytes read."""
        weights = float(np.interp(self.block_bytes, self.footprint.stored, self.footprint.times)) * self._read_share
        weights += self.footprint.tables[self.table_bits]
        if self.fits and self._step_bytes is not None:
            weights = min(weights, self._step_bytes)
        return weights

    def tokens_per_second(self, positions: float) -> float:
        """Predicts the decoding speed with `positions` tokens in the cache."""
        return self._speed(self._step_weights, positions)

    def speed_range(self, positions: float) -> list[float] | None:
        """Returns `tokens_per_second` with a GPU's constants at either end of their ranges, unless it was measured."""
        if self.rates.measured or not self.device.is_gpu:
            return None
        weights = self._step_weights
        return [self._speed(weights, positions, rates.assumed(self.device, end)) for end in (gpu.SLOW, gpu.QUICK)]

    def notes(self) -> list[str]:
        """Returns what the plan should tell the user about this deployment."""
        notes = []
        if self.memory_limit and self.memory_limit > self.capacity:
            notes.append(f"c.budget.memory is more than one device has, so its {format_size(self.capacity)} apply.")
        if self.context > (limit := self.arch.rope.context):
            notes.append(
                f"The context of {self.context} tokens is longer than the {limit} that the model was made for."
            )
        if (
            self.fits
            and self.bits_limit
            and self._memory_allows == self.block_bytes < min(self._bits_allow, self.footprint.most)
        ):
            afforded = self.arch.bits_per_weight(self.block_bytes)
            notes.append(f"Memory allows only {afforded:.2f} bits per weight, not the budget's {self.bits_limit:g}.")
        if self.device.hosts_run:
            alone = dataclasses.replace(self, device=dataclasses.replace(self.device, hosts_run=False))
            notes.append(
                "The weights leave room on the device for the run to score them. A run on a larger machine could "
                f"give them {self.arch.bits_per_weight(alone.block_bytes):.2f} bits per weight."
            )
        if self.cache_choice is None and len(self.splits()) > 1:
            notes.append("How memory is split between weights and cache is assumed here. A run's profile decides it.")
        elif self.fits and self.kv_limit and self.kv_bits < self.kv_limit - _SPARE_BITS:
            notes.append(f"The cache has {self.kv_bits:.2f} bits per value, of the budget's {self.kv_limit:g}.")
        return notes

    def nearest(self) -> list[str]:
        """Returns the smallest changes, each to one key, that would make an impossible budget work."""
        if self._bits_allow < self.footprint.least:
            bits = math.ceil(self.arch.bits_per_weight(self.footprint.least) * 100 + 1e-6) / 100
            return dataclasses.replace(self, bits_limit=bits)._nearest_after(f"c.budget.bits_per_weight = {bits}")
        if not self._cache_sizes:
            bits = min(self._least_kv_bits, 16)
            wider = dataclasses.replace(self, kv_limit=bits if bits < 16 else None)
            return wider._nearest_after(f"c.budget.kv_bits = {bits}")
        if self.fits:
            return []
        if self.speed_floor and self._speed_allows < self.footprint.least:
            speed = _round_down(self._speed(self._least_step_bytes(self.table_bits) + 2, self.context / 2))
            return dataclasses.replace(self, speed_floor=None)._nearest_after(f"c.budget.decode_speed = {speed:g}")
        options = [self._more_memory()]
        if count := next((n for n in range(self.count, _MOST_DEVICES + 1) if self._fits_with(count=n)), None):
            options.append(f"c.hardware.count = {count}")
        if context := largest(self.context, lambda n: self._fits_with(context=n)):
            options.append(f"c.workload.context = {context}")
        if batch := largest(self.batch, lambda n: self._fits_with(batch=n)):
            options.append(f"c.workload.batch = {batch}")
        if self.spare_packings and (packed := dataclasses.replace(self, packings=self.spare_packings)).fits:
            options.append(f"c.budget.kv_bits = {math.ceil(100 * packed.kv_bits + 1e-6) / 100}")
        return options

    def _more_memory(self) -> str:
        """Returns the change to the memory with which the smallest model would fit."""
        needed = served = sum(self.parts(self.footprint.least).values())
        if self.device.hosts_run:
            smallest = self.artifact_bytes(self.footprint.least, self.table_bits)
            needed = max(served, math.ceil((self.scoring_bytes(smallest, self.count) + 1) / self._run_share))
        budget = "c.budget.memory = " if (self.memory_limit or served) < served else ""
        if self.device.memory < needed:
            return f'a larger device, c.hardware.memory = {budget}"{size_to_type(needed)}"'
        return f'{budget}"{size_to_type(served)}"'

    def _nearest_after(self, change: str) -> list[str]:
        """Joins `change`, which led to this deployment, with each further change that it still needs."""
        return [f"{change}, with {other}" for other in self.nearest()] or [change]

    @property
    def _least_kv_bits(self) -> float:
        return math.ceil(100 * min(shape.bits(shape.least) for shape in self._shapes) + 1e-6) / 100

    def _fits_with(self, **change: int) -> bool:
        return dataclasses.replace(self, **change).fits  # type: ignore[arg-type]


def size_to_type(size: int) -> str:
    """Returns a size as a spec writes it, rounded up."""
    return f"{math.ceil(10 * size / GIB) / 10:g} GiB" if size > 10 * GIB else f"{math.ceil(size / MIB)} MiB"


def _round_down(value: float) -> float:
    """Rounds down to three significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return math.floor(value / unit) * unit


def largest(limit: int, works: Callable[[int], bool]) -> int:
    """Returns the largest number up to `limit` that works, or 0, given that all smaller ones work too."""
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda n: not works(n))


def deployment(
    spec: Spec,
    arch: Architecture,
    footprint: Footprint,
    device: Device,
    device_rates: Rates,
    packings: Callable[[Extent], Sequence[caches.CacheShape]] | None = None,
) -> Deployment:
    """Builds the deployment that a spec asks for."""
    return Deployment(
        arch=arch,
        footprint=footprint,
        device=device,
        rates=device_rates,
        wants_speed=spec.wants_speed,
        count=spec.hardware.count,
        memory_limit=spec.budget.memory,
        context=spec.workload.context or min(_DEFAULT_CONTEXT, arch.rope.context),
        batch=spec.workload.batch,
        window=spec.evaluation.window,
        bits_limit=spec.budget.bits_per_weight,
        speed_floor=spec.budget.decode_speed,
        kl_ceiling=spec.budget.kl,
        kv_limit=spec.budget.kv_bits if packings else None,
        packings=packings,
    )
