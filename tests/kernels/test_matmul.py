import dataclasses
import functools
import itertools
import math

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from harness_kernels import RATES, WIDTHS, Format, matmul, variants
from harness_kernels.product import cpu, residuals

from .backends import CPU_BUILDS, PALLAS, case, each, needs_cpu, needs_pallas, runnable
from .dense_oracle import random_stack

VERSIONS = {
    "cpu": jax.jit(functools.partial(matmul, backend="cpu")),
    "avx2": jax.jit(functools.partial(cpu.matmul, lanes=8)),
    "portable": jax.jit(functools.partial(cpu.matmul, lanes=4)),
    "xla": jax.jit(functools.partial(matmul, backend="xla")),
    PALLAS: jax.jit(functools.partial(matmul, backend=PALLAS)),
}
TOLERANCE = {"cpu": 1e-4, "avx2": 1e-4, "portable": 1e-4, "xla": 1e-5, PALLAS: 1e-2}
GROUPS = (0, 32, 64, 128, 256)
HEIGHTS = (1, 3, 17)
KINDS = {
    "trellis": {"code": "trellis", "group": 0, "symmetric": True},
    "table": {"code": "table", "symmetric": True},
    "sparse": {"sparse": True},
    "sparse table": {"code": "table", "symmetric": True, "sparse": True},
    "trellis_v1": {"code": "trellis_v1", "group": 0, "symmetric": True},
}
ROTATED_TRELLIS = Format(3, hadamard=64, scaled=True, code="trellis", row_hadamard=64)
SPARSE_TABLE = Format(4, 32, code="table", sparse=True, row_hadamard=16)


def check(version, x, stack, dense, index):
    index = np.asarray(index, np.int32)
    actual = np.asarray(VERSIONS[version](x, stack, index))
    assert actual.shape == (*x.shape[:2], stack.rows)
    tolerance = TOLERANCE[version]
    if version in CPU_BUILDS and stack.format.code == "trellis":
        tolerance = 6e-4  # A byte sum's larger values leave fewer bits for the inputs.
    for rows, result, i in zip(x, actual, index, strict=True):
        if not 0 <= i < len(dense):
            assert not result.any()
            continue
        expected = rows @ dense[i].T
        # Terms may cancel by chance, so the yardstick is at least the size that unrelated ones would have.
        size = np.maximum(np.linalg.norm(expected, axis=-1), np.sqrt(np.float64(rows) ** 2 @ (dense[i] ** 2).sum(0)))
        assert np.all(np.linalg.norm(result - expected, axis=-1) <= tolerance * size)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def check_drawn_case(version, bits, group, m):
    """Draws the rest of the format, and a ragged shape."""
    rng = np.random.default_rng([bits, group, m])
    symmetric, scaled = rng.random(2) < 0.5
    format = Format(bits, group, bool(symmetric), int(rng.choice([1, 2, 4, 8, 32, 256])), bool(scaled))
    rows, columns = int(rng.integers(10, 70)), int(rng.integers(max(group, 20), 1200))
    check(version, normal(rng, 3, m, columns), *random_stack(rng, format, rows, columns, 2), [1, 2, 0])


@pytest.mark.parametrize("version", each(CPU_BUILDS))
@pytest.mark.parametrize("bits", WIDTHS)
def test_compiled_kernels_match_the_dense_matmul(version, bits):
    for group, m in itertools.product(GROUPS, HEIGHTS):
        check_drawn_case(version, bits, group, m)


@pytest.mark.parametrize(("bits", "group", "m"), list(zip(WIDTHS, itertools.cycle(GROUPS), itertools.cycle(HEIGHTS))))
def test_xla_matches_the_dense_matmul(bits, group, m):
    check_drawn_case("xla", bits, group, m)


@needs_pallas
@pytest.mark.parametrize(("bits", "group", "m"), [(3, 64, 1), (4, 0, 17)])
def test_triton_matches_the_dense_matmul(bits, group, m):
    check_drawn_case(PALLAS, bits, group, m)


