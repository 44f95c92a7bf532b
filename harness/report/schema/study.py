"""A study's report, which compares its runs. Each run also has a report of its own."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from harness.report import Section
from harness.report.schema import Interval
from harness.report.schema.claims import ClaimResult, GroupComparison
from harness.report.schema.run import Environment
from harness.report.schema.search import SearchCounts


class RunSettings(TypedDict):
    """What sets one run of a study apart from the others."""

    name: str  # Of its folder in `runs/`.
    arm: str | None  # Its name in `c.study.runs`.
    about: str | None
    settings: dict[str, Any]  # The swept values, by the spec's key.


class FinishedRun(RunSettings):
    """A run that has a report."""

    report_sha256: str  # Of that report's canonical JSON.


class LeftOutRun(RunSettings):
    """A run that has none."""

    reason: str
    claims: NotRequired[list[ClaimResult]]  # That it would have tested. Reports of 0.1.0 lack them.


class GroupSummary(TypedDict):
    """Runs that differ only in their seed, with their means. The optional keys are for measured runs."""

    name: str  # Made from its settings.
    about: str | None
    runs: list[str]
    seeds: int
    status: str  # "measured" or "planned".
    model: str
    hardware: str
    bits_per_weight: float
    artifact_bytes: float
    predicted_tokens_per_second: float  # By the runs' plans.
    text: NotRequired[str]  # The evaluation text.
    kl: NotRequired[float]
    kl_interval: NotRequired[Interval]  # Over seeds and windows.
    perplexity: NotRequired[float]
    perplexity_interval: NotRequired[Interval]
    kl_by_kind: NotRequired[dict[str, float]]  # If all were scored by kind of text.
    verdict: NotRequired[str]  # The worst seed's.


class StudyFigures(TypedDict):
    """What follows from the runs' reports."""

    groups: list[GroupSummary]
    comparisons: list[GroupComparison]  # Between groups that differ in one setting.
    claims: list[ClaimResult]  # The runs', and then the study's own.
    search: SearchCounts  # Over all runs.


class StudyReport(StudyFigures):
    """The report of a study."""

    format_version: int
    kind: Literal["study"]
    status: Literal["measured", "planned"]  # "measured" if any of its runs was.
    name: str
    about: str | None
    environment: Environment
    declared: list[Section]  # The study's own claims, each a `StudyClaim`.
    runs: list[FinishedRun]
    left_out: list[LeftOutRun]
    plan: Section  # Its largest run's `PlanSection`, with the whole study's costs, each run's plan and the `tests`.
