"""A run as a model of lm-evaluation-harness. Importing this module registers it there under the name `harness`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import lm_eval.models  # noqa: F401 (lm-eval registers its own models only while it has no others)
import numpy as np
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from harness.errors import InputError, choices
from harness.models import artifact
from harness.serve import model, scoring
from harness.serve.orders import Order

_ARGUMENTS = ("run", "max_length", "chat_template_args")
_AUTOMATIC_BATCH = 8
_OPENING = 16  # Characters by which a text is known to come from the chat template.
_NEEDLESS = {"num_beams": 1, "use_cache": True}  # Settings of some tasks that ask for nothing.


@register_model("harness")
class HarnessLM(TemplateLM):
    """It tokenizes as `harness serve` does, and truncates as lm-eval's `hf` model does."""

    def __init__(
        self,
        run: str | Path,
        max_length: int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        device: str | None = None,
        **unknown: Any,
    ) -> None:
        """lm-eval always passes a `device`, but JAX chooses that."""
        super().__init__()
        for name in unknown:
            raise InputError(f"There is no model argument {name!r}. {choices(name, _ARGUMENTS)}")
        self._folder, self._variables = artifact.find(Path(str(run)).expanduser()), chat_template_args or {}
        slots = max_batch_size or _AUTOMATIC_BATCH if str(batch_size).startswith("auto") else batch_size
        context = max_length or artifact.load(self._folder).arch.rope.max_position_embeddings
        if not all(str(number).isdecimal() and int(number) for number in (slots, context)):
            raise InputError("batch_size and max_length must be positive whole numbers.")
        self._model = model.load(Path(str(run)).expanduser(), slots=int(slots), context=int(context))
        self._chat_openings: set[str] = set()
        self.tokenizer, self.max_length = self._model.tokenizer.backend, self._model.context

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self._model.tokenizer.start_token

    @property
    def tokenizer_name(self) -> str:
        return str(self._folder.resolve()).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Encodes as `serve` does. lm-eval hands a chat back as plain text, to which no start token may be added."""
        if add_special_tokens is False or string[:_OPENING] in self._chat_openings:
            return self._model.tokenizer.encode(string)
        return self._model.tokenizer.encode_document(string)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        text = self._model.tokenizer.chat_text(chat_history, self._variables, new_turn=add_generation_prompt)
        self._chat_openings.add(text[:_OPENING])
        return text

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        results = {}
        for index, result in scoring.likelihoods(self._model, [request[1:] for request in requests]):
            results[index] = result
            self.cache_hook.add_partial("loglikelihood", requests[index][0], result)
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, pairs, totals = [], [], [0.0] * len(requests)
        for owner, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                owners.append(owner)
                pairs.append(utils.make_disjoint_window(window))
        for index, (likelihood, _) in scoring.likelihoods(self._model, pairs):
            totals[owners[index]] += likelihood
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        results = [""] * len(requests)
        for index, text in scoring.texts(self._model, [self._order(*request.args) for request in requests]):
            results[index] = text
            self.cache_hook.add_partial("generate_until", requests[index].args, text)
        return results

    def _order(self, context: str, settings: dict[str, Any]) -> Order:
        options = {key: value for key, value in normalize_gen_kwargs(settings).items() if value is not None}
        options = {key: value for key, value in options.items() if value != _NEEDLESS.get(key)}
        limit, stops = options.pop("max_gen_toks"), [stop for stop in options.pop("until") if stop]
        options.setdefault("temperature", float(options.pop("do_sample")))
        options["seed"] = (options.get("seed", np.random.randint(2**31)),)  # lm-eval seeds NumPy's global generator.
        return scoring.order(self._model, self.tok_encode(context), limit, stops, options)
