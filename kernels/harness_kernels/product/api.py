"""The public product."""

import jax
import jax.numpy as jnp

from harness_kernels.backends import Backend, choose_backend
from harness_kernels.formats import Packed
from harness_kernels.product import cpu, reference, residuals, variants


def matmul(x: jax.Array, matrix: Packed, index: jax.Array, *, backend: Backend | None = None) -> jax.Array:
    """`x[b] @ dequantize(matrix, index[b]).T` for each `b`, without making the dequantized matrix.

    Args:
        x: float32 [batch, m, columns].
        matrix: the stack to pick from, with any variants that were bound to it.
        index: int32 [batch]. An index outside the stack gives zeros and reads no weights.
        backend: one that is named runs or raises; None takes the fastest here.

    Returns:
        float32 [batch, m, rows].
    """
    matrix.check()
    if x.ndim != 3 or x.shape[2] != matrix.columns or index.shape != x.shape[:1]:
        raise ValueError(f"expected x [batch, m, {matrix.columns}] and index [batch], not {x.shape} and {index.shape}")
    x, index = x.astype(jnp.float32), index.astype(jnp.int32)
    return residuals.add(_on_backend(x, residuals.without(matrix), index, choose_backend(backend)), x, matrix, index)


def _on_backend(x: jax.Array, matrix: Packed, index: jax.Array, backend: Backend) -> jax.Array:
    knobs = variants.bound(matrix, backend, len(x), x.shape[1])
    match backend:
        case "cpu":
            return cpu.matmul(x, matrix, index, knobs=knobs)
        case "xla":
            return reference.matmul(x, matrix, index)
        case "triton" | "interpret":
            from harness_kernels.product import triton  # Not every jax has it, and a CPU has no use for it.

            return triton.matmul(x, matrix, index, interpret=backend == "interpret", knobs=knobs)
