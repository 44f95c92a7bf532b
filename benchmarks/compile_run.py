"""Compiles the largest programs of a run for a desktop GPU, from shapes alone, and sets their memory beside the plan's.

    python benchmarks/compile_run.py [llama-70b] [qwen-30b] [--only PROGRAM ...] [--json]

A figure is the compiler's count of a program's arguments, results and temporaries, plus the arrays that the run holds
on the card meanwhile. For rounding it also counts the launches in a serial step, and the waits of the host.
It needs the `gpu-compile` extra, and neither a GPU nor weights. Nothing is run.
"""

import argparse
import functools
import json
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import gpu_counts
import jax
import jax.numpy as jnp

from harness.common.quantities import GIB
from harness.compress import batching, quantize, recipe, sizes
from harness.compress.calibration import hessians
from harness.compress.operators import feedback, statistics, transforms, wavefront
from harness.compress.operators.base import Importance, Problem
from harness.compress.sensitivity import fisher, importance, profile
from harness.compress.tuning import block_tuning
from harness.compress.tuning.gains import no_gains
from harness.evaluate import quality
from harness.models import families, sharding
from harness.models.architecture import Architecture
from harness.models.block import Block
from harness.models.linear import Dense
from harness.models.mixed_matrix import Formats
from harness.models.weights import Matrix
from harness.plan import device_memory, devices, run_memory
from harness.runtime import binding
from harness.runtime.decoder import EmbedAndHead
from harness.runtime.prefill import CHUNK_ROWS
from harness.spec import schema
from harness_kernels import cards


class Case(NamedTuple):
    """A model's published shapes, and the cards that it is made on."""

    config: dict[str, Any]
    device: str
    generation: str
    count: int


LLAMA = {"model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
QWEN = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 768}
QWEN |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936}
QWEN |= {"num_experts": 128, "num_experts_per_tok": 8}
CASES = {"llama-70b": Case(LLAMA, "rtx-3090", "sm_86", 2), "qwen-30b": Case(QWEN, "rtx-4090", "sm_89", 1)}
BITS = 4
BLOCK = 4  # Columns that are rounded at once.
DEFAULTS = schema.defaults()
WINDOW = DEFAULTS.evaluation.window


