"""The loop of `harness chat`: messages in, replies out, and notices on standard error."""

import concurrent.futures
import contextlib
import dataclasses
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness.common import progress
from harness.common.errors import InputError
from harness.serve import terminal
from harness.serve.conversation import ChatSession, opening
from harness.serve.model import ServedModel, StoredModel
from harness.serve.sampling import Sampling

_HELP = "Ctrl-C stops a reply, /new starts anew, and Ctrl-D or /exit leaves. End a line with \\ to add another."


def run(
    folder: Path,
    *,
    system: str | None,
    context: int | None,
    max_tokens: int,
    temperature: float | None,
    seed: int,
    draft: Path | None = None,
    speculate: bool = True,
) -> None:
    """Chats with the run in `folder` until the input ends. With no `temperature`, it samples as the model says."""
    if sys.stdin is None:
        raise InputError("Standard input is closed. Run `harness chat` at a terminal, or pipe messages into it.")
    system = system and terminal.well_formed(system)
    model = _load(StoredModel(folder, draft=draft, speculate=speculate), system, context)
    sampling = Sampling(**{**model.sampling_defaults, **({} if temperature is None else {"temperature": temperature})})
    conversation = ChatSession(model, system, max_tokens=max_tokens, sampling=sampling, seed=seed)
    if not sys.stdin.isatty():
        for message in _without_commands(terminal.piped_messages(), conversation):
            _answer(conversation, message, max_tokens, threading.Event())
        return
    progress.say(_HELP)
    with concurrent.futures.ThreadPoolExecutor(1) as background:
        compiled = background.submit(model.compile)  # While the user types.
        for message in _without_commands(terminal.typed_messages(), conversation):
            with terminal.stop_on_interrupt() as stop:
                compiled.result()
                try:
                    _answer(conversation, message, max_tokens, stop)
                except InputError as error:
                    progress.say(f"error: {error}")
            print(file=sys.stderr)


def _load(stored: StoredModel, system: str | None, context: int | None) -> ServedModel:
    """Loads a model. One that cannot chat, or a system prompt that is too long, is refused before the user types."""
    if not stored.tokenizer.backend.chat_template:
        raise InputError(
            f"The model in {stored.run} has no chat template, so it can only continue a text: use `harness generate`. "
            "To chat, compress an instruction-tuned model, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    shortest = stored.encoder.chat([*opening(system), {"role": "user", "content": "Hi"}])
    model = stored.load(slots=1, context=context, exact=False)
    if len(shortest) >= model.context:
        raise InputError(
            f"The template and the system prompt take {len(shortest)} tokens, and the context is {model.context}. "
            "Shorten --system, or raise --context."
        )
    return dataclasses.replace(model, sampling_defaults=stored.sampling_defaults())


def _without_commands(lines: Iterable[str], conversation: ChatSession) -> Iterator[str]:
    """Carries out the commands among the lines, and yields the messages."""
    for line in lines:
        match line.strip():
            case "":
                pass
            case "/exit" | "/quit":
                return
            case "/new" | "/clear":
                conversation.clear()
                progress.say("This is a new conversation.")
            case "/help":
                progress.say(_HELP)
            case _:
                yield line


def _answer(conversation: ChatSession, message: str, max_tokens: int, stop: threading.Event) -> None:
    """Streams one reply, and says why if it is cut short."""
    printer = terminal.ReplyPrinter()
    with contextlib.closing(conversation.reply(message)) as events:
        for event in events:
            printer.add(event)
            if stop.is_set():
                break
    printer.end()
    if event.finish == "length":
        cause = "--max-tokens" if event.written == max_tokens else "the end of the context, which --context sets"
        progress.say(f"The reply was cut after {event.written} tokens, at {cause}.")
