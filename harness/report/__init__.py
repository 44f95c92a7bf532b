"""`report.json`, and the page and the summary that are drawn from it alone."""

from typing import Any

REPORT = "report.json"

Section = dict[str, Any]  # A report, or a part of one.
