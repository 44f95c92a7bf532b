"""Rewrites the manual's generated tables: the spec's keys from their types, and the results from reports/.

    python scripts/update_docs.py

A generated table lies between the lines `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a key of
`TABLES`. tests/test_manual.py fails while a page is stale.
"""

import ast
import inspect
import itertools
import json
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic
from pydantic.fields import FieldInfo

from harness.common.quantities import GIB
from harness.plan import devices, gpu
from harness.spec import schema

ROOT = Path(__file__).resolve().parents[1]
_REGION = re.compile(r"(?s)<!-- generated: ([\w-]+) -->\n.*?<!-- end -->")
_TASK_TITLES = {"arc_easy": "ARC-Easy", "piqa": "PIQA", "lambada": "LAMBADA"}

Row = Sequence[str]
Section = dict[str, Any]


def _descriptions(section: type[pydantic.BaseModel]) -> dict[str, str]:
    """Maps each field of a section of the spec to the string that stands under it in the source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    descriptions = {}
    for statements in itertools.pairwise(definition.body):
        match statements:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                descriptions[name] = " ".join(text.split())
    return descriptions


def _choices(annotation: Any) -> Iterator[Any]:
    """Yields the values of every `Literal` within a type."""
    if typing.get_origin(annotation) is typing.Literal:
        yield from typing.get_args(annotation)
    else:
        for argument in typing.get_args(annotation):
            yield from _choices(argument)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "unset" if field.default is None else f"`{field.default!r}`".replace("'", '"')


def _key_rows(section: type[pydantic.BaseModel], prefix: str = "") -> Iterator[Row]:
    descriptions = _descriptions(section)
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, pydantic.BaseModel):
            yield from _key_rows(field.annotation, f"{prefix}{name}.")
            continue
        if name not in descriptions:
            raise ValueError(f"{prefix}{name} needs a description: put a string under its field in {schema.__name__}.")
        meaning = descriptions[name]
        if choices := ", ".join(f"`{choice}`" for choice in _choices(field.annotation)):
            meaning += f" Values: {choices}."
        yield f"`{prefix}{name}`", _default(field), meaning


def spec_keys() -> Iterator[Row]:
    yield "Key", "Default", "Meaning"
    yield from _key_rows(schema.Spec)
    yield from _key_rows(schema.Study, "study.")


def catalogue() -> Iterator[Row]:
    yield "Name", "Memory in GiB", "Peak GB/s", "Processors"
    for name, device in devices.CATALOGUE.items():
        chip = device.chip
        processors = f"{chip.multiprocessors} at {chip.gigahertz:.2f} GHz" if chip else f"{device.cores} CPU cores"
        yield f"`{name}`", f"{device.memory / GIB:.1f}", f"{device.bandwidth / devices.GB:,.0f}", processors


def gpu_constants() -> Iterator[Row]:
    yield "Constant", "Value", "Range", "Source"
    for constant in gpu.CONSTANTS.values():
        unit = constant.unit if constant.unit in ("", "%") else f" {constant.unit}"
        ends = f"{min(constant.ends):g} to {max(constant.ends):g}" if constant.ends else ""
        yield constant.meaning, f"{constant.expected:g}{unit}", ends, constant.source


def _report(name: str) -> Section:
    return json.loads((ROOT / "reports" / name / "report.json").read_text(encoding="utf-8"))


def _named(entries: Iterable[Section], name: str) -> Section:
    return next(entry for entry in entries if entry["name"] == name)


def _pair(report: Section, against: str) -> Section:
    """Returns the comparison of the winner's task accuracy with another model's."""
    return next(pair for pair in report["tasks"]["pairs"] if (pair["model"], pair["against"]) == ("winner", against))


def _label(report: Section, model: str) -> str:
    """Names a model of a report for a table. A winner goes by the recipe that its run started from."""
    if model == "original":
        return "the original"
    if any(peer["name"] == model for peer in report.get("peers", ())):
        return model
    return f"`{report['spec']['search']['start'] if model == 'winner' else model}`"


def _with_interval(section: Section, key: str, format: str, interval_key: str | None = None) -> str:
    low, high = section[interval_key or f"{key}_interval"]
    return f"{section[key]:{format}} ({low:{format}} to {high:{format}})"


def _winner(report: Section) -> Section:
    """Returns the winner's figures under the keys that a baseline has."""
    return report["quality"] | {"name": "winner", "bits_per_weight": report["size"]["bits_per_weight"]}


