"""The tables of how the winner was found, and of the plan."""

import math

from harness.common.quantities import GIB, MIB
from harness.report.pages import wording
from harness.report.pages.result_tables import figure
from harness.report.pages.tables import Cell, Number, ReportTable
from harness.report.schema.run import MeasuredReport
from harness.report.schema.search import CandidateEntry, SearchSection
from harness.report.summary import PARTS

_PRECEDENTS = 3
_DEVIATIONS = 1.96


def _label(candidate: CandidateEntry, search: SearchSection) -> str:
    number = candidate["number"]
    start = " (the start)" if number == 0 else ""
    winner = " (the winner)" if number == search["winner"] else ""
    return f"{number}{start}{winner}"


def front(report: MeasuredReport) -> ReportTable | None:
    """Tabulates the search's Pareto front. With one objective that is a single candidate, and there is no table."""
    search = report["search"]
    if len(numbers := set(search["front"])) < 2 or len(report["spec"]["objectives"]) < 2:
        return None
    rows = [
        [
            _label(candidate, search),
            figure(candidate["metrics"], "predicted_kl", ".4f"),
            *(figure(candidate["metrics"], key, ",.2f", 1 / MIB) for key in ("stored_bytes", "bytes_per_token")),
            figure(candidate["metrics"], "step_bytes", ",.2f", 1 / MIB),
        ]
        for candidate in search["candidates"]
        if candidate["number"] in numbers
    ]
    columns = ("Candidate", "KL", "MiB stored", "MiB read for a token", "A token's time, as MiB read")
    caption = f"The search's own Pareto front, for the objectives {', '.join(report['spec']['objectives'])}."
    return ReportTable("front", caption, columns, rows, "predicted").without_empty_columns()


def swaps(report: MeasuredReport) -> ReportTable | None:
    """Tabulates the swaps that checked the bit allocation."""
    rows = [
        [
            swap["name"],
            swap["matrices"],
            figure(swap, "kl_change", "+.1%"),
            figure(swap, "standard_error", ".1%"),
            swap["kept"],
        ]
        for swap in report["method"]["swaps"]
    ]
    columns = ("Bits were moved", "Matrices changed", "Change in KL", "Standard error", "Kept")
    return (
        ReportTable("swaps", "Checks of the allocation, on drafts and the search text.", columns, rows)
        if rows
        else None
    )


def _effect(gain: float, doubt: float | None = None) -> Number:
    """Converts a gain, which is a fall in log KL, into the relative change in KL."""
    interval = [math.expm1(-gain + side * _DEVIATIONS * doubt) for side in (-1, 1)] if doubt else None
    return Number(math.expm1(-gain), interval, "+.1%")


def story(report: MeasuredReport) -> ReportTable | None:
    """Tabulates the edits that lead from the starting recipe to the winner."""
    search = report["search"]
    rows = list[list[Cell]]()
    for step in search["story"]:
        precedents = step["precedents"][:_PRECEDENTS]
        listed = ", ".join(precedents)
        if more := len(step["precedents"][_PRECEDENTS:]):
            listed += f" and {more} more"
        edit = f"{step['edit']}, in {', '.join(step['subgoals'])}"
        if step["credit"] < wording.MADE_ALONE:
            edit += " †"
        proposer = search["candidates"][step["candidate"]]["proposer"]
        reasoning: list[Cell] = [
            f"{step['fault']} ({step['severity']:.2f})" if step["fault"] else "no known fault",
            listed or "none",
            _effect(step["predicted"], step["doubt"]),
        ]
        if proposer == "random":
            reasoning = ["none: a random edit", "none", None]
        rows.append([f"{step['candidate']} ({proposer}): {edit}", *reasoning, _effect(step["measured"])])
    caption = (
        "The edits that lead from the start to the winner, with the change in the KL of the parts that they touch. "
        "What was expected comes from the knowledge graph. What was found is the proxy's estimate, except for an edit "
        "in the whole model, which was packed and measured. † Made together with other edits, with which it shares "
        "the difference between the two."
    )
    columns = ("Candidate and edit", "Diagnosis (severity)", "Precedents", "Expected", "Found")
    return ReportTable("story", caption, columns, rows, "predicted") if rows else None


