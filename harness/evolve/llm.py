"""Language models that answer in JSON: one in this process, or any OpenAI-compatible server."""

import asyncio
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from harness import progress, spec
from harness.compress import data_free
from harness.errors import InputError
from harness.evolve.candidate import ProposalError, UnreachableError
from harness.models import generation, source
from harness.models.checkpoint import Checkpoint
from harness.models.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, str]]

_LOCAL_REPLY_TOKENS = 640
_LOCAL_CONTEXT = 4096
_SERVER_REPLY_TOKENS = 4096  # A thinking model spends most of them before it answers.


class LanguageModel(Protocol):
    def __call__(self, messages: Messages, schema: dict[str, Any], rng: np.random.Generator) -> str:
        """The reply, or a `ProposalError`."""


def connect(settings: spec.Llm) -> LanguageModel:
    return (
        Server(settings.model, settings.base_url, settings.timeout) if settings.base_url else InProcess(settings.model)
    )


@dataclasses.dataclass
class InProcess:
    """An 8-bit copy on our own decoder. llguidance masks every token that would break the schema."""

    model: str

    @functools.cached_property
    def _loaded(self) -> tuple[Tokenizer, generation.Generator, Any]:
        import llguidance.hf

        checkpoint = Checkpoint(source.fetch(self.model))
        tokenizer = Tokenizer(checkpoint.folder)
        generator = generation.Generator(data_free.eight_bit_decoder(checkpoint, "Loading the LLM"), _LOCAL_CONTEXT)
        return tokenizer, generator, llguidance.hf.from_tokenizer(tokenizer.backend, n_vocab=checkpoint.arch.vocabulary)

    def __call__(self, messages: Messages, schema: dict[str, Any], rng: np.random.Generator) -> str:
        import llguidance

        try:
            tokenizer, generator, vocabulary = self._loaded
            prompt = tokenizer.encode_chat(messages)
        except (InputError, OSError) as error:
            progress.say(f"The LLM did not load. {error}")  # It can name the user's folders, which reports do not.
            raise UnreachableError("the LLM did not load") from None
        if len(prompt) + _LOCAL_REPLY_TOKENS > _LOCAL_CONTEXT:
            raise ProposalError("the prompt is too long for the LLM")
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=spacing)
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        logits, reply = generator.start(np.array([prompt])), []
        for _ in range(_LOCAL_REPLY_TOKENS):
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: logits.shape[1]] > 0
            token = generation.sample(np.where(allowed, logits, -np.inf), rng)
            reply.append(int(token[0]))
            if not matcher.consume_token(reply[-1]):
                raise ProposalError("the LLM's tokenizer cannot spell the schema")
            if matcher.is_stopped():
                return vocabulary.decode_str(reply)
            logits = generator.step(token)
        raise ProposalError("the reply was cut off")


@dataclasses.dataclass(frozen=True)
class Server:
    model: str
    base_url: str
    timeout: float

    def __call__(self, messages: Messages, schema: dict[str, Any], rng: np.random.Generator) -> str:
        import openai

        key = os.environ.get("OPENAI_API_KEY") or "none"  # The client insists on one; local servers ignore it.
        request: dict[str, Any] = {
            "model": self.model,
            "messages": messages,
            "seed": int(rng.integers(2**31)),
            "max_completion_tokens": _SERVER_REPLY_TOKENS,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "edit", "strict": True, "schema": schema},
            },
        }

        async def ask() -> Any:
            # The client's own time-out is for each read, so a server that trickles would never meet it.
            client = openai.AsyncOpenAI(base_url=self.base_url, api_key=key, timeout=None, max_retries=0)
            async with client, asyncio.timeout(self.timeout):
                return await client.chat.completions.create(**request)

        # A server's own words are never kept: they can quote the key.
        try:
            choice = asyncio.run(ask()).choices[0]
            reply, cut_off = choice.message.content, choice.finish_reason == "length"
        except TimeoutError:
            raise UnreachableError(f"the server did not answer within {self.timeout:g} s") from None
        except openai.APIStatusError as error:
            raise UnreachableError(f"the server answered with status {error.status_code}") from None
        except openai.APIConnectionError:
            raise UnreachableError("the server could not be reached") from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UnreachableError("the server's answer was not a chat completion") from None
        if cut_off or not isinstance(reply, str) or not reply.strip():
            raise ProposalError("the reply was cut off" if cut_off else "the reply was empty")
        return reply
