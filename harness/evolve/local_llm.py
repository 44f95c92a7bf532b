"""A language model in this process: an 8-bit copy on our own decoder."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from harness import progress
from harness.compress import data_free
from harness.errors import InputError
from harness.evolve.llm import Exchange, Request
from harness.models import generation, source
from harness.models.checkpoint import Checkpoint
from harness.models.tokenizer import Tokenizer

_REPLY_TOKENS = 400
_CONTEXT = 4096


@dataclasses.dataclass
class InProcess:
    """llguidance masks every token that would break the schema."""

    model: str

    @property
    def name(self) -> str:
        return Path(self.model).name

    @functools.cached_property
    def _loaded(self) -> tuple[Tokenizer, generation.Generator, Any]:
        import llguidance.hf

        checkpoint = Checkpoint(source.fetch(self.model))
        tokenizer = Tokenizer(checkpoint.folder)
        generator = generation.Generator(data_free.eight_bit_decoder(checkpoint, "Loading the LLM"), _CONTEXT)
        return tokenizer, generator, llguidance.hf.from_tokenizer(tokenizer.backend, n_vocab=checkpoint.arch.vocabulary)

    def __call__(self, request: Request) -> Exchange:
        import llguidance

        try:
            tokenizer, generator, vocabulary = self._loaded
            prompt = tokenizer.encode_chat(request.messages)
        except (InputError, OSError) as error:
            progress.say(f"The LLM did not load. {error}")  # It can name the user's folders, which reports do not.
            return Exchange.unheard(self.name, request, "the LLM did not load")
        if len(prompt) + _REPLY_TOKENS > _CONTEXT:
            return Exchange.unheard(self.name, request, "the prompt is too long for the LLM")
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = llguidance.LLMatcher.grammar_from_json_schema(request.schema, overrides=spacing)
        matcher, rng = llguidance.LLMatcher(vocabulary, grammar, log_level=0), np.random.default_rng(request.seed)
        logits, reply = generator.start(np.array([prompt])), []
        for _ in range(min(request.reply_tokens or _REPLY_TOKENS, _REPLY_TOKENS)):
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: logits.shape[1]] > 0
            token = generation.sample(np.where(allowed, logits, -np.inf), rng)
            reply.append(int(token[0]))
            if not matcher.consume_token(reply[-1]):
                return Exchange.unheard(self.name, request, "the LLM's tokenizer cannot spell the schema")
            if matcher.is_stopped():
                break
            logits = generator.step(token)
        text = vocabulary.decode_str(reply)
        return Exchange.of(self.name, request, text, not matcher.is_stopped(), len(prompt) + len(reply))
