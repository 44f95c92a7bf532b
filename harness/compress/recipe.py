"""A recipe: for each class of tensor, an ordered list of operators. It says how to compress, not to how many bits."""

import contextlib
import contextvars
import functools
import importlib.resources
import json
import typing
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

import pydantic

from harness.common.errors import InputError, choices
from harness.common.settings import Settings
from harness.compress import exl3_steps
from harness.compress.allocation.prior import PRIOR
from harness.compress.operators import (
    FOR_EXL3,
    NAMEABLE,
    OPERATORS,
    AnyOperator,
    Clip,
    Correct,
    GgmlTypes,
    Grid,
    Hadamard,
    Keep,
    Native,
    Nearest,
    PlainHadamard,
    RowHadamard,
    Sparse,
    Trellis,
)
from harness.compress.operators.base import Codebook, Operator, Repair, Rounding, Transform
from harness.compress.operators.custom import Encode, FromFile
from harness.models.architecture import Architecture
from harness.models.partition import partition
from harness.models.weights import Role
from harness.plan.runtimes import BLOCK_TYPES, EXLLAMA, OWN, RUNTIMES, Numbers
from harness.spec.schema import Target, is_recipe_file
from harness_kernels import RATES, WIDTHS, Format, ggml

# The classes of tensor, each of which has a list of operators. A matrix declares its class as its `role`.
CLASSES: tuple[str, ...] = typing.get_args(Role)

EXCLUSIVE = frozenset({"sparse", "trellis"})

Alternative = Literal["grid", "table", "trellis", "sparse", "g128", "g64", "g32"]
GROUPINGS = {"g128": 128, "g64": 64, "g32": 32}  # The alternatives that keep the codebook, and narrow its groups.
Variant = Literal["own"] | Alternative

# The fields that change matrices after they are packed, each switched off.
UNREFINED: dict[str, Any] = dict.fromkeys(("block_tuning", "distillation", "block_hook", "model_hook"))

# The rates that a trellis has beside `WIDTHS`, by the field that allows them. Each is a further format to compile, and
# above 6 bits the loss that one could save is too small for that.
FURTHER_RATES = {
    "half_bits": tuple(bits for bits in RATES if 2 < bits < 6 and bits not in WIDTHS),
    "low_bits": tuple(bits for bits in RATES if bits < WIDTHS[0]),
}

# Of the shipped recipes. One that has changed since an earlier edition is still shipped, with that edition's ending.
EDITION = 2
_ENDINGS = {1: "-0.1", EDITION: ""}
_edition = contextvars.ContextVar("edition", default=EDITION)

_OR_A_FILE = "A spec can also name a .json or .py file."
_SHIPPED = importlib.resources.files(__package__) / "recipes"


def as_rate(bits: float) -> int | float:
    """Returns bits per weight as formats and keys hold them: a whole number as an int."""
    return int(bits) if bits == int(bits) else float(bits)


