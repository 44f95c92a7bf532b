"""LDLQ: rounding with error feedback along the columns, as in GPTQ, and along the rows too, as in YAQA.

With the Hessian `H = (I + L)' D (I + L)`, an error `e` costs `e H e' = sum_k D_k (e_k + L_k . e)^2`. So entry k
does best to aim at its own value less `L_k . e`, which needs only the errors before it. With the Hessian on one side of
a matrix and the outputs' Fisher on the other, the cost separates into one such problem along the rows for each column.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from harness.compress.operators.base import TINY, Alphabet, Importance, Rounded
from harness_kernels import CHUNK, TILE, hadamard

_ROW_DAMPING = 0.03
_BROAD_BAND = 64  # Rows rounded at once. Correlations within so few are a small part of a broad metric.


def invert_lower(lower: Float[Array, "batch n n"]) -> Float[Array, "batch n n"]:
    """Inverts a batch of lower-triangular matrices, by substitution.

    On a CPU, JAX's batched factorings wait inside XLA's thread pool for work that they have queued there. As many
    of them at once as it has threads never end.
    """
    eye = jnp.eye(lower.shape[1])

    def next_row(i: jax.Array, known: jax.Array) -> jax.Array:
        return known.at[:, i].set((eye[i] - (lower[:, i, :, None] * known).sum(1)) / lower[:, i, i, None])

    return jax.lax.fori_loop(0, len(eye), next_row, jnp.zeros_like(lower))


def reversed_cholesky(
    metric: Float[Array, "n n"], order: Int[Array, " n"], damping: Float[Array, ""]
) -> Float[Array, "n n"]:
    """Returns the lower-triangular `U` for which `U' U` is the metric, reordered, normalized and damped.

    It fails with NaN, and does not raise.
    """
    backwards = order[::-1]
    damped = metric[backwards][:, backwards] / (jnp.diag(metric).mean() + TINY) + damping * jnp.eye(len(metric))
    return jnp.linalg.cholesky(damped, symmetrize_input=False)[::-1, ::-1].T


@functools.partial(jax.jit, static_argnames="block")
def coupling(
    metric: Float[Array, "n n"], order: Int[Array, " n"], damping: Float[Array, ""], block: int
) -> tuple[Float[Array, "n n"], Bool[Array, ""]]:
    """Computes the block LDL factor `L` of a Hessian or a Fisher, taken in the given order.

    Returns:
        `L`, with zeros in and above its diagonal blocks, and whether the factorization succeeded.
    """
    n = len(metric)
    bands = reversed_cholesky(metric, order, damping).reshape(-1, block, n)
    number = jnp.arange(n) // block
    corners = jnp.einsum("ibic->ibc", bands.reshape(-1, block, n // block, block))
    unit = jnp.matmul(invert_lower(corners), bands, precision="highest").reshape(n, n)
    return jnp.where(number[:, None] > number, unit, 0), jnp.isfinite(unit).all()


def band_rows(rows: int, broad: bool) -> int:
    """Returns how many of a matrix's padded rows are rounded at once, under feedback along the rows."""
    return math.gcd(_BROAD_BAND, rows) if broad else TILE


@functools.partial(jax.jit, static_argnames=("block", "broad"))
def row_coupling(
    importance: Importance, multipliers: Float[Array, " rows"], block: int, broad: bool
) -> Float[Array, "bands band rows"]:
    """Returns the Fisher's `L'` in bands, for rows that were divided by `multipliers` and rotated in blocks."""
    band = band_rows(len(multipliers), broad)
    metric = jnp.diag(importance.diagonal) + jnp.matmul(importance.factors, importance.factors.T, precision="highest")
    metric = hadamard(hadamard(metric * multipliers * multipliers[:, None], block), block, axis=0)
    lower, exists = coupling(metric, jnp.arange(len(metric)), _ROW_DAMPING, band)
    return jnp.where(exists, lower, 0).T.reshape(-1, band, len(lower))


def _round_rows(
    targets: Float[Array, "columns rows"],
    columns: Int[Array, " columns"],
    bands: Float[Array, "bands band rows"],
    alphabet: Alphabet,
) -> Rounded:
    """Rounds some columns a band of rows at a time, feeding each band's errors to the later ones."""
    _, size, rows = bands.shape

    def round_band(state: tuple[jax.Array, Rounded], part: tuple[jax.Array, ...]) -> tuple[tuple, None]:
        aims, done = state
        start, couplings = part
        band = alphabet.extend(aims, columns, done.codes, start, size)
        errors = band.values - jax.lax.dynamic_slice_in_dim(targets, start, size, 1)
        aims -= jnp.matmul(errors, couplings, precision="highest")
        return (aims, jax.tree.map(lambda a, b: jax.lax.dynamic_update_slice_in_dim(a, b, start, 1), done, band)), None

    empty = Rounded(jnp.zeros(targets.shape, jnp.int32), jnp.zeros_like(targets))
    return jax.lax.scan(round_band, (targets, empty), (jnp.arange(0, rows, size), bands))[0][1]


@functools.partial(jax.jit, static_argnames="block")
def round_columns(
    weight: Float[Array, "rows columns"],
    order: Int[Array, " columns"],
    lower: Float[Array, "columns columns"],
    row_bands: Float[Array, "bands band rows"] | None,
    block: int,
    alphabet: Alphabet,
) -> Rounded:
    """Rounds `block` columns at a time. Errors from earlier chunks of columns reach a chunk in one large matmul.

    Args:
        weight: The matrix, in its stored basis.
        order: The columns, in the order in which they are rounded.
        lower: The Hessian's `coupling`, in that order.
        row_bands: The `row_coupling`, or None for no feedback along the rows.
        block: How many columns are rounded at once.
        alphabet: The values to round to.
    """
    rows, columns = weight.shape

    def round_chunk(errors: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, Rounded]:
        start, originals, chunk_columns, couplings = chunk
        targets = originals - jnp.matmul(couplings, errors, precision="highest")
        within = jax.lax.dynamic_slice_in_dim(couplings, start, CHUNK, axis=1)

        def round_block(recent: jax.Array, part: tuple[jax.Array, ...]) -> tuple[jax.Array, Rounded]:
            offset, block_originals, block_columns, aims, block_couplings = part
            aims -= jnp.matmul(block_couplings, recent, precision="highest")
            if row_bands is None:
                rounded = alphabet.nearest(aims, block_columns)
            else:
                rounded = _round_rows(aims, block_columns, row_bands, alphabet)
            return jax.lax.dynamic_update_slice_in_dim(recent, rounded.values - block_originals, offset, 0), rounded

        parts = (a.reshape(-1, block, *a.shape[1:]) for a in (originals, chunk_columns, targets, within))
        recent, rounded = jax.lax.scan(round_block, jnp.zeros((CHUNK, rows)), (jnp.arange(0, CHUNK, block), *parts))
        return jax.lax.dynamic_update_slice_in_dim(errors, recent, start, axis=0), rounded

    chunks = (a.reshape(-1, CHUNK, *a.shape[1:]) for a in (weight.T[order], order, lower))
    _, rounded = jax.lax.scan(round_chunk, jnp.zeros((columns, rows)), (jnp.arange(0, columns, CHUNK), *chunks))
    return jax.tree.map(lambda a: a.reshape(columns, rows)[jnp.argsort(order)].T, rounded)
