"""The page, for published, hostile and malformed reports; and in a real browser, where there is one."""

import base64
import html.parser
import io
import math
import random
import re
import shutil
import xml.etree.ElementTree as ET

import numpy as np
import pytest
from PIL import Image

import reports
from harness.report import kinds, summary
from harness.report.pages import page, plots, tables, tabulate
from harness.report.pages.place import Place

MARKUP = r"""_"'></title></pre><script>document.title=1</script><img src=//x.test onerror=alert(1)>{{7*7}}$\oops{$ 量"""
TAGS = """html head meta title style body h1 h2 h3 p q strong em small span div ul li dl dt dd br code pre details
    summary figure figcaption img table thead tr th td nav a ol main"""
ORDER = ["Claims", "The Pareto front", "The Sensitivity Profile", "How the recipe was found"]
ORDER += ["Speed against the bandwidth limit", "The plan", "Limits", "Repeating this run"]


class Parsed(html.parser.HTMLParser):
    """It fails on any markup that the templates do not write."""

    def __init__(self, text):
        super().__init__()
        self.text, self.images = "", []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS.split()
        assert not any("x.test" in (value or "") or name.startswith("on") for name, value in attributes)
        if tag == "img":
            kind, _, data = dict(attributes)["src"].partition(",")
            assert kind == "data:image/svg+xml;base64"
            self.images += [ET.fromstring(base64.b64decode(data))] if data else []

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def no_plots(monkeypatch):
    """They take most of a page's time."""
    monkeypatch.setattr(plots, "image", lambda *_: "data:image/svg+xml;base64,")


@pytest.fixture(scope="module")
def hostile():
    """A report with every section, and with markup wherever a user or an LLM chose the words."""
    report, mixture = reports.published("quickstart"), reports.published("granite_moe")
    report = reports.with_long_contexts(report | {key: mixture[key] for key in ("experts", "tasks")}, MARKUP)
    report = reports.with_verdict(report, MARKUP)
    report["peers"] = [report["baselines"][0] | kinds.section(report["quality"]["passages"])]
    search, exchange = report["search"], dict.fromkeys(("model", "request", "reply", "failure"), MARKUP)
    report["spec"]["model"]["source"] = report["spec"]["goal"] = report["data"]["other"]["name"] = MARKUP
    report["peers"][0]["name"] = report["tasks"]["models"][-1]["name"] = f"={MARKUP}\x1b\u202e"
    report["notes"], report["goal"] = [MARKUP], {"constraints": {"budget.kl": {"value": MARKUP, "phrase": MARKUP}}}
    report["claims"].append(dict.fromkeys(("name", "claimed", "measured", "scope", "verdict", "reason"), MARKUP))
    search["operators"] = [{"name": MARKUP, "formula": MARKUP, "text": MARKUP, "candidate": 1}]
    search["candidates"][search["winner"]] |= {"reason": MARKUP, "exchanges": [exchange]}
    search["story"] = [step | {"edit": MARKUP} for step in search["story"]]
    for node in search["graph"]["nodes"]:
        node["name"] = MARKUP[-14:]
    return report


@pytest.fixture(scope="module")
def hostile_page(hostile):
    lineage = {"evaluations": 2, "lineage": [], "story": hostile["search"]["story"][:1]}
    return page.render(hostile, strict=True, place=Place(lineage=lineage))


@pytest.mark.parametrize("name", reports.PUBLISHED)
def test_a_published_report_has_its_sections_in_order(name, no_plots):
    report = reports.published(name)
    text = page.render(report, strict=True)
    if report["status"] == "measured":
        order = ORDER if report["claims"] else ORDER[1:]
        order = ["Does it still work?"] * ("verdict" in report["quality"]) + order
        assert re.findall("<h2>(.*?)</h2>", text)[: len(order)] == order
        assert f"{report['quality']['kl']:.4f}" in text.partition("<h2>")[0]
    assert "harness replicate report.json" in Parsed(text).text
    assert all(table.basis or table.name in ("claims", "speed") for table in tabulate.of_report(report, strict=True))


