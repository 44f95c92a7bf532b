"""The public search for a lattice's nearest points. `ggml` describes the codes."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from harness_kernels.backends import Backend, choose_backend
from harness_kernels.ggml import LATTICE_UNIT, BlockType
from harness_kernels.lattice import cpu, reference


def nearest_points(
    targets: Float[Array, "8 n"], weights: Float[Array, " 8"], kind: BlockType, *, backend: Backend | None = None
) -> tuple[Int[Array, " n"], Float[Array, "8 n"]]:
    """Finds the codes with the least weighted squared error, among all points and all signs that a type allows.

    Targets that are not finite give some code.

    Args:
        targets: Each column is a target, in the units of the lattice.
        weights: How much each coordinate's squared error counts. None may be negative.
        kind: A type that has a lattice.
        backend: "cpu" is C++. Any other is a matmul with all points, which suits a GPU.

    Returns:
        The codes, and the values that they stand for.
    """
    if not kind.points or targets.ndim != 2 or len(targets) != LATTICE_UNIT or weights.shape != (LATTICE_UNIT,):
        raise ValueError(
            f"expected a lattice, targets [8, n] and weights [8], not {kind.name}, {targets.shape} and {weights.shape}"
        )
    search = cpu.nearest_points if choose_backend(backend) == "cpu" else reference.nearest_points
    return search(jnp.asarray(targets, jnp.float32), jnp.asarray(weights, jnp.float32), kind)
