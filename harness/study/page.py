"""A study's tables, its page and its summary for the terminal, from its `report.json` alone."""

import collections
import importlib.resources
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes

from harness.common.quantities import MIB
from harness.report import Section, comparisons
from harness.report.pages import long_plots, page, plots, result_tables, tabulate, wording
from harness.report.pages.long_plots import SMALLEST_KL
from harness.report.pages.place import NOWHERE, Place
from harness.report.pages.tables import Cell, Number, ReportTable, one_line
from harness.report.schema.study import GroupSummary, StudyReport
from harness.spec.schema import PAPER_CLAIMS
from harness.study import comparing, findings

_MOST_PLOTS = 12
_MOST_LINES = 12  # In a legend.
_LONGEST_LABEL = 44


def _results(report: StudyReport) -> ReportTable:
    rows: list[list[Cell]] = [
        [
            *(group["name"], group["model"], group["text"], group["seeds"]),
            Number(group["bits_per_weight"], form=".3f"),
            Number(group["artifact_bytes"] / MIB, form=",.1f"),
            Number(group["kl"], group["kl_interval"], ".4f"),
            Number(group["perplexity"], group["perplexity_interval"], ".2f"),
        ]
        for group in report["groups"]
        if group["status"] == "measured"
    ]
    caption = "Means over seeds, with 95% intervals. KLs can be compared only for one model on one text."
    return ReportTable(
        "results", caption, ("Setting", "Model", "Text", "Seeds", "Bits", "MiB", "KL", "Perplexity"), rows
    )


def _kinds(report: StudyReport) -> ReportTable:
    groups = [group for group in report["groups"] if "kl_by_kind" in group]
    kinds = list(groups[0]["kl_by_kind"]) if groups else []
    rows: list[list[Cell]] = [
        [group["name"], *(Number(group["kl_by_kind"][kind], form=".3f") for kind in kinds), group["verdict"]]
        for group in groups
    ]
    caption = "KL by kind of text, as means over seeds, and whether the model still works at its worst seed."
    return ReportTable("kinds", caption, ("Setting", *kinds, "Verdict"), rows)


def _comparisons(report: StudyReport) -> ReportTable:
    rows: list[list[Cell]] = [
        [
            *(comparison["group"], comparison["against"]),
            Number(comparison["size_ratio"], form=".3f"),
            Number(comparison["kl_ratio"], comparison["kl_ratio_interval"], ".3f"),
            result_tables.detectable(comparison, "detectable", ".1%") if comparison["detectable"] else None,
            *(comparison["seeds"], comparison["windows"]),
        ]
        for comparison in findings.like_for_like(report)
    ]
    caption = (
        "The pairs that a claim names, that differ in one swept setting, or that are of about one size. Each is a "
        "ratio of means, paired by seed and by window, with its 95% interval. A true difference of the detectable size "
        "would show four times in five."
    )
    columns = ("Setting", "Against", "Bytes, ratio", "KL, ratio", "Detectable", "Seeds", "Windows")
    return ReportTable("comparisons", caption, columns, rows)


def _accuracies(report: StudyReport) -> ReportTable:
    rows: list[list[Cell]] = [
        [
            *(comparison["group"], comparison["against"], accuracy["items"]),
            Number(accuracy["points"], accuracy["points_interval"], "+.2f"),
            Number(accuracy["detectable_points"], form=".2f"),
            Number(accuracy["flips"], form=".1%"),
            Number(accuracy["mcnemar_p"], form=".2g"),
        ]
        for comparison in findings.like_for_like(report)
        if (accuracy := comparison["accuracy"])
    ]
    caption = "Mean accuracy at the first seed in common, paired by item, with 95% intervals."
    return ReportTable(
        "accuracy", caption, ("Setting", "Against", "Items", "Points", "Detectable", "Flips", "McNemar's p"), rows
    )


def _deployments(report: StudyReport) -> ReportTable:
    rows: list[list[Cell]] = [
        [
            *(group["name"], group["model"], group["hardware"], group["status"]),
            Number(group["bits_per_weight"], form=".2f"),
            Number(group["predicted_tokens_per_second"], form=",.0f"),
        ]
        for group in report["groups"]
    ]
    caption = "Decoding on each setting's hardware, by its plan. The run's own report has its speed where it ran."
    columns = ("Setting", "Model", "Hardware", "Its run was", "Bits", "Tokens/s")
    return ReportTable("hardware", caption, columns, rows, "predicted")