class Program(NamedTuple):
    """A jitted function with its arguments' shapes, the bytes that are held beside it, and the plan's for all that."""

    name: str
    function: Any
    arguments: tuple[Any, ...]
    beside: int
    planned: int
    mesh: jax.sharding.Mesh | None = None


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def rounding_programs(matrix: Matrix) -> Iterator[Program]:
    """Yields the steps of quantizing a matrix by the default recipe, with the rounding batched as for its experts."""
    _, rows, columns = matrix.shape
    along_rows = matrix.has_correlated_rows
    weight, hessian = floats(rows, columns), floats(columns, columns)
    order = jax.ShapeDtypeStruct((columns,), jnp.int32)
    planned = run_memory.rounding_bytes(rows, columns, along_rows)
    posed = 0 if run_memory.is_wide(rows, columns) else 2 * nbytes(hessian) + 3 * nbytes(weight)
    problem = nbytes((weight, hessian))
    steps = recipe.shipped("default").steps(matrix.role)

    def step(name: str, function: Any, *arguments: Any, beside: int = 0) -> Program:
        return Program(f"{name} {matrix.name}", function, arguments, posed + beside, planned)

    def fit(weight: jax.Array, hessian: jax.Array) -> Any:
        ones = jnp.ones(columns), jnp.ones(columns), jnp.ones(rows)
        return steps.codebook.fit(
            Problem(weight, hessian, *ones, (rows, columns), steps.format(BITS), 1, 0, None, None), BITS
        )

    workspace = 3 * 4 * (columns // math.ceil(columns / run_memory.LARGEST_DIAGONALIZED)) ** 2  # cuSOLVER's own.
    yield step("correct", statistics._correct_weights, weight, hessian, floats(2, rows, columns), 1.0, beside=workspace)
    yield step("rotate", transforms._rotate, weight, hessian, 256, beside=problem)
    yield step("factor", feedback.coupling, hessian, order, 0.01, BLOCK, beside=nbytes(weight))
    bands = None
    if along_rows:
        rows_coupling = Importance(floats(rows), floats(rows, importance.BROAD_RANK)), floats(rows), 128, True
        yield step("factor rows", feedback.row_coupling, *rows_coupling, beside=problem + nbytes(hessian))
        bands = feedback.row_coupling.eval_shape(*rows_coupling)
    lanes = run_memory.lanes(matrix)
    round_matrix = wavefront.round_tiles if along_rows else feedback.round_columns
    arguments = weight, order, hessian, bands, BLOCK, jax.eval_shape(fit, weight, hessian)
    if lanes > 1:
        leaves, tree = jax.tree.flatten(arguments)
        statics = tuple(leaf if isinstance(leaf, int) else None for leaf in leaves)
        arguments = round_matrix, tree, statics, [[leaf for leaf in leaves if not isinstance(leaf, int)]] * lanes
        round_matrix = batching._run_batched
    yield Program(f"round {matrix.name}", round_matrix, arguments, lanes * (posed + nbytes(hessian)), lanes * planned)
    solution = problem + 2 * nbytes(weight)
    yield step("check", quantize._error_over_rtn, weight, weight, hessian, BITS, beside=solution)


def profiling_programs(matrix: Matrix) -> Iterator[Program]:
    """Yields the steps of the profile whose size is that of a matrix's statistics."""
    _, rows, columns = matrix.shape
    weight, hessian, moment = floats(rows, columns), floats(columns, columns), floats(rows, rows)

    def step(name: str, function: Any, *arguments: Any, beside: int = 0) -> Program:
        return Program(f"{name} {matrix.name}", function, arguments, beside, run_memory.profiling_bytes(matrix))

    yield step("accumulate", hessians.accumulate, hessian, floats(CHUNK_ROWS, columns), floats(CHUNK_ROWS))
    yield step("sensitivity", profile._sensitivity, hessian, 0.25)
    if matrix.has_correlated_rows:
        broad = Importance(floats(rows), floats(rows, importance.BROAD_RANK))
        yield step("gains", importance._gains, weight, broad, moment, 128, True)
    if matrix.has_correlated_rows and matrix.reads_stream and not matrix.is_attention:
        yield step("correlate", fisher._through_writer, floats(columns, rows), hessian, moment, beside=nbytes(moment))


def layer_programs(arch: Architecture, peaks: dict[str, int]) -> Iterator[Program]:
    """Yields the programs that take a whole layer, or the embedding and the head, in float32."""
    declaration = arch.declarations[0]
    states = floats(WINDOW, arch.hidden)

    def whole_block() -> Block:
        matrices = {name: Dense(jnp.zeros(matrix.shape)) for name, matrix in declaration.matrices.items()}
        return Block.of(arch, 0, matrices, {name: jnp.zeros(arch.vectors[name]) for name in declaration.vectors})

    block = jax.eval_shape(whole_block)
    gains = jax.eval_shape(functools.partial(no_gains, arch.shapes))
    resident = 4 * sum(m.rows * m.columns for m in declaration.matrices.values() if not m.experts)
    arguments = gains, block, states, states, floats(arch.hidden)
    yield Program("tune", block_tuning._gradient, arguments, resident, peaks["tuning"])
    table = floats(arch.vocabulary, arch.hidden)
    vectors = {vector.name: floats(*vector.shape) for vector in arch.end_vectors.values()}
    ends = EmbedAndHead(arch, {name: Dense(floats(1, *table.shape)) for name in arch.tables}, vectors)
    arguments = ends, floats(quality.LOGIT_ROWS, arch.hidden), floats(quality.LOGIT_ROWS), floats(arch.vocabulary)
    embedding = nbytes(ends) - nbytes(table)
    yield Program("head's gradient", fisher._head_gradient, arguments, embedding, peaks["tables"])
    yield Program("sample a table", quantize.column_rms, (table,), nbytes(ends), peaks["tables"])


def scoring_program(case: Case, arch: Architecture, card_devices: list[Any]) -> Program:
    """Returns the program that scores a window on the whole packed model."""
    formats = Formats.uniform(arch, sizes.QUICK_STEPS.format(BITS), sizes.table_format(8))
    decoder = binding.abstract_decoder(arch, formats.blocks, formats.tables, card_devices)
    tokens = jax.ShapeDtypeStruct((WINDOW,), jnp.int32, sharding=sharding.placement(decoder.mesh, sharding.WHOLE))
    tables = sum(arch.table_bytes(formats.tables).values())
    artifact = device_memory.blocks(arch, 1, formats.blocks) + tables + 2 * arch.vector_parameters
    planned = run_memory.whole_model_bytes(arch, artifact, case.count, WINDOW) - run_memory.WORKING_BYTES
    return Program("score", quality._states, (decoder, tokens), 0, planned, decoder.mesh)


def figures_of(program: Program, generation: str, card: Any) -> dict[str, Any]:
    """Returns a program's bytes by the compiler and by the plan, and the counts for a serial step if it rounds."""

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct) or leaf.sharding:
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.sharding.make_single_device_sharding(card))

    started = gpu_counts.cpu_seconds()
    with cards.tracing_for(generation, program.mesh):
        lowered = program.function.trace(*jax.tree.map(place, program.arguments)).lower(lowering_platforms=("cuda",))
    if program.name.startswith("round"):
        dumped = gpu_counts.compile_and_dump(lowered)
        compiled = dumped.compiled
        counts = {
            "step_launches": gpu_counts.innermost_launches(dumped.thunks),
            "host_waits": gpu_counts.host_waits(dumped, layers=1),
        }
    else:
        compiled, counts = lowered.compile(), {}
    held = {"compiled": program.beside + gpu_counts.held_bytes(compiled), "planned": program.planned}
    return held | counts | {"cpu_seconds": gpu_counts.cpu_seconds() - started}


