"""Guesses a text's next tokens: from an earlier place in the same text, or by a small draft model."""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from harness.runtime.batch import Batch

_LONGEST_MATCH = 32  # Tokens. A longer one says no more about what follows it.
_CONFIDENCE_LEVELS = 10


class Evidence(NamedTuple):
    """What a guess rests on. Guesses with the same evidence are right about equally often."""

    source: Literal["lookup", "draft"]
    prior: float  # The chance of being right, before any such guess has been checked.


class Guess(NamedTuple):
    token: int
    evidence: Evidence


def _match_evidence(length: int) -> Evidence:
    """Returns the evidence of a match of so many tokens. Lengths between two powers of two count alike."""
    rounded = 1 << (min(length, _LONGEST_MATCH).bit_length() - 1)
    return Evidence("lookup", rounded / (rounded + 3))


def looked_up(text: np.ndarray, count: int) -> list[Guess]:
    """Returns what followed the longest earlier match of a text's last tokens; of equal matches, the latest."""
    ends = np.flatnonzero(text[:-1] == text[-1])
    if not len(ends):
        return []
    length = 1
    while length < _LONGEST_MATCH:
        longer = ends[ends >= length]
        longer = longer[text[longer - length] == text[-1 - length]]
        if not len(longer):
            break
        ends = longer
        length += 1
    # A match that runs into the text's end is a repetition, which is taken to go on.
    following = itertools.islice(itertools.cycle(text[ends[-1] + 1 :][:count].tolist()), count)
    return [Guess(token, _match_evidence(length + i)) for i, token in enumerate(following)]


class DraftModel:
    """A small model with the served model's tokenizer. It guesses its own likeliest tokens."""

    def __init__(self, batch: Batch, vocabulary: int, context: int) -> None:
        """`batch` has one slot. `vocabulary` counts the tokens that both models have."""
        self.batch = batch
        self._vocabulary = vocabulary
        self._context = context

    def catch_up(self, text: np.ndarray, room: int) -> bool:
        """Prefills one more chunk of a text, but for its last tokens. Returns whether `guesses` can follow.

        They cannot if `room` more tokens would pass the draft's context, or if the text has a token that it lacks.
        """
        if len(text) + room > self._context or text.max() >= self._vocabulary:
            return False
        if not self.batch.free:
            self.batch.release(0)
        before_last = text[:-1].tolist()
        slot = self.batch.claim(before_last)
        missing = len(before_last) - self.batch.length(slot)
        if missing == 1:  # The last guess of a round that had them all right.
            self.batch.step([slot], before_last[-1:])
        elif missing:
            self.batch.read(slot, before_last)
        return self.batch.length(slot) == len(before_last)

    def guesses(self, last: int) -> Iterator[Guess]:
        """Yields guesses of what follows a text's `last` token. Each takes a step of the draft model."""
        while True:
            logits = self.batch.step([0], [last])[0, : self._vocabulary]
            if not np.isfinite(logits).all():
                self.batch.scrub(0)
                return
            last = int(logits.argmax())
            probability = 1 / np.exp(logits - logits[last]).sum()
            level = min(int(probability * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)
            yield Guess(last, Evidence("draft", (level + 0.5) / _CONFIDENCE_LEVELS))
