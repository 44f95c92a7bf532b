import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from harness import cli
from harness.common.errors import FaultError, InputError
from harness.report import reading
from harness.spec import loading, schema
from harness.study import child, comparing, page, seeds

HEAD = "from harness import spec\n\ndef get_config():\n    c = spec.defaults()\n    c.model.source = 'a/b'\n"


def load(folder, lines, *overrides):
    (folder / "spec.py").write_text(HEAD + "".join(f"    {line}\n" for line in [*lines.splitlines(), "return c"]))
    return loading.load_any(folder / "spec.py", overrides)


def with_study(spec_path, folder, lines):
    shutil.copytree(Path(spec_path).parent, folder, dirs_exist_ok=True)
    text = (
        Path(spec_path).read_text().replace("    return c", "".join(f"    {line}\n" for line in [*lines, "return c"]))
    )
    (folder / "study.py").write_text(text)
    return ["run", str(folder / "study.py"), "--out", str(folder / "out"), "--workspace", str(folder / "workspace")]


@pytest.fixture
def in_process(monkeypatch):
    """A process for each run would trace every program again."""

    def attempt(work):
        try:
            work()
        except (InputError, FaultError) as error:
            return error

    monkeypatch.setattr(child, "attempt", attempt)


def test_named_runs_are_made_at_every_point_of_the_sweep(tmp_path):
    lines = (
        "c.study.sweep = {'budget.bits_per_weight': (3, 4.5), 'data.calibration': ['private/a b.txt']}\n"
        "c.study.runs = {'one': {'budget.bits_per_weight': 2.5},"
        " 'two': {'hardware.count': 2, 'sweep': {'seed': (0, 7)}}}"
    )
    runs = load(tmp_path, lines).runs
    found = [(run.spec.hardware.count, run.spec.budget.bits_per_weight, run.spec.seed) for run in runs]
    assert found == [(1, 2.5, 0), (2, 3.0, 0), (2, 3.0, 7), (2, 4.5, 0), (2, 4.5, 7)]
    assert (runs[0].name, runs[-1].name) == ("one_a-b.txt", "two_bits_per_weight-4.5_a-b.txt_seed-7")
    assert {(r.spec.data.calibration, r.spec.search.inherit) for r in runs} == {(f"{tmp_path}/private/a b.txt", False)}

    (only,) = load(
        tmp_path, lines, "--config.seed=3", "--config.budget.bits_per_weight=8", "--config.study.only=two"
    ).picked
    assert (only.name, only.spec.seed, only.spec.budget.bits_per_weight) == ("two_a-b.txt", 3, 8.0)


@pytest.mark.parametrize(
    ("line", "overrides", "runs"),
    [
        ("c.target = ('vllm', 'llama.cpp')", (), ["vllm", "llama.cpp"]),
        ("c.target = ['harness', 'vllm', 'harness']", (), ["harness", "vllm"]),
        ("c.target = 'vllm'", ("--config.target=llama.cpp,harness",), ["llama.cpp", "harness"]),
        ("c.target = 'vllm, harness'\nc.study.sweep = {'seed': (4,)}", (), ["seed-4_vllm", "seed-4_harness"]),
    ],
)
def test_several_targets_make_a_run_for_each(tmp_path, line, overrides, runs):
    study = load(tmp_path, line, *overrides)
    assert [(run.name, run.spec.target) for run in study.runs] == [(name, name.rpartition("_")[2]) for name in runs]


def test_one_target_makes_one_run_and_a_wrong_one_is_named(tmp_path):
    assert load(tmp_path, "c.target = ('vllm',)").target == "vllm"
    assert load(tmp_path, "c.target = ('vllm', 'harness')", "--config.target=llama.cpp").target == "llama.cpp"
    for wrong in ("('vllm', 'ollama')", "()", "3", "('vllm', ['x'])"):
        with pytest.raises(InputError, match=r"c\.target = .*'llama\.cpp'"):
            load(tmp_path, f"c.target = {wrong}")