def measure(case: Case, only: list[str] | None) -> dict[str, Any]:
    """Returns the figures of all programs or of `only` some, and the plan's peak for each step of the run."""
    arch = families.from_config(case.config | {"tie_word_embeddings": False}, case.count)
    memory = devices.CATALOGUE[case.device].memory
    tokens = WINDOW * (DEFAULTS.data.calibration_windows + DEFAULTS.data.search_windows)
    peaks = run_memory.compression_peaks(arch, memory, tokens=tokens, window=WINDOW, tunes=True)
    card_devices = cards.devices(case.generation, case.count)
    feed_forward = [matrix for matrix in arch.matrices.values() if not matrix.is_attention]
    widest = max(feed_forward, key=lambda matrix: matrix.columns)
    tallest = max((matrix for matrix in feed_forward if matrix.has_correlated_rows), key=lambda matrix: matrix.rows)
    with cards.tracing_for(case.generation):
        programs = [*rounding_programs(widest), *rounding_programs(tallest)]
        programs += [*profiling_programs(widest), *profiling_programs(tallest), *layer_programs(arch, peaks)]
    by_name = {program.name: program for program in [*programs, scoring_program(case, arch, card_devices)]}
    if unknown := set(only or ()) - by_name.keys():
        sys.exit(f"There is no program {min(unknown)!r}. Choose from: {', '.join(by_name)}.")
    figures = {name: figures_of(by_name[name], case.generation, card_devices[0]) for name in only or by_name}
    return {"parameters": arch.parameters, "card_bytes": memory, "programs": figures, "peaks": peaks}


def show(name: str, result: dict[str, Any]) -> None:
    print(f"{name} on {CASES[name].count} x {CASES[name].device}, in GiB: the compiler's count, and the plan's")
    for program, figures in result["programs"].items():
        line = f"  {program:20}{figures['compiled'] / GIB:7.2f}{figures['planned'] / GIB:7.2f}"
        if "step_launches" in figures:
            line += f"  {len(figures['step_launches'])} launches a step, {figures['host_waits']} waits of the host"
        print(line)
    print("  The plan's peaks:", ", ".join(f"{step} {size / GIB:.1f}" for step, size in result["peaks"].items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--only", nargs="+", metavar="PROGRAM", help="compile these programs; by default all")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - CASES.keys():
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    gpu_counts.start_compiler()
    for name in arguments.names or CASES:
        result = measure(CASES[name], arguments.only)
        print(json.dumps(result), flush=True) if arguments.json else show(name, result)


if __name__ == "__main__":
    main()
