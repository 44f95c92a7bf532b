"""Text that the model writes itself, so that a run needs no data set."""

import numpy as np

from harness import progress
from harness.models import generation
from harness.models.decoder import Decoder

BATCH = 16


def write(decoder: Decoder, start_token: int, window: int, rng: np.random.Generator, title: str) -> np.ndarray:
    """[BATCH, window] tokens sampled at temperature 1, each from the start of a document."""
    generator = generation.Generator(decoder, window, BATCH)
    tokens = [np.full(BATCH, start_token, np.int32)]
    for _ in progress.track(range(window), title):
        tokens.append(generation.sample(generator.step(tokens[-1]), rng).astype(np.int32))
    return np.stack(tokens[1:], axis=1)
