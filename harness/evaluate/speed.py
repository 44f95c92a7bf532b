"""A model's speed at batch 1."""

from collections.abc import Mapping

import numpy as np

from harness.evaluate import timing
from harness.models.decoder import Decoder
from harness.models.generation import Generator

WARMING_TOKENS = 16
TIMED_TOKENS = 48
ROUNDS = 5


def decode_clock(generator: Generator, timed: int, warming: int) -> timing.Clock:
    """For a greedy token. The `warming` ones before are untimed, and bring the weights back into the caches."""

    def decode(logits: np.ndarray, count: int) -> np.ndarray:
        for _ in range(count):
            logits = generator.step(logits.argmax(-1))
        return logits

    def clock() -> float:
        logits = decode(generator.start(np.zeros((1, 1), np.int32)), warming - 1)
        return timing.seconds(lambda: decode(logits, timed)) / timed

    return clock


def prefill_clock(generator: Generator, tokens: int, vocabulary: int) -> timing.Clock:
    """For a token of a random prompt."""
    prompt = np.random.default_rng(0).integers(vocabulary, size=(1, tokens))
    return lambda: timing.seconds(lambda: generator.start(prompt)) / tokens


def decode_rates(decoders: Mapping[str, Decoder]) -> dict[str, list[float]]:
    """Tokens per second in each round."""
    generators = {name: Generator(decoder, WARMING_TOKENS + TIMED_TOKENS) for name, decoder in decoders.items()}
    clocks = {name: decode_clock(generator, TIMED_TOKENS, WARMING_TOKENS) for name, generator in generators.items()}
    return {name: [1 / one for one in times] for name, times in timing.in_turns(clocks, ROUNDS, warm=True).items()}