def test_names_are_distinct_folders_and_a_repeated_value_is_run_once(tmp_path):
    runs = load(tmp_path, "c.study.sweep = {'model.source': ('a/M', 'b/m', 'a/M', 'c/..', 'd/<i>')}").runs
    assert [run.name for run in runs] == ["M", "m-2", "run", "i"]
    runs = load(tmp_path, "c.study.sweep = {'llm.base_url': ('http://me:secret@a:1', 'http://b:1')}").runs
    assert [run.name for run in runs] == ["server", "server-2"]


def test_values_as_people_write_them(tmp_path):
    sweep = "{'seed': numpy.arange(2), 'evaluation.tasks': ('piqa', ()), 'evaluation.peers': (None,)}"
    runs = load(tmp_path, f"import numpy\nc.study.sweep = {sweep}").runs
    assert [(run.spec.seed, run.spec.evaluation.tasks) for run in runs[1:3]] == [(0, ()), (1, ("piqa",))]
    assert comparing.label({"budget.memory": 2**31}) == "memory 2.0 GiB"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("c.study.sweep = {'budget.bits': (3,)}", "no key 'budget.bits'. Did you mean"),
        ("c.study.sweep = {'seed': 3}", "c.study.sweep.seed = 3"),
        ("c.study.sweep = {'search.start': 'fast'}", "c.study.sweep.search.start = 'fast'"),
        ("c.study.sweep = {'seed': ()}", "c.study.sweep.seed"),
        ("c.study.sweep = {'seed': (0, 'one')}", "c.seed cannot be 'one'"),
        ("c.study.sweep = {'hardware.count': (1, 0)}", r"(?s)run count-0: .*c.hardware.count = 0"),
        ("c.study.sweep = {'study.about': ('a',)}", "no key 'study.about'"),
        ("c.study.sweep = {key: range(1, 999) for key in ('seed', 'workload.batch', 'hardware.count')}", "over 256"),
        ("c.study.about = 'nothing'", "nothing to run"),
        ("c.study.runs = {'first': {}}\nc.study.only = ('frist',)", "Did you mean 'first'"),
        ("c.study.runs = {'a': {}}\nc.study.claims = ({'name': 'n', 'run': 'a', 'against': 'b'},)", "no run 'b'"),
    ],
)
def test_mistakes_are_named(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, line)


@pytest.mark.parametrize("same_windows", [True, False])
@pytest.mark.parametrize(
    ("shape", "of_seeds", "of_windows"),
    [((5, 16), 0.2, 0.2), ((5, 16), 0.2, 0.02), ((5, 16), 0.02, 0.2), ((10, 4), 0.02, 0.2)],
)
def test_intervals_over_seeds_cover_a_known_ratio(same_windows, shape, of_seeds, of_windows):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1500):
        windows = (1, shape[1]) if same_windows else shape
        theirs = np.broadcast_to(rng.lognormal(0, 0.3, windows), shape)
        noise = rng.normal(0, of_seeds, (shape[0], 1)) + rng.normal(0, of_windows, windows) + rng.normal(0, 0.05, shape)
        low, high = seeds.ratio(0.8 * theirs * (1 + noise), theirs, same_windows).interval
        covered.append(low <= 0.8 <= high)
    assert 0.93 <= np.mean(covered) <= 0.97


@pytest.mark.parametrize("count", [5, 6, 8, 11])
def test_the_signed_rank_test_is_scipys_and_its_interval_holds_the_ratios_that_it_would_not_reject(count):
    logs = np.random.default_rng(count).normal(-1, 1, count)
    found = seeds.signed_rank(np.exp(logs), np.ones(count))

    def p_value(ratio):
        return scipy.stats.wilcoxon(logs - np.log(ratio), method="exact").pvalue

    assert found.p_value == pytest.approx(p_value(1))
    assert p_value(found.ratio * (1 + 1e-9)) == 1
    if count < seeds.FEWEST_RANKED:
        assert found.interval is None
    else:
        low, high = found.interval
        assert (
            max(p_value(low * 0.9999), p_value(high * 1.0001))
            <= 0.05
            < min(p_value(low * 1.0001), p_value(high * 0.9999))
        )
    assert seeds.signed_rank(np.ones(count), np.ones(count)).p_value == 1


