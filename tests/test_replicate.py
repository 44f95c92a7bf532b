"""`harness replicate`, from a copy of a report alone."""

import base64
import csv
import json
import shutil
from pathlib import Path

import made_up
import numpy as np
import pytest
import stand_in
import stand_in_hub
import tiny

from harness import cli, replicate
from harness.common.errors import InputError
from harness.data import answers, pinned
from harness.data.tasks import retrieval
from harness.plan import local
from harness.plan.devices import Device
from harness.replicate import agreement, rebuild
from harness.report import long_context, private_text, reading
from harness.report.record import Record, WrittenText
from harness.study import comparing
from harness_kernels import trellis
from reports import edited, published, rederived, scaled, schema_problem

SPECS = Path(__file__).parents[1] / "specs"
SEARCHED = {
    "search.evaluations": 2,
    "search.start": "gptq",
    "search.finalists": 1,
    "search.proposers": "llm",
    "data.evaluation": "wikitext2-test",
    "evaluation.baselines": "rtn",
    "evaluation.tasks": "piqa,lambada",
    "claims": "MoE-Salient-AQ",
}
SMALL = {"metric": "size", "at_most": 1}
LONG = {
    "objectives": "long_context",
    "workload.context": 512,
    "budget.kv_bits": 8,
    "search.start": "kivi",
    "search.caches": 0,
    "evaluation.baselines": "kivi",
    "evaluation.long_windows": 2,
    "evaluation.retrieval_contexts": 0,
}


def flags(options):
    return [f"--config.{key}={value}" for key, value in options.items()]


def run(spec, folder, options):
    assert cli.main(["run", str(spec), f"--out={folder / 'run'}", f"--workspace={folder / 'w'}", *flags(options)]) == 0
    return reading.read(folder / "run")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicate")
    with pytest.MonkeyPatch.context() as patch:
        made_up.pin(patch, folder / "data")
        yield folder


@pytest.fixture(scope="module")
def report(home, spec_path):
    with stand_in.serving() as server:
        return run(spec_path, home, SEARCHED | {"llm.model": "m", "llm.base_url": server.options["llm__base_url"]})


@pytest.fixture(scope="module")
def long_report(home, spec_path):
    return run(spec_path, home / "long", LONG)


@pytest.fixture
def places(llama, spec_path):
    return {"model.source": llama, "data.calibration": Path(spec_path).with_name("calibration.txt")}


@pytest.fixture
def attempt(home, places, tmp_path):
    """Returns the exit status, and the checks by name. The tests share a workspace, and so the rebuilt models."""

    def replicating(report, *more, overrides=places):
        if isinstance(path := report, dict):
            (path := tmp_path / "published.json").write_text(json.dumps(report))
        folders = [f"--out={tmp_path / 'out'}", f"--workspace={home / 'w'}"]
        status = cli.main(["replicate", str(path), *folders, *flags(overrides), *more])
        if status == 2:
            return status, {}
        made = replicate.read(tmp_path / "out")
        assert made["agrees"] == (status == 0)
        return status, {check["name"]: check for check in made["checks"]}

    return replicating


@pytest.fixture
def nothing_rebuilt(monkeypatch):
    monkeypatch.delattr(rebuild, "rebuild_models")


def differing(checks):
    return [name for name, check in checks.items() if check["agrees"] is False]


def compared(theirs, ours):
    return {check.name: check.model_dump() for check in agreement.of_measurements(theirs, ours, replayed=False)}


def nudged(value):
    return value * 1.001 + 1e-4


def test_runs_with_tasks_and_with_long_contexts_write_reports_of_the_schema(report, long_report):
    assert (schema_problem(report), schema_problem(long_report)) == (None, None)


