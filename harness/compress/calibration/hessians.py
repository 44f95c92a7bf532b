"""Traces a block's activations, and sums the Hessians of its matrices' inputs. Experts come one at a time."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness.compress.quantize import HessianStats
from harness.data.windows import spaced
from harness.models.block import Block
from harness.models.sublayers import Layer, Moe
from harness.models.weights import Matrix
from harness.plan import run_memory
from harness.runtime import stream
from harness.runtime.device_map import map_devices
from harness.runtime.streamed_block import OUTPUT, StreamedBlock, Watch, by_route, chunks, chunks_at, expert_activations

_PAUSED = "paused"  # In a trace, the stream as `Block.until_feed_forward` leaves it.
_POOLED_TOKENS = 2  # For each column of an expert's writer.
_STRIPS = 4  # In which a symmetric product is taken: that skips 3/8 of it, and narrower ones multiply less quickly.
_LEAST_STRIP = 128  # Rows.

Trace = Mapping[str, np.ndarray]  # [tokens, size] for each tap. An MoE's inner tap has its `moe_activations`.


def input_taps(layer: Layer) -> tuple[str, ...]:
    """Returns the taps from which the inputs of all of a layer's matrices follow."""
    taps = (sublayer.tap_before(matrix) for sublayer in layer.sublayers for matrix in sublayer.op.matrices)
    return tuple(dict.fromkeys(taps))


@functools.partial(jax.jit, static_argnames=("wanted", "is_lone"))
def _trace_window(
    block: Block, x: jax.Array, known: dict[str, jax.Array], wanted: tuple[str, ...], is_lone: bool = False
) -> dict[str, jax.Array]:
    seen = dict(known)  # A tap goes on with the known value, so the compiler drops the work that led up to it.
    sequences = x[:, None] if is_lone else x[None]
    arguments = (sequences, stream.window_rotaries(block.arch, sequences.shape[1]))
    if block.declaration.moe:
        seen[_PAUSED], _ = block.until_feed_forward(*arguments, tap=seen.setdefault)
    else:
        seen[OUTPUT] = block(*arguments, tap=seen.setdefault).reshape(x.shape)
    return {name: seen[name] for name in wanted if name in seen}


def trace(
    layer: StreamedBlock,
    states: np.ndarray,
    wanted: Iterable[str] | None = None,
    known: Trace | None = None,
    watch: Watch | None = None,
) -> dict[str, np.ndarray]:
    """Takes [windows, t, hidden] into a layer, and returns some of its activations.

    Args:
        wanted: taps, or `OUTPUT`. By default, the matrices' inputs and the output. Any that it lacks are left out.
            So is an MoE's inner tap, unless the experts must run anyway and their activations are worth keeping.
        known: taps that need not be computed again.
        watch: sees what each expert gives.
    """
    routed, moe = layer.declaration.feed_forward, layer.declaration.moe
    wanted = (*input_taps(layer.declaration), OUTPUT) if wanted is None else tuple(wanted)
    later = (tap for sublayer in layer.declaration.after_feed_forward for tap in sublayer.taps)
    known = dict(known or {})
    activations = known.pop(routed.inner_tap, None) if moe else None
    runs_experts = moe and not {OUTPUT, routed.output_tap, *later}.isdisjoint(wanted)
    taps = (*wanted, _PAUSED, routed.input_tap) if runs_experts else wanted
    windows, t, _ = states.shape
    seen: dict[str, np.ndarray] = {}
    for i, x in enumerate(states):
        rows = slice(i * t, (i + 1) * t)
        known_rows = {name: values[rows] for name, values in known.items()}
        for name, values in _trace_window(layer.block, x, known_rows, taps, i >= windows - layer.lone_windows).items():
            if name not in seen:
                seen[name] = np.empty((windows * t, values.shape[1]), np.float32)
            seen[name][rows] = stream.checked(values)
    if moe and runs_experts:
        if (output := known.get(routed.output_tap)) is None:
            if activations is None and routed.inner_tap in wanted and _keeps_activations(moe, windows * t):
                seen[routed.inner_tap] = activations = layer.moe_activations(seen[routed.input_tap])
            output = layer.moe_output(seen[routed.input_tap], watch, activations)
        seen[routed.output_tap] = output
        seen |= {name: stream.checked(values) for name, values in layer.finish(seen[_PAUSED], output, wanted).items()}
    return {name: seen[name] for name in wanted if name in seen}


