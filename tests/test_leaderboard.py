"""The site's leaderboard: what is ranked with what, and its filters, plots and layout in a real browser."""

import hashlib
import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
from sites import FILES, MARKUP, board, compared, publish, replicated, saved, stored

import reports
from harness.report import kinds, private_text

OTHER_WEIGHTS = {"model.sha256": {"model.safetensors": "1" * 64}}
OTHER_TOKENS = {"data.evaluation.tokens_sha256": "2" * 64}


@pytest.fixture(scope="module", autouse=True)
def no_pages_and_no_hub():
    """Only the index is looked at here, and the reports' own pages take seconds to draw."""
    with pytest.MonkeyPatch.context() as patch:
        for module in ("report.pages", "study", "compare"):
            patch.setattr(f"harness.{module}.page.render", lambda *_, **__: "<title>A report</title>")
        patch.setattr(private_text.hub_access, "is_public", lambda name: False)
        yield


def groups(site):
    """The names in each of the page's tables."""
    sections = (site / "index.html").read_text().split('<section class="group"')[1:]
    return [re.findall(r'class="rank">.*?<a [^>]*>(.*?)</a>', section) for section in sections]


def test_only_the_same_weights_and_tokens_are_ranked_together(tmp_path):
    runs = [
        saved(tmp_path / "run", 0.07),
        saved(tmp_path / "copy", 0.3, model="a local copy"),
        saved(tmp_path / "tuned", 0.01, changes=OTHER_WEIGHTS),
        saved(tmp_path / "elsewhere", 0.01, changes=OTHER_TOKENS),
        saved(tmp_path / "unknown", 0.01, changes={"model": None}),
        stored(tmp_path / "plan", reports.published("qwen235b_dualA100")),
    ]
    site = tmp_path / "site"
    assert publish(site, *runs, compared(tmp_path / "tools")) == 0
    first, *alone, last = groups(site)
    assert first == ["Q4", "run", "awq", "Q3", "copy"] and last == ["plan"]
    assert sorted(alone) == [["elsewhere"], ["tuned"], ["unknown"]]
    assert [row["Front"] for row in board(site)[:5]] == ["yes", "yes", "yes", "no", "no"]
    assert "calls the original a local copy" in (site / "index.html").read_text()


def test_an_artifact_is_listed_once_unless_its_reports_disagree(tmp_path):
    figures = (("a", 0.1, 4.1), ("b", 0.1002, 4.0), ("c", 0.2, 4.0))  # A run for llama.cpp counts its export's bits.
    runs = [saved(tmp_path / name, kl, bits=bits) for name, kl, bits in figures]
    other = saved(tmp_path / "d", 0.1001, changes={"size.artifact_sha256": "3" * 64})
    assert publish(site := tmp_path / "site", *runs, other, replicated(runs[1], tmp_path / "again", True)) == 0
    assert [(row["Run"], row["Replicated"]) for row in board(site)] == [("d", ""), ("b", "1 of 1"), ("c", "")]
    assert re.findall("Also in <a [^>]*>(.*?)</a>", (site / "index.html").read_text()) == ["a"]


def test_a_runs_peers_are_ranked_with_it(tmp_path):
    report = reports.published("protocol_w_3.3")
    peer = report["baselines"][0] | {"name": "theirs", "sha256": {"model.gguf": "4" * 64}}
    peer |= {key: value for key, value in report["quality"].items() if key in kinds.KindFigures.__annotations__}
    run = saved(tmp_path / "run", 0.001, changes={"spec.evaluation.peers": ["theirs"], "peers": [peer]})
    assert publish(site := tmp_path / "site", run) == 0 and groups(site) == [["run", "theirs"]]
    assert float(board(site)[1]["KL"]) == pytest.approx(peer["kl"])


