"""Adapts a run's models to lm-evaluation-harness's model interface."""

import abc
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from harness.data.tasks import multiple_choice
from harness.evaluate import greedy, task_accuracy
from harness.evaluate.evaluator import Evaluator
from harness.report.tasks import Entrant
from harness.storage.tokenizer import Tokenizer

TokenPair = tuple[list[int], list[int]]  # A context and its continuation.
LONGEST_INPUT = 8192  # Tokens, when likelihoods are scored a block at a time.
_OPENING = 16  # Characters by which a text is known to come from the chat template.


class TokenizingLM(TemplateLM):
    """Tokenizes as `harness serve` does. A subclass scores pairs of tokens, and generates."""

    def __init__(self, tokenizer: Tokenizer, max_length: int, render_chat: Callable[..., str]) -> None:
        """`render_chat` takes messages and `new_turn`, as `Tokenizer.chat_text` does."""
        super().__init__()
        self._tokenizer = tokenizer
        self._render_chat = render_chat
        self._chat_openings: set[str] = set()
        self.tokenizer = tokenizer.original
        self.max_length = max_length

    @abc.abstractmethod
    def _likelihoods(self, pairs: Sequence[TokenPair]) -> Iterable[tuple[int, tuple[float, bool]]]:
        """Yields each pair's index, log-likelihood, and whether greedy decoding would give it, in any order."""

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.start_token

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Tokenizes a text. lm-eval hands a rendered chat back as plain text, which must not get a start token."""
        if add_special_tokens is False or self._is_chat(string):
            return self._tokenizer.encode(string)
        return self._tokenizer.encode_document(string)

    def _is_chat(self, text: str) -> bool:
        return text[:_OPENING] in self._chat_openings

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Renders a chat, and remembers how it begins so that `tok_encode` can recognize it."""
        text = self._render_chat(chat_history, new_turn=add_generation_prompt)
        self._chat_openings.add(text[:_OPENING])
        return text

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        results = {}
        for index, result in self._likelihoods([request[1:] for request in requests]):
            results[index] = result
            self.cache_hook.add_partial("loglikelihood", requests[index][0], result)
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        """Returns each text's total log-likelihood, summed over disjoint windows."""
        owners = []
        pairs = []
        totals = [0.0] * len(requests)
        for owner, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                owners.append(owner)
                pairs.append(utils.make_disjoint_window(window))
        for index, (likelihood, _) in self._likelihoods(pairs):
            totals[owners[index]] += likelihood
        return totals


class EntrantLM(TokenizingLM):
    """One of a run's models, the original included. It generates greedily, and keeps its answers in the workspace."""

    tokenizer_name = "harness"

    def __init__(self, evaluator: Evaluator, tokenizer: Tokenizer, entrant: Entrant, title: str) -> None:
        self._evaluator = evaluator
        self._arch = evaluator.checkpoint.arch
        self._entrant = entrant
        self._title = title
        super().__init__(
            tokenizer, min(self._arch.rope.context, LONGEST_INPUT), functools.partial(greedy.chat_text, tokenizer)
        )
        self.replies: dict[str, list[greedy.GreedyReply]] = {}  # By task.

    def _likelihoods(self, pairs: Sequence[TokenPair]) -> Iterable[tuple[int, tuple[float, bool]]]:
        requests = [multiple_choice.request(*pair, self._tokenizer, self._arch, self.max_length) for pair in pairs]
        return enumerate(
            task_accuracy.likelihoods(self._evaluator.workspace, self._entrant.subject, requests, self._title)
        )

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        assert self._entrant.writer is not None
        prompts = [self._prompt(*request.args) for request in requests]
        replies = greedy.replies(self._evaluator.workspace, self._entrant.writer, self._tokenizer, prompts, self._title)
        for request, reply in zip(requests, replies, strict=True):
            self.replies.setdefault(request.task_name, []).append(reply)
        return [reply["text"] for reply in replies]

    def _prompt(self, text: str, settings: dict[str, Any]) -> greedy.GreedyPrompt:
        options = normalize_gen_kwargs(settings)
        make_prompt = greedy.rendered_prompt if self._is_chat(text) else greedy.plain_prompt
        return make_prompt(self._tokenizer, self._arch, text, options["max_gen_toks"], options["until"])