def _keeps_activations(moe: Moe, tokens: int) -> bool:
    """Returns whether the experts' activations are kept for later steps. A GPU has them sooner by computing them."""
    return jax.default_backend() == "cpu" and bool(run_memory.kept_activation_bytes(moe, tokens))


def join(traces: Sequence[Trace]) -> Trace:
    """Joins the traces of several windows."""
    return {name: np.concatenate([part[name] for part in traces]) for name in traces[0]}


@functools.partial(jax.jit, donate_argnames="total")
def accumulate(total: jax.Array, x: jax.Array, factors: jax.Array) -> jax.Array:
    """Adds the outer products of the rows of `x`, each row first multiplied by its factor. It uses `total` up."""
    x *= factors[:, None]
    return total + jnp.matmul(x.T, x, precision="highest")


def _strips(columns: int) -> list[tuple[int, int]]:
    """Returns where each strip of a symmetric matrix's rows starts and ends."""
    count = min(max(columns // _LEAST_STRIP, 1), _STRIPS)
    return list(itertools.pairwise([*(i * columns // count // 16 * 16 for i in range(count)), columns]))


@functools.partial(jax.jit, donate_argnames="total")
def accumulate_lower(total: jax.Array, x: jax.Array, factors: jax.Array) -> jax.Array:
    """Does `accumulate` for the blocks on and below the diagonal. `mirrored` fills in the others."""
    x *= factors[:, None]
    for start, end in _strips(len(total)):
        strip = total[start:end, :end] + _outer_sum(x[:, start:end], x[:, :end])
        total = jax.lax.dynamic_update_slice(total, strip, (start, 0))
    return total


@functools.partial(jax.jit, donate_argnames="total")
def mirrored(total: jax.Array) -> jax.Array:
    """Completes what `accumulate_lower` has summed, and uses it up."""
    for start, end in _strips(len(total))[1:]:
        total = jax.lax.dynamic_update_slice(total, total[start:end, :start].T, (0, start))
    return total


def _outer_sum(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `left.T @ right`. XLA's quicker matmul for CPUs takes it only if the transpose is made first."""
    return jnp.matmul(jax.lax.optimization_barrier(left.T), right, precision="highest")


def zero_moment(columns: int) -> jax.Array:
    return jnp.zeros((columns, columns))


def second_moment(x: np.ndarray, factors: np.ndarray | None = None) -> jax.Array:
    """Sums the outer products of any number of rows, each first multiplied by its factor."""
    total = zero_moment(x.shape[1])
    for rows, row_factors in chunks(x, np.ones(len(x), np.float32) if factors is None else factors):
        total = accumulate_lower(total, rows, row_factors)
    return mirrored(total)


@functools.partial(jax.jit, donate_argnames="total")
def _add_drift(total: jax.Array, half: int, errors: jax.Array, x: jax.Array, factors: jax.Array) -> jax.Array:
    return total.at[half].add(_outer_sum(errors * factors[:, None], x))


def statistics(x: np.ndarray, target_error: np.ndarray | None = None) -> HessianStats:
    """Returns the Hessian of the inputs `x`.

    `target_error` [tokens, size] is the original's activations less the quantized model's. It gives the drift.
    """
    errors = None if target_error is None else (error for (error,) in chunks(target_error))
    return _statistics((rows for (rows,) in chunks(x)), np.ones(len(x), np.float32), errors)


def _statistics(
    inputs: Iterable[Any], gates: np.ndarray, errors: Iterator[np.ndarray] | None, shares: np.ndarray | float = 1.0
) -> HessianStats:
    """Does `statistics` on chunks. Tokens count by the square of their gate, and `shares` multiplies their errors."""
    hessian = drift = None
    for i, (rows, (row_gates, factors)) in enumerate(zip(inputs, chunks(gates, gates**2 * shares), strict=True)):
        rows = jnp.asarray(rows)
        hessian = accumulate_lower(zero_moment(rows.shape[1]) if hessian is None else hessian, rows, row_gates)
        if errors:
            error = next(errors)
            so_far = jnp.zeros((2, error.shape[1], rows.shape[1])) if drift is None else drift
            drift = _add_drift(so_far, i % 2, error, rows, factors)
    return HessianStats(stream.checked(mirrored(hessian)), len(gates), None if drift is None else np.asarray(drift))


def by_expert(
    layer: StreamedBlock,
    matrix: Matrix,
    inputs: Trace,
    window: int,
    target_error: np.ndarray | None = None,
    experts: Sequence[int] | None = None,
    pool: bool = False,
) -> Iterator[tuple[int, HessianStats]]:
    """Yields the statistics of a matrix's input for each of `experts`, by default all. A dense matrix is expert 0.

    For an MoE's writer, `target_error` is that of the whole MoE's output, which a token's experts share in proportion
    to their gates. An expert also gets a Hessian pooled over all tokens if `pool` is set, or if no token reaches it.
    """
    sublayer = layer.declaration.sublayer_of(matrix)
    moe = sublayer.op
    if not isinstance(moe, Moe):
        x = inputs[sublayer.tap_before(matrix)]
        starts = statistics(x[::window]).hessian if matrix.is_attention and not matrix.writes_stream else None
        yield 0, statistics(x, target_error=target_error)._replace(starts=starts)
        return

    x = inputs[sublayer.input_tap]
    routes = layer.routes(moe, x)
    if not matrix.writes_stream:
        vectors = jax.device_get({vector.name: layer.block.vectors[vector.name] for vector in moe.vectors})
        x = moe.reader_inputs(x, vectors)
        target_error = None if target_error is None else moe.reader_inputs(target_error, vectors)
    experts = range(moe.experts) if experts is None else experts
    gate_energy = np.zeros(len(x), np.float32)
    for rows, gates in (routes[expert] for expert in experts):
        gate_energy[rows] += gates**2
    pooling = {expert for expert in experts if pool or not len(routes[expert][0])}
    of_all_tokens = statistics(x).hessian if pooling and not matrix.writes_stream else None
    kept = by_route(routes, inputs[sublayer.inner_tap]) if sublayer.inner_tap in inputs else None

    def measure(expert: int) -> HessianStats:
        rows, gates = routes[expert]
        errors = None if target_error is None else chunks_at(rows, target_error)
        if not matrix.writes_stream:
            measured = _statistics(chunks_at(rows, x), gates, errors)
            return measured._replace(pooled=of_all_tokens if expert in pooling else None)

        def activations(tokens: np.ndarray) -> Iterator[jax.Array]:
            readers = layer.expert(moe, expert, moe.readers)
            return (expert_activations(readers, part) for part in chunks_at(tokens, x))

        pooled = None
        if expert in pooling:
            anywhere = spaced(len(x), _POOLED_TOKENS * matrix.columns)
            pooled = _statistics(activations(anywhere), np.ones(len(anywhere), np.float32), None).hessian
        routed = activations(rows) if kept is None else (part for (part,) in chunks(kept[expert]))
        return _statistics(routed, gates, errors, gates / np.maximum(gate_energy[rows], 1e-12))._replace(pooled=pooled)

    yield from zip(experts, map_devices(measure, experts), strict=True)