def test_what_was_scored_on_the_passages_joins_a_comparison_without_a_text(tmp_path):
    site = tmp_path / "site"
    assert publish(site, compared(tmp_path / "on_text", FILES[:1])) == 0 and groups(site) == [["Q4"]]
    assert publish(site, compared(tmp_path / "on_passages", FILES[1:], with_text=False)) == 0
    assert groups(site) == [["Q4", "awq", "Q3"], ["Q4"]]
    assert [bool(row["Perplexity"]) for row in board(site)] == [False, False, False, True]


def test_figures_that_no_axis_holds_are_still_listed(tmp_path):
    files = [("same", "plain", 16.0, None, 0.0), ("huge", "plain", 1e300, 1, 500.0)]
    site = tmp_path / "site"
    assert publish(site, compared(tmp_path / "odd", files)) == 0
    places = re.findall(r'<svg x="(.*?)%" y="(.*?)%"', (site / "index.html").read_text())
    assert len(places) == 2 and all(0 <= float(share) <= 100 for place in places for share in place)


def test_a_released_site_gets_groups_and_checkable_citations_and_keeps_its_entries(tmp_path):
    with tarfile.open(Path(__file__).parent / "samples" / "1.tar.xz") as archive:
        archive.extraction_filter = lambda member, _: member  # They are our own.
        archive.extractall(tmp_path, [member for member in archive if "site" in Path(member.name).parts])
    site = tmp_path / "site"
    (old,) = site.glob("reports/*/")
    before = (old / "entry.json").read_bytes()
    assert "kind" not in json.loads(before)
    assert publish(site, compared(tmp_path / "tools")) == 0 and (old / "entry.json").read_bytes() == before
    assert sorted(groups(site)) == [["Q4", "awq", "Q3"], ["dense"], ["mixture"]]
    assert "not known" not in (site / "index.html").read_text()
    assert hashlib.sha256((old / "report.json").read_bytes()).hexdigest() in (old / "citation.bib").read_text()

    (old / "report.json").write_text("{")
    assert publish(site, tmp_path / "tools") == 0 and len(board(site)) == 5
    assert f"canonical JSON: {old.name}" in (old / "citation.bib").read_text()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two runs and three files of one model on one text, and two runs of a model whose name is markup."""
    root = tmp_path_factory.mktemp("leaderboard")
    slow = {"speed.device_name": "slow", "size.artifact_bytes": 200 * 2**20}
    fast = {"speed.device_name": MARKUP + "'\""}
    runs = [
        saved(root / "b", 0.01, bits=10, changes=slow),
        saved(root / "b_again", 0.01, bits=10, changes=slow | {"speed.device_name": "third"}),
        saved(root / "c", 0.02, bits=9, changes=slow | fast),
        saved(root / "x", 0.015, MARKUP, 2.5, OTHER_WEIGHTS | slow),
        saved(root / "y", 0.03, MARKUP, 2.0, OTHER_WEIGHTS | fast),
    ]
    others = [compared(root / "tools"), compared(root / "default", [("Q8", "GGUF", 8.5, 140, 0.001)], with_text=False)]
    assert publish(root / "site", *runs, *others, replicated(runs[2], root / "again", True)) == 0
    return root / "site"


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Debian's chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def tab(browser, site):
    """The index, offline. The test fails if the page's script does, or if its policy blocks anything."""
    tab = browser.new_page(offline=True, viewport={"width": 1280, "height": 800})
    errors = []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("console", lambda message: errors.append(message.text))
    tab.goto((site / "index.html").as_uri())
    yield tab
    tab.close()
    assert not errors


def shown(tab):
    """The names in each table that can be seen, of those on the text."""
    return tab.locator(".group:visible:not([data-text*=passages])").evaluate_all(
        """groups => groups.map(group => [...group.querySelectorAll(".name [data-key]")]
            .filter(name => name.checkVisibility()).map(name => name.textContent).join(" "))"""
    )


def choose(tab, **choices):
    for name, value in choices.items():
        tab.select_option(f"select[name={name}]", value)


