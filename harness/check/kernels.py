"""Compares each kernel of a back end with its plain XLA reference, on random inputs.

The reference runs on the CPU, so a fault of a GPU or its compiler cannot reach both sides of a comparison.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import harness_kernels as kernels
from harness.check.cases import Cases, Figures, at_most
from harness.common.errors import FaultError
from harness.evaluate import matmul_benchmark
from harness.runtime.variants import label
from harness_kernels import ANY_STATE, RATES, WIDTHS, Backend, CacheFormat, Format, samples, trellis
from harness_kernels.kv import format as kv
from harness_kernels.kv import samples as kv_samples

_GRID = Format(4, hadamard=512, scaled=True)
_TRELLIS = dataclasses.replace(_GRID, bits=3, code="trellis", row_hadamard=128)
_GRID_FORMATS = (
    *(dataclasses.replace(_GRID, bits=bits) for bits in WIDTHS),
    Format(4, 32, symmetric=False),
    Format(4, 128, code="table"),
    Format(2, code="IQ2_XS"),
    Format(3, 64, sparse=True),
    Format(4, 128, outliers=50, rank=4),
)
_TRELLIS_FORMATS = (
    *(dataclasses.replace(_TRELLIS, bits=bits) for bits in (2.5, *WIDTHS)),
    Format(3, code="trellis"),
    dataclasses.replace(_TRELLIS, code="trellis_v1"),
)
_ROWS, _COLUMNS = 380, 1020  # Neither fills its last tile, and a trellis runs into a second segment.
_NO_WINDOW = 2**30
_CACHE_FORMATS = {
    "scaled by norms": (CacheFormat(page=16, sinks=4, recent=16, span=64), (True, True)),
    "KIVI's layout": (CacheFormat(keys="channel", values="token", group=32, recent=32), (False, False)),
    "keys before RoPE": (CacheFormat(keys="token", values="channel", page=64, sinks=1, span=1), (False, True)),
}


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@functools.cache
def _compiled(kernel: Callable[..., Any], backend: Backend, **static: int) -> Callable[..., Any]:
    return jax.jit(functools.partial(kernel, backend=backend, **static))


def _on_device(kernel: Callable[..., Any], backend: Backend, *arguments: Any, **static: int) -> Any:
    return jax.device_get(_compiled(kernel, backend, **static)(*arguments))


def _reference(kernel: Callable[..., Any], *arguments: Any, **static: int) -> Any:
    return jax.device_get(_compiled(kernel, "xla", **static)(*jax.device_put(arguments, jax.devices("cpu")[0])))


def _worst_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest relative error of a row. A row that should be zero must be."""
    sizes = np.maximum(np.linalg.norm(expected, axis=-1), 1e-20)
    return float((np.linalg.norm(actual - expected, axis=-1) / sizes).max())


def _compare_matmul(backend: Backend, format: Format, index: Sequence[int], heights: Sequence[int]) -> Figures:
    """Compares a matmul with its reference.

    `index` picks from a stack of three matrices. Each of the `heights`, in input rows, takes its own code path.
    """
    stack = samples.stack(format, _ROWS, _COLUMNS, 3)
    x = _normal(0, len(index), max(heights), _COLUMNS)
    picks = np.array(index, np.int32)
    expected = _reference(kernels.matmul, x, stack, picks)
    errors = [
        _worst_error(_on_device(kernels.matmul, backend, x[:, :m], stack, picks), expected[:, :m]) for m in heights
    ]
    return at_most(matmul_benchmark.TOLERANCE[backend], relative_error=np.max(errors))


def _matmuls(formats: Sequence[Format], index: Sequence[int], heights: Sequence[int], backend: Backend) -> Cases:
    return {label(format): functools.partial(_compare_matmul, backend, format, index, heights) for format in formats}


def _rotations(backend: Backend) -> Cases:
    def compare(rows: int, block: int) -> Figures:
        x = _normal(0, rows, 4096)
        actual = _on_device(kernels.hadamard, backend, x, block=block)
        return at_most(1e-5, relative_error=_worst_error(actual, _reference(kernels.hadamard, x, block=block)))

    shapes = ((1, 512), (37, 32), (37, 128), (5, 4096))
    return {f"{rows} x 4096 in blocks of {block}": functools.partial(compare, rows, block) for rows, block in shapes}


def _queries_keys_values(tokens: int, head_dim: int) -> list[np.ndarray]:
    """Returns random queries, keys and values for two sequences, with eight query heads and two KV heads."""
    queries, keys, values = (_normal(seed, 2, tokens, heads, head_dim) for seed, heads in enumerate((8, 2, 2)))
    return [queries * np.float32(head_dim**-0.5), keys, values]