@pytest.mark.parametrize(("count", "verdict"), [(8, "reproduced"), (5, "inconclusive")])
def test_a_claim_by_ranks_is_not_hidden_by_one_very_bad_seed_of_its_rival(count, verdict):
    runs, reports = [], {}
    for seed, blind in enumerate([40, 1.3, 1.2, 1.5, 2, 1.1, 1.4, 1.25][:count]):
        for arm, kl in (("directed", 1), ("blind", blind)):
            runs.append({"name": f"{arm}{seed}", "arm": arm, "about": None, "settings": {"seed": seed}})
            reports[f"{arm}{seed}"] = made_up([kl] * 4, seed)
    tests = ("means", "signed-rank")
    declared = [schema.StudyClaim(name=test, run="directed", against="blind", test=test) for test in tests]
    by_means, by_ranks = comparing.figures(runs, declared, reports)["claims"]
    assert (by_means["verdict"], by_ranks["verdict"]) == ("inconclusive", verdict)
    assert by_ranks["comparison"]["signed_rank"]["p_value"] == 2 / 2**count


def made_up(kl, seed, model="m"):
    windows = {"kl": list(kl), "loss": list(kl)}
    return {
        "status": "measured",
        "spec": {"seed": seed, "model": {"source": model}},
        "model": {"sha256": {"weights": model}},
        "data": {"evaluation": {"name": "self", "tokens_sha256": f"{model} {seed}"}},
        "size": {"bits_per_weight": 3, "artifact_bytes": 100},
        "quality": {"windows": windows},
        "plan": {"device": "local", "device_bytes": [1], "decode_tokens_per_second": 1},
        "search": {"evaluations": 2, "reused": 0},
        "claims": [],
    }


def test_only_runs_of_one_model_and_text_are_paired_and_claims_follow_the_interval():
    rng, runs, reports = np.random.default_rng(1), [], {}
    for model in "mn":
        for arm, scale in (("plain", 1), ("good", 0.5), ("alike", 1)):
            for seed in range(3 - (arm == "alike")):
                name, settings = f"{arm}{model}{seed}", {"model.source": model, "seed": seed}
                runs.append({"name": name, "arm": arm, "about": None, "settings": settings})
                reports[name] = made_up(scale * rng.lognormal(0, 0.1, 8), seed, model)
    pairs = (("good", "plain"), ("plain", "good"), ("alike", "plain"), ("absent", "plain"))
    found = comparing.figures(runs, [schema.StudyClaim(name=a, run=a, against=b) for a, b in pairs], reports)

    assert [(one["group"], one["against"], one["seeds"]) for one in found["comparisons"]] == [
        (f"{arm}, source {model}", f"plain, source {model}", count)
        for model in "mn"
        for arm, count in (("good", 3), ("alike", 2))
    ]
    verdicts = [*["reproduced"] * 2, *["not reproduced"] * 2, *["inconclusive"] * 2, "not tested"]
    assert [claim["verdict"] for claim in found["claims"]] == verdicts
    means = [np.mean(reports[f"plainm{seed}"]["quality"]["windows"]["kl"]) for seed in range(3)]
    assert found["groups"][0]["kl_interval"] == pytest.approx(scipy.stats.ttest_1samp(means, 0).confidence_interval())


@pytest.mark.parametrize(("other", "pairs"), [({}, 0), ({"text_version": 2}, 0), ({"text_version": 3}, 1)])
def test_runs_whose_texts_were_made_under_different_rules_are_not_paired(other, pairs):
    reports = {"a": made_up([1, 2], 0) | {"record": {"text_version": 3}}, "b": made_up([2, 3], 0) | {"record": other}}
    runs = [{"name": name, "arm": name, "about": None, "settings": {}} for name in reports]
    assert len(comparing.figures(runs, [], reports)["comparisons"]) == pairs


