"""The commands that a page suggests. They are typed in the report's folder, and hold no text from the report."""

import json
import pprint
from collections.abc import Iterator
from typing import NamedTuple

from ml_collections import ConfigDict

from harness.common.quantities import format_duration, format_size, parse_duration, parse_size
from harness.plan import runtimes
from harness.report import AnySection
from harness.report.pages.place import Place
from harness.spec import schema


class Command(NamedTuple):
    """A command line, and what it is for."""

    purpose: str
    line: str


def after_run(report: AnySection, place: Place) -> list[Command]:
    """Returns how to try and to ship a measured run's model, after rebuilding it if its weights are not there."""
    run = "." if place.has_artifact else "replica"
    commands = [Command("Try it:", f'harness generate {run} --prompt "The capital of France is"')]
    if not place.has_artifact:
        if "record" not in report:
            return []
        purpose = "The weights are not in this folder. Rebuild them, which also checks the figures:"
        commands.insert(0, Command(purpose, f"harness replicate report.json --out {run}"))
    for target, runtime in runtimes.RUNTIMES.items():
        if target == report["spec"].get("target"):
            line = f"harness export {run} ../exported --format {runtime.export}"
            return [*commands, Command(f"Write it for {target}:", line)]
    return [*commands, Command("Serve it with OpenAI's API:", f"harness serve {run}")]


def spec_file(spec: AnySection) -> str:
    """Returns a spec file with the settings in which a resolved spec differs from the defaults.

    Its keys are those of the defaults and its values are literals, so a report cannot put code into it.
    """
    settings = "".join(f"    {line}\n" for line in _settings(spec, schema.defaults(), "c"))
    return f"from harness import spec\n\n\ndef get_config():\n    c = spec.defaults()\n{settings}    return c\n"


def _settings(values: AnySection, defaults: ConfigDict, prefix: str) -> Iterator[str]:
    for key, default in defaults.items():
        value = values.get(key)
        if isinstance(default, ConfigDict) and len(default):
            yield from _settings(value or {}, default, f"{prefix}.{key}")
        elif key in values and value != json.loads(json.dumps(default, default=dict)):
            if isinstance(value, int | float) and defaults.get_type(key) is str:
                value = _with_unit(key, value)
            literal = pprint.pformat(tuple(value) if isinstance(value, list) else value, sort_dicts=False)
            yield f"{prefix}.{key} = {literal}".replace("\n", "\n        ")


def _with_unit(key: str, value: float) -> str:
    """Writes seconds or bytes as a spec takes them: in a larger unit if that is exact."""
    if key.startswith("time"):
        return brief if parse_duration(brief := format_duration(value)) == value else f"{value:f} s"
    return brief if parse_size(brief := format_size(value)) == value else f"{value:.0f} B"