def protocol_w() -> Iterator[Row]:
    yield "Recipe", "Bits per weight", "KL", "Perplexity", "KL, technical text", "The profile's prediction"
    for name in ("protocol_w_2.3", "protocol_w_2.5", "protocol_w_3.3", "protocol_w_4.32"):
        report = _report(name)
        for model in (_winner(report), *report["baselines"]):
            yield (
                f"[{_label(report, model['name'])}](../reports/{name})",
                f"{model['bits_per_weight']:.3f}",
                _with_interval(model, "kl", "#.3g"),
                f"{model['perplexity']:.2f}",
                f"{model['other']['kl']:.3f}",
                f"{report['method']['predicted_kl']:.3g}" if model["name"] == "winner" else "",
            )


def _accuracies(report: Section, model: str) -> Row:
    scores = _named(report["tasks"]["models"], model)
    accuracies = [*(scores["by_task"][task]["acc"] for task in _TASK_TITLES), scores["mean"]]
    return *(f"{100 * accuracy:.1f}" for accuracy in accuracies), f"{scores['kl']:.3f}"


def granite() -> Iterator[Row]:
    main = _report("granite_moe")
    with_peer = _report("granite_moe_llama_cpp")
    yield "Model", "Bits per weight", "KL", "KL, technical text", *_TASK_TITLES.values(), "Mean", "KL on the answers"
    yield "the original", "16", "0", "0", *_accuracies(main, "original")
    models = [(main, model) for model in (_winner(main), *main["baselines"])]
    models += [(with_peer, peer) for peer in with_peer["peers"]]
    for report, model in sorted(models, key=lambda entry: entry[1]["kl"]):
        yield (
            _label(report, model["name"]),
            f"{model['bits_per_weight']:.2f}",
            _with_interval(model, "kl", ".3f"),
            f"{model['other']['kl']:.3f}",
            *_accuracies(report, model["name"]),
        )


def granite_pairs() -> Iterator[Row]:
    yield "`moe-salient-aq` against", "Points", "Relative, %", "One-sided bound", "Flips"
    for name, against in (
        ("granite_moe_llama_cpp", "llama.cpp IQ2_M"),
        ("granite_moe", "gptq-by-frequency"),
        ("granite_moe", "original"),
    ):
        report = _report(name)
        pair = _pair(report, against)
        yield (
            _label(report, against),
            _with_interval(pair, "points", "+.1f"),
            _with_interval(pair, "relative", "+.1f"),
            f"{pair['points_lower_bound']:+.1f} points, {pair['relative_lower_bound']:+.1f}%",
            f"{pair['flips']:.1%}",
        )


def deployment() -> Iterator[Row]:
    report = _report("granite_deployment")
    items = report["tasks"]["items"]
    original = _named(report["tasks"]["models"], "original")
    winner = _named(report["tasks"]["models"], "winner")
    pair = _pair(report, "original")

    def row(title: str, count: int, before: float, after: float, change: Section, kl: float) -> Row:
        accuracies = f"{100 * before:.2f}", f"{100 * after:.2f}"
        points = _with_interval(change, "points", "+.2f")
        return title, f"{count:,}", *accuracies, points, f"{change['flips']:.1%}", f"{kl:.3f}"

    yield "Task", "Items", "The original", "Quantized", "Points", "Flips", "KL on the answers"
    for task, title in _TASK_TITLES.items():
        scores = winner["by_task"][task]
        before = original["by_task"][task]["acc"]
        yield row(title, items[task], before, scores["acc"], pair["by_task"][task], scores["kl"])
    yield row("Mean", sum(items.values()), original["mean"], winner["mean"], pair, winner["kl"])


