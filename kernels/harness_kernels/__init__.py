"""Packed low-bit formats for quantized weights and KV caches, and the kernels that run them."""

from harness_kernels import ggml, slicing, trellis
from harness_kernels.attend.api import attention, cached_attention, slot_attention
from harness_kernels.attend.cache import CACHE_HEAD_AXIS, Cache, empty_cache
from harness_kernels.attend.sequences import HeadTransform, Slots
from harness_kernels.backends import (
    Backend,
    default_backend,
    fallback_reason,
    mosaic_missing,
    triton_missing,
    uses_pallas,
)
from harness_kernels.encode.api import ANY_STATE, best_path
from harness_kernels.formats import (
    CHUNK,
    EXL3_BLOCK,
    EXL3_RATES,
    LARGEST_LEVEL,
    RATES,
    TILE,
    WIDTHS,
    Format,
    MixedStacks,
    Packed,
    round_up,
)
from harness_kernels.kv.api import packed_attention
from harness_kernels.kv.format import CacheFormat, Codec, PackedCache
from harness_kernels.lattice.api import nearest_points
from harness_kernels.packing import PRUNED, dequantize, pack, take_rows
from harness_kernels.product import variants
from harness_kernels.product.api import matmul, matmuls, stack_by_stack
from harness_kernels.rotate.api import hadamard

__all__ = [
    "ANY_STATE",
    "CACHE_HEAD_AXIS",
    "CHUNK",
    "EXL3_BLOCK",
    "EXL3_RATES",
    "LARGEST_LEVEL",
    "PRUNED",
    "RATES",
    "TILE",
    "WIDTHS",
    "Backend",
    "Cache",
    "CacheFormat",
    "Codec",
    "Format",
    "HeadTransform",
    "MixedStacks",
    "Packed",
    "PackedCache",
    "Slots",
    "attention",
    "best_path",
    "cached_attention",
    "default_backend",
    "dequantize",
    "empty_cache",
    "fallback_reason",
    "ggml",
    "hadamard",
    "matmul",
    "matmuls",
    "mosaic_missing",
    "nearest_points",
    "pack",
    "packed_attention",
    "round_up",
    "slicing",
    "slot_attention",
    "stack_by_stack",
    "take_rows",
    "trellis",
    "triton_missing",
    "uses_pallas",
    "variants",
]
