"""What the pages of a run, a plan and a study tell their readers. test_page.py tests how they look."""

import html
import json
import re
import shutil

import pytest
import sites
import stand_in_hub

import reports
from harness.common.quantities import format_duration, format_size
from harness.compress.recipe import EDITION
from harness.report import claims, folder, reading, sections
from harness.report.pages import commands, page, plots, wording
from harness.report.pages.place import InStudy, Place, read_lineage
from harness.spec import loading
from harness.spec.schema import PAPER_CLAIMS
from harness.study import findings
from harness.study import page as study_page

PLANS = [name for name in reports.PUBLISHED if name.startswith("qwen235b")]
STUDY = reports.FOLDER / "paper_claims"


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "image", lambda *_: "data:,")


def words(markup):
    return " ".join(html.unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]*>", "", markup)).split())


def opening(markup):
    return words(markup.partition("<h2>")[0])


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_opens_with_the_specs_hardware_and_its_own_spec(name, tmp_path):
    report = reports.published(name)
    plan = report["plan"]
    markup = page.render(report, strict=True)
    first = opening(markup)
    assert f"The model fits {len(plan['device_bytes'])} \N{MULTIPLICATION SIGN} {plan['device']}." in first
    assert "harness run spec.py" in first
    assert format_size(plan["device_bytes"][0]) in first and format_size(plan["disk_bytes"]) in first
    assert format_duration(plan["seconds"]) in first and not any(need in first for need in plan["missing"])
    (path := tmp_path / "spec.py").write_text(html.unescape(re.search('(?s)"spec-file">(.*?)</pre>', markup)[1]))
    assert sections.public_spec(loading.load(path)) == report["spec"]


def test_a_spec_file_keeps_sizes_and_times_exactly(tmp_path):
    spec = reports.published(PLANS[0])["spec"]
    spec["hardware"] |= {"memory": 80 * 10**9 + 1, "bandwidth": 2 * 10**12}
    spec["search"] |= {"time": 4000.5, "proposers": ["random"]}
    spec["llm"]["timeout"] = 7.0
    (path := tmp_path / "spec.py").write_text(commands.spec_file(spec | {"import os": 1}))
    assert sections.public_spec(loading.load(path)) == spec


def test_a_run_opens_with_its_machine_its_text_and_what_its_bits_leave_out():
    report = reports.published("granite_moe")
    first = opening(page.render(report, strict=True))
    whole = 8 * report["size"]["artifact_bytes"] / report["plan"]["parameters"]
    assert f"leaves out the embedding: with it, the files take {whole:.2f}" in first
    assert report["speed"]["device_name"] in first and wording.evaluation_text(report) in first
    assert "KL divergence measures" in first and "not tested" not in first
    assert "harness replicate report.json --out replica" in first and "harness serve replica" in first
    assert "harness serve ." in opening(page.render(report, place=Place(has_artifact=True)))


def test_a_broken_model_is_not_offered_for_serving():
    report = reports.with_verdict(reports.published("quickstart"), "code")
    first = opening(page.render(reports.edited(report, "quality.verdict.level", "broken"), strict=True))
    assert "Do not ship" in first and "harness serve" not in first


@pytest.mark.parametrize("path", sorted(reports.FOLDER.rglob("index.html")), ids=lambda path: path.parent.name)
def test_every_link_of_a_shipped_page_leads_somewhere(path):
    markup = path.read_text(encoding="utf-8")
    links = set(re.findall('href="([^"]+)"', markup))
    assert {"report.json", "#files"} <= links and any(link.endswith(".csv") for link in links)
    assert all(f'id="{link[1:]}"' in markup if link[0] == "#" else (path.parent / link).is_file() for link in links)


def test_a_studys_run_names_itself_and_links_to_its_study_and_its_site(tmp_path):
    (tmp_path / folder.STUDY_MARKER).write_text("1\nwidths\n")
    assert folder.place_of(tmp_path / "runs" / "seed-1").in_study == ("widths", "seed-1")
    assert folder.place_of(tmp_path / "other" / "seed-1").in_study is None
    markup = page.render(reports.published(PLANS[0]), place=Place(in_study=InStudy("<i>", "seed-1"), on_site=True))
    assert "<title>seed-1, a run of &lt;i&gt;: " in markup and "<i>" not in markup
    assert all(f'href="../../{link}"' in markup for link in ("index.html", "citation.bib", "../../index.html"))
    titles = [re.search("<title>.*</title>", path.read_text())[0] for path in STUDY.rglob("index.html")]
    assert len(set(titles)) == len(titles) > 1


def test_published_pages_link_to_their_site_and_show_their_lineage(tmp_path):
    site, run = tmp_path / "site", sites.saved(tmp_path / "run")
    shutil.copy(reports.FOLDER / "granite_moe" / "lineage.json", run)
    with stand_in_hub.serving(tmp_path / "hf"):
        assert sites.publish(site, run, STUDY) == 0
    pages = {path: path.read_text(encoding="utf-8") for path in site.glob("reports/**/index.html")}
    for path, markup in pages.items():
        linked = {(path.parent / link).resolve() for link in re.findall('href="([^"#]+)"', markup)}
        assert all(file.is_file() for file in linked) and (site / "index.html").resolve() in linked
        assert "citation.bib" in {file.name for file in linked}
    assert sum('id="beside-1"' in markup for markup in pages.values()) == 1
    assert sum("a run of paper_claims" in markup for markup in pages.values()) == len(pages) - 2


