"""Renders a chat template as transformers does, but only for plain conversations: roles and texts, and no tools.

`tokenizer_cache` uses it for a template only after comparing the two on `PROBES`.
"""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils

_SYSTEM = {"role": "system", "content": "Be brief.\n"}
_QUESTION = {"role": "user", "content": ' Is <b>"café"</b> & 日本\n\n{{ 1 }}? '}
_ANSWER = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes. "}
PROBES = ([_QUESTION], [_SYSTEM, _QUESTION], [_QUESTION, _ANSWER, _QUESTION], [_SYSTEM, _QUESTION, _ANSWER, _QUESTION])


def is_plain(messages: Any) -> bool:
    """Whether each of one or more messages is just a role and a text. transformers rewrites others."""

    def is_text(message: Any) -> bool:
        has_plain_keys = type(message) is dict and message.keys() == {"role", "content"}
        return has_plain_keys and all(type(value) is str for value in message.values())

    return type(messages) is list and bool(messages) and all(map(is_text, messages))


def render(template: str, messages: list[dict[str, str]], special_tokens: Mapping[str, str]) -> str:
    """Returns the prompt for the assistant's next turn. `special_tokens` has `bos_token` and the like."""
    return _compiled(template).render(
        messages=messages, tools=None, documents=None, add_generation_prompt=True, **special_tokens
    )


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. It is a scope that prints what it holds."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_contents"), [], [], body).set_lineno(line)

    def _contents(self, caller: Any) -> str:
        return caller()


class _Namespace(jinja2.utils.Namespace):
    """Takes no private names. With one such as `__html__`, a template could have Python call what it likes."""

    def __init__(self, /, *positional: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*positional, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise jinja2.sandbox.SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.datetime.now().strftime(format),
        namespace=_Namespace,
        dict=lambda *positional, **named: dict(*positional, **named),  # The type's own methods could change a message.
    )
    return environment.from_string(template)
