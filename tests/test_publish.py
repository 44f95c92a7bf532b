import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import cli
from harness.replicate import result
from harness.report import page, reading

ROOT = Path(__file__).parents[1]
MARKUP = "=<img src=x onerror=alert(1)>}\\input{"


@pytest.fixture(autouse=True)
def quick_pages(monkeypatch):
    """Plots take seconds to draw, so a line stands in for each page. The study's test publishes real ones."""
    monkeypatch.setattr(page, "render", lambda report: f"<title>{report['size']['bits_per_weight']}</title>")


def saved(folder, kl=0.02, model="a/model", bits=4.0):
    report = json.loads((ROOT / "reports" / "quickstart" / "report.json").read_text())
    report["quality"]["kl"], report["spec"]["model"]["source"], report["size"]["bits_per_weight"] = kl, model, bits
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.json").write_text(json.dumps(report))
    (folder / "index.html").write_text("a stranger's page")
    return folder


def replicated(run, folder, agrees):
    check = result.Check(name="quality.kl", reported=1.0, found=1.0 + (not agrees), tolerance=0.1, agrees=agrees)
    folder.mkdir()
    (folder / "replication.json").write_text(json.dumps(result.made(reading.read(run), "it", "rebuild", [check], [])))
    return folder


def publish(site, *given):
    return cli.main(["publish", *map(str, given), "--site", str(site)])


def contents(site):
    return {path.relative_to(site): path.read_bytes() for path in site.rglob("*") if path.is_file()}


def board(site):
    with (site / "tables" / "leaderboard.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_publishing_again_adds_and_keeps_every_link(tmp_path):
    site, run = tmp_path / "site", saved(tmp_path / "run", kl=0.5)
    assert publish(site, run, "--url", "https://example.org/ours", "--author", "Doe, J. & Co", "--title", "Ours") == 0
    first = contents(site)
    assert publish(site, run / "report.json") == 0 and contents(site) == first

    old = reading.digest(reading.read(run))[:16]
    assert publish(site, saved(run, kl=0.1), saved(tmp_path / "other", kl=0.3)) == 0
    assert all(contents(site)[path] == text for path, text in first.items() if path.parts[0] == "reports")
    assert [(row["Run"], row["KL"]) for row in board(site)] == [("run", "0.1"), ("other", "0.3"), ("run", "0.5")]
    html = (site / "index.html").read_text()
    assert "<title>Ours</title>" in html and all((site / link).is_file() for link in re.findall('href="([^"]+)"', html))
    citation = (site / "reports" / old / "citation.bib").read_text()
    assert f"url = {{https://example.org/ours/reports/{old}/}}" in citation and r"{Doe, J. \& Co}" in citation
    assert b"stranger" not in b"".join(contents(site).values())


def test_replications_count_for_their_own_report_only(tmp_path, capsys):
    site, run, other = tmp_path / "site", saved(tmp_path / "run"), saved(tmp_path / "other", kl=0.3)
    good, bad = replicated(run, tmp_path / "good", True), replicated(run, tmp_path / "bad", False)
    assert publish(site, other, good) == 2 and not site.exists()
    assert "not on the site" in capsys.readouterr().err
    assert publish(site, good, run, other) == 0 and publish(site, bad / "replication.json", good) == 0
    assert [row["Replicated"] for row in board(site)] == ["1 of 2", ""]
    html = (site / "index.html").read_text()
    assert "does not agree" in html and all((site / link).is_file() for link in re.findall('href="([^"]+)"', html))


def test_names_stay_text(tmp_path):
    assert publish(site := tmp_path / "site", saved(tmp_path / "run", model=MARKUP), "--title", MARKUP) == 0
    assert "<img" not in (site / "index.html").read_text() and board(site)[0]["Model"] == f"'{MARKUP}"
    assert "\\input" not in next(site.glob("reports/*/citation.bib")).read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Debian's chromium")
def test_the_leaderboard_sorts_in_chromium(tmp_path):
    api = pytest.importorskip("playwright.sync_api")
    runs = [saved(tmp_path / name, kl, MARKUP, bits) for name, kl, bits in (("b", 1, 10), ("c", 2, 9), ("a", 3, 2.5))]
    site = tmp_path / "site"
    assert publish(site, *runs, replicated(runs[1], tmp_path / "again", True)) == 0
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        (tab := browser.new_context(offline=True).new_page()).goto((site / "index.html").as_uri())
        orders = ["".join(tab.locator("#leaderboard a").all_text_contents())]
        for column in ("Bits", "Bits", "Run", "Replicated", "Replicated"):
            tab.click(f"th:has-text('{column}') button")
            orders.append("".join(tab.locator("#leaderboard a").all_text_contents()))
        assert orders == ["bca", "acb", "bca", "abc", "cab", "cab"]
        assert tab.locator("#leaderboard td").nth(1).inner_text() == MARKUP


def test_what_cannot_be_published_changes_nothing(tmp_path, capsys):
    site, run, broken = tmp_path / "site", saved(tmp_path / "run"), saved(tmp_path / "broken", kl="low")
    assert publish(site, run) == 0
    before, new = contents(site), saved(tmp_path / "new", kl=0.4)
    for given, message in [
        ((site, new, broken), "not a valid report"),
        ((site, new, tmp_path / "absent"), "no file"),
        ((site, new, "--url", "example"), "not an address"),
        ((run, new), "not a site"),
    ]:
        assert publish(*given) == 2 and message in capsys.readouterr().err
    assert contents(site) == before
    (site / "site.json").write_text('{"format_version": 1, "title": null}')
    assert publish(site, new) == 2 and "(title: " in capsys.readouterr().err
    (site / "site.json").write_text('{"format_version": 2}')
    assert publish(site, new) == 2 and "format version 2" in capsys.readouterr().err


def test_the_workflows_script_keeps_a_report_that_has_left_the_repository(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.run(["git", *identity, *arguments], cwd=tmp_path, check=True, capture_output=True).stdout

    (tmp_path / "bin").mkdir()  # It stands in for the command, which the other tests run.
    (tmp_path / "bin" / "harness").write_text('#!/bin/sh\ncp -r "$2" "$4/$(basename "$2")"\n')
    (tmp_path / "bin" / "harness").chmod(0o755)
    git("init", "--bare", "origin")
    for name in ("first", "second"):
        git("clone", "origin", name)
        saved(tmp_path / name / "reports" / name)
        git("-C", name, "add", ".")
        git("-C", name, "commit", "-m", name)
        environment = os.environ | {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        subprocess.run([ROOT / "scripts" / "publish", "site", "url"], cwd=tmp_path / name, env=environment, check=True)
    assert git("-C", "origin", "ls-tree", "--name-only", "site").split() == [b"first", b"second"]
