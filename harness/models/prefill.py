"""Prompts are read in chunks of one size, so that one compiled program serves any length."""

from harness_kernels import round_up

PREFILL_CHUNK = 128


def cache_capacity(positions: int) -> int:
    """The last chunk is written whole, padding included."""
    return round_up(positions, PREFILL_CHUNK)
