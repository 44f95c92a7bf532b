"""Continuous batching: generations wait for a slot, are prefilled, and then decode together."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence

from harness.common.errors import FaultError
from harness.runtime.batch import Batch
from harness.serve.decoding import RunningRequest
from harness.serve.generation_request import Event, GenerationRequest, joined
from harness.serve.scheduler import Scheduler
from harness.serve.speculation.speculator import Speculator
from harness.storage.tokenizer import Tokenizer


class Engine:
    """Generates replies for `serve`, `chat`, `generate` and `score`. Only one thread may use it."""

    def __init__(self, batch: Batch, tokenizer: Tokenizer, speculator: Speculator | None = None) -> None:
        self._batch = batch
        self._speculator = speculator
        self._tokenizer = tokenizer
        self._scheduler = Scheduler()
        self._preempted: dict[GenerationRequest, RunningRequest] = {}

    @property
    def running(self) -> Mapping[GenerationRequest, RunningRequest]:
        """The generations that have a slot."""
        return self._scheduler.running

    @property
    def is_busy(self) -> bool:
        """Whether a step has anything to do."""
        return self._scheduler.has_work

    def submit(self, generations: Iterable[GenerationRequest], client: str = "") -> None:
        """Queues the generations of one request. `scheduler` says how requests and clients share the slots."""
        self._scheduler.add(generations, client)

    def pause(self, generations: Iterable[GenerationRequest], paused: bool = True) -> None:
        """Stops work on the request of these generations, or resumes it. Meanwhile others may take its slots."""
        self._scheduler.pause(generations, paused)

    def cancel(self, generations: Iterable[GenerationRequest]) -> None:
        """Ends generations, whether they run or wait, and frees their slots."""
        for generation in generations:
            if reply := self.running.get(generation):
                self._batch.release(reply.slot)
            self._preempted.pop(generation, None)
            self._scheduler.remove(generation)

    def abandon(self, error: str) -> list[Event]:
        """Ends every generation with an error and resets the batch. Call it after `step` has raised."""
        events = [Event(generation=generation, error=error) for generation in self._scheduler.generations]
        self._scheduler = Scheduler()
        self._preempted = {}
        self._batch.reset()
        if self._speculator:
            self._speculator.reset()
        return events

    def step(self) -> list[Event]:
        """Prefills about one chunk of prompts, and decodes a token for each reply that has been prefilled.

        A reply that decodes alone may get several, by speculation. If no reply was decoding before, the step ends with
        the prefill, so that a first token does not wait for the second.
        """
        events = list[Event]()
        was_decoding = any(not reply.is_prefilling for reply in self._scheduler.active())
        budget = self._batch.chunk
        while budget > 0:
            self._admit()
            if not (reply := self._scheduler.next_to_prefill()):
                break
            before = reply.cached
            event = reply.prefill()
            budget -= max(reply.cached - before, 1)
            events += self._release_finished([event])
        if events and not was_decoding:
            return events
        decoding = [reply for reply in self._scheduler.active() if not reply.is_prefilling]
        if self._speculator and len(decoding) == 1 and not decoding[0].is_replaying:
            events += self._release_finished(self._speculator.step(decoding[0]))
        elif decoding:
            logits = self._batch.step([reply.slot for reply in decoding], [reply.next_input for reply in decoding])
            events += self._release_finished([reply.advance(row) for reply, row in zip(decoding, logits, strict=True)])
        return events

    def stream(self, generation: GenerationRequest) -> Generator[Event, None, None]:
        """Yields a generation's events as they come. Closing the iterator ends the reply.

        The caller must have the engine to itself. A step that only prefills yields an empty event, so that the caller
        can stop there too.
        """
        self.submit([generation])
        try:
            while generation in self._scheduler:
                yield from self._checked_step() or [Event(generation=generation)]
        finally:
            self.cancel([generation])

    def complete(self, generations: Sequence[GenerationRequest]) -> Iterator[Event]:
        """Yields each generation's whole reply, in order. The caller must have the engine to itself."""
        events: dict[GenerationRequest, list[Event]] = {generation: [] for generation in generations}
        self.submit(generations)
        try:
            for generation in generations:
                while generation in self._scheduler:
                    for event in self._checked_step():
                        events[event.generation].append(event)
                yield joined(events.pop(generation))
        finally:
            self.cancel(generations)

    def _checked_step(self) -> list[Event]:
        events = self.step()
        if error := next((event.error for event in events if event.error), None):
            raise FaultError(error)
        return events

    def _admit(self) -> None:
        """Gives slots to waiting generations."""
        while admission := self._scheduler.next_admission(slot_is_free=bool(self._batch.free)):
            generation, preempted = admission
            if preempted:
                self._preempted[preempted] = self.running[preempted]
                self._batch.release(self.running[preempted].slot)
                self._scheduler.preempted(preempted)
            reply = self._preempted.pop(generation, None) or RunningRequest(generation, self._batch, self._tokenizer)
            reply.take_slot()
            self._scheduler.started(reply)

    def _release_finished(self, results: Iterable[Event | None]) -> list[Event]:
        """Returns the events among the results, and frees the slots of the generations that they end."""
        events = [event for event in results if event]
        self.cancel(event.generation for event in events if event.is_last)
        return events
