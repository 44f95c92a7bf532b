"""Chooses what a study's page shows of its report: every declared claim, and the comparisons of like with like."""

from typing import cast

from harness.report import claims
from harness.report.schema.claims import ClaimResult, GroupComparison
from harness.report.schema.study import StudyReport
from harness.spec.schema import PAPER_CLAIMS

_SIZE_TOLERANCE = 0.1


def all_claims(report: StudyReport) -> list[ClaimResult]:
    """Returns the study's verdicts, and "not tested" for each claim that only runs without a report declare.

    A report of 0.1.0 does not say what those runs declare. If it tests one of the paper's claims, the others stand in.
    """
    results = list(report["claims"])
    is_of_paper = any(claim["name"] in PAPER_CLAIMS for claim in results)
    for run in report.get("left_out", ()):
        reason = f"Its run, {run['name']}, gave no report."
        if (declared := run.get("claims")) is None:
            declared = claims.untested(PAPER_CLAIMS if is_of_paper else ())
            reason = "None of the runs that gave a report tests it."
        listed = {claim["name"] for claim in results}
        results += [{**claim, "reason": reason} for claim in declared if claim["name"] not in listed]
    return results


def like_for_like(report: StudyReport) -> list[GroupComparison]:
    """Returns the comparisons behind the study's claims, and those others that mean something.

    Two named runs may differ in anything, so they must be of about one size. One seed cannot stand for several.
    """
    arms = {run["name"]: run["arm"] for run in report.get("runs", ())}
    groups = {group["name"]: group for group in report["groups"]}

    def is_fair(comparison: GroupComparison) -> bool:
        both = groups[comparison["group"]], groups[comparison["against"]]
        is_one_arm = len({arms.get(group["runs"][0]) for group in both}) == 1
        has_its_seeds = comparison["seeds"] > 1 or all(group["seeds"] == 1 for group in both)
        return has_its_seeds and (is_one_arm or abs(comparison["size_ratio"] - 1) <= _SIZE_TOLERANCE)

    claimed = [
        cast(GroupComparison, claim["comparison"])
        for claim in report["claims"]
        if "group" in claim.get("comparison", ())
    ]
    by_pair: dict[frozenset[str], GroupComparison] = {}
    for comparison in (*claimed, *filter(is_fair, report["comparisons"])):
        by_pair.setdefault(frozenset((comparison["group"], comparison["against"])), comparison)
    return list(by_pair.values())