def test_filters_and_sorting_keep_groups_apart_and_survive_back(tab):
    def sort(column):
        tab.locator(f"th[data-column='{column}'] button:visible").first.dispatch_event("click")
        return shown(tab)

    assert shown(tab) == ["b c Q4 awq Q3", "x y"]
    assert sort("Bits") == ["awq Q3 Q4 c b", "y x"] and sort("Bits") == ["b c Q4 Q3 awq", "x y"]
    assert sort("Replicated") == sort("Replicated") == ["c b Q4 awq Q3", "x y"]
    assert sort("Tokens/s") == sort("Tokens/s") == ["c b Q4 awq Q3", "y x"]  # By device first.
    choose(tab, device=MARKUP + "'\"")
    assert shown(tab) == ["c", "y"]
    choose(tab, device="third")
    assert shown(tab) == ["b"] and tab.locator(".timing:visible small").all_inner_texts() == ["third"]
    choose(tab, model=MARKUP)
    assert shown(tab) == [] and tab.is_visible("#nothing")
    choose(tab, device="")
    assert tab.locator(".group h3:visible").all_inner_texts() == [MARKUP] and not tab.locator("img").count()
    choose(tab, model="", text="4 shipped passages")
    assert shown(tab) == [] and tab.locator(".group:visible").count() == 1

    choose(tab, text="", model="a/model")
    assert sort("Run") == ["awq b c Q3 Q4"]
    tab.locator(".name a:visible").first.click()
    tab.wait_for_url("**/reports/*/index.html")
    tab.go_back()
    assert shown(tab) == ["awq b c Q3 Q4"] and tab.input_value("select[name=model]") == "a/model"
    assert "own claim" in tab.inner_text("article:has-text('Small') ul")


def test_the_plot_places_each_model_by_the_chosen_size_and_marks_the_front(tab):
    group = tab.locator(".group[data-model='a/model'][data-text^=wikitext]")

    def plotted():
        points = group.locator(".point:visible").evaluate_all(
            """points => points.map(point => {
                const { x, y, width, height } = point.querySelector("path").getBoundingClientRect();
                return [point.querySelector("title").textContent.split(" ")[1], x + width / 2, y + height / 2,
                    point.matches(".on-front")];
            })"""
        )
        tagged = group.locator("tr:has(.name .tag:visible) .name [data-key]").all_inner_texts()
        assert sorted(tagged) == sorted(name for name, *_, is_on_front in points if is_on_front)
        return {name: x for name, x, *_ in points}, {name: y for name, _, y, _ in points}, tagged

    x, y, front = plotted()
    assert front == ["b", "c", "Q4", "awq"] and sorted(y, key=y.get) == ["Q3", "awq", "Q4", "c", "b"]
    assert (x["b"] - x["c"]) / (x["Q3"] - x["awq"]) == pytest.approx((10 - 9) / (3.5 - 3), rel=0.01)
    assert y["b"] - y["c"] == pytest.approx(y["awq"] - y["Q3"], abs=1.5)  # Each is a doubling of KL.
    choose(tab, size="mib")
    x, _, front = plotted()
    assert front == ["b", "Q4", "Q3"] and x["Q3"] < x["Q4"] < x["awq"] < x["b"]


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
def test_nothing_is_cut_off_and_the_plots_text_can_be_read(tab, width, scheme):
    tab.set_viewport_size({"width": width, "height": 844})
    tab.emulate_media(color_scheme=scheme)
    boxes = tab.evaluate(
        """[...document.querySelectorAll("#leaderboard :is(td, th, select, text)")]
            .filter(part => part.getClientRects().length && part.getBoundingClientRect().width)
            .map(part => [part.tagName, part.getBoundingClientRect().toJSON()])"""
    )
    assert all(box["left"] >= 0 and box["right"] <= width for _, box in boxes)
    assert min(box["height"] for tag, box in boxes if tag == "text") >= 12
    colours = tab.evaluate(
        """[getComputedStyle(document.body).backgroundColor,
            getComputedStyle(document.querySelector(".front-plot text")).fill]"""
    )
    paper, ink = (sum(map(int, re.findall(r"\d+", colour))) / 3 for colour in colours)
    assert abs(paper - ink) > 128 and (paper < ink) == (scheme == "dark")