def test_accuracy_is_paired_on_the_items_that_both_runs_answered():
    def examined(**answers):
        winner = {"role": "winner", "by_item": {task: {"acc": right} for task, right in answers.items()}}
        return made_up([1, 2], 0) | {"tasks": {"models": [{"role": "original"}, winner]}}

    reports = {"a": examined(piqa=[1, 0, 0, 0, 1, 1], lambada=[1]), "b": examined(piqa=[0, 1, 1, 1])}
    runs = [{"name": name, "arm": name, "about": None, "settings": {}} for name in reports]
    found = comparing.figures(runs, [], reports)
    accuracy = found["comparisons"][0]["accuracy"]
    assert [accuracy[key] for key in ("items", "gained", "lost", "points")] == [4, 3, 1, 50]
    assert accuracy["mcnemar_p"] == pytest.approx(scipy.stats.binomtest(3, 4).pvalue)
    assert "accuracy" in [table.name for table in page.all_tables(found)]


def test_a_child_passes_its_error_on_and_one_that_dies_is_a_failure(spec_path, tmp_path):
    assert child.attempt(functools.partial(loading.load(Path(spec_path)).model_dump)) is None
    error = child.attempt(functools.partial(loading.load, tmp_path / "absent.py"))
    assert isinstance(error, InputError) and "no spec file" in str(error)
    error = child.attempt(functools.partial(os._exit, 9))
    assert isinstance(error, FaultError) and "status 9" in str(error)


def test_a_study_is_run_compared_and_published(spec_path, tmp_path, capfd, in_process):
    about = "c.study.about = '<b>ours</b>'"
    lines = ["c.search.start = 'gptq-by-profile'", "c.study.sweep = {'budget.bits_per_weight': (4.3, 6.0, 0.5)}", about]
    (mine := tmp_path / "out" / "tables" / "mine.csv").parent.mkdir(parents=True)
    mine.write_text("mine")
    (tmp_path / "out" / ".harness-study").touch()
    assert cli.main(with_study(spec_path, tmp_path, lines)) == 0
    assert mine.read_text() == "mine"
    report = reading.read(out := tmp_path / "out")
    small, large = (reading.read(out / "runs" / run["name"]) for run in report["runs"])
    assert [run["report_sha256"] for run in report["runs"]] == [reading.digest(small), reading.digest(large)]
    (comparison,), (impossible,) = report["comparisons"], report["left_out"]
    assert comparison["kl_ratio"] == pytest.approx(large["quality"]["kl"] / small["quality"]["kl"])
    assert comparison["kl_ratio"] < 1 < comparison["size_ratio"]
    assert impossible["settings"] == {"budget.bits_per_weight": 0.5} and "impossible" in impossible["reason"]
    assert "&lt;b&gt;ours" in (out / "index.html").read_text() and (out / "tables" / "comparisons.csv").is_file()
    assert str(tmp_path) not in (out / "report.json").read_text()
    name = report["runs"][0]["name"]
    assert f"<title>{name}, a run of {report['name']}: " in (out / "runs" / name / "index.html").read_text()
    assert [claim["name"] for claim in impossible["claims"]] == [claim["name"] for claim in small["claims"]]

    assert cli.main(["publish", str(out), "--site", str(tmp_path / "site")]) == 0
    (entry,) = (tmp_path / "site" / "reports").iterdir()
    assert all((entry / "runs" / run["name"] / "index.html").is_file() for run in report["runs"])
    small["quality"]["kl"] /= 2
    (out / "runs" / report["runs"][0]["name"] / "report.json").write_text(json.dumps(small))
    assert cli.main(["publish", str(out), "--site", str(tmp_path / "other")]) == 2
    assert "not the report that its study names" in capfd.readouterr().err


