"""Sorts a site's rows into groups whose KLs can be compared, and lists each compressed model once in its group."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from harness.common.quantities import MIB
from harness.publish import rows
from harness.publish.entries import Entry
from harness.publish.rows import Row
from harness.report import comparisons

# The two measures of size. Formats that quantize the embedding and the head do better by the second.
SIZES: dict[str, Callable[[Row], float | None]] = {
    "bits": lambda row: row.bits_per_weight,
    "mib": lambda row: None if row.artifact_bytes is None else row.artifact_bytes / MIB,
}
_SAME_WITHIN = 0.01  # Another back end moves an artifact's KL by a fraction of this.


class Source(NamedTuple):
    """A row, with the entry that gives it."""

    entry: Entry
    row: Row


@dataclasses.dataclass
class Listing:
    """One compressed model in a group. Its figures are those of the first of the reports that agree on it."""

    sources: list[Source]
    fronts: set[str] = dataclasses.field(default_factory=set)  # The `SIZES` by which it is on the Pareto front.

    @property
    def row(self) -> Row:
        return self.sources[0].row

    @property
    def devices(self) -> list[str]:
        """The devices that it was timed on or made for."""
        return sorted({name for _, row in self.sources for name in (row.device, row.made_for) if name})


@dataclasses.dataclass
class Group:
    """The compressions of one original that were scored on the same tokens, or all that are only planned for it."""

    model: str
    listings: list[Listing]  # By rising KL, and then by size.

    @property
    def is_measured(self) -> bool:
        return self.listings[0].row.status == "measured"

    @property
    def text(self) -> str:
        return self.listings[0].row.text_name

    @property
    def hashes(self) -> str:
        """What its rows share, which tells it from a group of the same names."""
        row = self.listings[0].row
        named = {"weights": row.original_sha256, "tokens": row.tokens_sha256}
        return ", ".join(f"{what} {rows.short(digest) if digest else 'not known'}" for what, digest in named.items())


def groups(entries: Sequence[Entry], replications: Callable[[Row], int]) -> list[Group]:
    """Returns the groups of all the entries' rows: the measured ones first, and the largest of those first.

    Args:
        entries: the site's.
        replications: how many replications of a row agree. Where reports repeat a model, the one with most leads.
    """
    sources = [Source(entry, row) for entry in entries for row in (*entry.rows, *entry.compared)]
    # A comparison without a text is scored on the shipped passages. Whatever else was scored on those joins it there.
    ranked = {_group_key(row) for _, row in sources}
    second_scores = ((entry, row.on_passages()) for entry, row in sources)
    sources += [Source(entry, row) for entry, row in second_scores if row and _group_key(row) in ranked]

    def precedence(source: Source) -> tuple[object, ...]:
        entry, row = source
        return not row.is_run, -replications(row), entry.published, bool(row.path), entry.name, entry.id

    by_key = collections.defaultdict(list)
    for source in sorted(sources, key=precedence):
        by_key[_group_key(source.row)].append(source)
    found = map(_group, by_key.values())
    return sorted(found, key=lambda group: (not group.is_measured, -len(group.listings), group.model, group.text))


def _group_key(row: Row) -> tuple[str, ...]:
    """Names do not show that two originals or texts are the same. A report that lacks the hashes stands alone."""
    if row.status == "planned":
        return (row.model,)
    return row.original_sha256 or row.sha256, row.tokens_sha256 or row.sha256


def _is_repeat(row: Row, other: Row) -> bool:
    """Whether two rows of a group say the same of the same files. Reports that disagree are both listed."""
    is_same = (row.artifact_sha256 or row.sha256, row.model) == (other.artifact_sha256 or other.sha256, other.model)
    return is_same and math.isclose(row.kl or 0, other.kl or 0, rel_tol=_SAME_WITHIN)


def _group(sources: Sequence[Source]) -> Group:
    listings = list[Listing]()
    for source in sources:
        if listed := next((listing for listing in listings if _is_repeat(listing.row, source.row)), None):
            listed.sources.append(source)
        else:
            listings.append(Listing([source]))
    listings.sort(key=lambda listing: (listing.row.kl or 0, listing.row.bits_per_weight))
    for name, size in SIZES.items():
        points = [{"listing": one, "bits_per_weight": size(one.row), "kl": one.row.kl} for one in listings]
        for point in comparisons.with_front([point for point in points if None not in point.values()]):
            if point["front"]:
                point["listing"].fronts.add(name)
    ((model, _),) = collections.Counter(source.row.model for source in sources).most_common(1)
    return Group(model, listings)
