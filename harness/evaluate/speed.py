"""Decoding speed at batch 1."""

import time
from collections.abc import Mapping

import numpy as np

from harness.models.decoder import Decoder
from harness.models.generation import Generator

PROMPT_TOKENS = 16
TIMED_TOKENS = 48
ROUNDS = 5


def decode_rates(decoders: Mapping[str, Decoder]) -> dict[str, list[float]]:
    """Tokens per second in each round. The models take turns, so that a busy moment slows them alike."""
    generators = {name: Generator(decoder, PROMPT_TOKENS + TIMED_TOKENS) for name, decoder in decoders.items()}
    rates: dict[str, list[float]] = {name: [] for name in decoders}
    for _ in range(ROUNDS):
        for name, generator in generators.items():
            logits = generator.start(np.zeros((1, 1), np.int32))
            for token in range(1, PROMPT_TOKENS):  # Untimed: compilation, and bringing the weights back in.
                logits = generator.step(np.array([token % logits.shape[1]]))
            started = time.perf_counter()
            for _ in range(TIMED_TOKENS):
                logits = generator.step(logits.argmax(-1))
            rates[name].append(TIMED_TOKENS / (time.perf_counter() - started))
    return rates
