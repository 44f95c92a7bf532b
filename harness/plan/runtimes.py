"""What the runtimes that a spec can target will load: their number formats, shapes and fused matrices.

vLLM's rules are those of its compressed-tensors loader, in version 0.36. llama.cpp's are those of GGUF's block types.
Its tables, and rows that are no whole super-blocks, get those whose values are a fixed set of levels times a scale.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import ClassVar, Literal

from harness.common.errors import InputError
from harness.models.architecture import Architecture
from harness.models.families import FAMILIES
from harness.models.states import KvState
from harness.models.sublayers import Attention, GatedMlp
from harness.plan import exl3_limits, gguf_limits
from harness.spec.schema import Target
from harness.storage import exl3_layout, gguf_layout
from harness_kernels import CHUNK, WIDTHS, Format, ggml, round_up

OWN: Target = "harness"
EXLLAMA: Target = "exllamav3"
GROUPS = (128, 64, 32, 0)  # Of vLLM's integers. With 0, a whole row has one scale.
MARLIN_WIDTHS = (4, 8)
# Which of vLLM's formats a recipe may use: integers of any width, those that Marlin runs, FP8, or NVFP4 beside FP8.
# Or which of llama.cpp's: all of its types, or those without a lattice, which a CPU decodes more quickly.
Numbers = Literal["integers", "marlin", "fp8", "nvfp4", "all_types", "k_types"]
_WIDE_TYPES = ("IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
BLOCK_TYPES: Mapping[Numbers, tuple[str, ...]] = {  # From the fewest bits. IQ3_S and Q3_K have one size.
    "all_types": ("IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", *_WIDE_TYPES),
    "k_types": ("Q2_K", "Q3_K", *_WIDE_TYPES),
}
FLOATS = ("fp8", "nvfp4")
HALF_STEP = 2.0**-24  # Every float16 is a multiple of this.
_BFLOAT16_MANTISSA = 7
_EMBEDDING_WIDTHS = (2, 4, 8)  # vLLM's lookup cannot read a code that lies in two words.
# The families whose embedding vLLM builds with the model's quantization, and that no MTP head shares.
_WITH_PACKED_EMBEDDING = ("llama", "mistral", "ministral3", "qwen3", "qwen3_moe", "granite")


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A runtime's number format. A weight is one of `levels` times its group's scale, which may be negative."""

    name: str
    levels: tuple[float, ...]
    block: int  # The columns in one of the runtime's blocks.
    block_bytes: int  # The size of such a block.
    group: int = 32  # 0 for a whole row, which then has a 16-bit scale beside its blocks.
    multiples: tuple[int, int] | None = None  # The range of a group's scale, in units that its block shares.
    finest: float = HALF_STEP  # Every scale is a multiple of this.
    is_float: bool = False  # Whether the runtime stores the levels as floats. Scales are then positive.
    scale_mantissa: int = _BFLOAT16_MANTISSA  # The bits of a scale after its first.

    @property
    def bits(self) -> int:
        return math.ceil(math.log2(len(self.levels)))

    @property
    def is_even(self) -> bool:
        """Whether the levels are evenly spaced, one apart."""
        return self.levels[-1] - self.levels[0] == len(self.levels) - 1

    @property
    def has_fine_scales(self) -> bool:
        """Whether a scale can be any bfloat16 that is a multiple of `finest`, and so can take a row's tuned gain."""
        return self.multiples is None and self.scale_mantissa == _BFLOAT16_MANTISSA

    @property
    def format(self) -> Format:
        """The format that holds the same values in an artifact."""
        if not self.is_even:
            return Format(self.bits, self.group, code="table")
        return Format(self.bits, self.group, symmetric=-self.levels[0] == Format(self.bits).middle)

    def nbytes(self, rows: int, columns: int) -> int:
        return rows * (-(-columns // self.block) * self.block_bytes + (0 if self.group else 2))


@dataclasses.dataclass(frozen=True)
class BlockScheme(Scheme):
    """One of ggml's types with all of its freedom. It has no `levels`: `harness_kernels.ggml` gives its values."""

    @property
    def bits(self) -> int:
        return ggml.TYPES[self.name].bits

    @property
    def format(self) -> Format:
        return Format(self.bits, code=ggml.TYPES[self.name].name)


BLOCK_SCHEMES = {name: BlockScheme(name, (), t.block, t.block_bytes, t.group) for name, t in ggml.TYPES.items()}


def _signed(bits: int) -> tuple[int, ...]:
    """Returns the signed integer levels. 8 bits lack -128, which dot products that negate a byte cannot take."""
    return tuple(range(max(-(2 ** (bits - 1)), -127), 2 ** (bits - 1)))


def _integers(bits: int, group: int) -> Scheme:
    if not group:
        return Scheme(f"int{bits}-row", _signed(bits), CHUNK, CHUNK * bits // 8, group)
    return Scheme(f"int{bits}-g{group}", _signed(bits), group, group * bits // 8 + 2, group)


def _floats(mantissa: int, largest: int, count: int) -> tuple[int, ...]:
    """Returns the integers up to `largest` that have so few bits of mantissa. Further zeros make them `count`."""
    sizes = [n for n in range(1, largest + 1) if n % 2 ** max(n.bit_length() - 1 - mantissa, 0) == 0]
    return (*(-n for n in reversed(sizes)), *[0] * (count - 2 * len(sizes)), *sizes)


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
SCHEMES: Mapping[str, Scheme] = {
    scheme.name: scheme
    for scheme in (
        *(_integers(bits, group) for bits in WIDTHS for group in GROUPS),
        # An artifact's levels are integers under 256, and its groups have 32 columns at least. So FP8 lacks the
        # fractions of E4M3, and NVFP4's groups of 16 share their scales in pairs. Its levels are twice E2M1's.
        Scheme("fp8", _floats(3, 240, 256), CHUNK, CHUNK, group=0, finest=HALF_STEP**2, is_float=True),
        Scheme("nvfp4", _floats(1, 12, 16), CHUNK, 18, is_float=True, scale_mantissa=3),
        Scheme("Q2_K", (-1.5, -0.5, 0.5, 1.5), ggml.SUPER_BLOCK, 84, multiples=(0, 15), finest=2 * HALF_STEP),
        Scheme("Q3_K", _signed(3), ggml.SUPER_BLOCK, 110, multiples=(-32, 31)),
        Scheme("IQ4_XS", _NONLINEAR, ggml.SUPER_BLOCK, 136, multiples=(-32, 31)),
        Scheme("IQ4_NL", _NONLINEAR, 32, 18),
        Scheme("Q5_0", _signed(5), 32, 22),
        Scheme("Q6_K", _signed(6), ggml.SUPER_BLOCK, 210, multiples=(-32, 31)),
        Scheme("Q8_0", _signed(8), 32, 34),
    )
}


def at_least(schemes: tuple[str, ...], bits: int) -> Scheme:
    """Returns the first of some schemes that has at least `bits` bits."""
    return next(SCHEMES[name] for name in schemes if SCHEMES[name].bits >= bits)


@functools.lru_cache(maxsize=16)
def _with_mlps_padded(arch: Architecture, multiple: int) -> Architecture:
    mlp, dense, shared = (round_up(size, multiple) for size in (arch.mlp, arch.dense_mlp, arch.shared_mlp))
    if FAMILIES[arch.family].counts_shared_experts:
        shared = arch.shared_mlp // arch.mlp * mlp
    return dataclasses.replace(arch, mlp=mlp, dense_mlp=dense, shared_mlp=shared)


class Runtime(abc.ABC):
    """Another runtime's rules for packed models. A `matrix` argument may also name the embedding or the head."""

    name: ClassVar[Target]
    export: ClassVar[str]  # The `--format` that writes its files.
    groups: ClassVar[tuple[int, ...]]  # The usual one first.

    @abc.abstractmethod
    def schemes(self, arch: Architecture, matrix: str, group: int, numbers: Numbers = "integers") -> tuple[str, ...]:
        """Returns the schemes that a matrix may have, from the fewest bits. No group is larger than `group`."""

    @abc.abstractmethod
    def objection(self, arch: Architecture) -> str | None:
        """Returns why the runtime cannot run this model at any bits, or None if it can."""

    def takes_block_types(self, arch: Architecture, matrix: str) -> bool:
        """Says whether a matrix may have `BLOCK_SCHEMES` in place of its `schemes`."""
        return False

    def padded(self, arch: Architecture) -> Architecture:
        """Returns the model as it is exported. Rows and columns of zeros fill the MLP up to whole groups."""
        return _with_mlps_padded(arch, CHUNK)

    def packs_tables(self, arch: Architecture, bits: int) -> bool:
        """Says whether the embedding and the head are packed for it, if the budget gives them so many bits."""
        return True

    def rotates(self, arch: Architecture, matrix: str) -> bool:
        """Says whether it can apply a Hadamard transform to a matrix's input."""
        return False

    def fused(self, arch: Architecture) -> tuple[tuple[str, ...], ...]:
        """Returns the matrices of a layer that must share one scheme. A matrix's experts always do."""
        return ()

    def model_wide(self, arch: Architecture) -> tuple[str, ...]:
        """Returns the matrices that must share one scheme in all layers."""
        return ()

    def readers(self, arch: Architecture) -> tuple[str, ...]:
        """Returns the programs that load its files."""
        return (self.name,)

    def longest_context(self, arch: Architecture) -> int | None:
        """Returns the context beyond which the runtime computes otherwise than the model, or None if it never does."""
        return None

    def shape(self, arch: Architecture, matrix: str) -> tuple[int, int, int]:
        """Returns a matrix's experts, rows and columns as it is exported."""
        return self.padded(arch).shapes.get(matrix, (1, arch.vocabulary, arch.tables.get(matrix, arch.hidden)))

    def _misaligned(self, arch: Architecture, devices: int = 1) -> str | None:
        """Describes the first matrix whose columns, on one of so many devices, are not whole groups."""
        if arch.hidden % CHUNK:
            return f"its hidden size is {arch.hidden}, which is no multiple of {CHUNK}"
        for name, matrix in self.padded(arch).matrices.items():
            sharing = devices if matrix.shard_axis == "columns" else 1
            if matrix.columns % (CHUNK * sharing):
                where = f" on each of {sharing} devices" if sharing > 1 else ""
                columns = f"{matrix.columns / sharing:g} columns{where}"
                return f"its matrix {name} has {columns}, which is no multiple of {CHUNK}"
        return None


class _Vllm(Runtime):
    name = "vllm"
    export = "compressed-tensors"
    groups = GROUPS

    def schemes(self, arch: Architecture, matrix: str, group: int, numbers: Numbers = "integers") -> tuple[str, ...]:
        """A group may not reach from one device's columns into the next's."""
        if matrix in arch.tables:
            return tuple(_integers(bits, math.gcd(group, arch.hidden)).name for bits in _EMBEDDING_WIDTHS)
        if numbers in FLOATS:
            return tuple(dict.fromkeys((numbers, "fp8")))
        sharing = next((names for names in self.fused(arch) if matrix in names), (matrix,))
        divided = {name for name, declared in arch.matrices.items() if declared.shard_axis == "columns"}
        local_columns = (self.shape(arch, name)[2] // (arch.shards if name in divided else 1) for name in sharing)
        if group or arch.matrices[matrix].experts:  # Of its kernels for experts, only Marlin takes whole rows.
            group = math.gcd(group or GROUPS[0], *local_columns)
        return tuple(_integers(bits, group).name for bits in (MARLIN_WIDTHS if numbers == "marlin" else WIDTHS))

    def packs_tables(self, arch: Architecture, bits: int) -> bool:
        """It can tie a head only to floats. transformers loads no packed embedding, so the usual 8 bits mean 16."""
        return bits < _EMBEDDING_WIDTHS[-1] and not arch.tied and arch.family in _WITH_PACKED_EMBEDDING

    def rotates(self, arch: Architecture, matrix: str) -> bool:
        """Its transforms take no bias and no tensor parallelism, and are only for plain linear layers."""
        declared = arch.matrices[matrix]
        layer = next(layer for layer in arch.layer_kinds if matrix in layer.matrices)
        op = layer.sublayer_of(declared).op
        is_plain = (type(op) is Attention and not op.values_from_keys) or (type(op) is GatedMlp and not arch.experts)
        return is_plain and not declared.has_bias and arch.shards == 1

    def objection(self, arch: Architecture) -> str | None:
        if any(matrix.has_bias for matrix in arch.routed):
            return (
                f"it reads the experts of the family {arch.family} in a layout of their own, which is not "
                "compressed-tensors'"
            )
        devices = arch.shards
        for op in (layer.attention for layer in arch.layer_kinds):
            is_repeated = isinstance(op.state, KvState) and not devices % op.kv_heads
            if op.heads % devices or (op.kv_heads % devices and not is_repeated):
                return (
                    f"its {op.heads} heads and {op.kv_heads} KV heads do not divide among {devices} devices "
                    "(c.hardware.count)"
                )
        return self._misaligned(arch, devices)

    def padded(self, arch: Architecture) -> Architecture:
        return _with_mlps_padded(arch, CHUNK * arch.shards)

    def fused(self, arch: Architecture) -> tuple[tuple[str, ...], ...]:
        """vLLM joins the matrices that share an input, and all of an MoE's."""
        groups = (group for layer in arch.layer_kinds for group in layer.inputs.values() if not group[0].experts)
        names = (tuple(matrix.name for matrix in group) for group in (*groups, arch.routed))
        return tuple(dict.fromkeys(group for group in names if len(group) > 1))

    def model_wide(self, arch: Architecture) -> tuple[str, ...]:
        """vLLM would take a scheme for each layer, but transformers unpacks all experts by the first that it finds."""
        return tuple(matrix.name for matrix in arch.routed)

    def readers(self, arch: Architecture) -> tuple[str, ...]:
        """transformers reads packed experts only in the families of which some checkpoints store them one by one."""
        moe = arch.layer_kinds[0].moe
        is_read = not moe or any("{e}" in tensor for layout in moe.projections for tensor in layout)
        return (self.name, "transformers") if is_read else (self.name,)


class _LlamaCpp(Runtime):
    name = "llama.cpp"
    export = "gguf"
    groups = (32,)

    def schemes(self, arch: Architecture, matrix: str, group: int, numbers: Numbers = "integers") -> tuple[str, ...]:
        """The tables share one scheme. Columns that the export reorders must move as whole blocks."""
        widths = arch.tables.values() if matrix in arch.tables else [self.shape(arch, matrix)[2]]
        if math.gcd(*widths, gguf_layout.moved_columns(arch, matrix) or 0) % ggml.SUPER_BLOCK:
            return "IQ4_NL", "Q5_0", "Q8_0"
        return "Q2_K", "Q3_K", "IQ4_XS", "Q5_0", "Q6_K", "Q8_0"

    def takes_block_types(self, arch: Architecture, matrix: str) -> bool:
        """A table's rows are looked up one by one, for which harness has only the plain schemes."""
        if matrix not in arch.matrices:
            return False
        granule = math.gcd(arch.matrices[matrix].columns, gguf_layout.moved_columns(arch, matrix) or 0)
        return granule % ggml.SUPER_BLOCK == 0

    def fused(self, arch: Architecture) -> tuple[tuple[str, ...], ...]:
        tensors = (holds for layer in arch.layer_kinds for holds in gguf_layout.matrix_tensors(arch, layer).values())
        return tuple(dict.fromkeys(tuple(holds) for holds in tensors if len(holds) > 1))

    def longest_context(self, arch: Architecture) -> int | None:
        return gguf_limits.longest_context(arch)

    def objection(self, arch: Architecture) -> str | None:
        if FAMILIES[arch.family].gguf is None:
            return f"harness writes no GGUF for the family {arch.family}"
        if setting := gguf_limits.unsupported(arch):
            return f"its config has {setting}, for which a GGUF of the family {arch.family} has no setting"
        return self._misaligned(arch)


class _Exllama(Runtime):
    name = EXLLAMA
    export = "exl3"
    groups = (0,)

    def schemes(self, arch: Architecture, matrix: str, group: int, numbers: Numbers = "integers") -> tuple[str, ...]:
        """It has no levels and scales: its one format is a trellis."""
        return ()

    def padded(self, arch: Architecture) -> Architecture:
        """Its format pads each matrix."""
        return arch

    def fused(self, arch: Architecture) -> tuple[tuple[str, ...], ...]:
        """Its kernels for experts take one rate for the matrices that read the stream."""
        readers = tuple(matrix.name for matrix in arch.routed if matrix.reads_stream)
        return exl3_layout.joined(arch) + (readers,) * bool(readers)

    def longest_context(self, arch: Architecture) -> int | None:
        return exl3_limits.longest_context(arch)

    def objection(self, arch: Architecture) -> str | None:
        return exl3_limits.objection(arch)


RUNTIMES: Mapping[str, Runtime] = {runtime.name: runtime for runtime in (_Vllm(), _LlamaCpp(), _Exllama())}


def check(target: Target, arch: Architecture) -> None:
    """Raises `InputError` if the target cannot run this model packed."""
    if target != OWN and (objection := RUNTIMES[target].objection(arch)):
        raise InputError(f'{target} cannot run this model packed: {objection}. Set c.target = "{OWN}".')


def readers(target: Target, arch: Architecture) -> list[str]:
    """Returns the programs that load a result without unpacking it first."""
    return [OWN, *(() if target == OWN else RUNTIMES[target].readers(arch))]
