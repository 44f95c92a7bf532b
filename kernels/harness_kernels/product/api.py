"""The public matmuls with packed matrices."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from harness_kernels.backends import MOSAIC, TRITON, Backend, choose_backend
from harness_kernels.formats import MixedStacks, Packed
from harness_kernels.product import cpu, cpu_ggml, reference, residuals, variants

StackMatmul = Callable[[jax.Array], jax.Array]  # Takes each entry's place in one stack, or -1, and returns outputs.


def matmul(
    x: Float[Array, "batch m columns"], matrix: Packed, index: Int[Array, " batch"], *, backend: Backend | None = None
) -> Float[Array, "batch m rows"]:
    """Computes `x[b] @ dequantize(matrix, index[b]).T` for each `b`, without materializing the dequantized matrix.

    Args:
        x: The inputs, which are cast to float32.
        matrix: The stack to pick from, with any variants that were bound to it.
        index: Each entry's matrix. An index outside the stack gives zeros and reads no weights.
        backend: A named back end runs or raises; None takes the fastest here. Formats without kernels take XLA,
            but for ggml's types on a CPU.
    """
    x, index = _check_inputs(x, [matrix], index)
    backend = choose_backend(backend)
    plain = residuals.strip(matrix)
    if backend == "cpu" and matrix.format.block_type:
        y = cpu_ggml.matmul(x, plain, index)
    elif backend == "cpu" and matrix.format.has_kernels:
        y = cpu.matmul(x, plain, index, knobs=variants.bound(plain, backend, len(x), x.shape[1]))
    else:
        [y] = _gpu_matmuls(x, [MixedStacks((plain,))], index, backend) or [reference.matmul(x, plain, index)]
    return residuals.add(y, x, matrix, index)


def matmuls(
    x: Float[Array, "batch m columns"],
    matrices: Sequence[MixedStacks],
    index: Int[Array, " batch"],
    *,
    backend: Backend | None = None,
) -> list[Float[Array, "batch m _rows"]]:
    """Multiplies one input by several matrices, as `matmul` does, where each entry of `index` may have any format.

    On a GPU they share their launches, and the kernel picks each entry's format. Elsewhere, and with residuals, each
    stack that `index` reaches is a call of its own.
    """
    stacks = [stack for matrix in matrices for stack in matrix.stacks]
    x, index = _check_inputs(x, stacks, index)
    backend = choose_backend(backend)
    no_residuals = not any(stack.format.outliers or stack.format.rank for stack in stacks)
    if no_residuals and (outputs := _gpu_matmuls(x, matrices, index, backend)):
        return outputs
    return [
        stack_by_stack([functools.partial(matmul, x, s, backend=backend) for s in matrix.stacks], matrix, index)
        for matrix in matrices
    ]


def stack_by_stack(
    stack_matmuls: Sequence[StackMatmul], matrix: MixedStacks, index: Int[Array, " batch"]
) -> Float[Array, "batch m rows"]:
    """Sums the matmuls with each of a matrix's stacks, skipping any stack that `index` does not reach."""
    numbers, places = matrix.locate(index)
    if len(stack_matmuls) == 1:
        return stack_matmuls[0](places)
    if matrix.stack is not None and matrix.stack.shape[-1] == 1:
        return jax.lax.switch(numbers.max(), stack_matmuls, places)

    def add(multiply: StackMatmul, places: jax.Array, total: jax.Array) -> jax.Array:
        return total + multiply(places)

    total = jnp.zeros_like(jax.eval_shape(stack_matmuls[0], places))
    for number, multiply in enumerate(stack_matmuls):
        in_stack = jnp.where(numbers == number, places, -1)
        total = jax.lax.cond((in_stack >= 0).any(), functools.partial(add, multiply, in_stack), lambda y: y, total)
    return total


def _check_inputs(x: jax.Array, stacks: Sequence[Packed], index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `x` as float32 and `index` as int32. Raises `ValueError` unless their shapes suit every stack."""
    for stack in stacks:
        stack.check()
        if x.ndim != 3 or x.shape[2] != stack.columns or index.shape != x.shape[:1]:
            expected = f"x [batch, m, {stack.columns}] and index [batch]"
            raise ValueError(f"expected {expected}, not {x.shape} and {index.shape}")
    return jnp.asarray(x, jnp.float32), jnp.asarray(index, jnp.int32)


def _gpu_matmuls(
    x: jax.Array, matrices: Sequence[MixedStacks], index: jax.Array, backend: Backend
) -> list[jax.Array] | None:
    """Runs the GPU's kernels. Returns None on another back end, or if they cannot run these matrices together."""
    if not all(stack.format.has_kernels for matrix in matrices for stack in matrix.stacks):
        return None
    if backend in MOSAIC:
        from harness_kernels.product import mosaic  # It needs a recent jax.

        return mosaic.matmuls(x, matrices, index, interpret=backend == "mosaic-interpret")
    if backend not in TRITON:
        return None
    from harness_kernels.product import triton  # Not every jax has it, and a CPU has no use for it.

    if not triton.can_run(matrices):
        return None
    # A variant that suits one format may not even fit the card in another, so a launch takes only one that all share.
    tuned = [variants.bound(stack, backend, len(x), x.shape[1]) for matrix in matrices for stack in matrix.stacks]
    knobs = tuned[0] if all(other == tuned[0] for other in tuned) else None
    return triton.matmuls(x, matrices, index, interpret=backend == "interpret", knobs=knobs)