def check_drawn_kind(versions, kind, bits, m, **fields):
    """Rows are ragged, and a trellis's run into a second segment."""
    rng = np.random.default_rng([list(KINDS).index(kind), math.ceil(bits), m])
    drawn = {
        "group": int(rng.choice(GROUPS)),
        "symmetric": bool(rng.random() < 0.5),
        "hadamard": int(rng.choice([1, 8, 256])),
        "scaled": bool(rng.random() < 0.5),
        "row_hadamard": int(rng.choice([1, 64])),
    }
    tiles = rng.integers(17, 21) if kind.startswith("trellis") else rng.integers(1, 5)
    rows, columns = int(16 * tiles - rng.integers(1, 16)), int(rng.integers(20, 700))
    stack, dense = random_stack(rng, Format(bits, **drawn | KINDS[kind] | fields), rows, columns, 2)
    for version in versions:
        check(version, normal(rng, 3, m, columns), stack, dense, [1, 2, 0])


@needs_cpu
@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        *itertools.product(["table", "sparse"], WIDTHS),
        *(("trellis", bits) for bits in RATES),
        *(("trellis_v1", bits) for bits in (2, 3, 4, 5)),
    ],
)
def test_compiled_kernels_run_every_code(kind, bits):
    for m in (1, HEIGHTS[1 + int(bits) % 2]):
        check_drawn_kind(CPU_BUILDS, kind, bits, m)


@pytest.mark.parametrize("version", each(["cpu", "xla", PALLAS]))
@pytest.mark.parametrize(
    ("kind", "bits", "m", "fields"),
    [
        ("trellis", 3, 17, {"row_hadamard": 64}),
        ("trellis", 1.5, 1, {"row_hadamard": 1}),
        ("table", 4, 3, {"row_hadamard": 1, "rank": 5}),
        ("sparse", 2, 1, {"row_hadamard": 32, "outliers": 100}),
    ],
)
def test_every_back_end_runs_every_code_and_residual(version, kind, bits, m, fields):
    check_drawn_kind([version], kind, bits, m, **fields)


@needs_cpu
@pytest.mark.parametrize(("bits", "m"), [(2, 3), (5, 1), (8, 17)])
def test_compiled_kernels_run_sparse_tables(bits, m):
    check_drawn_kind(CPU_BUILDS, "sparse table", bits, m)


@st.composite
def formats(draw):
    drawn = {
        "group": draw(st.sampled_from(GROUPS)),
        "symmetric": draw(st.booleans()),
        "hadamard": draw(st.sampled_from([1, 4, 64])),
        "scaled": draw(st.booleans()),
        "row_hadamard": draw(st.sampled_from([1, 32])),
        "outliers": draw(st.sampled_from([0, 100])),
        "rank": draw(st.sampled_from([0, 3])),
    }
    return Format(draw(st.sampled_from(WIDTHS)), **drawn | draw(st.sampled_from([{}, *KINDS.values()])))


@hypothesis.settings(max_examples=8)
@hypothesis.given(formats(), st.integers(1, 90), st.integers(1, 300), st.integers(1, 3), st.integers(1, 20))
def test_every_back_end_matches_the_dense_matmul(format, rows, columns, batch, m):
    rng = np.random.default_rng(0)
    stack, dense = random_stack(rng, format, rows, columns, 2)
    for version in runnable(["cpu", "xla", PALLAS]):
        check(version, normal(rng, batch, m, columns), stack, dense, [1, -1, 0][:batch])


@needs_cpu
@pytest.mark.parametrize("lanes", [16, 8, 4])
@pytest.mark.parametrize(
    ("format", "m"),
    [
        *((Format(bits, GROUPS[bits % 5], bits % 2 == 0), 1) for bits in WIDTHS),
        (Format(3, 32), 70),
        (ROTATED_TRELLIS, 70),
    ],
)
def test_every_variant_gives_the_same_bits(format, m, lanes):
    rng = np.random.default_rng(0)
    stack, _ = random_stack(rng, format, 40, 700)
    x, index = normal(rng, 1, m, 700), np.zeros(1, np.int32)
    x[0, 0, :128] = 7  # The largest inputs of all.
    expected = cpu.matmul(x, stack, index, lanes=lanes)
    for knob, values in cpu.choices(1, m, stack, lanes).items():
        for value in (values[0], values[-1]):
            knobs = {knob: value} | ({"tiles": 1} if knob == "unroll" else {})
            np.testing.assert_array_equal(cpu.matmul(x, stack, index, lanes=lanes, knobs=knobs), expected)