class Steps(pydantic.RootModel[tuple[Annotated[AnyOperator, pydantic.Field(discriminator="op")], ...]]):
    """Any transforms, then one codebook, then one rounding, then any repair."""

    model_config = pydantic.ConfigDict(frozen=True)

    @pydantic.model_validator(mode="after")
    def _well_ordered(self) -> Self:
        names = [step.op for step in self.root]
        if (keys := [step.sort_key for step in self.root]) != sorted(set(keys)):
            raise ValueError(f"operators apply at most once each, in the order {', '.join(NAMEABLE)}")
        for kind in (Codebook, Rounding):
            if sum(isinstance(step, kind) for step in self.root) != 1:
                raise ValueError(f"there must be exactly one {kind.__name__.lower()} operator")
        if sum(isinstance(step, Hadamard) for step in self.root) > 1:
            raise ValueError("hadamard and plain_hadamard exclude each other")
        if EXCLUSIVE.issubset(names):
            raise ValueError("a trellis cannot be sparse")
        if len({step.code for step in self.root if isinstance(step, FromFile)}) > 1:
            raise ValueError("its operators must come from one file")
        if self.has(Encode) and ((format := self.format(WIDTHS[0])).outliers or format.sparse or self.repairs):
            raise ValueError("encode stores all of a matrix itself, so it takes no outliers, sparsity or repair")
        return self

    @classmethod
    def of(cls, operators: Iterable[Operator]) -> Self:
        """Puts the operators in their order."""
        return cls.model_validate(sorted(operators, key=lambda operator: operator.sort_key))

    @property
    def code(self) -> str | None:
        """The SHA-256 of the method's file, if any step comes from one."""
        return next((step.code for step in self.root if isinstance(step, FromFile)), None)

    @property
    def transforms(self) -> list[Transform]:
        return [step for step in self.root if isinstance(step, Transform)]

    @property
    def codebook(self) -> Codebook:
        return next(step for step in self.root if isinstance(step, Codebook))

    @property
    def rounding(self) -> Rounding:
        return next(step for step in self.root if isinstance(step, Rounding))

    @property
    def repairs(self) -> list[Repair]:
        return [step for step in self.root if isinstance(step, Repair)]

    def without(self, *kinds: type[Operator]) -> list[Operator]:
        """Returns the operators that are of none of these kinds."""
        return [step for step in self.root if not isinstance(step, kinds)]

    def variant(self, name: Variant) -> "Steps":
        """Returns the steps with another codebook, or made 2:4 sparse. A rule for clipping goes with its codebook."""
        if name == "own":
            return self
        if name in GROUPINGS:
            return Steps.of([*self.without(Codebook), self.codebook.model_copy(update={"group": GROUPINGS[name]})])
        if name == "sparse":  # A rotation would spread out the small weights that pruning depends on.
            return Steps.of([*self.without(Codebook, Clip, Sparse, Hadamard, RowHadamard), Sparse(), Grid(group=128)])
        return Steps.of([*self.without(Codebook, Clip, Sparse), OPERATORS[name]()])

    def native(self, target: Target, arch: Architecture, matrix: str, numbers: Numbers = "integers") -> "Steps":
        """Returns the steps with the grid replaced by another runtime's schemes for `matrix`, or the embedding."""
        grid = self.codebook
        assert isinstance(grid, Grid)
        runtime = RUNTIMES[target]
        if numbers in BLOCK_TYPES and runtime.takes_block_types(arch, matrix):
            types = GgmlTypes(schemes=BLOCK_TYPES[numbers], clip=grid.clip, widen=grid.widen)
            return Steps.of([*self.without(Codebook, Clip), types])
        schemes = runtime.schemes(arch, matrix, grid.group, numbers)
        rotation = (PlainHadamard,) if self.has(PlainHadamard) and not runtime.rotates(arch, matrix) else ()
        return Steps.of([*self.without(Codebook, *rotation), Native(schemes=schemes, clip=grid.clip, widen=grid.widen)])

    def has(self, kind: type[Operator]) -> bool:
        return any(isinstance(step, kind) for step in self.root)

    @property
    def calibrated(self) -> bool:
        """Whether any operator needs calibration text."""
        return any(step.calibrated for step in self.root)

    def format(self, bits: int | float) -> Format:
        """Returns the packed format that the steps give at `bits`."""
        bare = self.codebook.bare_format(bits)
        return functools.reduce(lambda format, step: step.shape_format(format), self.root, bare)

    def widths(self, wanted: Iterable[float] = WIDTHS) -> list[float]:
        """Returns the bits that each of `wanted` really gives: the next higher, where the codebook lacks one."""
        return list(map(self.codebook.real_bits, wanted))

    def __str__(self) -> str:
        def call(step: AnyOperator) -> str:
            name, values = step.shown()
            settings = ", ".join(f"{k}={json.dumps(v)}" for k, v in values.items())
            return f"{name}({settings})" if settings else name

        return " > ".join(map(call, self.without(Nearest) if self.has(Encode) else self.root))


class Tuning(Settings):
    """Gradient descent on the multipliers of the packed matrices' rows and columns."""

    passes: float = pydantic.Field(gt=0, le=100)  # Over the calibration text.
    rate: float = pydantic.Field(gt=0, le=1)  # Adam's first step size, as a share of each multiplier.
    # If set, distillation's rate is for a model with this KL. It grows with the root of the KL, as the errors do.
    at_kl: float = pydantic.Field(default=0, ge=0)
    least_tokens: int = pydantic.Field(default=0, ge=0)  # With a shorter calibration text, a run leaves the tuning out.
    left_out_if_default = ("at_kl", "least_tokens")


