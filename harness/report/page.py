"""`index.html`: one file with no scripts, which fetches nothing."""

import json
import math

import jinja2

from harness.quantities import format_duration, format_size
from harness.report import Section, plots


def _change(gain: float) -> str:
    """A fall in log KL, as the change in KL."""
    return _minus(f"{math.expm1(-gain):+.1%}")


def _minus(figure: str) -> str:
    return figure.replace("-", "\N{MINUS SIGN}")


def environment() -> jinja2.Environment:
    """For any page. One extends `base.html`, and takes tables and claims from `macros.html`. All text is escaped."""
    made = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters |= {"size": format_size, "duration": format_duration, "change": _change, "minus": _minus}
    return made


def render(report: Section) -> str:
    spec_text = json.dumps(report["spec"], indent=2, ensure_ascii=False)
    return environment().get_template("page.html").render(report, plots=plots.draw(report), spec_text=spec_text)
