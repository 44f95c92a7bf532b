"""The bodies that OpenAI's clients send: their checks, and the orders that they stand for."""

import codecs
import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import Field

from harness.errors import InputError
from harness.serve.engine import Order
from harness.serve.model import Model
from harness.serve.sampling import Sampling

MOST_CHOICES = 128
_COMPLETION_TOKENS = 16  # OpenAI's default.

Bias = Annotated[float, Field(ge=-100, le=100)]
Count = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Top = Annotated[int, Field(ge=0, le=20)]


class ApiError(Exception):
    """What a client is told, in OpenAI's shape."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Object(pydantic.BaseModel):
    """An unknown key is an error, unless it asks for nothing: it is null, or has one of its values in `idle`."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    idle: ClassVar[Mapping[str, Sequence[Any]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value not in (None, *cls.idle.get(key, ()))}


class _StreamOptions(_Object):
    idle = {"include_obfuscation": [False]}
    include_usage: bool = False


class Body(_Object):
    """What both kinds of request share."""

    model: str | None = None
    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions | None = None
    user: str | None = None  # A label for the caller's own use.
    seed: int | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: Share = 1
    top_k: int = Field(0, ge=-1)
    min_p: Share = 0
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float = Field(1, ge=0.1, le=10)
    logit_bias: dict[Annotated[int, Field(strict=False)], Bias] = Field({}, max_length=1024)

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            data = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(data, dict):
            raise ApiError("The body must be a JSON object.")
        try:
            parsed = cls.model_validate(data)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"]))[:100]
            if first["type"] == "extra_forbidden":
                nearest = difflib.get_close_matches(param, cls.model_fields, n=1, cutoff=0.8)
                advice = f"Did you mean {nearest[0]!r}?" if nearest else "Leave it out."
                message = f"This server does not support {param!r}. {advice}"
                raise ApiError(message, param=param, code="unsupported_parameter") from None
            raise ApiError(f"{param}: {first['msg'].removeprefix('Value error, ')}.", param=param) from None
        if parsed.stream_options and not parsed.stream:
            raise ApiError("stream_options needs stream to be true.", param="stream_options")
        return parsed

    def orders(self, model: Model) -> list[Order]:
        """One for each choice, in the order of their indices. Tokenizing makes this slow."""
        raise NotImplementedError

    def _choices(
        self, model: Model, param: str, prompt: list[int], limit: int | None, usual: int, **rest: Any
    ) -> list[Order]:
        """`param` is the prompt's name in the body. Without a limit, the reply has up to `usual` tokens."""
        for name, tokens in ((param, prompt), ("logit_bias", self.logit_bias)):
            if not all(0 <= token < model.vocabulary for token in tokens):
                raise ApiError(f"{name} has a token outside the model's {model.vocabulary}.", param=name)
        room = model.context - len(prompt)
        if room < (1 if limit is None else limit):
            raise ApiError(
                f"This model's maximum context length is {model.context} tokens. The prompt has {len(prompt)}, and the "
                f"reply needs {1 if limit is None else limit}. Shorten either, or serve with a longer --context.",
                param=param,
                code="context_length_exceeded",
            )
        if rest.get("top") is not None:
            model.token_bytes(0)  # The first call is slow, and may refuse.
        sampling = Sampling(**{f.name: getattr(self, f.name) for f in dataclasses.fields(Sampling) if f.name != "seed"})
        seeds = [None if self.seed is None else (self.seed % 2**64, choice) for choice in range(self.n)]
        rest |= {
            "limit": min(usual, room) if limit is None else limit,
            "stops": self.stop,
            "ignore_eos": self.ignore_eos,
        }
        return [Order(prompt=prompt, sampling=dataclasses.replace(sampling, seed=seed), **rest) for seed in seeds]


class Completion(Body):
    idle = {"suffix": [""], "best_of": [1]}
    prompt: list[str | list[int]] = Field(min_length=1, max_length=MOST_CHOICES)
    echo: bool = False
    logprobs: Top | None = None

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _several(cls, prompt: Any) -> Any:
        def is_one(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} == {int})

        prompts = [prompt] if is_one(prompt) else prompt
        if not isinstance(prompts, list) or not all(map(is_one, prompts)):
            raise ValueError("give a text, a list of token ids, or a list of either")
        return prompts

    def orders(self, model: Model) -> list[Order]:
        if len(self.prompt) * self.n > MOST_CHOICES:
            raise ApiError(f"A request may have {MOST_CHOICES} choices over all its prompts. Split it.", param="n")
        orders, tokenizer = [], model.tokenizer
        for given in self.prompt:
            prompt = tokenizer.encode_document(given) or [tokenizer.start_token] if isinstance(given, str) else given
            scored = len(prompt) - 1 if self.echo and self.logprobs is not None else 0
            options: Any = {"top": self.logprobs, "scored": scored}
            orders += self._choices(model, "prompt", prompt, self.max_tokens, _COMPLETION_TOKENS, **options)
        return orders


class _Message(_Object):
    idle = {"tool_calls": [[]], "annotations": [[]]}
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            raise ValueError("the model reads only parts of the type text")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class _Schema(_Object):
    name: str | None = None
    description: str | None = None
    strict: bool = True  # The schema is enforced either way.
    content: dict[str, Any] = Field({}, alias="schema")


class _Format(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema and the key json_schema go together")
        return self


class Chat(Body):
    idle = {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [False, True],
        "store": [False],
        "service_tier": ["auto", "default"],
        "modalities": [["text"]],
    }
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    response_format: _Format = _Format()
    chat_template_kwargs: dict[str, bool | int | str] = {}
    # Labels, like `user`, which OpenAI has replaced with the first two.
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] = {}

    def orders(self, model: Model) -> list[Order]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        limit, *others = {self.max_tokens, self.max_completion_tokens} - {None} or {None}
        if others:
            raise ApiError("max_tokens and max_completion_tokens differ. Give only one.", param="max_tokens")
        messages = [message.for_template() for message in self.messages]
        prompt = model.tokenizer.encode_chat(messages, self.chat_template_kwargs)
        if not prompt:
            raise InputError("The chat template makes an empty prompt of these messages.")
        format, matcher = self.response_format, None
        if format.type != "text":
            matcher = model.matcher(format.json_schema.content if format.json_schema else {"type": "object"})
        top = self.top_logprobs if self.logprobs else None
        return self._choices(model, "messages", prompt, limit, model.context, top=top, matcher=matcher, continues=False)