@needs_cpu
@pytest.mark.parametrize("lanes", [16, 8])
@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_of_bytes_do_not_saturate(lanes, bits, sign):
    stack, dense = random_stack(np.random.default_rng(0), Format(bits), 16, 256, code=2**bits - 1)
    x = np.full((1, 1, 256), sign * 32384 / 32639, np.float32)  # Its bytes are 127 and -128, or -126 and -128.
    x[..., ::128] = sign
    actual = cpu.matmul(x, stack, np.zeros(1, np.int32), lanes=lanes)
    np.testing.assert_allclose(actual[0], x[0] @ dense[0].T, rtol=1e-5)


@needs_cpu
@pytest.mark.parametrize(
    "knobs",
    [{"bytes": 1}, {"tiles": 3}, {"unroll": 17}, {"unroll": 0}, {"panel": 100}, {"panel": 640}, {"block_m": 257}],
)
def test_a_variant_that_cannot_run_is_refused(knobs):
    stack, _ = random_stack(np.random.default_rng(0), ROTATED_TRELLIS, 32, 64)
    with pytest.raises(Exception, match="no such variant"):
        matmul(np.ones((1, 1, 64)), variants.bind(stack, "cpu", {(1, 1): knobs}), np.zeros(1, int)).block_until_ready()


@pytest.mark.parametrize(
    ("backend", "knob", "values"), [case("cpu", "prefetch", (512, 4096)), case(PALLAS, "span", (512, 1024))]
)
def test_one_jitted_function_runs_the_variant_that_is_bound(backend, knob, values):
    stack, _ = random_stack(np.random.default_rng(0), Format(4, 32), 32, 256)
    run, default = jax.jit(functools.partial(matmul, backend=backend)), variants.default(backend, 1, 1, stack)
    marks = [variants.mark(backend, default | {knob: value}) for value in values]
    for value, expected in zip(values, ([True, False], [False, True]), strict=True):
        bound = variants.bind(stack, backend, {(1, 1): {knob: value}})
        text = run.lower(np.ones((1, 1, 256)), bound, np.zeros(1, int)).compile().as_text()
        assert [mark in text for mark in marks] == expected


def test_a_variant_serves_only_its_back_end_and_like_inputs():
    stack, _ = random_stack(np.random.default_rng(0), Format(4), 16, 32)
    stack = variants.bind(stack, "cpu", {(1, 1): {"prefetch": 0}, (8, 1): {"bytes": 0}, (1, 512): {"panel": 128}})
    actual = [variants.bound(stack, "cpu", 1, m) for m in (1, 3, 16, 128, 2048, 4096)]
    assert actual == [{"prefetch": 0}] * 2 + [{}] + [{"panel": 128}] * 2 + [{}]
    assert (variants.bound(stack, "cpu", 8, 1), variants.bound(stack, "triton", 1, 1)) == ({"bytes": 0}, {})


@needs_cpu
def test_a_long_input_meets_the_outliers_in_parts(monkeypatch):
    monkeypatch.setattr(residuals, "_TERMS_AT_ONCE", 5 * 8)
    rng = np.random.default_rng(0)
    check("cpu", normal(rng, 2, 17, 40), *random_stack(rng, Format(4, outliers=100), 20, 40, 2), [1, 0])


@pytest.mark.parametrize("version", each(CPU_BUILDS))
@pytest.mark.parametrize(("m", "rows", "columns"), [(1, 1, 1), (1, 256, 64), (161, 512, 96), (2, 530, 32)])
def test_trellis_shapes_at_the_edges_of_segments_and_blocks(version, m, rows, columns):
    rng = np.random.default_rng(0)
    stack, dense = random_stack(rng, Format(2, code="trellis", row_hadamard=512), rows, columns)
    check(version, normal(rng, 2, m, columns), stack, dense, [0, 0])


