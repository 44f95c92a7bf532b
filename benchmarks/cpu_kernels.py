"""Times the CPU kernels against plain XLA on SmolLM2-135M's shapes: the best of several runs, compiling excluded.

python benchmarks/cpu_kernels.py [decode] [prefill] [experts] [attention]
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import harness_kernels as kernels
from harness_kernels import Backend, Cache, Format, Packed

LAYERS, WIDTH, HIDDEN, VOCABULARY = 30, 576, 1536, 49152
HEADS, KV_HEADS, HEAD_DIM = 9, 3, 64
LAYER_SHAPES = [(WIDTH, WIDTH), (192, WIDTH), (192, WIDTH), (WIDTH, WIDTH), *[(HIDDEN, WIDTH)] * 2, (WIDTH, HIDDEN)]
NO_WINDOW = 2**30
BACKENDS: tuple[Backend, ...] = ("cpu", "xla")

Stack = Packed | jax.Array
rng = np.random.default_rng(0)


def trellis(bits: int) -> Format:
    return Format(bits, hadamard=512, scaled=True, code="trellis", row_hadamard=512)


def best_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    jax.block_until_ready(function(*arguments))
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.4:
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return min(times)


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(rng.standard_normal(shape, np.float32))


def random_stack(format: Format | None, rows: int, columns: int, count: int = 1) -> Stack:
    """Plain float32 if there is no format."""
    if format is None:
        return jnp.full((count, rows, columns), 0.01)

    def fill(array: jax.ShapeDtypeStruct) -> jax.Array:
        if array.dtype == jnp.bfloat16:
            return jnp.full(array.shape, 0.01, array.dtype)
        return jnp.asarray(rng.integers(np.iinfo(array.dtype).max, size=array.shape, dtype=array.dtype))

    arrays = jax.tree.map(fill, format.arrays(rows, columns, count))
    return Packed(**arrays, format=format, rows=rows, columns=columns)


def product(x: jax.Array, stack: Stack, index: jax.Array | int) -> jax.Array:
    if isinstance(stack, Packed):
        return kernels.matmul(x[None], stack, jnp.reshape(index, 1), backend="cpu")[0]
    return x @ stack[index].T


def layer_products(x: jax.Array, stacks: list[Stack], index: jax.Array | int) -> jax.Array:
    q, k, v = (product(x, stack, index) for stack in stacks[:3])
    x = jnp.tanh(product(q + jnp.tile(k * v, 3), stacks[3], index))
    gate, up = (product(x, stack, index) for stack in stacks[4:6])
    return jnp.tanh(product(gate * up, stacks[6], index))


def decode() -> None:
    """All the products of one token. Float32 is unrolled, since XLA would copy each matrix out of its stack."""

    def looped(x: jax.Array, stacks: list[Stack], head: Stack) -> jax.Array:
        return product(jax.lax.fori_loop(0, LAYERS, lambda i, x: layer_products(x, stacks, i), x), head, 0)

    def unrolled(x: jax.Array, layers: list[list[Stack]], head: Stack) -> jax.Array:
        return product(functools.reduce(lambda x, stacks: layer_products(x, stacks, 0), layers, x), head, 0)

    def report(name: str, step: Callable[..., jax.Array], *weights: Any) -> None:
        seconds = best_seconds(jax.jit(step), normal(1, WIDTH), *weights)
        size = sum(array.nbytes for array in jax.tree.leaves(weights))
        print(f"decode, {name}: {seconds * 1e3:.2f} ms, {size / seconds / 1e9:.1f} GB/s")

    layers = [[random_stack(None, *shape) for shape in LAYER_SHAPES] for _ in range(LAYERS)]
    report("float32", unrolled, layers, random_stack(None, VOCABULARY, WIDTH))
    head = random_stack(Format(8), VOCABULARY, WIDTH)
    for bits in kernels.WIDTHS:
        stacks = [random_stack(Format(bits, 64, symmetric=False), *shape, LAYERS) for shape in LAYER_SHAPES]
        report(f"{bits} bits", looped, stacks, head)
    for bits in range(2, 7):
        stacks = [random_stack(trellis(bits), *shape, LAYERS) for shape in LAYER_SHAPES]
        report(f"{bits}-bit trellis", looped, stacks, head)


def prefill() -> None:
    """All the products of four layers."""

    @jax.jit
    def run(x: jax.Array, stacks: list[Stack]) -> jax.Array:
        return jax.lax.fori_loop(0, 4, lambda _, x: layer_products(x, stacks, 0), x)

    formats = {
        "float32": None,
        "4 bits, group 32": Format(4, 32),
        "3 bits, group 128": Format(3, 128, hadamard=64),
        "3-bit trellis": trellis(3),
    }
    for name, format in formats.items():
        stacks = [random_stack(format, *shape) for shape in LAYER_SHAPES]
        for m in (4, 32, 512, 2048):
            flops = 4 * 2 * m * sum(rows * columns for rows, columns in LAYER_SHAPES)
            print(f"prefill, {name}, m={m}: {flops / best_seconds(run, normal(m, WIDTH), stacks) / 1e9:.0f} GFLOP/s")


def experts() -> None:
    stack = random_stack(Format(4, 64), HIDDEN, WIDTH, 200)
    run = jax.jit(functools.partial(kernels.matmul, backend="cpu"))
    for batch, m in ((200, 1), (200, 8), (32, 128)):
        seconds = best_seconds(run, normal(batch, m, WIDTH), stack, jnp.asarray(rng.permutation(200)[:batch]))
        flops, size = 2 * batch * m * HIDDEN * WIDTH, Format(4, 64).nbytes(HIDDEN, WIDTH, batch)
        print(f"experts, batch={batch}, m={m}: {flops / seconds / 1e9:.0f} GFLOP/s, {size / seconds / 1e9:.1f} GB/s")


def cached_seconds(backend: Backend, batch: int, t: int, start: int) -> float:
    """Of all layers, with a bfloat16 cache of 1024 positions."""

    @functools.partial(jax.jit, donate_argnums=0)
    def run(cache: Cache, q: jax.Array, k: jax.Array, start: jax.Array) -> tuple[jax.Array, Cache]:
        def layer(i: jax.Array, state: tuple[jax.Array, Cache]) -> tuple[jax.Array, Cache]:
            return kernels.cached_attention(state[0], k, k, jnp.int32(NO_WINDOW), state[1], i, start, backend=backend)

        return jax.lax.fori_loop(0, LAYERS, layer, (q, cache))

    caches = [kernels.empty_cache(LAYERS, batch, 1024, KV_HEADS, HEAD_DIM)]

    def step(*arguments: jax.Array) -> jax.Array:
        mixed, caches[0] = run(caches[0], *arguments)
        return mixed

    return best_seconds(step, normal(batch, t, HEADS, HEAD_DIM) / 8, normal(batch, t, KV_HEADS, HEAD_DIM), start)


def attention() -> None:
    q, k = normal(4, 512, HEADS, HEAD_DIM) / 8, normal(4, 512, KV_HEADS, HEAD_DIM)
    for backend in BACKENDS:
        seconds = best_seconds(jax.jit(functools.partial(kernels.attention, backend=backend)), q, k, k, NO_WINDOW)
        print(f"attention, {backend}, one layer, batch=4, t=512: {seconds * 1e3:.2f} ms")
        for batch, t, start in ((1, 1, 63), (1, 1, 511), (16, 1, 511), (1, 128, 384)):
            seconds = cached_seconds(backend, batch, t, start)
            print(f"attention, {backend}, all layers, batch={batch}, t={t}, start={start}: {seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (decode, prefill, experts, attention)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
