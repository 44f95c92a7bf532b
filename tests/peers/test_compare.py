"""`harness compare` and a spec's peers from end to end, against transformers."""

import contextlib
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import foreign
import numpy as np
import pytest
import scipy.special
import sites
import tiny
import transformers
from foreign import TYPES

from harness import cli
from harness.compare import page, result
from harness.pipeline import flow
from harness.spec import loading

NAME = "<b>_q8.gguf"


def compare(root, *arguments):
    flags = ["--passages", "1", "--out", root / "out", "--workspace", root / "workspace"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return cli.main(list(map(str, ["compare", *flags, *arguments]))), printed.getvalue()


@pytest.fixture(scope="module")
def scored(tmp_path_factory, spec_path, original):
    """A run that has a GGUF file as its peer, and the comparison of both with two more models."""
    root, source = tmp_path_factory.mktemp("compare"), original()
    settings = {"quant_method": "awq", "group_size": 32}
    oracles = [
        foreign.write_gguf(source, root / "q4.gguf")[0],
        foreign.write_gguf(source, root / NAME, TYPES.Q8_0)[0],
        foreign.write_integers(source, root / "awq", settings, foreign.pack_awq_gemm)[0],
    ]
    flags = [f"model.source={source}", f"evaluation.peers={root / 'q4.gguf'}", "evaluation.passages=1"]
    flags += ["budget.bits_per_weight=6", "search.start=rtn"]
    spec = loading.load(Path(spec_path), [f"--config.{flag}" for flag in flags])
    report = flow.run(spec, root / "run", root / "workspace")
    text = ["--text", spec.data.evaluation, "--window", 64, "--windows", 4]
    others = [root / name for name in ("q4.gguf", NAME, "awq", "run")]
    status, printed = compare(root, source, *others, *text, "--json")
    assert status == 0
    return root, oracles, report, json.loads(printed), [source, *others, *text]


def test_each_kl_is_that_of_transformers(scored, original, spec_path):
    _, oracles, _, comparison, _ = scored
    text = Path(spec_path).with_name("evaluation.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(original()).encode(text, add_special_tokens=False)
    total = len(tokens) // 64
    windows = [tokens[i * total // 4 * 64 :][:64] for i in range(4)]
    p, *others = (scipy.special.log_softmax(tiny.logits(m, windows)[:, :-1], -1) for m in (original(), *oracles))
    expected = [(np.exp(p) * (p - q)).sum(-1).mean() for q in others]
    assert [model["kl"] for model in comparison["models"][:3]] == pytest.approx(expected, rel=0.01)
    assert [model["bits_per_weight"] for model in comparison["models"][:3]] == [4.5, 8.5, 4.625]
    assert [model["front"] for model in comparison["models"][:3]] == [True, True, False]
    pair, (low, high) = comparison["pairs"][1], comparison["pairs"][1]["kl_ratio_interval"]
    assert (len(comparison["pairs"]), pair["model"], pair["against"]) == (6, "awq", "q4.gguf")
    assert 1 < low < pair["kl_ratio"] == pytest.approx(expected[2] / expected[0], rel=0.01) and pair["kl_ratio"] < high


def test_a_run_and_its_peer_have_the_figures_of_its_report(scored):
    _, _, report, comparison, _ = scored
    (peer,), gguf, run = report["peers"], comparison["models"][0], comparison["models"][3]
    shared = ("name", "bits_per_weight", "file_bytes", "kl", "by_kind", "verdict", "sha256")
    assert [peer[key] for key in shared] == [gguf[key] for key in shared]
    assert (run["kl"], run["by_kind"]) == (report["quality"]["kl"], report["quality"]["by_kind"])
    assert [run["bits_per_weight"], run["file_bytes"]] == [
        report["size"][k] for k in ("bits_per_weight", "artifact_bytes")
    ]


def test_a_report_with_a_gguf_peer_replicates(scored, original, spec_path, tmp_path):
    root, texts = scored[0], Path(spec_path).parent
    places = [f"model.source={original()}", f"evaluation.peers={root / 'q4.gguf'}"]
    places += [f"data.{role}={texts / role}.txt" for role in ("calibration", "evaluation")]
    flags = ["--out", str(tmp_path / "out"), "--workspace", str(tmp_path / "workspace")]
    assert cli.main(["replicate", str(root / "run"), *flags, *(f"--config.{place}" for place in places)]) == 0


def test_the_folder_has_the_json_and_a_page_that_keeps_names_as_text(scored):
    root, _, _, comparison, _ = scored
    assert json.loads((root / "out/comparison.json").read_bytes()) == comparison
    html = (root / "out/index.html").read_text()
    assert "&lt;b&gt;_q8.gguf" in html and "<b>" not in html and "<script" not in html and "://" not in html
    assert html.count("<img") == 2 and (root / "out/tables/pairs.csv").is_file()
    assert str(root.parent) not in html + json.dumps(comparison)


def test_a_site_ranks_the_compared_files_with_the_run_and_lists_each_once(scored, tmp_path, monkeypatch):
    root, _, report, comparison, _ = scored
    monkeypatch.setattr("harness.report.pages.page.render", lambda *_, **__: "")
    monkeypatch.setattr(page, "render", lambda *_, **__: "")
    assert comparison["text"]["tokens_sha256"] == report["data"]["evaluation"]["tokens_sha256"]
    assert sites.publish(tmp_path / "site", root / "out", root / "run") == 0
    assert (tmp_path / "site" / "index.html").read_text().count('<section class="group"') == 1
    assert sorted(row["Run"] for row in sites.board(tmp_path / "site")) == sorted(["q4.gguf", NAME, "awq", "run"])


def test_the_plot_has_each_model_where_its_figures_put_it(scored, monkeypatch):
    comparison, figures = scored[3], []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    page.render(comparison)
    drawn = [[tuple(point.lines[0].get_xydata()[0]) for point in figure.axes[0].containers] for figure in figures]
    assert drawn[0] == [(model["bits_per_weight"], model["kl"]) for model in result.by_size(comparison)]
    assert drawn[1] == [(model["file_bytes"] / 2**20, model["kl"]) for model in result.by_size(comparison)]


def test_without_a_text_the_kl_is_the_mean_over_the_kinds_and_the_earlier_result_is_kept(scored, original, tmp_path):
    root, _, _, earlier, _ = scored
    out = shutil.copytree(root / "out", tmp_path / "out")
    status, printed = compare(root, original(), root / "q4.gguf", root / "awq", original(), "--out", out)
    comparison = json.loads((out / "comparison.json").read_bytes())
    gguf, awq, same = comparison["models"]
    assert status == 0 and f"{gguf['kl']:.4f}" in printed and comparison["text"] is None
    assert gguf["kl"] == pytest.approx(np.mean([kind["kl"] for kind in gguf["by_kind"].values()]))
    assert comparison["pairs"][0]["kl_ratio"] == pytest.approx(awq["kl"] / gguf["kl"])
    assert (same["bits_per_weight"], same["verdict"]["level"]) == (32, "works") and same["kl"] < 1e-6
    assert json.loads((out / "earlier/comparison.json").read_bytes()) == earlier


def test_bad_input_is_refused_before_any_scoring(scored, original, tmp_path, capsys):
    root = scored[0]
    other = foreign.save(tmp_path / "other", "mistral", edit=lambda model: model.lm_head.weight.mul_(2))
    cases = {
        "manifest lists other weight files": [other, root / "run"],
        "no file or folder at": [original(), root / "absent.gguf"],
        "Correct --text": [original(), root / "q4.gguf", "--text", tmp_path / "absent.txt"],
        "Name one, or leave them out": [original(), root / "q4.gguf", "--windows", 4],
        "already quantized": [root / "awq", original()],
        "is not a comparison": [original(), root / "q4.gguf", "--out", root / "run"],
    }
    for message, arguments in cases.items():
        assert compare(tmp_path, *arguments) == (2, "")
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists() and not (tmp_path / "workspace/entries").exists()


def test_it_needs_no_torch(scored, tmp_path):
    root, *_, arguments = scored
    program = "import sys; sys.modules['torch'] = None; from harness import cli; sys.exit(cli.main(sys.argv[1:]))"
    flags = ["--passages", 1, "--json", "--workspace", root / "workspace"]
    command = [sys.executable, "-c", program, "compare", *map(str, [*arguments, *flags])]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["models"] == scored[3]["models"]
    assert (tmp_path / "comparisons" / arguments[0].name / "index.html").is_file()