@pytest.mark.parametrize("version", each(CPU_BUILDS))
@pytest.mark.parametrize(("m", "rows", "columns"), [(1, 16, 1), (161, 33, 96), (330, 50, 1024), (0, 16, 32)])
def test_shapes_at_the_edges_of_blocks(version, m, rows, columns):
    rng = np.random.default_rng(0)
    stack, dense = random_stack(rng, Format(5, 128, symmetric=False, hadamard=1024), rows, columns)
    check(version, normal(rng, 2, m, columns), stack, dense, [0, 0])


@pytest.mark.parametrize(
    ("version", "format"),
    [
        *(case(version, Format(4, 32, scaled=True)) for version in (*CPU_BUILDS, "xla")),
        case("cpu", Format(4, code="table", row_hadamard=32, outliers=100, rank=2)),
    ],
)
def test_an_index_outside_the_stack_gives_zeros(version, format):
    rng = np.random.default_rng(0)
    stack, dense = random_stack(rng, format, 20, 64, 3)
    x = normal(rng, 6, 2, 64)
    x[0] = np.nan
    check(version, x, stack, dense, [-1, 2, 3, 2**31 - 1, -(2**31), 0])


@pytest.mark.parametrize("version", each(CPU_BUILDS))
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("m", [1, 2])
def test_the_largest_sums_do_not_overflow(version, symmetric, m):
    stack, dense = random_stack(np.random.default_rng(0), Format(8, 0, symmetric), 16, 32768, code=255, zero_byte=0)
    check(version, np.ones((1, m, 32768), np.float32), stack, dense, [0])


@pytest.mark.parametrize("version", each(CPU_BUILDS))
def test_outliers_and_extreme_magnitudes_keep_their_accuracy(version):
    rng = np.random.default_rng(0)
    stack, dense = random_stack(rng, Format(4), 64, 576)
    x = normal(rng, 1, 5, 576)
    x[0, 0, [3, 400]] = 3e4
    x[0, 1:] *= np.float32([[1e-25], [1e25], [0], [1]])
    check(version, x, stack, dense, [0])


@pytest.mark.parametrize(
    ("version", "format"),
    [*(case(version, Format(4, 64)) for version in (*CPU_BUILDS, "xla")), case("cpu", ROTATED_TRELLIS)],
)
@pytest.mark.parametrize("m", [1, 3])
def test_input_that_is_not_finite_spoils_its_own_row_only(version, format, m):
    rng = np.random.default_rng(0)
    stack, _ = random_stack(rng, format, 20, 200)
    x = normal(rng, 4, m, 200)
    x[:3, 0, 77] = np.nan, np.inf, -np.inf
    finite = np.isfinite(VERSIONS[version](x, stack, np.zeros(4, np.int32)))
    assert np.all(finite == np.isfinite(x).all(-1, keepdims=True))


@pytest.mark.parametrize("version", each(CPU_BUILDS))
@pytest.mark.parametrize("format", [Format(3, 64, symmetric=False, hadamard=64), ROTATED_TRELLIS, SPARSE_TABLE])
def test_a_row_has_the_same_bits_alone_and_among_others(version, format):
    rng = np.random.default_rng(0)
    stack, _ = random_stack(rng, format, 200, 1100)
    x = normal(rng, 1, 170, 1100)
    together = VERSIONS[version](x, stack, np.zeros(1, np.int32))
    apart = VERSIONS[version](x.swapaxes(0, 1), stack, np.zeros(170, np.int32))
    np.testing.assert_array_equal(together[0], apart[:, 0])


@needs_cpu
@pytest.mark.parametrize(("lanes", "m"), [(16, 15), (16, 16), (8, 7)])
@pytest.mark.parametrize("bits", WIDTHS)
def test_a_few_rows_have_the_bits_that_each_has_alone(bits, lanes, m):
    """Such rows go in passes of each power of two."""
    rng = np.random.default_rng(0)
    stack, _ = random_stack(rng, Format(bits, GROUPS[bits % 5], bits % 2 == 0), 40, 700)
    x = normal(rng, m, 1, 700)
    x[0, 0, :128] = 7  # The largest inputs of all.
    together = cpu.matmul(x.swapaxes(0, 1), stack, np.zeros(1, np.int32), lanes=lanes)
    np.testing.assert_array_equal(together[0], cpu.matmul(x, stack, np.zeros(m, np.int32), lanes=lanes)[:, 0])