def test_a_smaller_machine_rebuilds_the_same_bytes_and_samples_nothing(report, attempt, home, monkeypatch, tmp_path):
    monkeypatch.delattr(answers, "write_unprompted")
    monkeypatch.setattr(local, "device", lambda: Device("local", 2**20, 10**6, is_gpu=False))
    status, checks = attempt(report, f"--samples={home / 'run' / 'samples.json'}")
    assert (status, differing(checks)) == (0, [])
    assert checks["size.artifact_sha256"]["found"] == report["size"]["artifact_sha256"]
    assert checks["transformers: quality.kl"]["found"] == pytest.approx(report["quality"]["kl"], rel=0.02)
    assert checks["baselines[rtn].kl"]["agrees"]
    assert checks["tasks.models[winner].by_task.lambada.perplexity"]["agrees"]
    assert checks["speed.decode_tokens_per_second"]["agrees"] is None
    assert (
        checks["speed.decode_tokens_per_second"]["found"] != report["speed"]["decode_tokens_per_second"]
    )  # Not recalled.
    made = replicate.read(tmp_path / "out" / "replication.json")
    assert (made["mode"], made["report_sha256"]) == ("rebuild", reading.digest(report))
    assert (tmp_path / "out" / "index.html").read_text() == replicate.render(made)


def test_samples_are_found_beside_the_report_or_written_again(report, attempt, home, tmp_path, capsys, monkeypatch):
    assert attempt(report)[0] == 0
    assert attempt(edited(report, "record.written.calibration.sha256", "0" * 64))[0] == 2
    assert "--samples" in capsys.readouterr().err

    monkeypatch.delattr(rebuild, "rebuild_models")
    theirs = json.loads((home / "run" / "samples.json").read_text())
    beside = tmp_path / "samples.json"
    beside.write_text(json.dumps(edited(theirs, "written.calibration.windows", lambda windows: windows[::-1])))
    assert differing(attempt(report)[1]) == ["record.written.calibration.sha256"]
    beside.write_text(json.dumps(edited(theirs, "written.calibration.sha256", "0" * 64)))
    assert attempt(report, f"--samples={beside}")[0] == 2
    assert "does not hold the samples" in capsys.readouterr().err


def test_a_search_replays_without_its_llm_or_the_prose_of_a_private_one(report, attempt):
    assert report["search"]["llm"]["requests"] and "because" in json.dumps(report)
    report, _ = private_text.withhold(edited(report, "spec.llm.base_url", None))
    assert "because" not in json.dumps(report)
    status, checks = attempt(report, "--replay")
    assert status == 0
    alike = checks["search.candidates (those with the same recipe)"]
    assert alike["found"] == alike["reported"] == len(report["search"]["candidates"])


def test_a_packed_cache_is_rebuilt_and_measured_at_length(long_report, attempt, places, spec_path):
    places |= {"data.evaluation": Path(spec_path).with_name("evaluation.txt")}
    status, checks = attempt(long_report)
    assert (status, checks["size.artifact_sha256"]["found"]) == (0, long_report["size"]["artifact_sha256"])
    assert checks["long_context.models[kivi].last_quarter_kl"]["agrees"]
    for path in ("long_context.models.1.ratio", "long_context.models.0.kl"):
        name, *_ = differing(attempt(edited(long_report, path, nudged))[1])
        assert name.endswith(path.rpartition(".")[2])


def test_retrieval_is_checked_question_by_question(report, attempt, nothing_rebuilt):
    def with_retrieval(loss):
        questions = tuple(retrieval.RetrievalQuestion("needle", depth % 5, ()) for depth in range(20))
        original = [np.c_[np.ones(20), -np.random.default_rng(seed).random(20)] for seed in range(4)]
        marks = {"original": original, "winner": [one - [0, loss] for one in original]}
        contexts = [retrieval.RetrievalContext(np.zeros(length), questions) for length in (2, 4) * 2]
        return report | {"retrieval": json.loads(json.dumps(long_context.retrieval(contexts, marks)))}

    ours = with_retrieval(0.5)
    status, checks = attempt(edited(ours, "retrieval.models.1.grid.exact_match.0.2", 0.5))
    assert (status, differing(checks)) == (1, ["retrieval.models[winner].grid.exact_match[0][2]"])
    assert differing(compared(with_retrieval(0.45), ours)) == []
    assert differing(compared(with_retrieval(0), ours)) == ["retrieval.models[winner].log_probability"]


