"""The HTTP routes, and who may use them."""

import asyncio
import hmac
import ipaddress
import json
import re
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from harness.errors import InputError
from harness.quantities import MIB, format_size
from harness.serve import requests
from harness.serve.engine import Engine, Event, Order, joined
from harness.serve.model import Model
from harness.serve.replies import ChatWriter, CompletionWriter, Json, Writer
from harness.serve.requests import ApiError
from harness.serve.worker import Mailbox, Worker

LARGEST_BODY = 4 * MIB


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def application(model: Model, name: str, *, key: str | None, local: bool) -> Starlette:
    """`local` says that it listens on a loopback address."""
    service = _Service(model, name, key, local)
    routes = [
        Route("/health", service.health),
        Route("/v1/models", service.models),
        Route("/v1/models/{name:path}", service.one_model),
        Route("/v1/completions", service.completions, methods=["POST"]),
        Route("/v1/chat/completions", service.chat, methods=["POST"]),
    ]
    handlers = dict.fromkeys((ApiError, InputError, HTTPException, ClientDisconnect, Exception), _error_response)
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lambda _: service.worker.running())


async def _error_response(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        message, headers = f"{error.detail}: {request.method} {request.scope['path']}", error.headers
        error = ApiError(f"{message}. The API is under /v1.", status=error.status_code)
    elif isinstance(error, InputError | ClientDisconnect):
        error = ApiError(str(error))
    elif not isinstance(error, ApiError):
        error = ApiError("The server failed. Its log has the cause.", status=500)
    return JSONResponse(error.body, error.status, headers)


def _host(request: Request) -> str:
    """Starlette's own would be the server's address if it dislikes the header."""
    return re.sub(r":\d+$", "", request.headers.get("host", "localhost")).strip("[]").lower()


async def _body(request: Request) -> bytes:
    # A web page may post other types to any address without asking.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("Send the header Content-Type: application/json.", status=415)
    too_large = ApiError(f"The body is over the limit of {format_size(LARGEST_BODY)}.", status=413)
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > LARGEST_BODY:
            raise too_large
    return bytes(body)


async def _events(mailbox: Mailbox, orders: int) -> AsyncIterator[Event]:
    while orders:
        if (event := await mailbox.get()) is None:
            raise ApiError("The request was cancelled.", status=499)
        if event.error:
            raise ApiError(event.error, status=500)
        orders -= event.is_last
        yield event


def _frame(data: Json | None) -> str:
    """The JSON is ASCII, since some clients also split lines at Unicode's other line ends."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n" if data else ""


class _Service:
    def __init__(self, model: Model, name: str, key: str | None, local: bool) -> None:
        self._model, self._name, self._key, self._local = model, name, key, local
        self.worker = Worker(Engine(model.batch, model.tokenizer))
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "harness"}
        self._card["max_model_len"] = model.context
        self._watchers: set[asyncio.Task[None]] = set()  # The loop itself holds a task only weakly.

    async def health(self, request: Request) -> Response:
        return JSONResponse(self.worker.load, 503 if self.worker.is_broken else 200)

    async def models(self, request: Request) -> Response:
        self._admit(request)
        return JSONResponse({"object": "list", "data": [self._card]})

    async def one_model(self, request: Request) -> Response:
        self._admit(request)
        self._check_name(request.path_params["name"])
        return JSONResponse(self._card)

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, requests.Completion, CompletionWriter)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, requests.Chat, ChatWriter)

    def _admit(self, request: Request) -> None:
        if self._key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if (
                not hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
                or scheme.lower() != "bearer"
            ):
                message = "The key is wrong or missing. Send it as Authorization: Bearer KEY."
                raise ApiError(message, status=401, code="invalid_api_key")
        elif self._local and not is_loopback(_host(request)):
            # A web page whose name is made to point at this machine would otherwise count as its own user.
            raise ApiError("Without a key, this server answers only to localhost or a loopback address.", status=403)

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self._name):
            message = f"The model {name[:100]!r} does not exist. This server has {self._name!r}."
            raise ApiError(message, status=404, param="model", code="model_not_found")

    async def _answer(
        self, request: Request, kind: type[requests.Body], write: Callable[[Any, Model, str], Writer]
    ) -> Response:
        self._admit(request)
        body = await asyncio.to_thread(kind.parse, await _body(request))
        self._check_name(body.model)
        writer = await asyncio.to_thread(write, body, self._model, self._name)
        events = _events(self.worker.submit(writer.orders), len(writer.orders))
        watcher = asyncio.create_task(self._cancel_on_leaving(request, writer.orders))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._stream(writer, events), headers=headers, media_type="text/event-stream")
        by_order: dict[Order, list[Event]] = {order: [] for order in writer.orders}
        async for event in events:
            by_order[event.order].append(event)
        return await asyncio.to_thread(lambda: JSONResponse(writer.whole(map(joined, by_order.values()))))

    async def _cancel_on_leaving(self, request: Request, orders: list[Order]) -> None:
        """ASGI reports a disconnection when the client leaves, and also once the response is complete."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.worker.cancel(orders)

    @staticmethod
    async def _stream(writer: Writer, events: AsyncIterator[Event]) -> AsyncIterator[str]:
        try:
            async for event in events:
                if frame := _frame(writer.chunk(event)):
                    yield frame
            yield _frame(writer.last_chunk()) + "data: [DONE]\n\n"
        except ApiError as error:
            yield _frame(error.body)
