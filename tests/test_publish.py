import hashlib
import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
import stand_in_hub
from sites import MARKUP, board, compared, publish, replicated, saved, stored

import reports
from harness.compare import page as comparison_page
from harness.report import private_text, reading, samples
from harness.report.pages import page
from harness.study import comparing
from harness.study import page as study_page

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def quick_pages(monkeypatch):
    """Plots take seconds to draw, so a line stands in for each page. The study's test publishes real ones."""
    monkeypatch.setattr(page, "render", lambda report, **_: f"<title>{report['size']['bits_per_weight']}</title>")
    monkeypatch.setattr(comparison_page, "render", lambda comparison: "")
    monkeypatch.setattr(study_page, "render", lambda report, **_: "")


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with stand_in_hub.serving(tmp_path / "hf") as running:
        yield running


def contents(site):
    return {path.relative_to(site): path.read_bytes() for path in site.rglob("*") if path.is_file()}


def test_publishing_again_adds_and_keeps_every_link(tmp_path):
    site, run = tmp_path / "site", saved(tmp_path / "run", kl=0.5)
    assert publish(site, run, "--url", "https://example.org/ours", "--author", "Doe, J. & Co", "--title", "Ours") == 0
    first = contents(site)
    assert publish(site, run / "report.json") == 0 and contents(site) == first

    old = reading.digest(reading.read(run))[:16]
    assert publish(site, saved(run, kl=0.125), saved(tmp_path / "other", kl=0.25)) == 0
    assert all(contents(site)[path] == text for path, text in first.items() if path.parts[0] == "reports")
    assert [(row["Run"], row["KL"]) for row in board(site)] == [("run", "0.125"), ("other", "0.25"), ("run", "0.5")]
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


def cited(site):
    (path,) = site.glob("reports/*/citation.bib")
    return dict(re.findall(r"(\w+) = \{(.*)\},", path.read_text()))


@pytest.mark.parametrize(("make", "file"), [(saved, "report.json"), (compared, "comparison.json")])
def test_a_citation_has_the_hash_of_the_download_and_gains_authors(tmp_path, make, file):
    site, given = tmp_path / "site", make(tmp_path / "given")
    assert publish(site, given) == 0 and "author" not in cited(site)
    (download,) = site.glob(f"reports/*/{file}")
    assert cited(site)["note"] == f"SHA-256 of {file}: {hashlib.sha256(download.read_bytes()).hexdigest()}"
    assert publish(site, given, "--author", "Ada") == 0 and cited(site)["author"] == "Ada"
    assert publish(site, download, "--author", "Bo", "--author", "Ada", "--author", " ") == 0
    assert cited(site)["author"] == "Ada and Bo" and "Ada, Bo" in (site / "index.html").read_text()
    assert publish(site, saved(tmp_path / "other", kl=0.3), "--author", "Cy") == 0
    assert "Cy" not in download.with_name("citation.bib").read_text() and not list(site.rglob("earlier"))


def test_a_lineage_beside_a_report_is_kept(tmp_path, capsys):
    site, run, lineage = tmp_path / "site", saved(tmp_path / "run"), {"winner": 1, "story": [{"edit": "add sinks"}]}
    study = as_study(tmp_path / "study", reading.read(run))
    assert publish(site, run) == 0
    for folder in (run, study / "runs" / "a"):
        (folder / "lineage.json").write_text(json.dumps(lineage))
    assert publish(site, run / "report.json", study) == 0
    links = re.findall('href="([^"]+lineage.json)"', (site / "index.html").read_text())
    assert [json.loads((site / link).read_text()) for link in links] == [lineage] * 2

    assert publish(tmp_path / "second", shutil.copy(run / "report.json", run / "another.json")) == 0
    assert not list(tmp_path.glob("second/**/lineage.json"))
    for text in ("<html>", "[]"):
        (run / "lineage.json").write_text(text)
        assert publish(tmp_path / "third", run) == 2 and "lineage.json" in capsys.readouterr().err
    assert not (tmp_path / "third").exists()


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("models.0.kl", 0.001, "contradicts its own"),
        ("models.0.verdict.level", "broken", "contradicts its own"),
        ("models.2.front", True, "contradicts its own"),
        ("models.1.passages.tokens_sha256", "1" * 64, "contradicts its own"),
        ("pairs.0.kl_ratio", 9.0, "contradicts its own"),
        ("text.windows", 400, "contradicts its own"),
        ("text", None, "contradicts its own"),
        ("models.0.bits_per_weight", -1.0, "not a valid comparison (models.0.bits_per_weight"),
        ("models", [], "not a valid comparison (models"),
        ("format_version", 2, "format version 2"),
    ],
)
def test_a_comparison_that_is_malformed_or_contradicts_itself_is_refused(tmp_path, capsys, path, change, message):
    file = compared(tmp_path / "given") / "comparison.json"
    file.write_text(json.dumps(reports.edited(json.loads(file.read_text()), path, change)))
    assert publish(tmp_path / "site", file) == 2 and not (tmp_path / "site").exists()
    assert message in capsys.readouterr().err


