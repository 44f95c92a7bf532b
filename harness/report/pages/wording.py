"""Puts a report's names and figures into plain words."""

import re
from collections.abc import Sequence

from harness.report import AnySection
from harness.spec.schema import SELF

MADE_ALONE = 0.999  # The least credit of an edit that is described as made alone.
_TEXTS = {
    "wikitext2-test": "Wikipedia articles (wikitext2-test)",
    "wikitext2-valid": "Wikipedia articles (wikitext2-valid)",
    "pride-and-prejudice": "a novel (pride-and-prejudice)",
}
_PARTS = {
    "qkv": "attention's input matrices",
    "o": "attention's output matrix",
    "gate_up": "the MLP's input matrices",
    "down": "the MLP's output matrix",
    "allocation": "the bit allocation",
    "model": "the whole model",
}
_DETECTABLE = re.compile(r"could detect a difference of (\d[\d.]*(?:e\+\d\d)?)%")
_UNDECIDED = "The interval includes the claimed figure."
_SETTING = re.compile(r"(?P<knob>[\w.]+): (?P<before>.*) -> (?P<after>.*)")


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 core" or "2 cores"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def difference(share: float, form: str = ".0%") -> str:
    """Returns the difference between two positive figures as a percentage, or from 100% on as a factor."""
    return format(share, form) if share < 1 else f"a factor of {1 + share:.{1 if share < 9 else 0}f}"


def of_claim(sentence: str) -> str:
    """Rewords a claim's sentence for a reader. The stored text stays, as replications compare it."""

    def detectable(match: re.Match[str]) -> str:
        share = float(match[1]) / 100
        return match[0] if share < 1 else f"could detect no difference smaller than {difference(share)}"

    undecided = "The interval holds values at which the claim is true, and values at which it is false."
    sentence = sentence.replace(" of at most 1 times that of ", " no higher than that of ")
    return undecided if sentence == _UNDECIDED else _DETECTABLE.sub(detectable, sentence)


def text_name(name: str) -> str:
    """Says what kind of text a name stands for, if that is known."""
    return "text that the model wrote itself" if name == SELF else _TEXTS.get(name, name)


def has_stand_in_text(report: AnySection) -> bool:
    """Whether a run was to be scored on the model's own text, but could not write any and took public texts."""
    return report["data"]["evaluation"]["name"] == SELF and not report.get("record", {}).get("can_write_text", True)


def evaluation_text(report: AnySection) -> str:
    """Says what kind of text a run was scored on."""
    name = report["data"]["evaluation"]["name"]
    return "a mixture of public texts" if has_stand_in_text(report) else text_name(name)


def machine(report: AnySection) -> str:
    """Names the machine that made a run's or a study's report."""
    environment = report["environment"]
    name = report.get("speed", {}).get("device_name") or environment.get("device")
    return name or f"{counted(environment['cores'], 'core')} of an {environment['processor']} processor"


def parts(subgoals: Sequence[str]) -> str:
    """Names the parts of a model that an edit touches."""
    *others, last = (_PARTS.get(name, name) for name in subgoals)
    return f"{', '.join(others)} and {last}" if others else last


def edit(text: str) -> str:
    """Turns an edit, such as "gptq.block: 4 -> 1", into an instruction."""
    if not (match := _SETTING.fullmatch(text)):
        return text[:1].upper() + text[1:]
    operator, _, setting = match["knob"].replace("_", " ").rpartition(".")
    name = f"{operator}'s {setting}" if operator else setting
    if {match["before"], match["after"]} == {"true", "false"}:
        return f"Turn {'on' if match['after'] == 'true' else 'off'} {name}{' option' if operator else ''}"
    return f"Change {name} from {match['before']} to {match['after']}"


def change(ratio: float) -> str:
    """Says how a ratio differs from 1, such as "3.2% lower"."""
    size = f"{abs(ratio - 1):.1%}"
    return "unchanged" if size == "0.0%" else f"{size} {'lower' if ratio < 1 else 'higher'}"