@pytest.mark.parametrize(
    ("path", "change", "named"),
    [
        ("quality.kl", nudged, "quality.kl"),
        ("quality.kl_interval", [0, 100], "quality.kl_interval[0]"),
        ("quality.windows.loss.1", nudged, "quality.perplexity"),
        ("quality.other.original_perplexity", nudged, "quality.other.original_perplexity"),
        ("baselines.0.kl_gain", nudged, "baselines[rtn].kl_gain"),
        ("baselines", [], "baselines"),
        ("size.bits_per_weight", nudged, "size.bits_per_weight"),
        ("speed.decode_tokens_per_second", nudged, "speed.decode_tokens_per_second"),
        ("tasks.models.1.mean", nudged, "tasks.models[winner].mean"),
        ("tasks.pairs.0.lost", lambda count: count + 1, "tasks.pairs[0].lost"),
        ("claims.0.verdict", "reproduced", "claims[MoE-Salient-AQ].verdict"),
        ("method.bits.q.0", 7.5, "method.bits.q[0]"),
        ("search.evaluations", 100, "search.evaluations"),
        ("spec.budget.bits_per_weight", 3.3, "plan.bits_per_weight"),
        ("record.baselines.rtn.recipe.fold", True, "record.baselines.rtn.recipe.fold"),
        ("data.evaluation.tokens_sha256", "0" * 64, "data.evaluation.tokens_sha256"),
        ("spec.evaluation.peers", ["hidden"], "peers (their number)"),
    ],
)
def test_an_altered_figure_is_named_before_the_heavy_work(
    report, attempt, nothing_rebuilt, capsys, path, change, named
):
    status, checks = attempt(edited(report, path, change))
    assert status == 1
    assert named in differing(checks)
    assert named in capsys.readouterr().out


def forged(report, factor):
    return scaled(report, "quality.windows.kl", factor)


@pytest.mark.parametrize("artifact_sha256", [None, "0" * 64])
def test_a_forgery_that_agrees_with_itself_is_caught_by_measuring(report, attempt, artifact_sha256):
    theirs = edited(forged(report, 0.95), "size.artifact_sha256", lambda its: artifact_sha256 or its)
    status, checks = attempt(theirs)
    assert (status, differing(checks)) == (1, ["quality.kl"])
    assert checks["quality.kl"]["found"] == pytest.approx(report["quality"]["kl"])


def test_an_understated_size_is_caught_by_measuring(report, attempt):
    status, checks = attempt(edited(report, "size.artifact_bytes", lambda size: int(size * 0.99)))
    assert (status, differing(checks)) == (1, ["size.artifact_bytes"])


def test_nothing_in_a_report_widens_a_tolerance(report):
    def tolerances(checks):
        return {name: check["tolerance"] for name, check in checks.items() if "[" not in name.rpartition(".")[2]}

    other_bytes = edited(report, "size.artifact_sha256", "0" * 64)
    assert tolerances(compared(other_bytes, report)) == tolerances(compared(report, report))
    assert differing(compared(forged(other_bytes, 0.99), report)) == []
    far = compared(edited(forged(other_bytes, 3), "quality.kl_interval", [0, 100]), report)
    assert far["quality.kl"]["tolerance"] == pytest.approx(0.02 * report["quality"]["kl"] + 2e-4)
    for path, named in [
        ("quality.other.windows.kl", "quality.other.kl (for the same weights)"),
        ("baselines.0.windows.kl", "baselines[rtn].kl (for the same weights)"),
    ]:
        assert differing(compared(scaled(other_bytes, path, 1.1), report)) == [named]
    assert differing(compared(edited(report, "profile.sensitivity.down.1", lambda value: 9 * value), report)) == [
        "profile.sensitivity.down[1]"
    ]
    assert differing(compared(report | {"cache": {"bytes": 1}}, report)) == ["cache"]


