"""Lists a report's tables, for its page and for `tables/`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import cast

from harness.report import MALFORMED, AnySection, kinds, task_details
from harness.report.pages import method_tables, result_tables, wording
from harness.report.pages.tables import ReportTable
from harness.report.schema.claims import ClaimResult
from harness.report.schema.run import MeasuredReport

# In the page's order. Each gives None for a report that has nothing for it.
_MEASURED: dict[str, Callable[[MeasuredReport], ReportTable | None]] = {
    "kinds": lambda report: kinds.table(report["quality"]),
    "kinds_by_model": kinds.of_peers,
    "quality": result_tables.quality,
    "comparisons": result_tables.paired_comparisons,
    "tasks": result_tables.tasks,
    "task_comparisons": result_tables.task_pairs,
    "task_replies": task_details.replies_table,
    "task_scores": result_tables.task_scores,
    "task_metrics": task_details.metrics_table,
    "long_context": result_tables.long_context,
    "retrieval": result_tables.retrieval,
    "retrieval_comparisons": result_tables.retrieval_pairs,
    "front": method_tables.front,
    "swaps": method_tables.swaps,
    "story": method_tables.story,
    "speed": result_tables.speed,
    "kernels": method_tables.kernels,
    "proposers": method_tables.proposers,
    "finalists": method_tables.finalists,
}
_ALWAYS: dict[str, Callable[[MeasuredReport], ReportTable | None]] = {
    "claims": lambda report: claims(report["claims"]),
    "plan": method_tables.plan,
    "rehearsal": method_tables.rehearsal,
}


def claims(results: Sequence[ClaimResult]) -> ReportTable:
    """Tabulates a run's or a study's claims."""
    columns = ("Claim", "As claimed", "Measured", "Scope", "Verdict", "Why")
    keys = ("name", "claimed", "measured", "scope", "verdict", "reason")
    rows = [[cast(AnySection, claim).get(key) for key in keys] for claim in results]
    rows = [[wording.of_claim(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    return ReportTable("claims", "The claims that the spec declared, and their verdicts.", columns, rows, None)


def by_name(report: AnySection, name: str) -> ReportTable | None:
    """Returns one table, or None if the report has nothing for it. Only the sections that it shows are needed."""
    return (_MEASURED | _ALWAYS)[name](cast(MeasuredReport, report))


def of_report(report: AnySection, *, strict: bool = False) -> list[ReportTable]:
    """Returns all of a report's tables. Unless `strict`, one whose part is missing or malformed is left out."""
    tables = []
    for name in _ALWAYS | _MEASURED if report.get("status") == "measured" else _ALWAYS:
        with contextlib.suppress(*() if strict else MALFORMED):
            tables.append(by_name(report, name))
    return [table for table in tables if table and table.rows]
