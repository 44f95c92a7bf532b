"""Draws the pages and tables in `reports/` again from their JSON, after a change to the templates.

python scripts/redraw_reports.py [FOLDER ...]
"""

import sys
from pathlib import Path

from harness.report import REPORT, reading
from harness.report.folder import PAGE
from harness.report.pages import page, tables, tabulate
from harness.report.pages.place import InStudy, Place, read_lineage
from harness.study import RUNS
from harness.study import page as study_page

_WRITERS = {"md": tables.markdown, "csv": tables.comma_separated, "tex": tables.latex}


def redraw(folder: Path, in_study: InStudy | None = None) -> None:
    """Replaces the page and the tables of a run, or of a study and its runs. No weights lie beside them."""
    report = reading.read(folder)
    if reading.is_study(report):
        study = reading.validate_study(report, folder)
        html, tabulated = study_page.render(study), study_page.all_tables(study)
        for run in study["runs"]:
            redraw(folder / RUNS / run["name"], InStudy(study["name"], run["name"]))
    else:
        html = page.render(report, strict=True, place=Place(in_study=in_study, lineage=read_lineage(folder)))
        tabulated = tabulate.of_report(report, strict=True)
    (folder / PAGE).write_text(html, encoding="utf-8")
    (folder / tables.FOLDER).mkdir(exist_ok=True)
    for table in tabulated:
        for suffix, write in _WRITERS.items():
            (folder / tables.FOLDER / f"{table.name}.{suffix}").write_bytes(write(table).encode())


def main() -> None:
    shipped = sorted((Path(__file__).parents[1] / "reports").glob(f"*/{REPORT}"))
    for folder in [Path(name) for name in sys.argv[1:]] or [path.parent for path in shipped]:
        redraw(folder)


if __name__ == "__main__":
    main()
