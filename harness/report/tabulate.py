"""A report's tables, for its page and for `tables/`."""

from harness.report import Section
from harness.report.tables import Number, Table


def of_report(report: Section) -> list[Table]:
    return [claims(report["claims"]), *([_quality(report)] if report["status"] == "measured" else [])]


def claims(every: list[Section]) -> Table:
    rows = [[c["name"], c["claimed"], c["measured"] or c.get("reason"), c["scope"], c["verdict"]] for c in every]
    return Table("claims", "The claims.", ("Claim", "As claimed", "Measured", "Scope", "Verdict"), rows, None)


def _quality(report: Section) -> Table:
    winner = {"name": "winner", "bits_per_weight": report["size"]["bits_per_weight"]} | report["quality"]
    rows = [
        [
            model["name"],
            Number(model["bits_per_weight"], form=".3f"),
            Number(model["kl"], model["kl_interval"], ".4f"),
            Number(model["perplexity"], model["perplexity_interval"], ".2f"),
        ]
        for model in (winner, *report["baselines"], *report.get("peers", ()))
    ]
    return Table("quality", "Quality against size, with 95% intervals.", ("Model", "Bits", "KL", "Perplexity"), rows)