def test_a_real_model_may_be_another_draw_unless_this_machine_computes_as_the_first_did():
    """The honest differences are those of a SmolLM2-135M report that was rebuilt on another release of jax."""
    found = published("protocol_w_3.3")
    redrawn = edited(scaled(found, "quality.other.windows.kl", 0.95), "size.artifact_sha256", "0" * 64)
    redrawn = forged(redrawn, 0.954)
    assert "quality.kl (for the same weights)" in differing(compared(redrawn, found))

    elsewhere = edited(redrawn, "profile.sensitivity.k.0", lambda value: 5 * value)
    assert differing(compared(elsewhere, found)) == []
    assert compared(elsewhere, found)["quality.kl"]["tolerance"] == compared(found, found)["quality.kl"]["tolerance"]
    assert "quality.kl" in differing(compared(forged(elsewhere, 0.9), found))
    inflated = edited(found, "profile.sensitivity.k", lambda values: [5 * value for value in values])
    assert [name.partition("[")[0] for name in differing(compared(inflated, found))] == ["profile.sensitivity.k"]


def test_a_trellis_with_the_earlier_codebooks_is_another_draw_even_on_the_same_machine():
    found = published("protocol_w_3.3")
    record = Record.model_validate(found["record"])
    assert record.has_earlier_trellis(record.winner)
    assert not record.has_earlier_trellis(record.baselines["gptq"])
    assert not record.model_copy(update={"trellis_version": trellis.VERSION}).has_earlier_trellis(record.winner)

    def recoded(theirs):
        checks = agreement.of_measurements(theirs, found, replayed=False, recoded=True)
        return [check.name for check in checks if check.agrees is False]

    other_bytes = edited(scaled(found, "quality.other.windows.kl", 0.96), "size.artifact_sha256", "0" * 64)
    assert recoded(forged(other_bytes, 0.96)) == []
    assert "quality.kl" in recoded(forged(other_bytes, 0.85))
    assert recoded(forged(found, 0.96)) == ["quality.kl (for the same weights)"]


def with_absent_peer(report):
    peer = report["baselines"][0] | {"name": "far away", "sha256": {"model.safetensors": "0" * 64}}
    return edited(report | {"peers": [peer]}, "spec.evaluation.peers", ["far_away"])


def test_an_absent_peer_excuses_only_the_claims_against_it(report):
    report = rederived(edited(report, "baselines.0.windows.kl", [kl * 2 for kl in report["quality"]["windows"]["kl"]]))
    claims = [{"name": name, "metric": "kl", "against": name, "at_most": 0.497} for name in ("rtn", "far away")]
    found, theirs = rederived(report, *claims), scaled(with_absent_peer(report), "quality.windows.kl", 0.99, *claims)
    assert [one["verdict"] for one in (found["claims"][0], *theirs["claims"])] == [
        "not reproduced",
        *["reproduced"] * 2,
    ]
    checks = compared(theirs, found)
    assert differing(checks) == ["claims[rtn].verdict"]
    assert "not at hand" in checks["claims[far away].verdict"]["found"]


@pytest.mark.parametrize("is_careful", [False, True])
def test_a_flipped_verdict_fails_though_an_unrelated_peer_is_added(report, attempt, is_careful):
    share = report["size"]["artifact_bytes"] / report["size"]["original_bytes"]
    claim = {"name": "Small", "metric": "size", "at_most": share * 0.9998}
    theirs = rederived(with_absent_peer({key: part for key, part in report.items() if key != "tasks"}), claim)
    assert theirs["claims"][0]["verdict"] == "not reproduced"
    if is_careful:  # The size moves within its tolerance, and the verdict follows from it.
        theirs = rederived(edited(theirs, "size.artifact_bytes", lambda size: int(size * 0.9995)), claim)
    status, checks = attempt(edited(theirs, "claims.0.verdict", "reproduced"))
    assert (status, differing(checks)) == (1, ["claims[Small].verdict"])