def all_tables(report: StudyReport) -> list[ReportTable]:
    """Returns the study's tables that have any rows, in the page's order."""
    results = (make(report) for make in (_results, _kinds, _comparisons, _accuracies, _deployments))
    tables = tabulate.claims(findings.all_claims(report)), *results
    return [table for table in tables if table.rows]


def _lines(panel: Section) -> dict[str, list[GroupSummary]]:
    """Returns the groups that differ only in their budget, by their other settings."""
    lines = collections.defaultdict(list)
    for group in sorted(panel["groups"], key=lambda group: group["bits_per_weight"]):
        settings = comparing.settings(panel["runs"][group["runs"][0]])
        line_settings = {
            key: value for key, value in settings.items() if not key.startswith(("budget.", "seed", "model."))
        }
        lines[one_line(comparing.label(line_settings))].append(group)
    return lines


def _legend_columns(names: Iterable[str]) -> int:
    return 2 if max(map(len, names)) <= _LONGEST_LABEL // 2 else 1


def _inches(panel: Section) -> float:
    lines = _lines(panel)
    rows = -(-len(lines) // _legend_columns(lines)) if len(lines) <= _MOST_LINES else 0
    return 2.4 + plots.LEGEND_ROW_INCHES * rows


def _quality(axes: Axes, panel: Section) -> None:
    """Plots KL against size. A line joins the settings that differ only in their budget."""
    lines = _lines(panel)
    for name, groups in lines.items():
        kl = np.maximum([group["kl"] for group in groups], SMALLEST_KL)
        ends = np.transpose([group["kl_interval"] or [group["kl"]] * 2 for group in groups])
        errors = np.abs(np.maximum(ends, kl / 10) - kl)  # A log axis cannot reach zero.
        bits = [group["bits_per_weight"] for group in groups]
        axes.errorbar(bits, kl, errors, fmt="o-", linewidth=1, capsize=3, label=f" {name[:_LONGEST_LABEL]}")
    long_plots.log_scale(axes)
    axes.set(xlabel="bits per weight", ylabel="KL to the original (nats)")
    axes.grid(alpha=0.25)
    if 1 < len(lines) <= _MOST_LINES:
        for text in axes.figure.legend(
            loc="outside upper center", ncols=_legend_columns(lines), frameon=False
        ).get_texts():
            text.set_parse_math(False)


def _front(groups: Iterable[GroupSummary]) -> list[Section]:
    """Returns the groups that no other beats in both size and KL, from the smallest up."""
    marked = comparisons.with_front(
        [{**group, "bits_per_weight": round(group["bits_per_weight"], 2)} for group in groups]
    )
    return sorted((group for group in marked if group["front"]), key=lambda group: group["bits_per_weight"])


def render(report: StudyReport, *, place: Place = NOWHERE) -> str:
    """Returns the HTML page of a study."""
    runs = {run["name"]: run for run in report["runs"]}
    panels = collections.defaultdict(list)
    for group in report["groups"]:
        if group["status"] == "measured":
            panels[group["model"], group["text"]].append(group)
    images = {
        title: plots.image((_quality, _inches), {"groups": groups, "runs": runs}, plots.COMPACT_INCHES)
        for title, groups in [panel for panel in panels.items() if len(panel[1]) > 1][:_MOST_PLOTS]
    }
    source = (importlib.resources.files(__package__) / "study.html").read_text(encoding="utf-8")
    claims = findings.all_claims(report)
    values = {
        "place": place,
        "wording": wording,
        "every_claim": claims,
        "report": report,
        "images": images,
        "has_papers_claims": any(claim["name"] in PAPER_CLAIMS for claim in claims),
        "tables": {table.name: table for table in all_tables(report)},
        "verdicts": collections.Counter(claim["verdict"] for claim in claims),
        "fronts": {title: _front(groups) for title, groups in panels.items() if groups[1:]},
    }
    return page.environment().from_string(source).render(values)


def summary(report: StudyReport) -> str:
    """Returns the text that `harness run` prints at the end of a study."""

    def of_group(group: GroupSummary) -> str:
        kl = f"KL {Number(group['kl'], group['kl_interval'], '.4f')}" if "kl" in group else "only planned"
        verdict = f"; verdict: {group['verdict']}" if "verdict" in group else ""
        return f"{group['name']}: {group['bits_per_weight']:.3f} bits per weight, {kl}{verdict}"

    return "\n".join(
        [
            *map(of_group, report["groups"]),
            *(f"{run['name']} was left out. {run['reason']}" for run in report["left_out"]),
            *(
                f"{claim['name']} ({claim['scope']}): {claim['verdict']}. {wording.of_claim(claim['measured'])}"
                for claim in report["claims"]
                if claim["measured"]
            ),
        ]
    )
