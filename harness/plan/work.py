"""The seconds that the pieces of a run take on a machine, from a model's shapes."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from harness.models.architecture import Architecture
from harness.models.weights import Matrix
from harness.plan import exl3_time, gpu, rates, run_memory
from harness.plan.devices import GB
from harness.plan.machine import Machine
from harness.runtime.prefill import CHUNK_ROWS

# Whole-run rates, well below the peaks. The CPU's is set from measured runs; the others are assumptions.
# A GPU's are in gpu.py.
DOWNLOAD_RATE = GB // 10
READ_RATE = GB  # Of stored weights, checks included.
_FLOPS_PER_CORE = 35e9
_GENERATING_GAIN = 2  # Generating is nearly all matmuls, which run above the whole-run rates.

_FLOPS_PER_ENTRY = 3e3  # To round a weight, or to transform and factor an entry of a Hessian.
_FLOPS_TO_ROUND = 1e3  # A weight to the nearest level, after a rotation.
_FLOPS_TO_ENCODE = 2e4  # A weight in a trellis.
_FLOPS_FOR_BLOCK_TYPE = 8e3  # A weight in one of ggml's types, for which several scales are tried.
_FLOPS_TO_DECODE = 1.6e3  # A packed weight to float32, with its rotations undone.
_PACKED_SHARE = 1 / 8  # A packed weight's size, over a float32's.
_DISTILLING_PASSES = 3  # Forwards, and then forwards again and backwards in each layer. One card does them all.
_SYMMETRIC_SHARE = 5 / 8  # Of a full product, for a Hessian on a CPU. A GPU is assumed to gain nothing.
_FLOPS_TO_DIAGONALIZE = 20  # Times the cube of its rows: what the profile spends on the outputs of a matrix.
BATCH_TOKENS = 2**16  # Of tasks, on a device together: enough to fill the chunks of an MoE's experts.
_TASK_LOGITS = 0.2  # The share of those that are answers.
WRITING_BATCH = 16  # Windows that a model writes together.
_CURVE_LAYERS = 2  # On which a search tries a recipe.
_CURVE_ROWS = 64  # Of each of their matrices.
LONG_WINDOWS = 3  # That the cache's profile reads.
SAMPLED_CACHE_LAYERS = 6  # On which a search tries a cache's recipe.
_FLOPS_TO_PROBE = 5e4  # For each cached key or value of a few heads.
_GAIN_OF_16_BITS = 4  # On a GPU, tasks multiply weights as they are stored, where all else is float32.
_QUICK_MATRIX_SHARE = 1 / 3  # Of a GPU's small programs for a matrix, if it is rounded to nearest with no text.
MOE_FACTOR = 1.06  # An MoE's operations, over those counted here, as benchmarks/true_size_layer.py measures.


def draft_windows(arch: Architecture) -> int:
    """Returns the calibration windows for drafts, on which allocations are compared. An expert gets about 4 or more."""
    return max(16, 4 * arch.experts // max(arch.active_experts, 1))


def shows_correlations(arch: Architecture, search_tokens: int) -> bool:
    """Returns whether a search text is long enough for the profile to estimate correlations between many outputs."""
    return search_tokens >= arch.hidden // 2


def batches_per_pass(arch: Architecture, tokens: int) -> int:
    """Returns the batches of tasks that one reading of a model scores: as many as take one 16-bit block's memory."""
    return max(2 * arch.largest_block_weights // (4 * arch.hidden * tokens), 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """The properties of a recipe that decide its cost."""

    trellis: bool
    sequential: bool
    variants: int  # Among which the profile chooses; 0 if all matrices get the same bits.
    block_passes: float
    model_passes: float
    schedules: Mapping[str, gpu.Schedule | exl3_time.TileSchedule]  # By matrix.
    corrected: frozenset[str]  # The matrices whose Hessians are diagonalized, to correct earlier errors.
    is_exl3: bool = False  # Whether the trellis is that of exllamav3.
    block_types: frozenset[str] = frozenset()  # The matrices that get ggml's block types.


@dataclasses.dataclass(frozen=True)
class Work:
    """Predicts the seconds that each piece of a run takes, over all layers.

    Activations and an MoE's experts stay on the host, and are sent to the devices in turn.
    """

    arch: Architecture
    window: int
    machine: Machine
    pace: float = 1.0  # A dry run's measured time, over its predicted time.

    def _seconds(self, shared: float = 0, alone: float = 0, moved: float = 0) -> float:
        """Converts work to time.

        `shared` operations are on experts, and are divided among the GPUs. `alone` ones take one GPU. `moved` counts
        the float32s that go between the host and a GPU.
        """
        factor = MOE_FACTOR if self.arch.experts else 1
        if not (card := self._gpu):
            return self.pace * factor * (shared + alone) / (_FLOPS_PER_CORE * self.machine.cores)
        arithmetic = factor * (shared / self._expert_cards + alone) / card.flops
        return self.pace * (arithmetic + 4 * moved / card.figures.host_rate)

    @property
    def _gpu(self) -> gpu.Gpu | None:
        return gpu.Gpu(self.machine.card, self.machine.figures) if self.machine.card else None

    @property
    def _expert_cards(self) -> int:
        return max(self.machine.cards, 1) if self.arch.experts else 1

    def _feed_forwards(self, tokens: int) -> Iterator[tuple[Matrix, float]]:
        """Yields the writer of each kind of MLP or MoE, with the rows that it is given over all layers and experts."""
        arch = self.arch
        for name, matrix in arch.matrices.items():
            if matrix.writes_stream and not matrix.is_attention:
                rows: float = tokens
                if matrix.experts and tokens:
                    rows = matrix.experts * max(
                        tokens * arch.active_experts / arch.experts + CHUNK_ROWS / 2, CHUNK_ROWS
                    )
                yield matrix, arch.occurrences[name] * rows

    @functools.cached_property
    def _hessian_entries(self) -> int:
        """The number of entries in all matrices' Hessians."""
        return sum(self.arch.occurrences[name] * m.count * m.columns**2 for name, m in self.arch.matrices.items())

    @property
    def reading(self) -> float:
        """The time to read the checkpoint once."""
        return self.arch.parameters * self.arch.original_itemsize / READ_RATE

    def forward(self, tokens: int) -> float:
        """Returns the time of a forward pass."""
        arch = self.arch
        feed_forward = sum(6 * rows * writer.rows * writer.columns for writer, rows in self._feed_forwards(tokens))
        routed_rows = sum(rows for writer, rows in self._feed_forwards(tokens) if writer.experts)
        attention: float = sum(count for name, count in arch.weight_counts.items() if arch.matrices[name].is_attention)
        attention += sum(layer.attention.mixing_cost(self.window / 2) for layer in arch.declarations)
        moved = arch.hidden * (3 * arch.layers * tokens + 2 * routed_rows)
        return self._seconds(feed_forward, 2 * tokens * attention, moved)

    def logits(self, tokens: int) -> float:
        """Returns the time for two models' logits, to compare them."""
        return self._seconds(alone=4 * tokens * self.arch.vocabulary * self.arch.hidden)

    def scoring(self, tokens: int) -> float:
        """Returns the time to score a model against the original."""
        return self.forward(tokens) + self.logits(tokens)

    def writing(self, counts: Sequence[int], bits: float) -> float:
        """Returns the time to quantize a copy to `bits` with no text, and have it write texts of `counts` windows."""
        arch = self.arch
        steps = self.window * sum(math.ceil(count / WRITING_BATCH) for count in counts)
        packing = self.reading + self._seconds(_FLOPS_TO_ROUND * arch.parameters, moved=arch.parameters)
        if not self.machine.card:
            return packing + self.scoring(self.window * sum(counts))
        matrix_seconds = _QUICK_MATRIX_SHARE * self.machine.figures.matrix_seconds
        packing += arch.layers * matrix_seconds * len(arch.slots) / self._expert_cards
        weights = sum(count * arch.active_share(name, WRITING_BATCH) for name, count in arch.weight_counts.items())
        read = weights * bits / 8 + arch.vocabulary * arch.hidden
        read += WRITING_BATCH * rates.state_traffic(arch, self.window / 2)
        card = rates.assumed(self.machine.card, self.machine.figures)
        shards = run_memory.shards_on(arch, self.machine)
        return packing + steps * (read / (card.bandwidth * shards) + card.fixed_seconds(arch, WRITING_BATCH, shards))

    def tasks(self, tokens: int, model_bytes: int) -> float:
        """Returns one model's time to score the tokens of multiple-choice tasks."""
        arch = self.arch
        batches = math.ceil(tokens / BATCH_TOKENS)
        operations = 2 * arch.active_weights * tokens / (_GAIN_OF_16_BITS if self.machine.cards else 1)
        moved = batches * model_bytes / 4 + 2 * arch.layers * tokens * arch.hidden
        reading = math.ceil(batches / batches_per_pass(arch, BATCH_TOKENS)) * model_bytes / READ_RATE
        return self._seconds(alone=operations, moved=moved) + _TASK_LOGITS * self.logits(tokens) + reading

    def generation_matmuls(self, read: int, written: int) -> float:
        """Returns the matmuls' time to `read` prompt tokens, and for `written` ones, which need the head too."""
        weights = self.arch.active_weights
        head = self.arch.vocabulary * self.arch.hidden
        return self._seconds(alone=2 * (read * weights + written * (weights + head))) / _GENERATING_GAIN

    def hessians(self, tokens: int) -> float:
        """Returns the time to accumulate the Hessians."""
        arch = self.arch
        operations = 0.0
        moved: float = self._hessian_entries
        share = 1 if self.machine.card else _SYMMETRIC_SHARE
        for writer, rows in self._feed_forwards(tokens):
            per_row = (arch.hidden + share * writer.columns) * writer.columns
            if writer.experts:  # Each has a Hessian of its own inputs, and works out what its writer is given.
                per_row += (share * arch.hidden + 2 * writer.columns) * arch.hidden
            operations += 2 * rows * per_row
            moved += 3 * arch.hidden * rows
        return self._seconds(operations, 4 * share * arch.layers * tokens * arch.hidden**2, moved)

    @property
    def _flops_per_entry(self) -> float:
        """On a GPU, what grows faster than a matrix's entries is counted apart."""
        return _FLOPS_TO_ROUND if self.machine.card else _FLOPS_PER_ENTRY

    @property
    def factoring(self) -> float:
        """The time to transform and factor all Hessians."""
        return self._seconds(self._flops_per_entry * self._hessian_entries)

    def rounding(self, method: Method) -> float:
        """Returns the time to quantize all matrices, given their Hessians."""
        arch = self.arch
        card = self._gpu
        per_weight = self._flops_per_entry + (
            _FLOPS_TO_ENCODE if method.trellis and not (card or method.is_exl3) else 0
        )
        seconds = self.factoring + self._seconds(
            per_weight * arch.block_weights, moved=self._hessian_entries + arch.block_weights
        )
        seconds += self._seconds(_FLOPS_FOR_BLOCK_TYPE * sum(arch.weight_counts[name] for name in method.block_types))
        if not card:
            counts = (arch.occurrences[name] * m.count for name, m in arch.matrices.items())
            shapes = zip(counts, arch.shapes.values(), strict=True)
            return seconds + method.is_exl3 * sum(count * self.exl3_encoding(*shape[1:]) for count, shape in shapes)
        on_card = card.figures.matrix_seconds * arch.matrix_count / self._expert_cards
        for name, (_, rows, columns) in arch.shapes.items():
            lanes, batches = self._lanes_and_batches(name)
            schedule = method.schedules[name]
            matrix_seconds = schedule.operations(rows, columns) / card.flops
            if name in method.corrected:
                parts = math.ceil(columns / run_memory.LARGEST_DIAGONALIZED)
                matrix_seconds += parts * card.diagonalizing_seconds(columns // parts)
            serial_seconds = schedule.seconds(card, rows, columns, trellis=method.trellis, lanes=lanes)
            batch_seconds = serial_seconds + lanes * matrix_seconds
            on_card += arch.occurrences[name] * batches * batch_seconds
        return seconds + self.pace * on_card

    def exl3_encoding(self, rows: int, columns: int) -> float:
        """Returns the time of EXL3's searches for one matrix, with feedback along its columns."""
        if card := self._gpu:
            return self.pace * exl3_time.TileSchedule(True, False).seconds(card, rows, columns)
        return self._seconds(alone=exl3_time.FLOPS_TO_ENCODE * exl3_time.padded_weights(rows, columns))

    def exl3_curve(self, layers: int = _CURVE_LAYERS, widths: int = 2) -> float:
        """Returns what EXL3's searches add to the proxy's time for one recipe. By default it is a search's."""
        return layers * widths * sum(self.exl3_encoding(_CURVE_ROWS, shape[2]) for shape in self.arch.shapes.values())

    def exl3_decoding(self, steps: float, batch: int) -> float:
        """Returns the time that so many steps of generation spend on decoding a model in EXL3."""
        arch = self.arch
        weights = sum(count * arch.active_share(name, batch) for name, count in arch.weight_counts.items())
        return self._seconds(alone=exl3_time.FLOPS_TO_MULTIPLY * steps * (weights + arch.vocabulary * arch.hidden))

    def _lanes_and_batches(self, matrix: str) -> tuple[int, int]:
        """Returns how many of a layer's matrices of one name a card rounds side by side, and how often it does so."""
        declared = self.arch.matrices[matrix]
        lanes = min(run_memory.lanes(other) for other in self.arch.matrices.values() if other.input == declared.input)
        return lanes, math.ceil(declared.count / lanes / self._expert_cards)

    def serial_steps(self, method: Method) -> int:
        """Returns the steps, each waiting for the one before, in which the GPUs round one layer."""
        shapes = self.arch.shapes.items()
        return sum(
            self._lanes_and_batches(name)[1] * method.schedules[name].serial_steps(*shape[1:]) for name, shape in shapes
        )

    @property
    def curve(self) -> float:
        """The proxy's time for one recipe. A GPU is assumed to do the slowest kind: a trellis, one column at a time."""
        column_counts = [columns for _, _, columns in self.arch.shapes.values()]
        seconds = self._seconds(alone=_CURVE_LAYERS * _FLOPS_PER_ENTRY * sum(columns**2 for columns in column_counts))
        if not (card := self._gpu):
            return seconds
        rounding = (gpu.Schedule(1).seconds(card, _CURVE_ROWS, n, trellis=True, lanes=gpu.LANES) for n in column_counts)
        return seconds + self.pace * _CURVE_LAYERS * (sum(rounding) + card.figures.matrix_seconds * len(column_counts))

    @property
    def probing(self) -> float:
        """The time to try one side of a cache's recipe on a window."""
        arch = self.arch
        return self._seconds(alone=_FLOPS_TO_PROBE * arch.layers * self.window * arch.head_dim)

    def draft_tokens(self, calibration: int) -> int:
        """Returns the tokens that the profile and drafts take of the calibration text."""
        return min(calibration, draft_windows(self.arch) * self.window)

    def profile(self, calibration: int, search: int) -> float:
        """Returns the profile's time, without reading the checkpoint."""
        passes = self.forward(self.draft_tokens(calibration)) + 4 * self.forward(search)
        cubes = sum(self.arch.occurrences[name] * m.rows**3 for name, m in self.arch.matrices.items() if m.is_attention)
        operations: float = _FLOPS_TO_DIAGONALIZE * cubes
        moved = 0
        for name, matrix in self.arch.matrices.items():
            if not (self.machine.card or run_memory.is_wide(matrix.rows, matrix.columns)):
                continue  # A CPU's rate allows for the others.
            count = self.arch.occurrences[name]
            operations += count * matrix.count * matrix.columns**3 / 3 / self._expert_cards
            if matrix.has_correlated_rows and not matrix.is_attention and shows_correlations(self.arch, search):
                for_gains = (
                    matrix.rows / 3 + 4 * matrix.columns if run_memory.is_wide(matrix.rows, 0) else 4 * matrix.rows
                )
                operations += count * (4 * search + for_gains) * matrix.rows**2
                moved += count * 6 * matrix.rows**2
        return passes + 2 * self.hessians(search) + self.factoring + self._seconds(alone=operations, moved=moved)

    def _saved_by_keeping(self, tokens: int) -> float:
        """Returns the time of one pass through the experts' readers, if a sweep keeps their results, and else 0."""
        moes = [layer.moe for layer in self.arch.layer_kinds if layer.moe]
        if self.machine.card or not all(run_memory.kept_activation_bytes(moe, tokens) for moe in moes):
            return 0
        return self._seconds(sum(4 * rows * m.rows * m.columns for m, rows in self._feed_forwards(tokens) if m.experts))

    def statistics(self, calibration: int) -> float:
        """Returns the time to collect the original's Hessians, which all methods that are not sequential share."""
        return self.forward(calibration) + self.hessians(calibration) - self._saved_by_keeping(calibration)

    def distilling(self, tokens: int) -> float:
        """Returns the time of one pass of distillation, with the original's. Each window goes through every block."""
        arch = self.arch
        windows = tokens / self.window
        kept = not self.machine.card and run_memory.kept_block_bytes(arch, self.machine.host_memory)
        decoded = arch.block_weights * (1 if kept else 2 * windows)
        decoding = self._seconds(alone=_FLOPS_TO_DECODE * decoded, moved=decoded * _PACKED_SHARE)
        passes = _DISTILLING_PASSES * self._expert_cards * self.forward(tokens)
        return self.forward(tokens) + passes + 1.5 * self.logits(tokens) + decoding

    def sweep(self, method: Method, calibration: int) -> float:
        """Returns the time to quantize a model by one method, without tuning."""
        second_stream = 2 * self.forward(calibration) + self.factoring - self._saved_by_keeping(calibration)
        return self.statistics(calibration) + self.rounding(method) + (second_stream if method.sequential else 0)
