"""Measures a model's speed at batch 1."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from harness.evaluate import timing
from harness.runtime.decoder import AnyCache, Decoder
from harness.runtime.generation import Generator, next_logits
from harness.runtime.prefill import cache_capacity
from harness_kernels.kv.format import PAGES

WARMING_TOKENS = 16
TIMED_TOKENS = 48
ROUNDS = 5
MEAN_CONTEXT = WARMING_TOKENS + TIMED_TOKENS // 2  # Of the timed tokens.
TIMED_AT_CONTEXT = max(PAGES)  # Whole pages, so that packing them has its true share of the time.

Picker = Callable[[np.ndarray], np.ndarray]  # From logits [batch, vocabulary] to the next tokens [batch].


def _greedy(logits: np.ndarray) -> np.ndarray:
    return logits.argmax(-1)


def decode_clock(generator: Generator, timed: int, warming: int, pick: Picker = _greedy) -> timing.Clock:
    """Returns a clock for one token. `warming` untimed tokens first bring the weights back into the caches."""

    def decode(logits: np.ndarray, count: int) -> np.ndarray:
        for _ in range(count):
            logits = generator.step(pick(logits))
        return logits

    def clock() -> float:
        logits = decode(generator.start(np.zeros((1, 1), np.int32)), warming - 1)
        return timing.seconds(lambda: decode(logits, timed)) / timed

    return clock


def context_clock(decoder: Decoder, context: int, pick: Picker = _greedy) -> timing.Clock:
    """Returns a clock for one token at the end of a context. There is no prefill: the work ignores what is cached."""
    first = max(context - TIMED_AT_CONTEXT, WARMING_TOKENS)
    cache = decoder.empty_cache(1, cache_capacity(first + TIMED_AT_CONTEXT))
    weights, structure = jax.tree.flatten(decoder)

    def run(weights: list[jax.Array], cache: AnyCache, token: jax.Array, at: jax.Array) -> tuple[jax.Array, AnyCache]:
        return next_logits(jax.tree.unflatten(structure, weights), cache, token, at, at + 1)

    step = jax.jit(run, donate_argnames="cache")

    def decode(start: int, count: int) -> None:
        nonlocal cache
        token = np.zeros((1, 1), np.int32)
        for position in range(start, start + count):
            logits, cache = step(weights, cache, token, position)
            token[:, 0] = pick(np.asarray(logits))

    def clock() -> float:
        decode(first - WARMING_TOKENS, WARMING_TOKENS)
        return timing.seconds(lambda: decode(first, TIMED_AT_CONTEXT)) / TIMED_AT_CONTEXT

    return clock


def prefill_clock(generator: Generator, tokens: int, vocabulary: int) -> timing.Clock:
    """Returns a clock for one token of a random prompt."""
    prompt = np.random.default_rng(0).integers(vocabulary, size=(1, tokens))
    return lambda: timing.seconds(lambda: generator.start(prompt)) / tokens


def _rates(clocks: Mapping[str, timing.Clock], rounds: int) -> dict[str, list[float]]:
    return {
        name: [1 / seconds for seconds in times] for name, times in timing.in_turns(clocks, rounds, warm=True).items()
    }


def decode_rates(decoders: Mapping[str, Decoder]) -> dict[str, list[float]]:
    """Returns each decoder's tokens per second in each round."""
    generators = {name: Generator(decoder, WARMING_TOKENS + TIMED_TOKENS) for name, decoder in decoders.items()}
    clocks = {name: decode_clock(generator, TIMED_TOKENS, WARMING_TOKENS) for name, generator in generators.items()}
    return _rates(clocks, ROUNDS)


def bandwidths(devices: int) -> list[float]:
    """Returns, for each round, the total memory bandwidth of so many devices like the first, in bytes per second."""
    return [devices / seconds for seconds in timing.in_turns({0: timing.byte_clock()}, ROUNDS)[0]]


def rates_at(decoders: Mapping[str, Decoder], context: int, rounds: int = ROUNDS) -> dict[str, list[float]]:
    """Like `decode_rates`, with `context` tokens in each decoder's cache."""
    return _rates({name: context_clock(decoder, context) for name, decoder in decoders.items()}, rounds)
