"""Prompts are read in chunks of one size, so that one compiled program serves any length."""

from harness_kernels import round_up

PREFILL_CHUNK = 128
FUSED_CHUNK = 512  # The fused layers skip padding, so a long chunk costs a short prompt nothing.
CHUNK_ROWS = 512  # Of tokens, in a streamed layer: one compiled shape serves any number.
_LARGEST_TILE = 128


def cache_capacity(positions: int) -> int:
    """Unless the layers are fused, the last chunk is written whole, padding included."""
    return round_up(positions, PREFILL_CHUNK)


def prefill_chunk(capacity: int, fused: bool) -> int:
    return min(FUSED_CHUNK, capacity) if fused else PREFILL_CHUNK


def expert_tiles(choices: int, experts: int) -> tuple[int, int]:
    """How many tiles hold any routing of so many choices, with one expert to a tile; and their size."""
    if choices <= experts:
        return choices, 1
    size = min(1 << (choices // experts // 2).bit_length(), _LARGEST_TILE)
    return (choices + experts * (size - 1)) // size, size
