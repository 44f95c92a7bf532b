"""Runs one generation: prefills its prompt, then samples tokens and turns them into text."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from harness.markup.reply_reader import ReplyPart, ReplyReader
from harness.runtime.batch import Batch
from harness.serve.generation_request import Event, GenerationRequest
from harness.serve.sampling import Sampler, Score, score
from harness.storage.tokenizer import TextStream, Tokenizer

_NOT_FINITE = "The model computed logits that are not finite. Check this machine's kernels with `harness bench`."
_SHORTEST_TURN = 64  # Tokens.
_PREFILL_SPEEDUP = 4  # Prefilling a token again is assumed to be at least this much faster than decoding one.


class StopFilter:
    """Ends a text that arrives in pieces at its first stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.stopped = False

    def add(self, piece: str, *, last: bool = False) -> str:
        """Returns the text that can be shown now. Whatever may yet become a stop string is held back."""
        text = self._held + piece
        self._held = ""
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(places)]
        for place in range(0 if last else len(text)):
            if any(stop.startswith(text[place:]) for stop in self._stops):
                text, self._held = text[:place], text[place:]
                break
        return text


class RunningRequest:
    """A generation in progress. It can be preempted, and resume later in another slot with the same result."""

    def __init__(self, generation: GenerationRequest, batch: Batch, tokenizer: Tokenizer) -> None:
        self.generation = generation
        self._batch = batch
        self._first_scored = len(generation.prompt) - generation.scored
        self._tokens: list[int] = []  # The generated tokens. The latest is not in the cache yet.
        self.text_tokens = np.array(generation.prompt, np.int32)  # The prompt, and then the generated tokens.
        self._to_replay = 0  # Steps that it must repeat, in a new slot, before it writes on.
        self._reused = 0
        self._characters = 0
        self._sampler = Sampler(generation.sampling, generation.prompt)
        self._filter = StopFilter(generation.stops)
        self._text = TextStream(tokenizer, generation.prompt if generation.continues else ())
        self._matcher = generation.matcher and generation.matcher.deep_copy()
        markers = generation.layout.markers if generation.layout else ""
        self._markers = {token: text for text, token in tokenizer.control_tokens.items() if text in markers}
        self._reader = generation.layout and ReplyReader(generation.layout, self._markers.values())
        self._thought = 0
        # Special tokens leave no text in which their names could be found.
        self._ends = {tokenizer.special_tokens[stop] for stop in generation.stops if stop in tokenizer.special_tokens}
        self._ends |= set() if generation.ignore_eos else tokenizer.stop_tokens

    def take_slot(self) -> None:
        """Claims a free slot. A preempted reply then rebuilds its KV cache before it decodes again."""
        prompt = self.generation.prompt
        batch = self._batch
        self._prompt_scores: list[Score] = []
        if self._tokens:
            self._inputs = [*prompt, *self._tokens[:-1]] if batch.rereads else prompt
            self._to_replay = 0 if batch.rereads else len(self._tokens) - 1
            self.slot = batch.claim(self._inputs)
        else:
            self._inputs = prompt if self.generation.limit else prompt[:-1]
            self.slot = batch.claim(prompt[: self._first_scored - 1])
            self._reused = self.cached
        rebuilding = (len(prompt) + len(self._tokens)) // _PREFILL_SPEEDUP
        self._turn_end = len(self._tokens) + max(_SHORTEST_TURN, rebuilding)

    @property
    def cached(self) -> int:
        """How many tokens its slot holds."""
        return self._batch.length(self.slot)

    @property
    def is_prefilling(self) -> bool:
        """Whether it needs `prefill` next. Otherwise it takes part in the batch's decoding steps."""
        return not self._tokens or self.cached < len(self._inputs)

    @property
    def is_replaying(self) -> bool:
        """Whether its next step only repeats one from before it was preempted."""
        return self._to_replay > 0

    @property
    def tokens_left(self) -> int:
        """How many more tokens it may generate."""
        return self.generation.limit - len(self._tokens)

    @property
    def has_had_turn(self) -> bool:
        """Whether it has written enough in this slot to be worth the cost of rebuilding its cache."""
        return len(self._tokens) >= self._turn_end

    @property
    def next_input(self) -> int:
        """The token for the next step to append to its cache."""
        return self._tokens[-1 - self._to_replay]

    def prefill(self) -> Event | None:
        """Prefills a chunk of the prompt. The last chunk returns the first event."""
        generation = self.generation
        start = self.cached
        if start == len(self._inputs):
            return self._event(finish="length")
        logits, states = self._batch.read(self.slot, self._inputs)
        if self._tokens:
            return None
        first = max(start, self._first_scored - 1)
        last = min(self.cached, len(generation.prompt) - 1)
        if first < last:
            rows = self._batch.logits(np.asarray(states)[first - start : last - start])
            for row, token in zip(rows, generation.prompt[first + 1 : last + 1], strict=True):
                if not np.isfinite(row).all():
                    return self._failure()
                self._prompt_scores.append(score(row, token, generation.top or 0))
        if self.cached < len(self._inputs):
            return None
        return self.sample(logits) if generation.limit else self._event(finish="length")

    def advance(self, logits: np.ndarray) -> Event | None:
        """Takes a decoding step's logits. Returns no event while the steps only replay tokens after a preemption."""
        if self._to_replay:
            self._to_replay -= 1
            return None
        return self.sample(logits)

    def sample(self, logits: np.ndarray) -> Event:
        """Samples the next token from its logits, and returns its event."""
        generation = self.generation
        matcher = self._matcher
        if not np.isfinite(logits).all():
            return self._failure()
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(logits)] > 0 if matcher else None
        token = self._sampler.draw(logits, allowed)
        if matcher and not matcher.consume_token(token):
            problem = matcher.get_error().partition("\n")[0]
            return self._event(error=f"The reply cannot be held to its format: {problem}")
        self._tokens.append(token)
        self.text_tokens = np.append(self.text_tokens, np.int32(token))
        shown = token not in self._ends
        scores = (
            [score(logits, token, generation.top, self._characters)] if shown and generation.top is not None else []
        )
        ended = not shown or bool(matcher and matcher.is_stopped())
        last = ended or len(self._tokens) == generation.limit
        piece = self._text.add(token) if shown else ""
        marker = self._markers.get(token, "") if shown else ""
        piece = piece.removesuffix(marker) + marker  # A special token is decoded as nothing.
        piece += self._text.flush() if last else ""
        self._characters += len(piece)
        part = ReplyPart(piece)
        if reader := self._reader:
            was_thinking = reader.is_thinking
            part = reader.add(piece, last=last, is_marker=bool(marker))
            self._thought += was_thinking or reader.is_thinking or bool(part.reasoning)
        text = self._filter.add(part.text, last=last)
        finish = "stop" if ended or self._filter.stopped else "length" if last else None
        return self._event(text=text, reasoning=part.reasoning, calls=part.calls, scores=scores, finish=finish)

    def _failure(self) -> Event:
        self._batch.scrub(self.slot)
        return self._event(error=_NOT_FINITE)

    def _event(self, **fields: Any) -> Event:
        scores = self._prompt_scores
        self._prompt_scores = []
        return Event(
            generation=self.generation,
            prompt_scores=scores,
            written=len(self._tokens),
            thought=self._thought,
            reused=self._reused,
            **fields,
        )
