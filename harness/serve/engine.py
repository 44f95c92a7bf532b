"""Continuous batching: orders wait for a slot, have their prompts read, and then decode with whoever else is there."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from harness.errors import FaultError
from harness.models.batch import Batch
from harness.models.tokenizer import TextStream, Tokenizer
from harness.serve.sampling import Sampler, Sampling, Score, score
from harness.serve.stops import StopFilter

Finish = Literal["stop", "length"]

_NOT_FINITE = "The model computed logits that are not finite. Check this machine's kernels with `harness bench`."


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Order:
    """One reply to write. The prompt is not empty, and the context holds all tokens but the very last."""

    prompt: Sequence[int]
    limit: int  # 0 only scores the prompt.
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    stops: Sequence[str] = ()
    ignore_eos: bool = False
    continues: bool = True  # Whether the reply's text follows on from the prompt's, or is a text of its own.
    top: int | None = None  # If set, the reply's tokens are scored, each with so many of the likeliest.
    scored: int = 0  # So are this many tokens at the prompt's end. Its first token cannot be.
    matcher: Any = None  # An llguidance matcher, whose grammar the reply keeps to. It is not changed.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Event:
    """News of an order. Its last event has a `finish` or an `error`."""

    order: Order
    text: str = ""
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Score] = ()  # In the first event.
    finish: Finish | None = None
    error: str | None = None
    written: int = 0  # Tokens so far.
    reused: int = 0  # Tokens of the prompt that were in the cache already.

    @property
    def is_last(self) -> bool:
        return bool(self.finish or self.error)


def joined(events: Sequence[Event]) -> Event:
    """All events of one order as one."""
    return dataclasses.replace(
        events[-1],
        text="".join(event.text for event in events),
        scores=[one for event in events for one in event.scores],
        prompt_scores=events[0].prompt_scores,
    )


class _Reply:
    """An order that has a slot."""

    def __init__(self, order: Order, batch: Batch, tokenizer: Tokenizer) -> None:
        self.order, self._batch = order, batch
        self._inputs = order.prompt if order.limit else order.prompt[:-1]
        self._first_scored = len(order.prompt) - order.scored
        self.slot = batch.claim(order.prompt[: self._first_scored - 1])
        self._reused = batch.length(self.slot)
        self.token: int | None = None  # The latest, which is not in the cache yet. None while the prompt is read.
        self._prompt_scores: list[Score] = []
        self._written = self._characters = 0
        self._sampler, self._filter = Sampler(order.sampling, order.prompt), StopFilter(order.stops)
        self._text = TextStream(tokenizer, order.prompt if order.continues else ())
        self._matcher = order.matcher and order.matcher.deep_copy()
        # Special tokens leave no text in which their names could be found.
        self._ends = {tokenizer.special_tokens[stop] for stop in order.stops if stop in tokenizer.special_tokens}
        self._ends |= set() if order.ignore_eos else tokenizer.stop_tokens

    def read(self) -> Event | None:
        """Reads a chunk of the prompt. The last one brings the first event."""
        order, start = self.order, self._batch.length(self.slot)
        if start == len(self._inputs):
            return self._event(finish="length")
        logits, states = self._batch.read(self.slot, self._inputs)
        end = self._batch.length(self.slot)
        first, last = max(start, self._first_scored - 1), min(end, len(order.prompt) - 1)
        if first < last:
            rows = self._batch.logits(np.asarray(states)[first - start : last - start])
            for row, token in zip(rows, order.prompt[first + 1 : last + 1], strict=True):
                if not np.isfinite(row).all():
                    return self._failure()
                self._prompt_scores.append(score(row, token, order.top or 0))
        if end < len(self._inputs):
            return None
        return self.write(logits) if order.limit else self._event(finish="length")

    def write(self, logits: np.ndarray) -> Event:
        order, matcher = self.order, self._matcher
        if not np.isfinite(logits).all():
            return self._failure()
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(logits)] > 0 if matcher else None
        self.token = token = self._sampler.draw(logits, allowed)
        if matcher and not matcher.consume_token(token):
            problem = matcher.get_error().partition("\n")[0]
            return self._event(error=f"The reply cannot be held to its format: {problem}")
        self._written += 1
        shown = token not in self._ends
        scores = [score(logits, token, order.top, self._characters)] if shown and order.top is not None else []
        ended = not shown or bool(matcher and matcher.is_stopped())
        last = ended or self._written == order.limit
        piece = (self._text.add(token) if shown else "") + (self._text.flush() if last else "")
        self._characters += len(piece)
        text = self._filter.add(piece, last=last)
        finish = "stop" if ended or self._filter.stopped else "length" if last else None
        return self._event(text=text, scores=scores, finish=finish)

    def _failure(self) -> Event:
        self._batch.scrub(self.slot)
        return self._event(error=_NOT_FINITE)

    def _event(self, **news: Any) -> Event:
        scores, self._prompt_scores = self._prompt_scores, []
        return Event(order=self.order, prompt_scores=scores, written=self._written, reused=self._reused, **news)


class Engine:
    """Only one thread may use it."""

    def __init__(self, batch: Batch, tokenizer: Tokenizer) -> None:
        self._batch, self._tokenizer = batch, tokenizer
        self.waiting: collections.OrderedDict[Order, None] = collections.OrderedDict()
        self.running: dict[Order, _Reply] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.running)

    def submit(self, orders: Iterable[Order]) -> None:
        self.waiting.update(dict.fromkeys(orders))

    def cancel(self, orders: Iterable[Order]) -> None:
        for order in orders:
            self.waiting.pop(order, None)
            if reply := self.running.pop(order, None):
                self._batch.release(reply.slot)

    def abandon(self, error: str) -> list[Event]:
        """After `step` has raised: ends every order, and starts afresh."""
        events = [Event(order=order, error=error) for order in {**self.running, **self.waiting}]
        self.running.clear()
        self.waiting.clear()
        self._batch.reset()
        return events

    def step(self) -> list[Event]:
        """Reads about a chunk of prompts, first come first served, and writes a token for all that have been read."""
        events, budget = list[Event](), self._batch.chunk
        while budget > 0 and (reply := self._reader()):
            before = self._batch.length(reply.slot)
            event = reply.read()
            budget -= max(self._batch.length(reply.slot) - before, 1)
            events += self._noted([event] if event else [])
        if writing := {reply: reply.token for reply in self.running.values() if reply.token is not None}:
            logits = self._batch.step([reply.slot for reply in writing], list(writing.values()))
            events += self._noted([reply.write(row) for reply, row in zip(writing, logits, strict=True)])
        return events

    def complete(self, orders: Sequence[Order]) -> Iterator[Event]:
        """For a caller that has the engine to itself: each order's whole reply, in their order."""
        events: dict[Order, list[Event]] = {order: [] for order in orders}
        self.submit(orders)
        try:
            for order in orders:
                while order in self.waiting or order in self.running:
                    for event in self.step():
                        if event.error:
                            raise FaultError(event.error)
                        events[event.order].append(event)
                yield joined(events.pop(order))
        finally:
            self.cancel(orders)

    def _reader(self) -> _Reply | None:
        reply = next((reply for reply in self.running.values() if reply.token is None), None)
        if reply is None and self.waiting and self._batch.free:
            order = next(iter(self.waiting))
            reply = self.running[order] = _Reply(order, self._batch, self._tokenizer)
            del self.waiting[order]
        return reply

    def _noted(self, events: list[Event]) -> list[Event]:
        self.cancel(event.order for event in events if event.is_last)
        return events
