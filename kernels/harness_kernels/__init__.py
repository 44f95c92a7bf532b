"""Packed low-bit formats and the kernels that run them."""

from harness_kernels.attend.api import attention, cached_attention
from harness_kernels.attend.cache import Cache, empty_cache
from harness_kernels.backends import Backend, default_backend, fallback_reason
from harness_kernels.formats import CHUNK, WIDTHS, Format, Packed, round_up
from harness_kernels.packing import dequantize, pack, take_rows
from harness_kernels.product.api import matmul
from harness_kernels.rotation import hadamard

__all__ = [
    "CHUNK",
    "WIDTHS",
    "Backend",
    "Cache",
    "Format",
    "Packed",
    "attention",
    "cached_attention",
    "default_backend",
    "dequantize",
    "empty_cache",
    "fallback_reason",
    "hadamard",
    "matmul",
    "pack",
    "round_up",
    "take_rows",
]
