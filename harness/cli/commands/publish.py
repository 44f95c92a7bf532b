"""Add runs, studies, comparisons and replications to a static site."""

import argparse

from harness.cli import commands


def declare(parser: argparse.ArgumentParser) -> None:
    about = "the folder of a run, a study, a comparison or a replication; or its JSON file"
    parser.add_argument("runs", type=commands.path, nargs="+", metavar="RUN", help=about)
    parser.add_argument("--site", type=commands.path, required=True, metavar="DIR", help="a site, or a new folder")
    parser.add_argument("--title", help="the site's; it is remembered")
    parser.add_argument("--url", help="where the site is served, for the citations; it is remembered")
    parser.add_argument(
        "--author", action="append", default=[], help="added to the reports that are named; may be repeated"
    )
    parser.add_argument(
        "--samples",
        action="store_true",
        help="also publish the text that a private model wrote, which may quote its training data",
    )


def main(arguments: argparse.Namespace) -> None:
    from harness.publish import site
    from harness.report.folder import PAGE

    given = {
        "title": arguments.title,
        "url": arguments.url,
        "authors": arguments.author,
        "with_samples": arguments.samples,
    }
    for run, page in zip(arguments.runs, site.publish(arguments.runs, arguments.site, **given), strict=True):
        print(f"{run} -> {page}")
    print(f"The site is {arguments.site / PAGE}")