def test_names_stay_text(tmp_path):
    assert publish(site := tmp_path / "site", saved(tmp_path / "run", model=MARKUP), "--title", MARKUP) == 0
    assert "<img" not in (site / "index.html").read_text() and board(site)[0]["Model"] == f"'{MARKUP}"
    assert "\\input" not in next(site.glob("reports/*/citation.bib")).read_text()


def test_what_cannot_be_published_changes_nothing(tmp_path, capsys):
    site, run, broken = tmp_path / "site", saved(tmp_path / "run"), saved(tmp_path / "broken")
    stored(broken, reports.edited(reading.read(broken), "quality.windows", None))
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


@pytest.mark.parametrize("key", ["search", "profile", "model", "method", "environment"])
def test_a_report_that_lacks_a_part_with_no_scores_is_published(tmp_path, key):
    report, secret = with_embedded_samples(None)
    runs = stored(tmp_path / "malformed", report | {key: None}), tmp_path / "absent"
    del report[key]
    assert publish(site := tmp_path / "site", runs[0], stored(runs[1], report)) == 0
    assert len(list(site.glob("reports/*/report.json"))) == 2 and not holders(site, secret)


def test_a_damaged_report_on_a_site_does_not_stop_others(tmp_path):
    site = tmp_path / "site"
    assert publish(site, saved(tmp_path / "a"), saved(tmp_path / "b", kl=0.3)) == 0
    cut, malformed = site.glob("reports/*/report.json")
    cut.write_text("{")
    malformed.write_text(json.dumps(reading.read(malformed) | {"record": None, "model": None}))
    assert publish(site, saved(tmp_path / "c", kl=0.5)) == 0 and len(board(site)) == 3


