"""What lies around a page and is not in its report: the study, the site, the artifact and a lineage's file."""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

from harness.common.quantities import MIB
from harness.report import Section

LINEAGE = "lineage.json"
_LARGEST_LINEAGE = 4 * MIB


class InStudy(NamedTuple):
    """The names of a study and of one of its runs, whose folder is `runs/RUN/` in the study's."""

    study: str
    run: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Place:
    """Where a page will lie, which decides its links and the commands that it suggests."""

    in_study: InStudy | None = None
    on_site: bool = False  # Whether it, or its study, is in a site's `reports/ID/`, with a `citation.bib`.
    has_artifact: bool = False
    lineage: Section | None = None  # The content of a `lineage.json` beside the report.

    @property
    def entry(self) -> str:
        """The relative address of the study's folder, or of the page's own if it is in no study."""
        return "../../" if self.in_study else ""


NOWHERE = Place()


def read_lineage(folder: Path) -> Section | None:
    """Returns a folder's `lineage.json`, or None if it has none.

    One that cannot be read is returned as an empty object, so that the page names it as malformed.
    """
    if not (path := folder / LINEAGE).is_file():
        return None
    try:
        lineage = json.loads(path.read_bytes()) if path.stat().st_size <= _LARGEST_LINEAGE else {}
        json.dumps(lineage, allow_nan=False)
    except (OSError, ValueError, RecursionError):
        return {}
    return lineage if isinstance(lineage, dict) else {}
