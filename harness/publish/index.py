"""The files of a site that follow from all its entries: the index, the leaderboard's tables and the citations."""

import base64
import collections
import functools
import hashlib
import importlib.resources
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import jinja2
import pydantic

from harness import replicate
from harness.publish import front_plot, ranking
from harness.publish.admission import BUNDLE
from harness.publish.entries import Entry
from harness.publish.rows import OWN_FORMAT, Row
from harness.report import Section
from harness.report.folder import PAGE
from harness.report.pages import page, tables
from harness.report.pages.place import LINEAGE
from harness.report.pages.tables import Cell, Number, ReportTable
from harness.spec.schema import Url
from harness.workspace import outputs

REPORTS = "reports"
REPLICATIONS = "replications"
_NUMERIC = ("Bits", "MiB", "KL", "Perplexity", "Accuracy", "Tokens/s")
_PAGE_COLUMNS = ("Run", *_NUMERIC, "Verdict", "Replicated")
_COLUMNS = ("Run", "Model", "Text", "Names", "Basis", *_PAGE_COLUMNS[1:], "Format", "Device", "Front")
_CAPTION = (
    "Every published model, with 95% intervals. KL and perplexity can be compared only for one model on one text, "
    "accuracy only on the same items, and speed only on one device. The front is by bits per weight. Names are as "
    "each report gives them, and count as checked once a replication has tied them to its hashes."
)


def _of_folder(address: str) -> str:
    """Returns an address with a final slash, and with no character that means anything to BibTeX or a page."""
    return urllib.parse.quote(address, safe=":/%~").rstrip("/") + "/"


class Settings(pydantic.BaseModel):
    """The site's `site.json`."""

    format_version: int
    title: str = "Compressed models"
    url: Annotated[Url, pydantic.AfterValidator(_of_folder)] | None = None  # Where the site is served.


class Replication(NamedTuple):
    """A replication on the site."""

    path: str  # Of its folder, from the site's.
    document: Section


def _names(row: Row, replications: Sequence[Replication]) -> str:
    """Says which of a row's names no replication has tied to the report's hashes."""
    checked = {name for replication in replications for name in replicate.caveats.checked_names(replication.document)}
    named = {"model": replicate.names.MODEL} | ({"text": replicate.names.EVALUATION_TEXT} if row.text else {})
    unchecked = [what for what, check in named.items() if check not in checked]
    return f"{' and '.join(unchecked)} not checked" if unchecked else "checked"


def _replication_count(replications: Sequence[Replication]) -> str | None:
    """Counts the replications that agree and contradict nothing."""
    agreeing = [replication.document for replication in replications if replication.document["agrees"]]
    partly = sum(bool(replicate.caveats.contradictions(document)) for document in agreeing)
    count = f"{len(agreeing) - partly} of {len(replications)}" if replications else None
    return f"{count}; {partly} contradicted in part" if partly else count


def _cells(listing: ranking.Listing, replications: Sequence[Replication]) -> dict[str, Cell]:
    """Returns a listing's cells by column. `replications` are those of the report that leads it."""

    def number(value: float | None, interval: Sequence[float] | None, form: str) -> Number | None:
        return None if value is None else Number(value, interval, form)

    row = listing.row
    return {
        "Run": row.name,
        "Model": row.model,
        "Text": row.text,
        "Names": _names(row, replications),
        "Basis": "measured" if row.status == "measured" else "predicted",
        "Bits": Number(row.bits_per_weight, form=".2f"),
        "MiB": number(ranking.SIZES["mib"](row), None, ",.0f"),
        "KL": number(row.kl, row.kl_interval, ".4f"),
        "Perplexity": number(row.perplexity, row.perplexity_interval, ".2f"),
        "Accuracy": number(row.accuracy, row.accuracy_interval, ".1%"),
        "Tokens/s": number(row.tokens_per_second, None, ",.0f"),
        "Verdict": row.verdict,
        "Replicated": _replication_count(replications) if row.is_run else None,
        "Format": row.format,
        "Device": row.device or row.made_for,
        "Front": None if row.kl is None else "bits" in listing.fronts,
    }


def _downloads(site: Path, entry: Entry) -> list[str]:
    """Returns the files that the index offers of a report, by their paths from its folder."""
    lineages = dict.fromkeys(f"{row.path}{LINEAGE}" for row in entry.rows)
    return [name for name in (entry.file, BUNDLE, *lineages) if (site / REPORTS / entry.id / name).is_file()]


def _render(values: Section) -> str:
    """Returns the index's HTML. Its policy lets its one script run, by that script's hash."""
    script = (importlib.resources.files(__package__) / "leaderboard.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    jinja = page.environment()
    assert jinja.loader
    jinja.loader = jinja2.ChoiceLoader([jinja.loader, jinja2.PackageLoader(__package__, "templates")])
    return jinja.get_template("site.html").render(values, script=script, script_sha256=digest)


def write(site: Path, settings: Settings, entries: Sequence[Entry], replications: Sequence[Replication]) -> None:
    """Writes the index, the leaderboard's tables and the citations."""
    of_digest = collections.defaultdict(list)
    for replication in replications:
        of_digest[replication.document["report_sha256"]].append(replication)

    def replications_of(report: Entry | Row) -> list[Replication]:
        return [replication for digest in report.digests for replication in of_digest[digest]]

    def cells_of(listing: ranking.Listing) -> dict[str, Cell]:
        return _cells(listing, replications_of(listing.row))

    def columns_of(group: ranking.Group) -> list[str]:
        filled = {column for one in group.listings for column, cell in cells_of(one).items() if cell is not None}
        return [column for column in _PAGE_COLUMNS if column in filled or column == "Replicated"]

    entries = sorted(entries, key=lambda entry: (-entry.published.toordinal(), entry.name))
    groups = ranking.groups(entries, lambda row: sum(one.document["agrees"] for one in replications_of(row)))
    listings = [listing for group in groups for listing in group.listings]
    citations = {entry.id: entry.citation(settings.url and f"{settings.url}{REPORTS}/{entry.id}/") for entry in entries}
    html = _render(
        {
            "settings": settings,
            "entries": entries,
            "citations": citations,
            "downloads": functools.partial(_downloads, site),
            "replications_of": replications_of,
            "replicate": replicate,
            "reports": REPORTS,
            "groups": groups,
            "devices": [device for listing in listings for device in listing.devices],
            "formats": list(dict.fromkeys([OWN_FORMAT, *sorted(listing.row.format for listing in listings)])),
            "numeric": _NUMERIC,
            "columns_of": columns_of,
            "cells_of": cells_of,
            "lay_out": front_plot.lay_out,
        }
    )
    cells = [[by_column[column] for column in _COLUMNS] for by_column in map(cells_of, listings)]
    tables.write(site, [ReportTable("leaderboard", _CAPTION, _COLUMNS, cells, None)])
    outputs.write(site, {f"{REPORTS}/{name}/citation.bib": text for name, text in citations.items()} | {PAGE: html})
    (site / ".nojekyll").touch()  # GitHub Pages then serves the files as they are.