def test_a_peer_that_has_no_scores_on_the_tasks_is_named(report, attempt, nothing_rebuilt):
    status, checks = attempt(with_absent_peer(report))
    assert (status, differing(checks)) == (1, ["tasks.models (their names)"])


def leaderboard(tmp_path, *published):
    assert cli.main(["publish", *map(str, published), "--site", str(tmp_path / "site")]) == 0
    with (tmp_path / "site" / "tables" / "leaderboard.csv").open(newline="") as file:
        return list(csv.DictReader(file)), (tmp_path / "site" / "index.html").read_text()


@pytest.mark.parametrize("is_claimed", [True, False])
def test_a_contradicted_speed_shows_in_the_terminal_and_on_the_site(report, attempt, tmp_path, capsys, is_claimed):
    claim = {"name": "Fast", "metric": "speed", "at_least": 5000} if is_claimed else {"name": "Small", **SMALL}
    assert attempt(scaled(report, "speed.rounds.packed", 1e6, claim))[0] == 0
    named = "Contradicted: claims[Fast].verdict" if is_claimed else "Contradicted: speed.float32_ratio"
    assert named in (said := capsys.readouterr().out) and "only in part" in said
    (row,), html = leaderboard(tmp_path, tmp_path / "published.json", tmp_path / "out")
    assert row["Replicated"] == "0 of 1; 1 contradicted in part" and named in html


def test_a_public_texts_name_is_tied_to_its_hash(report, attempt, nothing_rebuilt):
    for role in ("calibration", "search"):
        report = edited(report, f"data.{role}.name", "pride-and-prejudice")
    assert "data.calibration.name (as in the spec)" in differing(attempt(report)[1])
    status, checks = attempt(edited(report, "spec.data.calibration", "pride-and-prejudice"))
    assert status == 1 and "data.calibration.sha256 (that of pride-and-prejudice)" in differing(checks)


def test_a_hub_name_is_tied_to_its_hashes_or_shown_as_not_checked(report, attempt, llama, tmp_path, capsys, spec_path):
    def named(name, revision=None):
        return edited(edited(report, "spec.model.source", name), "model.revision", revision)

    def with_text(address):
        theirs = edited(
            edited(report, "spec.data.calibration", address), "record.data_sets", {"data.calibration": address}
        )
        return edited(edited(theirs, "data.calibration.name", address), "data.search.name", address)

    with stand_in_hub.serving(tmp_path / "hf") as hub:
        commit = hub.add("true/name", llama)
        hub.add("famous/model", {"config.json": (llama / "config.json").read_text(), "model.safetensors": "others"})
        hub.add("famous/text", {"train.txt": "Other words."}, kind="dataset")
        for revision in (None, commit):
            status, checks = attempt(named("famous/model", revision))
            assert (status, differing(checks)) == (1, ["spec.model.source"])
        status, checks = attempt(with_text("hf://datasets/famous/text"))
        assert (status, differing(checks)) == (1, ["data.calibration.name"])
        assert attempt(named("true/name", commit))[1]["spec.model.source"]["agrees"]
        assert leaderboard(tmp_path, tmp_path / "published.json", tmp_path / "out")[0][0]["Names"] == "checked"
        hub.go_offline()
        assert attempt(named("famous/model"))[0] == 0
    assert "Not checked: spec.model.source, famous/model" in capsys.readouterr().out
    rows, _ = leaderboard(tmp_path, tmp_path / "published.json", tmp_path / "out")
    assert {row["Model"]: row["Names"] for row in rows} == {"true/name": "checked", "famous/model": "model not checked"}


