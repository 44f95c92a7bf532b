"""What is particular to the Triton kernels: tiles, splits, masks and exactness.

They are compiled on a GPU and interpreted elsewhere. Tests that watch memory accesses interpret them everywhere.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness_kernels import LARGEST_LEVEL, WIDTHS, Format, Packed
from harness_kernels.packing import grid, transform_output

from .backends import ON_GPU, skip_module_without_pallas

skip_module_without_pallas()

from harness_kernels.encode import triton as encoder  # noqa: E402
from harness_kernels.product import triton  # noqa: E402

matmul = jax.jit(triton.matmul, static_argnames="interpret")


def random_stack(format, rows, columns, count=3):
    rng = np.random.default_rng(0)

    def fill(array):
        if array.dtype == jnp.bfloat16:
            return jnp.asarray(rng.uniform(0.5, 2, array.shape), array.dtype)
        if array.dtype == jnp.int16:
            return jnp.asarray(rng.integers(-LARGEST_LEVEL, LARGEST_LEVEL, array.shape, array.dtype, endpoint=True))
        return jnp.asarray(rng.integers(0, np.iinfo(array.dtype).max, array.shape, array.dtype, endpoint=True))

    arrays = jax.tree.map(fill, format.arrays(rows, columns, count))
    return Packed(**arrays, format=format, rows=rows, columns=columns)


def dense(matrix, i):
    """With the padded rows, and a trellis's values rounded to bfloat16 as the kernel rounds them."""
    values = np.asarray(jax.jit(grid)(matrix, i), np.float64)[:, : matrix.columns]
    if not 0 <= i < matrix.count:
        return np.zeros_like(values)
    if matrix.format.code != "trellis":
        return values
    scales = np.broadcast_to(np.asarray(matrix.scales, np.float64)[i], (len(values) // 16, 1, 16)).reshape(-1, 1)
    return (values / scales).astype(jnp.bfloat16).astype(np.float64) * scales


def check_product(matrix, m, index, interpret=not ON_GPU, **changes):
    # Inputs that bfloat16 holds leave only float32 rounding, so the tolerance can be tight.
    x = np.random.default_rng(1).integers(-128, 128, (len(index), m, matrix.columns)).astype(np.float32)
    found = jax.jit(functools.partial(triton.matmul, interpret=interpret, knobs=changes))(x, matrix, np.int32(index))
    expected = np.stack([rows @ dense(matrix, i).T for rows, i in zip(x, index, strict=True)])
    if matrix.row_multipliers is not None:
        expected = np.asarray(jax.jit(transform_output)(expected, matrix, np.int32(index)))
    expected = expected[..., : matrix.rows]
    np.testing.assert_allclose(found, expected, rtol=0, atol=(1e-6 if interpret else 1e-5) * np.abs(expected).max())


@pytest.mark.parametrize(
    "format",
    [
        *(Format(bits, 64, symmetric) for bits in WIDTHS for symmetric in (True, False)),
        *(Format(bits, code="trellis") for bits in (4, 5)),
        Format(8, 64, code="table"),
    ],
    ids=lambda format: f"{format.code}-{format.bits}-{format.symmetric}",
)
def test_every_weight_is_exact(format):
    matrix = random_stack(format, 64, 128, count=1)
    found = matmul(np.eye(128, dtype=np.float32)[None], matrix, np.int32([0]), interpret=not ON_GPU)
    np.testing.assert_array_equal(found[0].T, dense(matrix, 0))


@pytest.mark.parametrize(
    ("format", "columns", "splits"),
    [
        pytest.param(Format(3, 128, False), 576, 4, id="uneven splits and a short last group"),
        pytest.param(Format(4, 256), 768, 2, id="a split inside a group"),
        pytest.param(Format(7, 0, False), 70, 5, id="more splits than steps"),
    ],
)
def test_splits_add_up(format, columns, splits):
    check_product(random_stack(format, 20, columns), 2, [2, -1, 0], splits=splits)


@pytest.fixture
def accesses(monkeypatch):
    """The array shape and the indices of every unmasked access. Interpret mode would clamp any out of bounds."""
    seen = []

    def watch(access):
        def watched(view, *values, mask=None, **options):
            def record(mask, *indices):
                mask, *indices = np.broadcast_arrays(mask, *indices)
                seen.append((view.ref.shape, np.stack([i[mask] for i in indices], -1)))

            [indexer] = view.transforms
            jax.debug.callback(record, True if mask is None else mask, *indexer.indices)
            return access(view, *values, mask=mask, **options)

        return watched

    monkeypatch.setattr(triton.plt, "load", watch(triton.plt.load))
    monkeypatch.setattr(triton.plt, "store", watch(triton.plt.store))
    matmul.clear_cache()
    yield seen
    matmul.clear_cache()


def check_bounds(accesses):
    jax.effects_barrier()
    assert accesses
    for shape, indices in accesses:
        assert ((indices >= 0) & (indices < shape)).all(), shape


each_ragged_shape = pytest.mark.parametrize(
    ("format", "m", "rows", "columns"),
    [
        (Format(5, 128, False), 1, 1, 1),
        (Format(5, 128, False), 17, 65, 161),
        (Format(5, 128, False), 65, 15, 320),
        pytest.param(Format(3, code="trellis", row_hadamard=32), 17, 280, 64, id="a short second segment, rotated"),
        pytest.param(Format(7, code="trellis"), 1, 5, 70, id="a tile that follows itself"),
        pytest.param(Format(3, 32, code="table", sparse=True), 1, 20, 96, id="half a chunk of kept codes"),
    ],
)


@pytest.mark.skipif(not ON_GPU, reason="JAX is not running on a GPU")
@each_ragged_shape
def test_ragged_edges_on_a_gpu(format, m, rows, columns):
    check_product(random_stack(format, rows, columns), m, [2, 3], splits=2)


@each_ragged_shape
def test_ragged_edges_stay_in_bounds(accesses, format, m, rows, columns):
    check_product(random_stack(format, rows, columns), m, [2, 3], interpret=True, splits=2)
    check_bounds(accesses)


def test_the_encoder_stays_in_bounds_whatever_it_is_given(accesses, monkeypatch):
    monkeypatch.setattr(encoder, "WIDTHS", (2, 3))  # Each is slow to compile, and these two need the most memory.
    targets = np.float32([[1, np.nan] * 6, [np.inf] * 12, [2] * 12, [3] * 12])
    encode = jax.jit(functools.partial(encoder.best_path, interpret=True))
    lengths, states = np.int32([12, 11, 99, -1]), np.int32([-1, 3, 4096, 2**31 - 1])
    for bits in (0, 3, 9):
        windows = np.asarray(encode(targets, bits, lengths, states, states))
        assert ((windows >= 0) & (windows < 4096)).all()
    check_bounds(accesses)


def test_an_index_outside_the_stack_reads_nothing(accesses):
    check_product(random_stack(Format(4, 32, False), 20, 64), 3, [-1, 3, 2**31 - 1, -(2**31)], interpret=True, splits=2)
    jax.effects_barrier()
    assert {shape for shape, indices in accesses if len(indices)} == {(4, 2, 3, 20)}


def test_zeros_too_many_to_address_are_picked_beforehand(accesses, monkeypatch):
    monkeypatch.setattr(triton, "_OFFSETS_WRAP", range(2**32))
    matrix = random_stack(Format(2, 32, False), 20, 64, count=5)
    check_product(matrix, 1, [4, 5, 1], interpret=True)
    jax.effects_barrier()
    assert (3, *matrix.zeros.shape[1:]) in {shape for shape, _ in accesses}


@pytest.mark.parametrize(("batch", "m"), [(0, 1), (1, 0)])
def test_empty_inputs(batch, m):
    matrix = random_stack(Format(4), 20, 64)
    assert matmul(jnp.zeros((batch, m, 64)), matrix, np.zeros(batch, np.int32), interpret=not ON_GPU).shape == (
        batch,
        m,
        20,
    )


@pytest.mark.parametrize(("group", "columns", "step"), [(128, 576, 128), (32, 128, 64), (0, 64, 16)])
def test_a_step_that_does_not_fit_is_refused(group, columns, step):
    with pytest.raises(ValueError, match="step must be"):
        check_product(random_stack(Format(4, group), 16, columns), 1, [0], step=step)


def test_only_small_products_are_split():
    format = Format(4, 128)
    matrix = Packed(**format.arrays(4096, 8192), format=format, rows=4096, columns=8192)
    decode = triton.choose_config(1, 1, matrix)
    assert matrix.rows // decode.block_rows * decode.splits >= 2 * 132  # An H100's multiprocessors.
    assert triton.choose_config(1, 2048, matrix).splits == 1