def test_a_report_without_the_newer_keys_has_the_same_comparisons(hostile, no_plots):
    newer = (
        r"record|runtimes|variants|device_name|bandwidth.*|by_item|.*_ratio(_.*)?|detectable_relative|acc.*_interval"
    )

    def older(value, path=""):
        if isinstance(value, dict) and path != "method":
            return {key: older(part, key) for key, part in value.items() if not re.fullmatch(newer, key)}
        return [older(part) for part in value] if isinstance(value, list) else value

    assert "Speed against" in page.render(older(hostile), strict=True)
    assert all(
        tabulate.by_name(older(hostile), name) == tabulate.by_name(hostile, name) for name in ("comparisons", "tasks")
    )


def test_markup_stays_text_in_the_page_and_the_plots(hostile_page):
    parsed = Parsed(hostile_page)
    assert parsed.text.count(MARKUP) > 30 and not {"\x1b", "\u202e"} & set(parsed.text)
    assert len(parsed.images) == 16
    assert not [part for image in parsed.images for part in image.iter() if "script" in part.tag]
    labels = [text.strip() for image in parsed.images for text in image.itertext()]
    assert MARKUP[-14:] in labels and f"{MARKUP[:23]}…" in labels
    assert not [label for label in labels if "mathdefault" in label]


def test_the_tables_and_the_summary_of_a_hostile_report(hostile, tmp_path):
    tables.write(tmp_path, tabulate.of_report(hostile, strict=True))
    for path in (tmp_path / "tables").iterdir():
        text = path.read_text(encoding="utf-8")
        assert '"=' not in text if path.suffix == ".csv" else "<" not in text and "\\oops{" not in text
    assert "\"'=_" in (tmp_path / "tables" / "quality.csv").read_text(encoding="utf-8")
    assert all(f"\n{row}" in summary.of_report(hostile) for row in ("Cache", "Long KL", "Retrieval"))


def damaged(value, rng, share):
    if rng.random() < share:
        return rng.choice([MARKUP, [MARKUP], {MARKUP: MARKUP}, None, True, -1, 0, 2**62, 1e308, [], {}, "__class__"])
    if isinstance(value, dict):
        return {key: damaged(part, rng, share) for key, part in value.items() if rng.random() > share / 4}
    return [damaged(part, rng, share) for part in value] if isinstance(value, list) else value


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_a_malformed_report_gives_a_page_and_no_markup(hostile, no_plots, tmp_path, seed):
    report = {key: damaged(part, random.Random(f"{seed}{key}"), 0.02 * (1 + seed)) for key, part in hostile.items()}
    assert "Repeating this run" in Parsed(page.render(report | {"status": "measured"})).text
    tables.write(tmp_path, tabulate.of_report(report | {"status": "measured"}))


def test_a_part_that_is_missing_is_named_and_the_rest_is_shown(no_plots):
    report = reports.published("quickstart")
    del report["speed"]
    report["search"]["subgoals"] = {"model": ["model"] * 50}
    text = Parsed(page.render(report | {"tools": MARKUP, "report": MARKUP})).text
    assert re.findall("Not shown: (.*?),", text) == ["the speed"] and "Quality against size" in text
    with pytest.raises(Exception, match="speed"):
        page.render(report, strict=True)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Debian's chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def tab(browser):
    """An offline tab of 1280 x 800 that ignores the page's security policy, so that only escaping protects it."""
    with browser.new_context(offline=True, bypass_csp=True, viewport={"width": 1280, "height": 800}) as context:
        yield context.new_page()


def saved(text, folder):
    (path := folder / "index.html").write_text(text, encoding="utf-8")
    return path.as_uri()


def unfold(tab):
    tab.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")


def test_the_page_in_chromium_offline_on_a_phone_and_in_print(tab, hostile_page, tmp_path):
    events = []
    for event in ("request", "console", "dialog", "pageerror"):
        tab.on(event, lambda happened: events.append(happened))
    tab.goto(address := saved(hostile_page, tmp_path))
    assert [getattr(event, "url", event) for event in events] == [address]
    assert tab.title().startswith(MARKUP) and tab.inner_text("h1").startswith(MARKUP)
    assert MARKUP in tab.locator("pre.reply").all_text_contents()
    assert tab.evaluate("[document.scripts.length, [...document.images].every(i => i.naturalWidth)]") == [0, True]

    assert not tab.evaluate("document.querySelector('#profile img').checkVisibility()")
    tab.emulate_media(media="print")
    assert tab.evaluate("document.querySelector('#profile img').checkVisibility()")  # Folded sections are printed.
    assert 5 < len(re.findall(rb"/Type\s*/Page\b", tab.pdf(format="A4"))) < 30

    unfold(tab)
    for width, media, may_scroll in ((1280, "screen", False), (360, "screen", True), (672, "print", False)):
        tab.set_viewport_size({"width": width, "height": 800})  # An A4 page has 672 between its margins.
        tab.emulate_media(media=media)
        boxes = "html" if may_scroll else "html, .scroll"
        assert not tab.locator(boxes).evaluate_all("all => all.filter(e => e.scrollWidth > e.clientWidth).length")