class Recipe(Settings):
    """How a model's weights are compressed."""

    # The same bits for all matrices; each its own from the profile; or by how often each expert is chosen.
    allocation: Literal["uniform", "profile", "frequency"]
    qkv: Steps
    o: Steps
    gate_up: Steps
    down: Steps
    alternatives: tuple[Alternative, ...] = ()  # What the profile may give a matrix in place of its class's codebook.
    half_bits: bool = False  # Whether a trellis may also have 2.5, 3.5, 4.5 or 5.5 bits,
    low_bits: bool = False  # and whether it may have 1 or 1.5.
    prior: str | None = None  # A formula in `PRIOR`, for factors on the losses that the profile's allocation weighs.
    salient_rows: bool = False  # Whether an embedding and a head of under 8 bits get a residual for their salient rows.
    fold: bool = False  # Whether rotations are folded into the model first.
    block_tuning: Tuning | None = None
    distillation: Tuning | None = None
    block_hook: str | None = None  # The SHA-256 of a method's file, if it has a `refine_block`,
    model_hook: str | None = None  # or a `refine_model`.
    long_calibration: bool = False  # Whether statistics come from windows as long as the context.
    first_tokens: bool = False  # Whether they also come from many tokens that each begin a sequence.
    distance_protection: bool = False  # Whether the channels of q and k count by how their error grows with distance.
    # These four are for MoEs. The second and third need the first, and that needs the profile.
    expert_allocation: bool = False  # Each expert's projections get their own options, by saliency.
    expert_protection: bool = False  # The few experts with huge outputs get more bits, and are never pruned.
    expert_pruning: bool = False  # Dropping an expert is one of the allocator's options.
    router_alignment: bool = False  # Routers are refitted to give the original's scores on the packed model's inputs.
    target: Target = OWN  # The runtime that it is confined to: see `targets`.
    numbers: Numbers = "integers"  # The formats that it may use if that is vLLM or llama.cpp.
    kept: tuple[tuple[str, Keep], ...] = ()  # The matrices that keep their published codes. The plan sets it.
    left_out_if_default = (
        "target",
        "numbers",
        "kept",
        "block_hook",
        "model_hook",
        *FURTHER_RATES,
        "salient_rows",
        "first_tokens",
    )

    @pydantic.field_validator("prior")
    @classmethod
    def _canonical(cls, prior: str | None) -> str | None:
        return None if prior is None else PRIOR.check(prior)

    @pydantic.model_validator(mode="after")
    def _tunes_on_short_text(self) -> Self:
        if self.long_calibration and self.block_tuning:
            raise ValueError("block_tuning cannot take the windows of long_calibration: its gradients would not fit")
        return self

    @pydantic.model_validator(mode="after")
    def _leaves_schemes_to_its_target(self) -> Self:
        if any(self.steps(tensors).has(Native) for tensors in CLASSES):
            raise ValueError("a recipe cannot name `native`: it takes a grid's place when c.target is another runtime")
        if any(self.steps(tensors).has(kind) for tensors in CLASSES for kind in FOR_EXL3):
            raise ValueError(f'a recipe cannot name the operators of EXL3: c.target = "{EXLLAMA}" puts them in')
        if any(self.steps(tensors).has(Keep) for tensors in CLASSES):
            raise ValueError("a recipe cannot name `keep`: the plan gives it to matrices that were published quantized")
        return self

    @pydantic.model_validator(mode="after")
    def _encodes_all_or_nothing(self) -> Self:
        codebooks = {self.steps(tensors).codebook for tensors in CLASSES}
        if any(isinstance(codebook, Encode) for codebook in codebooks):
            if len(codebooks) > 1 or self.alternatives:
                raise ValueError("a method's encode must store every class of tensor")
            if any(getattr(self, name) for name in UNREFINED):
                raise ValueError("tuning and hooks change the arrays of harness's formats, which encode does not use")
        return self

    @property
    def code(self) -> str | None:
        """The SHA-256 of the method's file, if any step or hook comes from one."""
        in_steps = (self.steps(tensors).code for tensors in CLASSES)
        return next(filter(None, (self.block_hook, self.model_hook, *in_steps)), None)

    @property
    def encoder(self) -> Encode | None:
        """The method's own codec, if the matrices are stored by one."""
        codebook = self.steps(CLASSES[0]).codebook
        return codebook if isinstance(codebook, Encode) else None

    def at_rate(self, bits_per_weight: float) -> "Recipe":
        """Returns the recipe with its encoder, if it has one, set to a budget."""
        if not self.encoder:
            return self
        encoder = Encode(code=self.encoder.code, rate=bits_per_weight)
        return self.model_copy(update={t: Steps.of([*self.steps(t).without(Encode), encoder]) for t in CLASSES})

    def steps(self, tensors: str) -> Steps:
        """Returns the operators for a class of tensor."""
        return getattr(self, tensors)

    def fitted(self, arch: Architecture, matrix: str, variant: Variant = "own") -> Steps:
        """Returns the operators that one of a model's matrices gets, aligned to its shards if it has several."""
        steps = self.steps(arch.matrices[matrix].role).variant(variant)
        if keep := dict(self.kept).get(matrix):
            steps = Steps.of([keep, Nearest()])
        if self.target == EXLLAMA:
            return Steps.of(exl3_steps.fitted(steps.root, arch, matrix))
        if self.target != OWN:
            return steps.native(self.target, arch, matrix, self.numbers)
        if arch.shards == 1:
            return steps
        aligned = partition(arch, arch.shards).cuts[matrix].aligned(steps.format(WIDTHS[0]))
        return Steps.of(step.narrowed(aligned) for step in steps.root)

    @property
    def variants(self) -> tuple[Variant, ...]:
        return ("own", *self.alternatives) if self.allocation == "profile" else ("own",)

    @property
    def has_trellis(self) -> bool:
        """Whether any matrix can get a trellis."""
        return "trellis" in self.variants or any(self.steps(tensors).has(Trellis) for tensors in CLASSES)

    @property
    def widths(self) -> tuple[float, ...]:
        """The bits that the allocator chooses among, ascending. Tables of sizes and losses have an entry for each."""
        if self.target != OWN and self.numbers in BLOCK_TYPES:
            return tuple(ggml.TYPES[name].rate for name in BLOCK_TYPES[self.numbers])
        further = [bits for name, rates in FURTHER_RATES.items() if getattr(self, name) for bits in rates]
        return tuple(sorted([*WIDTHS, *further])) if further and self.has_trellis else WIDTHS

    @property
    def by_saliency(self) -> bool:
        """Whether the allocator treats each of an MoE's experts by itself."""
        return self.allocation == "profile" and self.expert_allocation

    @property
    def sequential(self) -> bool:
        """Whether a block's codes depend on the blocks before it."""
        refits = self.block_tuning or self.block_hook or self.router_alignment or self.first_tokens
        return bool(refits) or any(self.steps(t).has(Correct) for t in CLASSES)

    def draft(self) -> "Recipe":
        """Returns the part of the recipe that treats each matrix by itself, which is what the proxy can predict."""
        steps = {tensors: Steps.of(self.steps(tensors).without(Correct)) for tensors in CLASSES}
        return self.model_copy(update=steps | UNREFINED | {"router_alignment": False, "first_tokens": False})

    def for_text(self, tokens: int) -> "Recipe":
        """Returns the recipe without any tuning for which a calibration text of so many tokens is too short."""
        tunings = {"block_tuning": self.block_tuning, "distillation": self.distillation}
        return self.model_copy(update={name: None for name, t in tunings.items() if t and tokens < t.least_tokens})

    def with_tuning(self, share: float) -> "Recipe":
        """Returns the recipe with only a share of its passes of tuning."""

        def cut(tuning: Tuning | None) -> Tuning | None:
            return tuning.model_copy(update={"passes": tuning.passes * share}) if tuning and share else None

        return self.model_copy(update={"block_tuning": cut(self.block_tuning), "distillation": cut(self.distillation)})


