"""Turns a row of a table or of JSON Lines into a document: its text, or its conversation as the model would see it."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from harness.errors import InputError

Messages = Sequence[Mapping[str, str]]

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_USUAL_COLUMNS = ("text", *_CHAT_COLUMNS)
_LAST_RESORT = ("content",)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_NAMES_SHOWN = 12


def contents(messages: Messages) -> str:
    """A conversation for a model that has no chat template."""
    return "\n".join(message["content"] for message in messages)


def _plain(name: str) -> str:
    return name.strip().casefold()


def _matching(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    found = [its for one in dict.fromkeys(map(_plain, wanted)) if (its := [n for n in names if _plain(n) == one])]
    if twice := next((its for its in found if len(its) > 1), None):
        raise InputError(f"there are {len(twice)} columns named {twice[0]!r}. Rename all but one.")
    return [its[0] for its in found]


@dataclasses.dataclass(frozen=True)
class Reading:
    columns: tuple[str, ...] = ()  # Those that the spec names.
    chat: Callable[[Messages], str] = contents
    _met: set[str] = dataclasses.field(default_factory=set)

    def met(self) -> list[bool]:
        """For each named column, whether a row so far has had it."""
        return [_plain(name) in self._met for name in self.columns]

    def among(self, names: Sequence[str]) -> list[str]:
        """The columns to read. Case and surrounding spaces do not count."""
        found = _matching(self.columns or _USUAL_COLUMNS, names)
        return found if found or self.columns else _matching(_LAST_RESORT, names)

    def chosen(self, names: Sequence[str]) -> list[str]:
        """Like `among`, where there must be one."""
        if not (found := self.among(names)):
            raise self.missing(names)
        return found

    def missing(self, names: Sequence[str]) -> InputError:
        wanted = " or ".join(map(repr, self.columns or _USUAL_COLUMNS[:2]))
        shown = ", ".join(f"{name!r:.40}" for name in names[:_NAMES_SHOWN]) or "none"
        return InputError(f"there is no column {wanted} (it has: {shown}). Name those with the text in c.data.columns.")

    def document(self, row: Any) -> str:
        """It is empty if the row is blank."""
        match row:
            case dict():
                self._met.update(map(_plain, names := self.chosen(list(row)) if row else []))
                parts = filter(str.strip, (self._value(name, row[name]) for name in names))
            case [dict(first), *_] if self.among(list(first)) and "role" not in first:
                raise InputError("it is a whole JSON array. Save it as JSON Lines, with one row on each line.")
            case _:
                parts = filter(str.strip, [self._value("the row", row)])
        text = ("\n".join(parts) if self.columns else next(parts, "")).replace("\r\n", "\n").replace("\r", "\n")
        return text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair, which no tokenizer takes.

    def _value(self, name: str, value: Any) -> str:
        if isinstance(value, str) and value.strip() and _plain(name) in _CHAT_COLUMNS:  # As a CSV file has to hold it.
            value = parsed(value, f"its {name!r}")
        match value:
            case None | str():
                return value or ""
            case list():
                messages = [_message(name, message) for message in value]
                return self.chat(messages) if contents(messages).strip() else ""
        raise InputError(f"{name} is {value!r:.40}, which is neither text nor a list of messages. Correct the row.")


def parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text, strict=False)  # A tab inside a string is meant as one.
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{what} is not JSON ({cause}). Each row must be whole, and on one line.") from None


def _message(name: str, message: Any) -> dict[str, str]:
    """In OpenAI's form or ShareGPT's. Tool calls and images are left out."""
    match message:
        case {"from": str(speaker), "value": str(content)}:
            return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": content}
        case {"role": str(role), "content": str(content)}:
            return {"role": role, "content": content}
        case {"role": str(role), "content": [*parts]} if all(isinstance(part, dict) for part in parts):
            return {"role": role, "content": "".join(p["text"] for p in parts if isinstance(p.get("text"), str))}
        case {"role": str(role), "content": None} | {"role": str(role), "tool_calls": [*_]}:
            return {"role": role, "content": ""}
    raise InputError(f'{name} holds {message!r:.40}, which is not a message with a "role" and a "content". Correct it.')