def test_the_users_files_in_a_site_are_kept(tmp_path):
    site = tmp_path / "site"
    assert publish(site, saved(tmp_path / "run")) == 0
    mine = [
        site / name for name in ("tables/my_results.csv", "reports/drafts/notes.md", "replications/todo/a.md", "CNAME")
    ]
    for path in (*mine, site / "index.html"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert publish(site, saved(tmp_path / "other", kl=0.5)) == 0 and len(board(site)) == 2
    assert {path.read_text() for path in (*mine, site / "earlier" / "index.html")} == {"mine"}


def as_study(folder, report):
    runs = [{"name": "a", "arm": None, "about": None, "settings": {}, "report_sha256": reading.digest(report)}]
    study = {"format_version": 1, "kind": "study", "status": "measured", "name": "it", "declared": [], "runs": runs}
    stored(folder / "runs" / "a", report)
    return stored(folder, study | comparing.figures(runs, [], {"a": report}))


def halved(figure):
    return figure / 2


@pytest.mark.parametrize(
    ("name", "path", "change"),
    [
        ("granite_moe", "claims.0.verdict", "not reproduced"),
        ("granite_moe", "claims.0.scope", "as published"),
        ("granite_moe", "tasks.models.1.mean", 0.99),
        ("granite_moe", "size.bits_per_weight", halved),
        ("granite_moe", "size.artifact_bytes", 1000),
        ("q_enhance", "long_context.models.1.ratio", halved),
        ("q_enhance", "cache.decoding.ratio", 50.0),
        ("protocol_w_3.3", "quality.kl", halved),
        ("protocol_w_3.3", "baselines.0.kl_ratio", halved),
        ("protocol_w_3.3", "speed.decode_tokens_per_second", 1e4),
        ("protocol_w_3.3", "data.evaluation.name", "pride-and-prejudice"),
        ("qwen235b_dualA100", "claims.0.verdict", "reproduced"),
        ("qwen235b_dualA100", "plan.device", "rtx-3090"),
        ("granite_deployment", "claims.2.verdict", "reproduced"),
        ("granite_deployment", "quality.kl_interval.1", halved),
        ("granite_deployment", "tasks.pairs.0.points", 0.0),
    ],
)
def test_a_report_that_contradicts_itself_is_refused_alone_and_in_a_study(tmp_path, capsys, name, path, change):
    report = reports.edited(reports.published(name), path, change)
    for given in (stored(tmp_path / "run", report), as_study(tmp_path / "study", report)):
        assert publish(tmp_path / "site", given) == 2 and not (tmp_path / "site").exists()
        assert "contradicts its own" in capsys.readouterr().err


def test_a_study_that_contradicts_its_runs_is_refused(tmp_path, capsys):
    study = as_study(tmp_path / "study", reports.published("granite_moe"))
    stored(study, reports.edited(reading.read(study), "claims.0.verdict", "inconclusive"))
    assert publish(tmp_path / "site", study) == 2 and "claims[MoE-Salient-AQ].verdict" in capsys.readouterr().err


def test_the_leaderboard_takes_no_figure_from_an_unchecked_key(tmp_path):
    report = reports.published("protocol_w_3.3")
    assert publish(site := tmp_path / "site", stored(tmp_path / "run", reports.edited(report, "size.kl", 0.0))) == 0
    assert float(board(site)[0]["KL"]) == report["quality"]["kl"]


def test_every_shipped_report_is_published(tmp_path):
    site = tmp_path / "site"
    assert publish(site, *reports.FOLDER.iterdir()) == 0
    html = (site / "index.html").read_text()
    linked = set(re.findall('href="([^"]+)/index.html"', html.partition("<h2>Reports</h2>")[0]))
    runs = [folder for folder in linked if (site / folder / "report.json").is_file()]
    assert len(runs) == len(reports.PUBLISHED) and "x local" not in html


def with_embedded_samples(revision):
    """As the first release wrote the report of any model. Also returns one window of its samples."""
    report = reports.edited(reports.published("protocol_w_3.3"), "model.revision", revision)
    report["record"].pop("screened", None)
    return report, report["record"]["written"]["calibration"]["windows"][0].encode()


def holders(site, secret):
    found = {path.name for path, content in contents(site).items() if secret in content}
    for bundle in map(zipfile.ZipFile, site.rglob("*.zip")):
        found |= {f"zip: {Path(name).name}" for name in bundle.namelist() if secret in bundle.read(name)}
    return found


@pytest.mark.parametrize("access", ["public", "gated", "private", "offline", "local"])
def test_samples_are_published_only_if_the_hub_says_that_the_model_is_public(tmp_path, hub, access):
    report, secret = with_embedded_samples(None if access == "local" else "0" * 40)
    hub.add(report["spec"]["model"]["source"], {"config.json": "{}"}, access=access)
    if access == "offline":
        hub.go_offline()
    assert publish(site := tmp_path / "site", stored(tmp_path / "run", report)) == 0
    assert holders(site, secret) == ({"report.json"} if access == "public" else set())


def test_a_copy_without_its_samples_keeps_its_address_and_its_replications(tmp_path):
    report, secret = with_embedded_samples(None)
    study, site = as_study(tmp_path / "study", report), tmp_path / "site"
    assert publish(site, study, replicated(study / "runs" / "a", tmp_path / "of_original", True)) == 0
    assert holders(site, secret) == set()
    copy = site / "reports" / reading.digest(reading.read(study))[:16]
    assert reading.read(copy)["runs"][0]["report_sha256"] == reading.digest(reading.read(copy / "runs" / "a"))
    assert publish(site, copy, replicated(copy / "runs" / "a", tmp_path / "of_copy", True)) == 0
    assert [row["Replicated"] for row in board(site)] == ["2 of 2"] and list(copy.parent.iterdir()) == [copy]

    left_out = samples.in_report(reading.read(copy / "runs" / "a"))
    found = samples.with_tokens(left_out, copy / "runs" / "a" / "report.json", study / "runs" / "a")
    assert found == samples.in_report(report) != left_out
    assert publish(site, study, "--samples") == 0
    assert holders(site, secret) == {"samples.json", "zip: samples.json"}
    assert publish(tmp_path / "second", copy) == 0 and holders(tmp_path / "second", secret) == set()
    assert publish(tmp_path / "third", copy / "runs" / "a", "--samples") == 0
    assert holders(tmp_path / "third", secret) == {"samples.json"}


def test_samples_that_are_on_a_site_already_are_named(tmp_path, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(private_text, "withhold", lambda report: (report, {}))
        assert publish(site := tmp_path / "site", stored(tmp_path / "run", with_embedded_samples(None)[0])) == 0
    capsys.readouterr()
    assert publish(site, saved(tmp_path / "other")) == 0
    assert capsys.readouterr().err.count("holds text that a local model wrote") == 1


@pytest.mark.parametrize(
    ("llm", "is_published"), [("open/llm", True), ("closed/llm", False), ("llm", False), ("open/later", False)]
)
def test_what_a_private_llm_wrote_is_not_published(tmp_path, hub, llm, is_published):
    for name in ("open/llm", "open/later"):
        hub.add(name, {"config.json": "{}"})
    hub.add("closed/llm", {"config.json": "{}"}, access="gated")
    report = reports.edited(with_embedded_samples(None)[0], "spec.llm.model", llm)
    exchanges = [
        {"model": "llm", "request": "Choose.", "reply": '{"reason": "a", "formula": "Jane Doe"}'},
        {"model": "llm", "request": "'Jane Doe' is unknown.", "reply": '{"reason": "Jane Doe", "formula": "weight"}'},
    ]
    report["search"]["candidates"][0] |= {"exchanges": exchanges, "reason": "Jane Doe"}
    assert publish(site := tmp_path / "site", stored(tmp_path / "run", report)) == 0
    assert bool(holders(site, b"Jane Doe")) == is_published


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