def long_context() -> Iterator[Row]:
    report = _report("q_enhance")
    models = report["long_context"]["models"]
    caches = report["long_context"]["cache_alone"]
    yield "Recipe", "Bits per weight", "Bits per cached value", "Bytes in all", "KL", "KL with the original's weights"
    for model in models:
        yield (
            _label(report, model["name"]),
            f"{model['bits_per_weight']:.2f}",
            f"{model['cache_bits']:.2f}",
            f"{model['total_bytes']:,}",
            _with_interval(model, "last_quarter_kl", ".3f"),
            _with_interval(_named(caches, model["name"]), "last_quarter_kl", ".3f"),
        )
    yield "Ratio", "", "", "", *(_with_interval(_named(group, "kivi"), "ratio", ".3f") for group in (models, caches))


def retrieval() -> Iterator[Row]:
    report = _report("q_enhance_retrieval")
    questions = report["retrieval"]["questions"]
    yield "Model", "Exact match", *(f"On the {count} {task}s" for task, count in questions.items()), "Log-probability"
    for model in report["retrieval"]["models"]:
        matches = [model["exact_match"], *(model["by_task"][task]["exact_match"] for task in questions)]
        yield _label(report, model["name"]), *(f"{share:.1%}" for share in matches), f"{model['log_probability']:.2f}"
    for recovery in report["retrieval"]["recovery"]:
        yield (
            f"Share of `{recovery['baseline']}`'s loss recovered",
            _with_interval(recovery["exact_match"], "share", ".0%", "interval"),
            *("" for _ in questions),
            _with_interval(recovery["log_probability"], "share", ".0%", "interval"),
        )


def large_plans() -> Iterator[Row]:
    names = [f"qwen235b_{name}" for name in ("dualA100", "singleA100", "dualA100_vllm", "dualA100_exl3")]
    plans = [_report(name)["plan"] for name in names]

    def with_range(key: str, unit: float = 1, digits: int = 0) -> Callable[[Section], str]:
        def cell(plan: Section) -> str:
            expected, low, high = (f"{value / unit:.{digits}f}" for value in (plan[key], *plan[f"{key}_range"]))
            return f"{expected} ({low} to {high})"

        return cell

    rows: dict[str, Callable[[Section], str]] = {
        "Bits per weight": lambda plan: f"{plan['bits_per_weight']:.2f}",
        "Attention, experts, embedding": lambda plan: ", ".join(f"{b:.1f}" for b in plan["bits_by_class"].values()),
        "Weight memory cut by": lambda plan: f"{plan['memory_cut']:.1%}",
        "Memory on each card, to serve": lambda plan: f"{plan['device_bytes'][0] / GIB:.1f} GiB",
        "Tokens/s, at first": with_range("decode_tokens_per_second"),
        "With the context half full": with_range("half_context_tokens_per_second"),
        "Hours for a run, with the download": with_range("seconds", 3600, 1),
        "Evaluations that the time budget buys": lambda plan: str(plan["evaluations"]),
        "Disk": lambda plan: f"{plan['disk_bytes'] / devices.GB:.0f} GB",
        "Host memory": lambda plan: f"{plan['host_bytes'] / GIB:.0f} GiB",
    }
    yield "Predicted", *(f"`{name}.py`" for name in names)
    for label, cell in rows.items():
        yield label, *map(cell, plans)


def paper_claims() -> Iterator[Row]:
    yield "Claim", "Measured", "Verdict"
    for claim in _report("paper_claims")["claims"]:
        yield claim["name"], claim["measured"] or "", claim["verdict"]


TABLES: dict[str, Callable[[], Iterator[Row]]] = {
    "spec-keys": spec_keys,
    "devices": catalogue,
    "gpu-constants": gpu_constants,
    "large-plans": large_plans,
    "protocol-w": protocol_w,
    "granite": granite,
    "granite-pairs": granite_pairs,
    "deployment": deployment,
    "long-context": long_context,
    "retrieval": retrieval,
    "paper-claims": paper_claims,
}


def _region(name: str) -> str:
    header, *rows = TABLES[name]()
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join([f"<!-- generated: {name} -->", "", *lines, "", "<!-- end -->"])


def updated(text: str) -> str:
    """Returns a page's text with each of its generated tables written anew."""
    return _REGION.sub(lambda match: _region(match[1]), text)


def main() -> None:
    for page in sorted(ROOT.glob("docs/*.md")):
        text = page.read_text(encoding="utf-8")
        if (new_text := updated(text)) != text:
            page.write_text(new_text, encoding="utf-8")
            print(f"Updated {page.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