def _attention(backend: Backend) -> Cases:
    inputs = _queries_keys_values(301, 128)
    prompt = 300

    def whole(window: int) -> Figures:
        actual = _on_device(kernels.attention, backend, *inputs, window)
        return at_most(1e-4, relative_error=_worst_error(actual, _reference(kernels.attention, *inputs, window)))

    def cached(window: int) -> Figures:
        """Compares cached attention with a reference that has no cache, which also checks what the cache holds."""
        cache = kernels.empty_cache(2, 2, 320, 2, 128)
        parts = []
        for start, end in ((0, prompt), (prompt, prompt + 1)):
            tokens = (x[:, start:end] for x in inputs)
            mixed, cache = _on_device(kernels.cached_attention, backend, *tokens, window, cache, 1, start)
            parts.append(mixed)
        expected = _reference(kernels.attention, *inputs, window)
        return at_most(2e-3, relative_error=_worst_error(np.concatenate(parts, axis=1), expected))

    return {
        f"{name}{suffix}": functools.partial(compare, window)
        for name, compare in (("whole sequences", whole), ("prefill and decoding with a cache", cached))
        for window, suffix in ((_NO_WINDOW, ""), (100, ", in a sliding window"))
    }


def _packed_cache(backend: Backend, format: CacheFormat, bases: tuple[bool, bool]) -> Figures:
    """Feeds a prompt in chunks and then one token. At each call, both sides start from the back end's cache."""
    head_dim, chunk, capacity = 64, 64, 320
    rows = np.array([[6 + format.range_rows(side, head_dim) for side in (0, 1)]] * 2)
    codec = kv_samples.codec(format, rows, 2, head_dim, bases=bases)
    inputs = _queries_keys_values(capacity, head_dim)
    cache = kv.empty(codec, 2, capacity)
    start = 0
    errors = []
    differing = 0
    for count in (chunk, chunk, chunk, 12, 1):
        padded = [x[:, start : start + chunk] for x in inputs]
        others = (_NO_WINDOW, codec, cache, 1, start, count)
        expected, expected_cache = _reference(kernels.packed_attention, *padded, *others)
        given = [x[:, :1] for x in padded] if count == 1 else padded
        actual, cache = _on_device(kernels.packed_attention, backend, *given, *others)
        errors.append(_worst_error(actual[:, :count].reshape(-1), expected[:, :count].reshape(-1)))
        differing += int(np.count_nonzero(cache.words != expected_cache.words))
        start += count
    # The two sides may round a few values differently as they pack them. The last two calls complete no page.
    figures = at_most(matmul_benchmark.TOLERANCE[backend], reading_error=np.max(errors[-2:]))
    figures |= at_most(0.1, error_while_packing=np.max(errors[:-2]))
    return figures | at_most(0.05, share_of_differing_words=differing / np.count_nonzero(expected_cache.words))


def _packed_caches(backend: Backend) -> Cases:
    return {name: functools.partial(_packed_cache, backend, *case) for name, case in _CACHE_FORMATS.items()}


def _encoder(backend: Backend, bits: int) -> Figures:
    """Checks that the trellis encoder gives a valid path with the reference's cost. Several can be equally good."""
    lengths = np.array([256, 256, 256, 256, 200, 88, 40, 7], np.int32)
    states = trellis.states(bits)
    targets = _normal(bits, len(lengths), trellis.SEGMENT) * np.float32(trellis.CODEBOOKS[bits].unit)
    first, last = np.random.default_rng(bits).integers(states, size=(2, len(lengths)), dtype=np.int32)
    first[[0, 1, 5]] = last[[0, 2, 6]] = ANY_STATE
    arguments = targets, bits, lengths, first, last
    paths = _on_device(kernels.best_path, backend, *arguments)
    expected = _reference(kernels.best_path, *arguments)
    values = np.asarray(trellis.values(), np.float64)[RATES.index(bits)]
    excess = []
    for row, length in enumerate(lengths):
        path = paths[row, :length]
        best = expected[row, :length]
        entered = path % states
        left = path >> bits
        is_joined = (path >= 0).all() and (left < states).all() and (left[:-1] == entered[1:]).all()
        if not (is_joined and first[row] in (ANY_STATE, entered[0]) and last[row] in (ANY_STATE, left[-1])):
            raise FaultError(f"The encoder's windows for {length} targets are not a path between the given states.")
        cost, least = (((targets[row, :length] - values[windows]) ** 2).sum() for windows in (path, best))
        excess.append(abs(cost / least - 1))
    return at_most(1e-3, excess_path_cost=np.max(excess))


def _encoders(backend: Backend) -> Cases:
    return {f"{bits} bits": functools.partial(_encoder, backend, bits) for bits in WIDTHS}


STEPS: dict[str, Callable[[Backend], Cases]] = {
    "grid-products": functools.partial(_matmuls, _GRID_FORMATS, [1], (1, 70)),
    "trellis-products": functools.partial(_matmuls, _TRELLIS_FORMATS, [1], (1, 70)),
    # An index of -1 is an expert that no token chose.
    "expert-products": functools.partial(_matmuls, (Format(4, 128), _GRID, _TRELLIS), [2, -1, 0, 2, 1], (1, 8, 32)),
    "rotation": _rotations,
    "attention": _attention,
    "packed-cache": _packed_caches,
    "encoder": _encoders,
}