def test_the_last_runs_bad_input_is_found_before_the_first_run(spec_path, tmp_path, capsys, in_process):
    lines = ["c.study.sweep = {'data.calibration': ('calibration.txt', 'absent.txt')}"]
    assert cli.main(command := with_study(spec_path, tmp_path, lines)) == 2
    assert "run absent.txt" in capsys.readouterr().err and not (tmp_path / "out").exists()
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "mine.txt").touch()
    assert cli.main(command) == 2
    assert "not a study" in capsys.readouterr().err


def test_a_failed_run_leaves_the_others_and_a_planned_one_is_marked(spec_path, tmp_path, monkeypatch, in_process):
    from harness.pipeline import flow

    def failing(spec, out, workspace, real=flow.run):
        if spec.seed == 0:
            raise FaultError(f"{tmp_path} is full")
        return real(spec, out, workspace)

    monkeypatch.setattr(flow, "run", failing)
    assert cli.main(with_study(spec_path, tmp_path, ["c.budget.time = '1 s'", "c.study.sweep = {'seed': (0, 1)}"])) == 1
    report = reading.read(tmp_path / "out")
    assert ([run["name"] for run in report["left_out"]], report["status"]) == (["seed-0"], "planned")
    assert "kl" not in report["groups"][0] and str(tmp_path) not in json.dumps(report)


def test_a_study_done_in_parts_keeps_every_run_and_tells_like_named_files_apart(spec_path, tmp_path, in_process):
    lines = ["c.budget.time = '1 s'", "c.study.runs = {'hf_with_a_name_as_long_as_a_key': {}, 'other': {}}"]
    lines += ["c.study.sweep = {'data.calibration': ('en/train.txt', 'de/train.txt')}"]
    command = with_study(spec_path, tmp_path, lines)
    assert cli.main([*command, "--config.study.only=hf_with_a_name_as_long_as_a_key"]) == 0
    assert [run["arm"] for run in reading.read(tmp_path / "out")["left_out"]] == ["other"] * 2
    assert cli.main([*command, "--config.study.only=other"]) == 0
    report = reading.read(tmp_path / "out")
    assert [run["settings"]["data.calibration"] for run in report["runs"]] == ["train.txt", "train.txt (2)"] * 2
    assert len(report["groups"]) == 4
    assert cli.main([*command, "--config.study.only=other", "--config.seed=1"]) == 0
    assert len(reading.read(tmp_path / "out")["runs"]) == 2


def test_a_claim_between_runs_that_cannot_be_paired_is_refused(spec_path, tmp_path, capsys):
    lines = ["c.study.runs = {'a': {}, 'b': {'evaluation.windows': 8}}"]
    lines += ["c.study.claims = ({'name': 'n', 'run': 'a', 'against': 'b'},)"]
    assert cli.main(with_study(spec_path, tmp_path, lines)) == 2
    assert "cannot be tested" in capsys.readouterr().err


def test_the_papers_claims_are_each_tested_and_fit_a_laptop(monkeypatch, capsys, tmp_path):
    from harness.storage import source

    shared = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    dense = shared | {"model_type": "llama", "num_attention_heads": 9, "num_key_value_heads": 3}
    mixture = {"model_type": "granitemoe", "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 512}
    mixture |= {"num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8}
    common = {"vocab_size": 49155, "max_position_embeddings": 8192, "tie_word_embeddings": True, "dtype": "bfloat16"}
    monkeypatch.setattr(source, "config", lambda name, _: common | (mixture if "granite" in name else dense))
    path = Path(__file__).parents[1] / "specs" / "paper_claims.py"
    assert cli.main(["plan", str(path), "--json", "--workspace", str(tmp_path)]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert all(run["fits"] for run in plan["runs"])
    assert plan["on_four_cores"]["seconds"] < 8 * 3600 and plan["on_four_cores"]["host_bytes"] < 8 * 2**30
    detectable = {test["claim"]: test["detectable"] for test in plan["tests"]}
    assert len(detectable) == 5 and set(schema.PAPER_CLAIMS) < set(detectable)
    assert detectable["MoE-Salient-AQ"] == pytest.approx(280 * (0.1 / 3000) ** 0.5, rel=0.01)
