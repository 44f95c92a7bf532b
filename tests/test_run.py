"""The whole flow, through the command line."""

import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import scipy.stats
import tiny

import harness_kernels as kernels
from harness import cli
from harness.compress import quantize
from harness.report.pages import page
from harness.runtime import stream
from harness.storage import seal

SEARCH = ["--config.search.evaluations=6", "--config.search.start=gptq", "--config.evaluation.baselines=rtn"]


def arguments(spec_path, folder, *overrides):
    return ["run", spec_path, "--out", str(folder / "run"), "--workspace", str(folder / "workspace"), *overrides]


def run(spec_path, folder, *overrides):
    assert cli.main(arguments(spec_path, folder, *overrides)) == 0
    return json.loads((folder / "run" / "report.json").read_text())


@pytest.fixture(scope="module")
def finished(tmp_path_factory, spec_path):
    folder = tmp_path_factory.mktemp("finished")
    return folder, run(spec_path, folder, *SEARCH)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def check_against_transformers(original, folder, report, spec_path):
    """Scores the export as an outsider would."""
    import transformers

    assert cli.main(["export", str(folder / "run"), str(folder / "export"), "--format", "hf"]) == 0
    text = (Path(spec_path).parent / "evaluation.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(folder / "export")(text, add_special_tokens=False).input_ids
    batch = np.array([ids[i * (len(ids) // 64) // 4 * 64 :][:64] for i in range(4)])
    p, q = (scipy.special.log_softmax(tiny.logits(m, batch)[:, :-1], axis=-1) for m in (original, folder / "export"))
    kl, quality = (np.exp(p) * (p - q)).sum(-1).mean(-1), report["quality"]
    assert quality["kl"] == pytest.approx(kl.mean(), rel=0.02)
    assert quality["kl_interval"] == pytest.approx(scipy.stats.ttest_1samp(kl, 0).confidence_interval(), rel=0.05)
    for key, logs in (("perplexity", q), ("original_perplexity", p)):
        assert quality[key] == pytest.approx(
            math.exp(-np.take_along_axis(logs, batch[:, 1:, None], -1).mean()), rel=5e-3
        )


def test_quality_is_what_transformers_measures_on_the_export(finished, copy, llama, spec_path):
    check_against_transformers(llama, copy, finished[1], spec_path)


@pytest.mark.parametrize(
    ("family", "embedding_bits", "start"),
    [pytest.param("granitemoe", 4, "quarot", marks=pytest.mark.exhaustive), ("qwen3_moe", 16, "default")],
)
def test_mixtures_of_experts(tmp_path, spec_path, family, embedding_bits, start):
    model = tiny.save(tmp_path / "model", family, tie_word_embeddings=family == "granitemoe", attention_bias=True)
    overrides = [f"--config.model.source={model}", f"--config.budget.embedding_bits={embedding_bits}"]
    overrides.append(f"--config.search.start={start}")
    report = run(spec_path, tmp_path, *overrides, "--config.data.calibration=self")
    check_against_transformers(model, tmp_path, report, spec_path)
    assert report["search"]["evaluations"] == 0
    assert report["data"]["calibration"]["tokens"] == 8 * 64


def test_sizes_are_those_on_disk(finished, llama):
    folder, report = finished
    on_disk = [path for path in (folder / "run" / "artifact").rglob("*") if path.is_file()]
    assert report["size"]["artifact_bytes"] == sum(path.stat().st_size for path in on_disk)
    chunks = [p for p in on_disk if "blocks" in p.parts and "." in p.parent.name and p.name != "zarr.json"]
    weights = sum(p.numel() for name, p in tiny.model("llama").named_parameters() if "proj" in name)
    checksum = 4
    assert report["size"]["bits_per_weight"] == 8 * sum(path.stat().st_size - checksum for path in chunks) / weights
    assert report["size"]["bits_per_weight"] <= 4.3
    assert report["size"]["original_bytes"] == 4 * report["plan"]["parameters"]


def test_the_winner_is_the_finalist_that_measured_best(finished):
    search = finished[1]["search"]
    measured = {c["number"]: c["search_kl"] for c in search["candidates"] if "search_kl" in c}
    assert search["winner"] == min(measured, key=measured.get)
    assert {0, search["winner"]} <= measured.keys() & set(search["lineage"])
    assert (search["evaluations"], search["reused"]) == (6, 0)
    assert finished[1]["method"]["recipe"] == search["candidates"][search["winner"]]["recipe"]


def test_a_second_run_computes_nothing(finished, copy, spec_path, monkeypatch):
    for module, name in ((quantize, "solve_all"), (stream, "embed"), (kernels, "matmul")):
        monkeypatch.delattr(module, name)
    report = run(spec_path, copy, *SEARCH)
    assert report == finished[1] | {"search": finished[1]["search"] | {"reused": 6}}


def test_trials_measure_what_the_proxy_cannot_see(finished, copy, spec_path, server, capsys):
    llm = [f"--config.{key.replace('__', '.')}={value}" for key, value in server.options.items()]
    more = ["--config.search.evaluations=7", "--config.search.trials=3", "--config.data.search_windows=12"]
    more += ["--config.goal=The best quality, with a context of 128 tokens", "--config.evaluation.baselines=", *llm]
    report = run(spec_path, copy, *SEARCH, *more)
    search, candidates = report["search"], report["search"]["candidates"]
    trials = [c for c in candidates if c["trial"]]
    assert (search["evaluations"], [c["proposer"] for c in trials]) == (7, ["graph", "llm", "graph"])
    assert "depth" in trials[1]["recipe"]["prior"]
    assert "error-growth" in {c["chain"][0].get("fault") for c in trials}
    assert all(c["chain"][0]["measured"] > 0 for c in trials if c["advanced"])
    raced = {c["number"]: c for c in candidates if "search_kl" in c and not c["trial"]}
    assert raced[0]["search_windows"] == 4 < raced[trials[0]["parents"][0]]["search_windows"]
    assert search["winner"] == [trials[0]["parents"][0], *(c["number"] for c in trials if c["advanced"])][-1]
    assert report["method"]["recipe"] == candidates[search["winner"]]["recipe"]
    assert (report["plan"]["context"], report["goal"]["constraints"]["workload.context"]["value"]) == (128, 128)
    assert str(server.server_port) not in json.dumps(report["spec"])

    asked = len(server.requests)
    assert run(spec_path, copy, *SEARCH, *more)["search"]["candidates"] == candidates
    assert len(server.requests) == asked
    capsys.readouterr()
    assert cli.main(["status", "--json", "--workspace", str(copy / "workspace")]) == 0
    status = json.loads(capsys.readouterr().out)["search"]
    assert (status["name"], status["evaluations"], status["llm_tokens"]) == (search["name"], 7, search["llm"]["tokens"])
    assert cli.main(["graph", "lineage", str(search["winner"]), "--workspace", str(copy / "workspace")]) == 0
    assert search["story"][0]["edit"] in capsys.readouterr().out
    assert cli.main(["status", "--workspace", str(copy / "run")]) == 2


def test_the_evaluation_text_has_no_say_in_the_artifact(finished, spec_path, tmp_path):
    (tmp_path / "else.txt").write_text(tiny.text(500, seed=9))
    report = run(spec_path, tmp_path, *SEARCH, f"--config.data.evaluation={tmp_path / 'else.txt'}")
    assert report["size"] == finished[1]["size"]
    assert report["quality"]["kl"] != finished[1]["quality"]["kl"]


def test_damage_is_refused_on_loading_and_mended_by_a_run(finished, copy, spec_path, capsys):
    for chunk in [
        *copy.glob("workspace/entries/block/*/q.words/c.*"),
        *copy.glob("run/artifact/blocks/1/up.words/c.*"),
    ]:
        chunk.write_bytes(chunk.read_bytes()[::-1])
    assert cli.main(["generate", str(copy / "run"), "--prompt", "the"]) == 2
    assert "blocks/1/up.words" in capsys.readouterr().err
    run(spec_path, copy, *SEARCH)
    assert seal.digest(copy / "run" / "artifact") == finished[1]["size"]["artifact_sha256"]


def test_generate_gives_the_greedy_text_of_the_export(copy, capsys):
    import transformers

    cli.main(["export", str(copy / "run"), str(copy / "export")])
    capsys.readouterr()
    assert cli.main(["generate", str(copy / "run"), "--prompt", "it was in the", "--max-tokens", "6"]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(copy / "export")
    prompt = tokenizer("it was in the", return_tensors="pt").input_ids
    output = transformers.AutoModelForCausalLM.from_pretrained(copy / "export").generate(prompt, max_new_tokens=6)
    expected = tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True)
    assert capsys.readouterr().out == expected + "\n"


def test_folders_that_hold_something_else_are_left_alone(finished, spec_path, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "index.html").write_text("mine")
    assert cli.main(arguments(spec_path, tmp_path)) == 2
    assert cli.main(["export", str(finished[0] / "run"), str(tmp_path / "run")]) == 2
    assert [path.read_text() for path in (tmp_path / "run").iterdir()] == ["mine"]


def test_a_time_budget_that_buys_no_search_says_so(copy, spec_path, finished, capsys):
    cli.main(["plan", spec_path, *SEARCH, "--config.search.evaluations=0", "--json"])
    seconds = json.loads(capsys.readouterr().out)["seconds"]
    report = run(spec_path, copy, *SEARCH, f"--config.budget.time={seconds + 0.5:f}s")
    assert report["search"]["evaluations"] == 0
    assert "there was no search" in capsys.readouterr().out


def test_without_the_compiled_kernel_a_run_uses_xla_and_says_so(finished, copy, spec_path, tmp_path):
    package = Path(kernels.__file__).parent
    shutil.copytree(package, tmp_path / "bare" / package.name, ignore=shutil.ignore_patterns("*.so", "*.dylib"))
    # An editable install finds its packages through a hook; without torch, too, a run must work.
    program = (
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'harness' not in type(f).__module__];"
        f"sys.path[:0] = [{str(tmp_path / 'bare')!r}, {str(Path(cli.__file__).parents[1])!r}];"
        "sys.modules['torch'] = None; from harness import cli; sys.exit(cli.main())"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments(spec_path, copy, *SEARCH)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    report = json.loads((copy / "run" / "report.json").read_text())
    assert report["speed"]["backend"] == "xla"
    assert "XLA" in report["notes"][-1]
    assert report["notes"][-1] in done.stdout
    assert report["quality"]["kl"] == pytest.approx(finished[1]["quality"]["kl"], rel=0.01)


def test_the_page_stands_alone_and_keeps_text_as_text(finished, tmp_path_factory):
    folder, report = finished
    html = (folder / "run" / "index.html").read_text()
    assert html.count('<img src="data:image/svg+xml') == 7
    assert not re.search(r'src="(?!data:)', html)
    assert all((folder / "run" / link).is_file() for link in re.findall('href="([^"#]+)"', html))
    assert "harness serve ." in html
    assert str(tmp_path_factory.getbasetemp()) not in html + json.dumps(report)

    marked = json.loads(json.dumps(report))
    marked["spec"]["model"]["source"] = marked["search"]["candidates"][report["search"]["winner"]]["reason"] = (
        "<script>"
    )
    assert "<script>" not in page.render(marked)


def test_calibration_on_one_repeated_word_falls_back_and_says_so(spec_path, tmp_path):
    (tmp_path / "same.txt").write_text("the " * 2000)
    overrides = [f"--config.data.calibration={tmp_path / 'same.txt'}", "--config.search.start=gptq"]
    report = run(spec_path, tmp_path, *overrides)
    assert "only repeats a few tokens" in report["notes"][0]
    assert report["data"]["calibration"]["name"] == "self"
    asked_for = run(spec_path, tmp_path, "--config.data.calibration=self", "--config.search.start=gptq")
    assert report["size"]["artifact_sha256"] == asked_for["size"]["artifact_sha256"]


def test_export_into_the_working_directory(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["export", str(finished[0] / "run"), "."]) == 0
    assert Path("config.json").is_file()


def test_a_budget_in_bytes_also_compresses_the_tables(copy, spec_path, llama, tmp_path, capsys):
    unlimited = tmp_path / "bytes.py"
    unlimited.write_text(Path(spec_path).read_text().replace("c.budget.bits_per_weight = 4.3", ""))
    for name in ("calibration.txt", "evaluation.txt"):
        shutil.copy(Path(spec_path).parent / name, tmp_path)
    cli.main(["plan", str(unlimited), "--json"])
    plan = json.loads(capsys.readouterr().out)
    memory = plan["device_bytes"][0] - plan["parts_bytes"]["weights"] // 2
    report = run(str(unlimited), copy, f"--config.budget.memory={memory}B", "--config.search.start=fast")
    assert report["method"]["embedding_bits"] < 8
    chunks = (copy / "run" / "artifact").rglob("c.*")
    assert sum(path.stat().st_size - 4 for path in chunks) <= plan["parts_bytes"]["weights"] / 2 + 1
    check_against_transformers(llama, copy, report, spec_path)