def test_altered_weights_and_texts_are_named(report, attempt, places, home, tmp_path, nothing_rebuilt, monkeypatch):
    def spoil(path):
        path.write_bytes(path.read_bytes()[:-1] + b"x")

    model, data = (shutil.copytree(one, tmp_path / one.name) for one in (places["model.source"], home / "data"))
    text, folder = shutil.copy(places["data.calibration"], tmp_path), shutil.copytree(home / "run", tmp_path / "run")
    for path in (model / "model.safetensors", model / "config.json", Path(text), folder / "artifact" / "manifest.json"):
        spoil(path)
    spoil(data / "wiki.test.raw")
    spoil(data / "piqa_valid-labels.lst")
    monkeypatch.setenv(pinned.FOLDER_VARIABLE, str(data))
    status, checks = attempt(folder, overrides={"model.source": model, "data.calibration": text})
    assert status == 1
    assert sorted(differing(checks)) == [
        "data.calibration (calibration.txt)",
        "data.evaluation (wikitext2-test)",
        "evaluation.tasks (piqa_valid-labels.lst)",
        "model.sha256 (config.json)",
        "model.sha256 (model.safetensors)",
        "size.artifact_sha256 (the artifact beside the report)",
    ]


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("format_version", 2, "format version 2"),
        ("quality", {}, "lacks 'windows'"),
        ("spec.seed", -1, "spec.seed"),
        ("record.winner.options.0", "4 4", "not a valid report"),
        ("record.winner.options", lambda layers: [layer.replace(" ", ":x ") for layer in layers], "recipe lacks"),
        ("record.winner.recipe.prior", "__import__('os').getcwd()", "record.winner.recipe.prior"),
        ("record.written.calibration.windows", ["?"], "not a valid report"),
        ("record.written", {}, "tokens of calibration text"),
        ("record.tolerance", None, "record.tolerance"),
    ],
)
def test_a_malformed_report_is_refused(report, attempt, nothing_rebuilt, capsys, path, change, message):
    assert attempt(edited(report, path, change))[0] == 2
    assert message in capsys.readouterr().err


def test_a_report_names_no_file_to_read(report, attempt, places, nothing_rebuilt, capsys):
    for key, path in places.items():
        others = {its: value for its, value in places.items() if its != key}
        assert attempt(edited(report, f"spec.{key}", str(path)), overrides=others)[0] == 2
        assert f"--config.{key}=" in capsys.readouterr().err
    outside = edited(report, "model.sha256", lambda files: files | {str(places["data.calibration"]): "0" * 64})
    assert [attempt(outside)[1][name]["found"] for name in differing(attempt(outside)[1])] == [None]


def test_overrides_only_say_where_inputs_lie(report, attempt, nothing_rebuilt, capsys, tmp_path):
    wrong = edited(report, "quality.kl", nudged)
    assert attempt(wrong, "--config.evaluation.window=64", "--config.llm.model=none")[0] == 1
    assert attempt(wrong, "--config.evaluation.windows=2")[0] == 2
    assert "would change the run" in capsys.readouterr().err
    (tmp_path / "out" / ".harness-replication").unlink()
    assert attempt(wrong)[0] == 2
    assert (tmp_path / "out" / "replication.json").exists()


def test_a_planned_report_is_planned_again(attempt, tmp_path):
    planned = run(SPECS / "qwen235b_dualA100.py", tmp_path, {"budget.time": "1 s"})
    assert attempt(planned, overrides={})[0] == 0
    assert replicate.read(tmp_path / "out")["mode"] == "plan"
    status, checks = attempt(edited(planned, "plan.decode_tokens_per_second", nudged), overrides={})
    assert (status, differing(checks)) == (1, ["plan.decode_tokens_per_second"])
    assert checks["spec.model.source"]["agrees"] is None
    status, checks = attempt(edited(planned, "spec.hardware.device", "rtx-3090"), overrides={})
    assert status == 1 and "record.device.memory" in differing(checks)