def test_on_a_phone_plots_are_legible_and_tables_keep_their_first_column(tab, hostile_page, tmp_path):
    tab.set_viewport_size({"width": 390, "height": 844})
    tab.goto(saved(hostile_page, tmp_path))
    unfold(tab)
    widths = tab.locator("img").evaluate_all("all => all.map(image => image.width)")
    for image, width in zip(Parsed(hostile_page).images, widths, strict=True):
        sizes = re.findall(r"font(?:-size)?: (?:\d+ )?([\d.]+)px", ET.tostring(image, encoding="unicode"))
        assert min(map(float, sizes)) * width / float(image.get("viewBox").split()[2]) >= 9
    assert widths[0] <= 390  # The first picture needs no scrolling.
    shifts = tab.locator(".scroll:has(table)").evaluate_all(
        """all => all.map(box => {
            box.scrollLeft = 1000;
            return [box.scrollLeft, box.querySelector('td').getBoundingClientRect().x - box.getBoundingClientRect().x];
        })"""
    )
    assert any(scrolled for scrolled, _ in shifts) and all(abs(shift) <= 1 for _, shift in shifts)


def test_a_dark_preference_darkens_the_page_and_its_plots_but_not_the_print(tab, hostile_page, tmp_path):
    def shades(media):
        tab.emulate_media(color_scheme="dark", media=media)
        return np.asarray(Image.open(io.BytesIO(tab.locator(".lead figure").screenshot())).convert("L"))

    tab.goto(saved(hostile_page, tmp_path))
    on_screen = shades("screen")
    plot = on_screen[: len(on_screen) // 2]
    assert np.median(plot) < 40 and plot.max() > 200 and np.median(shades("print")) == 255


def test_the_first_screen_has_the_answer_the_picture_and_the_next_command(tab, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "by_name", lambda *args, draw=plots.by_name: draw(*args) if "quality" in args else "")
    tab.goto(saved(page.render(reports.published("granite_moe_llama_cpp"), strict=True), tmp_path))
    for selector in (".verdict p", ".lead img", ".lead pre"):
        box = tab.locator(selector).first.bounding_box()
        assert box["y"] + box["height"] < 800
    picture = base64.b64decode(tab.get_attribute(".lead img", "src").partition(",")[2]).decode()
    assert "llama.cpp IQ2_M" in picture and "not tested" not in tab.inner_text(".lead")


def test_a_reader_goes_from_a_step_to_the_graph_and_back(tab, tmp_path, no_plots):
    report = reports.published("quickstart")
    number, entry = next((n, entry) for n, entry in enumerate(report["search"]["story"], 1) if entry["fault"])
    tab.goto(saved(page.render(report, strict=True), tmp_path))
    tab.get_by_role("link", name="See its steps").click()
    step = tab.locator(f"#step-{number}")
    assert not step.is_visible()
    tab.locator(".steps summary").nth(number - 1).click()
    assert step.locator("dt").all_inner_texts()[2:] == ["Diagnosis", "Precedents", "Code", "Prediction", "Result"]
    assert entry["edit"] in step.inner_text() and f"{abs(math.expm1(-entry['measured'])):.1%}" in step.inner_text()
    step.get_by_role("link", name=entry["fault"], exact=True).click()
    tab.locator(":target").get_by_role("link", name=entry["operator"], exact=True).click()
    tab.locator(":target").get_by_role("link", name=f"Step {number}", exact=True).click()
    assert tab.locator(":target").get_attribute("id") == f"step-{number}" and step.is_visible()


def test_the_public_mixture_is_not_called_the_models_own_text(no_plots):
    report = reports.edited(reports.published("quickstart"), "data.calibration.sha256", None)
    assert "generated by the model" in page.render(report, strict=True)
    text = page.render(reports.edited(report, "record.can_write_text", False), strict=True)
    assert "from the public mixture" in text and "generated by the model" not in text
