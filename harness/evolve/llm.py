"""Language models that answer in JSON: one in this process, any OpenAI-compatible server, or a recording."""

import asyncio
import dataclasses
import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pydantic

from harness import spec
from harness.errors import InputError
from harness.quantities import MIB, format_size

_SERVER_REPLY_TOKENS = 4096  # A thinking model spends most of them before it answers.
_SHORTEST_KEY = 12  # A shorter one may be a word that a reply needs.
_BUSY = (429, 502, 503, 504)
_PAUSES = (4.0, 60.0)  # The first and the longest, in seconds.
_LONGEST_REPLY = 4000
_LARGEST_RECORDING = 256 * MIB


class Request(NamedTuple):
    messages: Sequence[Mapping[str, str]]
    schema: dict[str, Any]
    seed: int
    place: tuple[int, int] = (0, 0)  # The candidate's number, or 0 for the goal; and the turn within its proposal.
    reply_tokens: int | None = None  # At most.

    @property
    def prompt_tokens(self) -> int:
        """A high estimate, for when the model gives no count."""
        return sum(len(message["content"]) // 2 + 8 for message in self.messages)


class Exchange(pydantic.BaseModel):
    """A request and what came of it: a reply, or a failure."""

    model: str
    request: str  # Its last message. The earlier ones are those of the exchanges before it.
    reply: str | None = None
    failure: str | None = None
    unreachable: bool = False  # Whether the model was never heard, for a reason that the user can mend.
    tokens: int = 0

    @classmethod
    def of(cls, model: str, request: Request, reply: object, cut_off: bool, tokens: int) -> "Exchange":
        text = reply.encode(errors="replace").decode() if isinstance(reply, str) else ""
        failure = None if text.strip() else "the reply was empty"
        if cut_off or len(text) > _LONGEST_REPLY:
            failure = "the reply was cut off"
        asked = request.messages[-1]["content"]
        return cls(model=model, request=asked, reply=text[:_LONGEST_REPLY], failure=failure, tokens=tokens)

    @classmethod
    def unheard(cls, model: str, request: Request, failure: str) -> "Exchange":
        return cls(model=model, request=request.messages[-1]["content"], failure=failure, unreachable=True)


class LanguageModel(Protocol):
    @property
    def name(self) -> str | None:
        """As its exchanges give it. None for a recording, which stands in for any model."""

    def __call__(self, request: Request) -> Exchange:
        """It never raises for the model's sake."""


def connect(settings: spec.Llm) -> LanguageModel:
    if settings.replay:
        return Recording.read(Path(os.path.expanduser(settings.replay)))
    if settings.base_url:
        return Server(settings.model, settings.base_url, settings.timeout)
    from harness.evolve.local_llm import InProcess  # It imports JAX, which reading a goal has no use for.

    return InProcess(settings.model)


@dataclasses.dataclass
class Server:
    """After it has said that it is busy, the next request waits: for as long as it asked, or ever longer."""

    model: str
    base_url: str
    timeout: float
    _pause: float = 0.0
    _not_before: float = 0.0

    @property
    def name(self) -> str:
        return Path(self.model).name  # A server may know a model by its path, which a report must not hold.

    def __call__(self, request: Request) -> Exchange:
        import openai

        key = os.environ.get("OPENAI_API_KEY") or "none"  # The client insists on one; local servers ignore it.
        body: dict[str, Any] = {
            "model": self.model,
            "messages": request.messages,
            "seed": request.seed,
            "max_completion_tokens": min(request.reply_tokens or _SERVER_REPLY_TOKENS, _SERVER_REPLY_TOKENS),
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "answer", "strict": True, "schema": request.schema},
            },
        }

        async def ask() -> Any:
            # The client's own time-out is for each read, so a server that trickles would never meet it.
            client = openai.AsyncOpenAI(base_url=self.base_url, api_key=key, timeout=None, max_retries=0)
            async with client, asyncio.timeout(self.timeout):
                return await client.chat.completions.create(**body)

        # The words of a server's error are never kept: they can quote the key.
        time.sleep(max(self._not_before - time.monotonic(), 0))
        try:
            completion, self._pause = asyncio.run(ask()), 0
            reply, cut_off = completion.choices[0].message.content, completion.choices[0].finish_reason == "length"
            counted = int(getattr(completion.usage, "total_tokens", None) or 0)
            tokens = counted if counted > 0 else request.prompt_tokens + len(str(reply)) // 2
            if isinstance(reply, str) and len(key) >= _SHORTEST_KEY:
                reply = reply.replace(key, "(a secret)")
            return Exchange.of(self.name, request, reply, cut_off, tokens)
        except TimeoutError:
            late = Exchange.unheard(self.name, request, f"the server did not answer within {self.timeout:g} s")
            return late.model_copy(update={"tokens": request.prompt_tokens})  # It has probably read the prompt.
        except openai.APIStatusError as error:
            failure = f"the server answered with status {error.status_code}"
            if error.status_code in _BUSY:
                asked = error.response.headers.get("retry-after", "")
                self._pause = min(float(asked) if asked.isdecimal() else max(2 * self._pause, _PAUSES[0]), _PAUSES[1])
                self._not_before = time.monotonic() + self._pause
        except openai.APIConnectionError:
            failure = "the server could not be reached"
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError):
            failure = "the server's answer was not a chat completion"
        return Exchange.unheard(self.name, request, failure)


class _Recorded(pydantic.BaseModel):
    number: int = 0
    among: tuple[spec.ProposerName, ...] = ()
    exchanges: tuple[Exchange, ...] = ()


class _Search(pydantic.BaseModel):
    candidates: list[_Recorded]


class _Report(pydantic.BaseModel):
    search: _Search
    goal: _Recorded = _Recorded()


@dataclasses.dataclass(frozen=True)
class Recording:
    """The exchanges in a report. They are found by their place: on another machine, a prompt's figures can differ."""

    exchanges: Mapping[tuple[int, int], Exchange]
    among: Mapping[int, Sequence[str]]  # By candidate: the proposers that had not been left out.
    name = None

    @classmethod
    def read(cls, path: Path) -> "Recording":
        path = path / "report.json" if path.is_dir() else path
        try:
            if path.stat().st_size > _LARGEST_RECORDING:
                raise ValueError(f"it is over {format_size(_LARGEST_RECORDING)}")
            report = _Report.model_validate(json.loads(path.read_bytes()))
        except (OSError, ValueError, RecursionError) as error:
            cause = " ".join(line.strip() for line in str(error).splitlines()[:3]).partition(" [type=")[0]
            raise InputError(
                f"c.llm.replay: {path} cannot be read as a report ({cause}). Name the report.json of a measured run."
            ) from None
        every = [*report.search.candidates, report.goal]
        found = {(one.number, turn): exchange for one in every for turn, exchange in enumerate(one.exchanges)}
        return cls(found, {one.number: one.among for one in every})

    def __call__(self, request: Request) -> Exchange:
        return self.exchanges.get(request.place) or Exchange.unheard("", request, "the recording has no such reply")