def test_a_random_search_says_that_its_edits_were_random():
    name = next(name for name in reports.PUBLISHED if "blind" in name)
    markup = page.render(reports.published(name), strict=True)
    assert "random edits" in opening(markup) and "None: the edit was random." in markup
    assert "it diagnosed" not in markup and "<h3>The knowledge graph" not in markup


@pytest.mark.parametrize(("factor", "outcome"), [(2, "beat"), (1, "tied"), (0.5, "lost to")])
def test_a_search_says_first_how_its_winner_did_against_its_start(factor, outcome):
    report = reports.published("quickstart")
    kls = [kl * factor * (1 + (-1) ** i / 20) for i, kl in enumerate(report["quality"]["windows"]["kl"])]
    report = reports.edited(report, "baselines.0.windows.kl", kls)
    report["baselines"][0]["name"] = report["spec"]["search"]["start"]
    assert f"On unseen text the winner {outcome} its start" in opening(page.render(report, strict=True))


def test_a_search_whose_start_was_not_scored_claims_no_gain():
    markup = page.render(reports.published("quickstart") | {"baselines": []}, strict=True)
    assert "does not show that the winner beats its start" in opening(markup)
    story = markup.partition('id="story"')[2].partition("<h2>")[0]
    assert story.index("does not show") < story.index('class="steps"') < story.index('class="graph"')


@pytest.mark.parametrize("name", ["default", "moe-salient-aq"])
def test_a_shipped_recipes_lineage_is_shown_for_its_own_edition_only(name):
    steps = json.loads((reports.FOLDER.parent / f"harness/compress/lineages/{name}.json").read_text())["steps"]
    report = reports.edited(reports.published("granite_moe"), "spec.search.start", name)
    text = words(page.render(reports.edited(report, "record.recipe_edition", EDITION), strict=True))
    assert all(" ".join(step[key].split()) in text for step in steps[1:] for key in ("hypothesis", "source"))
    assert "came from" not in page.render(reports.edited(report, "record.recipe_edition", 1), strict=True)


def test_a_lineage_beside_the_report_is_shown():
    lineage = read_lineage(reports.FOLDER / "granite_moe")
    markup = page.render(reports.published("granite_moe"), strict=True, place=Place(lineage=lineage))
    assert markup.count('id="beside-') == len(lineage["story"]) > 0


@pytest.mark.parametrize(
    "content", [b"", b"[1]", b"\xff", b'{"story": NaN}', b'{"steps": [1, 2]}', b"[" * 10**5], ids=range(6)
)
def test_a_malformed_lineage_is_named_and_fails_no_run(content, tmp_path):
    (tmp_path / "lineage.json").write_bytes(content)
    markup = page.render(reports.published("q_enhance"), strict=True, place=folder.place_of(tmp_path))
    assert re.findall("Not shown: (.*?),", markup) == ["the lineage in lineage.json"]


def test_a_study_lists_and_counts_every_declared_claim():
    study = reading.read(STUDY)
    first = opening(study_page.render(study))
    assert all(name in first for name in PAPER_CLAIMS) and "5 verdicts" in first
    left_out = {"name": "big", "reason": "It failed.", "claims": claims.untested(["Deployment"])}
    (claim,) = findings.all_claims(study | {"claims": [], "left_out": [left_out, left_out]})
    assert (claim["name"], claim["verdict"]) == ("Deployment", "not tested") and "big" in claim["reason"]


def test_a_study_compares_only_like_with_like_over_all_seeds():
    study = reading.read(STUDY)
    groups = {group["name"]: group for group in study["groups"]}
    (pair,) = findings.like_for_like(study)
    assert (pair["group"], pair["against"], pair["seeds"]) == ("directed", "blind", groups["blind"]["seeds"])
    assert pair["kl_ratio"] == pytest.approx(groups["directed"]["kl"] / groups["blind"]["kl"])


def test_a_study_is_worded_plainly():
    study = reading.read(STUDY)
    study["environment"] = {"harness": "1", "cores": 1, "processor": "x86_64"}
    study["claims"][-1]["measured"] = "These could detect a difference of 2268%."
    study["claims"][-1]["reason"] = "The interval includes the claimed figure."
    text = words(study_page.render(study))
    assert "on 1 core of" in text and "no difference smaller than a factor of 24" in text
    assert "2268" not in text and "claimed figure" not in text and "at most 1 times" not in text


@pytest.mark.parametrize(
    ("edit", "plain"),
    [
        ("gptq.block: 4 -> 1", "Change gptq's block from 4 to 1"),
        ("expert_pruning: true -> false", "Turn off expert pruning"),
        ("add saliency: weight ** 2", "Add saliency: weight ** 2"),
    ],
)
def test_an_edit_reads_as_an_instruction(edit, plain):
    assert wording.edit(edit) == plain