def test_a_study_is_replicated_run_by_run(report, attempt, tmp_path):
    runs = [{"name": "a", "arm": None, "about": None, "settings": {"seed": 0}, "report_sha256": reading.digest(report)}]
    study = {"format_version": 1, "kind": "study", "declared": [], "runs": runs}
    study |= comparing.figures(runs, [], {"a": report})
    (its := tmp_path / "runs" / "a" / "report.json").parent.mkdir(parents=True)
    its.write_text(json.dumps(report))
    assert attempt(study)[1]["runs[a]"]["agrees"]
    assert replicate.read(tmp_path / "out" / "runs" / "a")["report_sha256"] == reading.digest(report)
    assert differing(attempt(edited(study, "groups.0.kl", nudged))[1]) == ["groups[all runs].kl"]
    assert differing(attempt(edited(study, "runs.0.settings.seed", 5))[1]) == ["runs[a].settings.seed"]
    its.write_text(json.dumps(edited(report, "notes", ["Another note."])))
    assert differing(attempt(study)[1]) == ["runs[a].report_sha256"]
    assert not (tmp_path / "out" / "runs" / "a" / "replication.json").exists()


def test_a_replication_is_read_as_strangers_data(report, attempt, nothing_rebuilt, tmp_path):
    markup = "<script>alert(1)</script>\x1b[2J"
    attempt(edited(edited(report, "spec.model.source", markup), "claims.0.verdict", markup))
    page = (tmp_path / "out" / "index.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "\x1b" not in page
    tiny.edit_json(tmp_path / "out" / "replication.json", agrees=True)
    with pytest.raises(InputError, match="does not follow from its checks"):
        replicate.read(tmp_path / "out")
    check = {"name": "quality.kl", "reported": 1.0, "found": 2.0, "tolerance": 0.1, "agrees": True}
    tiny.edit_json(tmp_path / "out" / "replication.json", checks=[check])
    with pytest.raises(InputError, match="does not follow from its figures"):
        replicate.read(tmp_path / "out")


def test_a_replication_keeps_the_users_files(report, attempt, nothing_rebuilt, tmp_path):
    wrong = edited(report, "quality.kl", nudged)
    attempt(wrong)
    for name in ("index.html", "notes.txt"):
        (tmp_path / "out" / name).write_text("mine")
    attempt(wrong)
    assert [(tmp_path / "out" / name).read_text() for name in ("earlier/index.html", "notes.txt")] == ["mine"] * 2


def test_the_replication_of_another_report_is_kept(report, attempt, nothing_rebuilt, tmp_path):
    first, second = (edited(report, "quality.kl", kl) for kl in (1.0, 2.0))
    for one in (first, first, second):
        attempt(one)
    (kept,) = (tmp_path / "out" / "earlier").iterdir()
    assert replicate.read(kept)["report_sha256"] == reading.digest(first)


def test_a_local_models_samples_lie_beside_its_report(report, home):
    (role, written), *others = report["record"]["written"].items()
    assert (role, written["windows"], others) == ("calibration", None, [])
    windows = json.loads((home / "run" / "samples.json").read_text())["written"][role]["windows"]
    generated_tokens = sum(text["generated_tokens"] for text in report["data"].values())
    assert sum(len(base64.b64decode(window)) for window in windows) == 2 * generated_tokens
    holders = [
        path.name for path in (home / "run").rglob("*") if path.is_file() and windows[0].encode() in path.read_bytes()
    ]
    assert holders == ["samples.json"]
    wide = np.array([[0, 151_935], [65_536, 7]], np.int32)
    np.testing.assert_array_equal(WrittenText.model_validate(WrittenText.of(wide).section()).tokens(), wide)


@pytest.mark.parametrize("name", ["dualA100", "singleA100", "dualA100_vllm", "dualA100_exl3"])
def test_the_shipped_plans_are_current(name, tmp_path):
    report = Path(__file__).parents[1] / f"reports/qwen235b_{name}"
    assert cli.main(["replicate", str(report), "--out", str(tmp_path / "out"), "--workspace", str(tmp_path / "w")]) == 0