def kernels(report: MeasuredReport) -> ReportTable | None:
    """Tabulates the outcome of autotuning each matmul."""
    rows = list[list[Cell]]()
    for matmul in report["speed"].get("variants", ()):
        knobs = ", ".join(
            f"{knob}={value}" for knob, value in matmul["winner"].items() if value != matmul["default"][knob]
        )
        rows.append([matmul["name"], matmul["evaluations"], figure(matmul, "speedup", ".2f"), knobs or "the default"])
    columns = ("Product", "Variants tried", "The best over the default", "What runs")
    caption = "Operator search: the speed of the costliest products' kernel variants, with 95% intervals."
    return ReportTable("kernels", caption, columns, rows) if rows else None


def proposers(report: MeasuredReport) -> ReportTable | None:
    """Tabulates what came of each proposer's candidates."""
    rows = [
        [
            name,
            *(figure(counts, key, ",") for key in ("proposed", "advanced", "better_than_parent", "failed")),
            "; ".join(f"{count} because {kind}" for kind, count in counts["failures"].items()),
        ]
        for name, counts in report["search"]["proposers"].items()
    ]
    columns = ("Proposer", "Proposed", "Advanced", "Beat the parent", "Failed", "Failures")
    caption = "Counts of proposals. One advanced the search by beating all earlier ones, as a whole or in one class."
    return ReportTable("proposers", caption, columns, rows).without_empty_columns() if rows else None


def finalists(report: MeasuredReport) -> ReportTable | None:
    """Tabulates the candidates that were measured on the search text."""
    search = report["search"]
    rows = list[list[Cell]]()
    for candidate in search["candidates"]:
        if "search_kl" in candidate:
            predicted = figure(candidate.get("metrics", {}), "predicted_kl", ".4f")
            trial = None
            if candidate["trial"]:
                outcome = "kept" if candidate["advanced"] else "not kept"
                predicted = None
                trial = f"on {candidate['parents'][0]}, {outcome}: {'; '.join(candidate['changes'])}"
            rows.append(
                [
                    _label(candidate, search),
                    trial,
                    predicted,
                    figure(candidate, "search_kl", ".4f"),
                    candidate["search_windows"],
                ]
            )
    caption = (
        "Finalists and trials, as drafts without tuning, on the search text. These figures chose the winner, and are "
        "no estimate of its quality. One that is clearly behind gets no more windows, so compare only those with as "
        "many. A trial is an edit that the proxy cannot judge, and is compared with its parent."
    )
    columns = ("Candidate", "A trial", "KL (predicted)", "KL", "Windows")
    return ReportTable("finalists", caption, columns, rows).without_empty_columns() if rows else None


def plan(report: MeasuredReport) -> ReportTable:
    """Tabulates the predicted memory on each device."""
    planned = report["plan"]
    sizes = {PARTS[name]: size for name, size in planned["parts_bytes"].items()}
    sizes |= {"in all": planned["device_bytes"][0], "capacity": planned["capacity_bytes"]}
    rows: list[list[Cell]] = [[name, Number(size / GIB, form=",.3f")] for name, size in sizes.items()]
    caption = f"Memory on each of {len(planned['device_bytes'])} x {planned['device']}."
    return ReportTable("plan", caption, ("Part", "GiB"), rows, "predicted")


def rehearsal(report: MeasuredReport) -> ReportTable | None:
    """Tabulates the cost of each stage of the dry run, if there was one."""
    if "rehearsal" not in report:
        return None
    rows = [
        [
            name,
            *(figure(stage, key, ",.1f") for key in ("seconds", "compile_seconds")),
            figure(stage, "peak_host_bytes", ",.2f", 1 / GIB),
        ]
        for name, stage in report["rehearsal"]["stages"].items()
    ]
    columns = ("Stage", "Seconds", "Of which compiling", "Peak host memory so far, GiB")
    return ReportTable("rehearsal", "One random layer, timed once.", columns, rows) if rows else None
