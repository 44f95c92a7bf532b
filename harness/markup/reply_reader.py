"""Splits a reply into thinking, answer and tool calls while it is written, with transformers' response parser."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from harness.common import imports
from harness.markup.escaping import ReplyEscaper, unescaped_reply
from harness.markup.schemas import Schema
from harness.markup.thinking import ThinkingMarkup
from harness.markup.tool_calls import CallSyntax, ToolCall, spaced_freely


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplyLayout:
    """What the reply to one prompt may hold beside its answer."""

    thinking: ThinkingMarkup | None = None  # None if the model cannot think here.
    starts_in_thought: bool = False
    syntax: CallSyntax | None = None  # None if there are no tools.
    tools: Mapping[str, Schema] = dataclasses.field(default_factory=dict)  # The parameters of those it may call.

    @functools.cached_property
    def markers(self) -> str:
        """All its markup. A control token that occurs here must reach the reader as text."""
        parts = [*self.headers]
        if thinking := self.thinking:
            parts += [thinking.opening, thinking.closing]
        if syntax := self.syntax:
            example = syntax.arguments.write({"key": "value"})
            parts += [*syntax.openings, syntax.call, syntax.separator or "", syntax.closing, example]
        return "\n".join(parts)

    @property
    def headers(self) -> list[str]:
        """Markup within the answer, which is dropped."""
        thinking = self.thinking
        if not thinking or not thinking.answer_opening:
            return []
        return [thinking.answer_opening, *thinking.other_answer_openings, thinking.remark_opening, thinking.closing]


@dataclasses.dataclass
class ReplyPart:
    """What some more text adds to a reply."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = dataclasses.field(default_factory=list)


class ReplyReader:
    """Reads one reply. Text that may yet turn out to be markup, or the space around markup, is held back."""

    def __init__(self, layout: ReplyLayout, token_markers: Iterable[str] = ()) -> None:
        """`token_markers` are the markers that have tokens. Spelt with other tokens, they are text."""
        with imports.of_transformers():
            from transformers.utils.chat_parsing import ResponseParser

        self._layout = layout
        self._escaper = ReplyEscaper(token_markers)
        self._parser = ResponseParser(_response_template(layout), prefix="")
        self._unfed = layout.thinking.opening if layout.thinking and layout.starts_in_thought else ""
        self._reply = ""
        self._space = ""  # Held back at the end of the text so far.
        self._follows_markup = False
        self._unread_calls: str | None = None
        self._has_called = False
        self.is_thinking = False

    def add(self, text: str, *, last: bool = False, is_marker: bool = False) -> ReplyPart:
        """Takes the reply's next text, and returns what can be shown now."""
        part = ReplyPart()
        text = text if is_marker else self._escaper.add(text)
        self._reply += text
        events = self._parser.feed(self._unfed + text)
        self._unfed = ""
        for event in [*events, *self._parser.finalize()[1]] if last else events:
            match event["type"], event["field"]:
                case "region_chunk", "text":
                    part.text += self._trimmed(event["text"], hold=bool(self._layout.tools))
                case "region_chunk", "reasoning":
                    part.reasoning += self._trimmed(event["text"], hold=True)
                case "region_chunk", "calls":
                    part.calls += self._whole_calls(event["text"])
                case "region_open", "calls":
                    self._unread_calls = ""
                case change, "reasoning":
                    self.is_thinking = change == "region_open"
                    self._follows_markup = True
                    self._space = ""
        if last:
            part.text += self._remainder()
        calls = [ToolCall(call.name, unescaped_reply(call.arguments)) for call in part.calls]
        return ReplyPart(unescaped_reply(part.text), unescaped_reply(part.reasoning), calls)

    def _trimmed(self, text: str, *, hold: bool) -> str:
        """Drops white space after markup. With `hold`, keeps back white space that markup may follow."""
        text = text.lstrip() if self._follows_markup else self._space + text
        self._follows_markup &= not text
        shown = text.rstrip() if hold else text
        self._space = text[len(shown) :]
        return shown

    def _whole_calls(self, text: str) -> list[ToolCall]:
        assert self._layout.syntax and self._unread_calls is not None
        self._unread_calls += text
        calls = []
        while found := self._layout.syntax.read(self._unread_calls, self._layout.tools):
            call, self._unread_calls = found
            calls.append(call)
            self._has_called = True
        return calls

    def _remainder(self) -> str:
        """Returns the text that was held back in vain, such as a call that was cut short."""
        syntax = self._layout.syntax
        if not syntax or self._unread_calls is None:
            return self._space
        if not self._has_called:
            before = self._reply.removesuffix(self._unread_calls)
            opening = next(filter(before.endswith, syntax.openings), syntax.opening)
            return self._space + opening + self._unread_calls
        return "" if syntax.closing.startswith(self._unread_calls.strip()) else self._unread_calls


def _response_template(layout: ReplyLayout) -> dict[str, Any]:
    """Returns the layout as a `response_template` of transformers. Calls run to the end of the reply."""
    fields: dict[str, Any] = {"text": {"close": layout.headers} if layout.headers else {}}
    if thinking := layout.thinking:
        # An answer may mention the marker. Only a format with headers can think again after its start.
        anchor = "" if layout.headers else r"\A\s*"
        fields["reasoning"] = {"open_pattern": anchor + re.escape(thinking.opening.rstrip()), "close": thinking.closing}
    if layout.syntax and layout.tools:
        anchor = r"\A\s*" if layout.syntax.optional_marker else ""
        fields["calls"] = {"open_pattern": f"{anchor}(?:{'|'.join(map(spaced_freely, layout.syntax.openings))})"}
    return {"start_anchor_pattern": r"\A", "fields": fields}
