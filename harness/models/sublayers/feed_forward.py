"""Feed-forward ops, which treat each token by itself: the maths that an MLP and an MoE share, and the gated MLP."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from harness.models.sublayers.base import Context, Op, Project, Vectors, matmul
from harness.models.weights import Computes, Layout, Matrix, Vector
from harness_kernels import instructions
from harness_kernels.instructions import Instruction

# By their names in `config.json`. With SiLU the MLP is a SwiGLU, and with GELU a GeGLU.
ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
NAMES = ("gate", "up", "down")


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation, which takes both of an MLP's first outputs."""

    limit: float
    alpha: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeedForward(Op):
    """What an MLP and an MoE share: `down(activation(gate(x)) * up(x))`. An MLP counts as a single expert."""

    hidden: int
    inner: int
    activation: str | ClampedSwiglu = "silu"
    bias: bool = False

    def _matrices(self, *, experts: int = 0, prefix: str = "") -> tuple[Matrix, ...]:
        declare = functools.partial(Matrix, experts=experts, has_bias=self.bias, prefix=prefix)
        return (
            declare(f"{prefix}gate", self.inner, self.hidden, Computes.GATE),
            declare(f"{prefix}up", self.inner, self.hidden, Computes.GATED),
            declare(f"{prefix}down", self.hidden, self.inner, Computes.MLP_OUTPUT),
        )

    @property
    def is_linear_in_gated(self) -> bool:
        """Whether scaling a row of `up` scales just one of the writer's inputs, by as much."""
        return not isinstance(self.activation, ClampedSwiglu)

    def reader_inputs(self, x: Any, vectors: Mapping[str, Any]) -> Any:
        """Returns what the readers multiply, which is linear in the op's input. NumPy's arrays will do too."""
        return x

    def activations(
        self, x: Float[Array, "*tokens hidden"], project: Project, vectors: Vectors
    ) -> Float[Array, "*tokens inner"]:
        """Computes the writer's input, for one expert."""
        gate, up = project(self.readers, self.reader_inputs(x, vectors))
        if isinstance(self.activation, ClampedSwiglu):
            return self.activation(gate, up)
        return ACTIVATIONS[self.activation](gate) * up

    def expert(
        self, x: Float[Array, "*tokens hidden"], project: Project, vectors: Vectors
    ) -> Float[Array, "*tokens hidden"]:
        """Computes one expert's output."""
        return project([self.writer], self.activations(x, project, vectors))[0]

    def _expert_instructions(self, source: str) -> tuple[Instruction, ...] | None:
        gate, up = self.readers
        if isinstance(self.activation, ClampedSwiglu):
            activate = instructions.Activate(gate.name, up.name, "clamped_swiglu", *self.activation)
        elif self.activation in instructions.ACTIVATIONS:
            activate = instructions.Activate(gate.name, up.name, self.activation)
        else:
            return None
        return matmul(gate, source), matmul(up, source), activate, matmul(self.writer, gate.name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedMlp(FeedForward):
    """Its matrices are `gate`, `up` and `down`, after the prefix."""

    prefix: str = ""  # Needed in a model that also has experts, or MLPs of another size.
    module: str = dataclasses.field(default="mlp", compare=False)  # What checkpoints call it.
    projections: Layout | None = dataclasses.field(default=None, compare=False)  # By default, as in Llama.
    # A checkpoint's name for a router [1, hidden], whose sigmoid multiplies the result. Qwen's shared experts have one.
    router_tensor: str | None = None

    def __post_init__(self) -> None:
        if self.router_tensor and self.bias:
            raise ValueError("a router's gate is applied before the writer, so that can have no bias")

    @functools.cached_property
    def matrices(self) -> tuple[Matrix, ...]:
        return self._matrices(prefix=self.prefix)

    @property
    def vectors(self) -> tuple[Vector, ...]:
        return (Vector(f"{self.prefix}router", (1, self.hidden), reads_input=True),) if self.router_tensor else ()

    @property
    def layouts(self) -> tuple[Layout, ...]:
        separate = {f"{self.module}.{name}_proj.weight": (self.prefix + name,) for name in NAMES}
        routers = {str(self.router_tensor): (router.name,) for router in self.vectors}
        return ({**(self.projections or separate), **routers},)

    def activations(
        self, x: Float[Array, "*tokens hidden"], project: Project, vectors: Vectors
    ) -> Float[Array, "*tokens inner"]:
        """Applies any router's gate before the writer, whose Hessian then counts each token as much as it matters."""
        activations = super().activations(x, project, vectors)
        for router in self.vectors:
            activations *= jax.nn.sigmoid((x * vectors[router.name][0].astype(jnp.float32)).sum(-1, keepdims=True))
        return activations

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context) -> Float[Array, "tokens hidden"]:
        return self.expert(x, context.project, context.vectors)

    def instructions(self, source: str, target: str, scale: float) -> list[Instruction] | None:
        body = self._expert_instructions(source)
        routing = (instructions.Routing(router.name, 1, normalize=False, sigmoid=True) for router in self.vectors)
        return [instructions.FeedForward(source, target, scale, body, next(routing, None))] if body else None
