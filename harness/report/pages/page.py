"""Renders a run's `index.html`: one file with no scripts, which fetches nothing."""

import collections
import functools
import json
import re
from collections.abc import Mapping, Sequence

import jinja2
import markupsafe

from harness.common.quantities import format_duration, format_size
from harness.report import MALFORMED, AnySection, answers, comparisons, kinds, limits, map_strings
from harness.report.pages import commands, lineage, plots, result_tables, tabulate, wording
from harness.report.pages.place import NOWHERE, Place

# Control characters, halves of surrogate pairs, and marks that would reorder the text around them.
_UNSHOWN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
_SECTIONS = """status spec goal environment model size quality baselines speed experts tasks long_context retrieval
    cache claims notes plan rehearsal data method profile search
    task_details"""  # No other key becomes a template's variable.
_BESIDE = "the lineage in lineage.json"  # The user's file, which must not fail a run.
_MOST_NODES = 300
_GAP = markupsafe.Markup('<p class="gap"><small>Not shown: {}, which this report lacks or holds malformed.</small></p>')


def _minus(figure: str) -> str:
    """Replaces the hyphens of negative numbers by minus signs."""
    return re.sub(r"(?<![\w.])-(?=\d)", "\N{MINUS SIGN}", str(figure))


def environment() -> jinja2.Environment:
    """Returns the Jinja environment of all pages, in which all text is escaped.

    A page extends `base.html`, and takes tables and claims from `macros.html`.
    """
    jinja = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters |= {"size": format_size, "duration": format_duration, "minus": _minus}
    jinja.filters |= {"counted": wording.counted, "of_claim": wording.of_claim}
    return jinja


_environment = functools.cache(environment)  # It keeps the templates compiled.


def _subgoals(parts: Mapping[str, Sequence[str]], name: str, seen: set[str]) -> str:
    """Writes the planner's tree of subgoals, from `name` down, with brackets."""
    fresh = [] if name in seen else parts.get(name, [])
    seen.add(name)
    return f"{name} ({', '.join(_subgoals(parts, part, seen) for part in fresh)})" if fresh else name


def _printable(text: str, _key: str = "") -> str:
    return _UNSHOWN.sub("\N{REPLACEMENT CHARACTER}", text)


def render(report: AnySection, *, strict: bool = False, place: Place = NOWHERE) -> str:
    """Returns the page of any run's report of format 1, whoever wrote it.

    Unless `strict`, a line stands in for each part that is missing or malformed.
    """
    shown = map_strings(report, _printable)
    tabulated = {table.name: table for table in tabulate.of_report(shown)}

    def part(what: str, caller: jinja2.runtime.Macro, otherwise: str | None = None) -> str:
        try:
            return caller()
        except MALFORMED:
            if strict and what != _BESIDE:
                raise
            return _GAP.format(what) if otherwise is None else otherwise

    tools = {
        "part": part,
        "plot": functools.partial(plots.by_name, shown),
        "table": lambda name: tabulated.get(name) or tabulate.by_name(shown, name),
        "table_names": list(tabulated),
        "compact_plots": plots.COMPACT,
        "commands": commands,
        "lineage": lineage,
        "wording": wording,
        "node_numbers": lambda: {
            node["id"]: i for i, node in enumerate(shown["search"]["graph"]["nodes"][:_MOST_NODES])
        },
        "figure": result_tables.figure,
        "comparisons": comparisons,
        "kinds": kinds,
        "answers": answers,
        "limits": functools.partial(limits.of_report, shown),
        "subgoals": lambda: _subgoals(shown["search"]["subgoals"], "model", set()),
        "as_json": functools.partial(json.dumps, indent=2, ensure_ascii=False),
        "count": collections.Counter,
    }
    sections = {name: shown[name] for name in _SECTIONS.split() if name in shown}
    return _printable(_environment().get_template("page.html").render(sections, report=shown, tools=tools, place=place))
