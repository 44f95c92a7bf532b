"""Runs the engine on a thread of its own, for requests on an event loop."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable, Sequence

from harness.serve.engine import Engine, Event, Order
from harness.serve.requests import ApiError

MOST_ORDERS = 1024  # Running and waiting.

Mailbox = asyncio.Queue[Event | None]  # None says that the orders were cancelled.

_FAILED = "The model failed. The server's log has the cause."


class Worker:
    """Its methods are for the event loop's thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._mailboxes: dict[Order, Mailbox] = {}
        self.is_broken = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        thread = threading.Thread(target=self._work, args=[asyncio.get_running_loop()], name="engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._errands.put(None)
            await asyncio.to_thread(thread.join)

    @property
    def load(self) -> dict[str, int]:
        running = len(self._engine.running)
        return {"running": running, "waiting": max(len(self._mailboxes) - running, 0)}

    def submit(self, orders: Sequence[Order]) -> Mailbox:
        """Returns the place where the orders' events will arrive."""
        if self.is_broken:
            raise ApiError(_FAILED, status=500)
        if len(self._mailboxes) + len(orders) > MOST_ORDERS:
            message = f"The server takes {MOST_ORDERS} choices at a time. Try again later."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        mailbox: Mailbox = asyncio.Queue()
        self._mailboxes |= dict.fromkeys(orders, mailbox)
        self._errands.put(lambda: self._engine.submit(orders))
        return mailbox

    def cancel(self, orders: Sequence[Order]) -> None:
        """Those that have ended are left alone."""
        for order in orders:
            if mailbox := self._mailboxes.pop(order, None):
                mailbox.put_nowait(None)
        self._errands.put(lambda: self._engine.cancel(orders))

    def _deliver(self, events: Sequence[Event]) -> None:
        for event in events:
            if mailbox := self._mailboxes.get(event.order):
                mailbox.put_nowait(event)
                if event.is_last:
                    del self._mailboxes[event.order]

    def _give_up(self) -> None:
        self.is_broken = True
        self._deliver([Event(order=order, error=_FAILED) for order in self._mailboxes])

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while self._run_errands():
                try:
                    events = self._engine.step()
                except Exception:
                    logging.exception("A step failed. Its requests are ended, and the caches are made anew.")
                    events = self._engine.abandon(_FAILED)
                loop.call_soon_threadsafe(self._deliver, events)
        except BaseException:  # Not even new caches can be had. Nobody must be left waiting.
            loop.call_soon_threadsafe(self._give_up)
            raise

    def _run_errands(self) -> bool:
        """Waits until there is a step to take. False if it is time to end."""
        while not (self._engine.is_busy and self._errands.empty()):
            if (errand := self._errands.get()) is None:
                return False
            errand()
        return True