@needs_cpu
@pytest.mark.parametrize(("lanes", "m"), [(16, 3), (8, 2), (8, 3)])
def test_a_few_rows_meet_a_trellis_with_the_bits_that_each_has_alone(lanes, m):
    rng = np.random.default_rng(0)
    for bits in (1, 2.5, 4, 4.5):
        stack, _ = random_stack(rng, dataclasses.replace(ROTATED_TRELLIS, bits=bits), 40, 700)
        x = normal(rng, m, 1, 700)
        together = cpu.matmul(x.swapaxes(0, 1), stack, np.zeros(1, np.int32), lanes=lanes)
        np.testing.assert_array_equal(together[0], cpu.matmul(x, stack, np.zeros(m, np.int32), lanes=lanes)[:, 0])


@needs_cpu
@pytest.mark.parametrize("kind", ["grid", *KINDS])
def test_avx512_gives_the_bits_of_avx2(kind):
    """Without AVX-512 both are the same build."""
    rng = np.random.default_rng(0)
    for bits, m in itertools.product(WIDTHS, (1, 21)):
        drawn = {"group": GROUPS[bits % 5], "symmetric": bits % 2 == 0, "hadamard": 2**bits, "row_hadamard": 64}
        stack, _ = random_stack(rng, Format(bits, scaled=True, **drawn | KINDS.get(kind, {})), 50, 760, 2)
        arguments = normal(rng, 3, m, 760), stack, np.int32([1, -1, 0])
        np.testing.assert_array_equal(VERSIONS["cpu"](*arguments), VERSIONS["avx2"](*arguments))


@pytest.mark.parametrize("version", each(CPU_BUILDS))
@pytest.mark.parametrize("format", [Format(4, 32), ROTATED_TRELLIS])
def test_a_long_batch_with_entries_left_out(version, format):
    rng = np.random.default_rng(0)
    stack, dense = random_stack(rng, format, 20, 1000, 2)
    check(version, normal(rng, 23, 100, 1000), stack, dense, [-1] * 8 + [1, -1, 0] * 5)


def test_bad_arguments_are_refused():
    stack, _ = random_stack(np.random.default_rng(0), Format(4, 32), 16, 64)
    x, index = np.zeros((1, 1, 64), np.float32), np.zeros(1, np.int32)
    with pytest.raises(ValueError, match="expected x"):
        matmul(x[..., :60], stack, index)
    with pytest.raises(ValueError, match="needs"):
        matmul(x, dataclasses.replace(stack, rows=17), index)
    with pytest.raises(ValueError, match="unknown back end"):
        matmul(x, stack, index, backend="fast")


def check_the_library_refuses(stack, message="do not fit the format"):
    with pytest.raises(Exception, match=message):
        cpu.matmul(np.zeros((1, 1, stack.columns), np.float32), stack, np.zeros(1, np.int32)).block_until_ready()


@needs_cpu
@pytest.mark.parametrize("format", [Format(4, 32, symmetric=False, scaled=True), ROTATED_TRELLIS, SPARSE_TABLE])
def test_the_library_checks_sizes_itself(format):
    stack, _ = random_stack(np.random.default_rng(0), format, 32, 64)
    for field, array in stack.arrays().items():
        check_the_library_refuses(dataclasses.replace(stack, **{field: array[:, :1]}))


@needs_cpu
@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        (SPARSE_TABLE, {"positions": None}, "do not fit the format"),
        (SPARSE_TABLE, {"row_multipliers": None}, "not valid"),
        (SPARSE_TABLE, {"format": ROTATED_TRELLIS}, "not valid"),
        (ROTATED_TRELLIS, {"format": Format(3, row_hadamard=64)}, "do not fit the format"),
        (ROTATED_TRELLIS, {"format": Format(3, code="trellis"), "row_multipliers": None}, "do not fit the format"),
    ],
)
def test_the_library_refuses_arrays_of_another_format(format, changes, message):
    stack, _ = random_stack(np.random.default_rng(0), format, 32, 64)
    check_the_library_refuses(dataclasses.replace(stack, **changes), message)
