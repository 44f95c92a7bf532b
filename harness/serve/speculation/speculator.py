"""Decodes several tokens of a reply in one step, where its next tokens can be guessed.

The reply draws each token from the model's own logits with its own random numbers, as it would without guesses. A right
guess only means that the logits after it are there already. So the text is the same at any temperature.
"""

import dataclasses
import time
from collections.abc import Callable

import numpy as np

from harness.runtime.batch import CHECKED_TOKENS, Batch
from harness.serve.decoding import RunningRequest
from harness.serve.generation_request import Event
from harness.serve.speculation.guesses import DraftModel, Guess, looked_up
from harness.serve.speculation.payoff import Payoff

_MOST_CHECKS_IN_A_ROW = 32  # Then comes a plain step, since its time grows with the context.
_RETRY_STEPS = 256  # After so many plain steps in a row, the costs that ruled out guessing are measured anew.


@dataclasses.dataclass
class Tally:
    """Counts a speculator's work."""

    steps: int = 0
    checked: int = 0  # Guesses.
    accepted: int = 0


class Speculator:
    """Takes the decoding steps of a reply that has the batch to itself. Several replies share the matmuls anyway."""

    def __init__(
        self, batch: Batch, draft: DraftModel | None = None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._batch = batch
        self._draft = draft
        self._clock = clock
        self._payoff = Payoff()
        self._streak = 0  # Of checks, or if negative of plain steps.
        # The seconds that guesses must be seen to save before their check is worth compiling. A draft is asked for.
        self._to_earn: float | None = 0.0 if draft else None
        self.tally = Tally()

    def compile(self) -> None:
        """Runs each of its programs once. All slots must be free."""
        slot = self._batch.claim(())
        self._batch.check(slot, [0, 0])
        self._batch.release(slot, forget=True)
        self._to_earn = 0.0
        if self._draft:
            self.reset()
            self._draft.batch.compile()

    def reset(self) -> None:
        """Makes the draft model's cache anew, as `Batch.reset` does."""
        if self._draft:
            self._draft.batch.reset()

    def step(self, reply: RunningRequest) -> list[Event]:
        """Decodes one or more tokens of a reply, and returns their events."""
        text = reply.text_tokens
        most = min(CHECKED_TOKENS, reply.tokens_left) - 1 if self._batch.has_room_to_check(reply.slot) else 0
        found = looked_up(text, most) if most else []
        guesses, drafted = self._chosen(text, found, most)
        began = self._clock()
        inputs = [reply.next_input, *(guess.token for guess in guesses)]
        logits = self._batch.check(reply.slot, inputs) if guesses else self._batch.step([reply.slot], inputs)
        seconds = self._clock() - began

        events: list[Event] = []
        for row, token in zip(logits, inputs, strict=True):
            if events and (events[-1].is_last or reply.next_input != token):
                break
            events.append(reply.sample(row))
        self._batch.drop_after(reply.slot, len(text) - 1 + len(events))

        written = reply.text_tokens[len(text) :].tolist()
        self._payoff.note_check(len(guesses), seconds)
        self._payoff.note_outcome(found, written)
        self._payoff.note_outcome(drafted, written)
        self._note_step(len(guesses), len(events) - 1)
        self._earn(found, written, seconds)
        return events

    def _chosen(self, text: np.ndarray, found: list[Guess], most: int) -> tuple[list[Guess], list[Guess]]:
        """Returns the guesses to check, and all that the draft model made."""
        payoff = self._payoff
        if self._to_earn != 0 or not payoff.step_seconds.is_settled or self._streak >= _MOST_CHECKS_IN_A_ROW:
            return [], []
        count, gain = payoff.best_count(found)
        if not (self._draft and payoff.draft_gain(most) > gain and self._draft.catch_up(text, most)):
            return found[:count], []
        drafted: list[Guess] = []
        began = self._clock()
        for guess in self._draft.guesses(int(text[-1])):
            drafted.append(guess)
            payoff.note_draft(self._clock() - began)
            began = self._clock()
            if len(drafted) == most or payoff.next_draft_gain(drafted) <= 0:
                break
        drafted_count, drafted_gain = payoff.best_count(drafted)
        return drafted[:drafted_count] if drafted_gain > gain else found[:count], drafted

    def _note_step(self, checked: int, accepted: int) -> None:
        self.tally.steps += 1
        self.tally.checked += checked
        self.tally.accepted += accepted
        self._streak = max(self._streak, 0) + 1 if checked else min(self._streak, 0) - 1
        if self._streak <= -_RETRY_STEPS:
            self._streak = 0
            self._payoff.forget_costs()

    def _earn(self, found: list[Guess], written: list[int], seconds: float) -> None:
        """Counts what a guess would have saved, while the check is not compiled.

        The very first step compiles its own program, so its time says what that takes.
        """
        if self._to_earn is None:
            self._to_earn = seconds
        elif self._to_earn and self._payoff.step_seconds.is_settled and self._payoff.best_count(found)[0]:
            saved = ([found[0].token] == written) - self._payoff.check_cost(1)
            self._to_earn = max(self._to_earn - saved * self._payoff.step_seconds.usual, 0.0)
