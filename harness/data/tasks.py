"""Zero-shot tasks, with the prompts and the tokens that lm-evaluation-harness gives a model."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from harness.data import pinned
from harness.errors import InputError
from harness.models.architecture import Architecture
from harness.models.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Item:
    """With one choice, the answer is right if the model would write it greedily."""

    number: int  # Its place in the data set.
    context: str
    choices: tuple[str, ...]  # Each follows the context after a space.
    right: int


@dataclasses.dataclass(frozen=True)
class Request:
    tokens: tuple[int, ...]
    scored: int  # How many of them, from the end, are the choice's.


def _lines(name: str) -> list[Any]:
    """The file's hash is checked, so its form need not be."""
    return [json.loads(line) for line in pinned.fetch(name).read_bytes().splitlines()]


def _arc_easy() -> Iterator[Item]:
    for number, row in enumerate(_lines("arc_easy")):
        right = row["choices"]["label"].index(row["answerKey"])
        yield Item(number, f"Question: {row['question']}\nAnswer:", tuple(row["choices"]["text"]), right)


def _piqa() -> Iterator[Item]:
    for number, (row, right) in enumerate(zip(_lines("piqa"), _lines("piqa-labels"), strict=True)):
        yield Item(number, f"Question: {row['goal']}\nAnswer:", (row["sol1"], row["sol2"]), right)


def _lambada() -> Iterator[Item]:
    for number, row in enumerate(_lines("lambada")):
        context, _, word = row["text"].rpartition(" ")
        yield Item(number, context, (word,), 0)


TASKS: dict[str, Callable[[], Iterator[Item]]] = {"arc_easy": _arc_easy, "piqa": _piqa, "lambada": _lambada}


def pins(names: Iterable[str]) -> list[str]:
    """The names, in the pinned catalogue, of some tasks' files."""
    return [pin for name in names for pin in pinned.CATALOGUE if pin.partition("-")[0] == name]


def load(task: str) -> list[Item]:
    """All items in one fixed, shuffled order: the first n are a random sample, and a part of every larger one."""
    return sorted(TASKS[task](), key=lambda item: hashlib.sha256(f"{task} {item.number}".encode()).digest())


def requests(item: Item, tokenizer: Tokenizer, arch: Architecture) -> tuple[Request, ...]:
    """Context and choice are tokenized as one text, which is cut at the context's own number of tokens."""
    context = tokenizer.encode_document(item.context.rstrip())  # Whitespace at its end belongs to the choice.
    made = []
    for choice in item.choices:
        ending = tokenizer.encode_document(f"{item.context} {choice}")[len(context) :]
        tokens = (context or [tokenizer.start_token]) + ending
        if (excess := len(tokens) - arch.rope.max_position_embeddings - 1) > 0:
            del tokens[len(tokenizer.prompt_start) : len(tokenizer.prompt_start) + excess]
        if max(tokens) >= arch.vocabulary:
            raise InputError("The tokenizer gives tokens for a task that the model lacks. Use the model's own one.")
        made.append(Request(tuple(tokens), min(len(ending), len(tokens) - 1)))
    return tuple(made)