@contextlib.contextmanager
def reading(name: str, kind: type[InputError] = InputError) -> Iterator[None]:
    """Reports an invalid recipe as an `InputError`. `name` is a shipped recipe's, or a file's."""
    file = name if is_recipe_file(name) else f"{name}.json"
    try:
        yield
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        raise kind(f"The recipe {file} is not valid ({cause}). See docs/methods.md.") from None
    except (ValueError, RecursionError) as error:
        raise kind(f"The recipe {file} is not valid ({error}). See docs/methods.md.") from None


@contextlib.contextmanager
def of_edition(edition: int) -> Iterator[None]:
    """Has the shipped recipes' names stand for what they did in a report of that edition."""
    token = _edition.set(edition)
    try:
        yield
    finally:
        _edition.reset(token)


def shipped_file(name: str, *heirs: str) -> dict[str, Any]:
    """Returns a shipped recipe's JSON, merged into that of any recipe that it is `like`.

    `heirs` are the recipes that led to this one, by which a cycle is found.
    """
    files = {file.name.removesuffix(".json"): file for file in _SHIPPED.iterdir()}
    if name not in files:
        raise InputError(f"There is no recipe named {name!r}. {choices(name, sorted(files))} {_OR_A_FILE}")
    file = files.get(name + _ENDINGS[_edition.get()], files[name])
    with reading(name):
        if name in heirs:
            raise ValueError("it is `like` itself")
        if not isinstance(described := json.loads(file.read_bytes()), dict):
            raise ValueError("it is not an object")
    return (shipped_file(str(described.pop("like")), name, *heirs) if "like" in described else {}) | described


def shipped(name: str) -> Recipe:
    """Returns a shipped recipe's part for the weights."""
    described = {key: value for key, value in shipped_file(name).items() if key != "cache"}
    everywhere = described.pop("all", None)  # A file may give the steps that most classes share just once.
    with reading(name):
        return validated(dict.fromkeys(CLASSES, everywhere) | described)


def validated(described: dict[str, Any]) -> Recipe:
    """Returns the recipe that a file describes, with steps for each class. Raises `ValueError` if it is not valid."""
    if "target" in described:
        raise ValueError("it names a target, which is for c.target to do")
    if described.keys() & {"block_hook", "model_hook"}:
        raise ValueError("it names a hook, which a method's file defines as refine_block or refine_model")
    if "kept" in described:
        raise ValueError("it names matrices to be kept, which is for the plan to do")
    return Recipe.model_validate(described)
