"""Paired statistics, verdicts, and a whole run with tasks and a peer."""

import dataclasses
import json
import shutil
from pathlib import Path

import made_up
import numpy as np
import pytest
import scipy.stats

from harness import measurement, pipeline, spec_file
from harness.evaluate import statistics
from harness.evaluate.exam import Marks
from harness.models.checkpoint import Checkpoint
from harness.report import claims, summary, tasks


def test_intervals_cover_a_known_effect():
    rng, shares = np.random.default_rng(0), np.array([[0.3, 0.04, 0.06, 0.6], [0.55, 0.1, 0.15, 0.2]])
    samples = [
        [rng.multinomial(n, p).reshape(2, 2) for n, p in zip((300, 900), shares, strict=True)] for _ in range(2000)
    ]
    for estimator, truth in ((statistics.paired_difference, 0.035), (statistics.paired_change, 0.035 / 0.47)):
        estimates = [estimator(tables) for tables in samples]
        assert 0.93 < np.mean([e.interval[0] < truth < e.interval[1] for e in estimates]) < 0.97
        assert 0.93 < np.mean([e.lower_bound < truth for e in estimates]) < 0.97


def test_small_samples_claim_no_certainty():
    assert statistics.paired_difference([np.array([[5, 0], [0, 5]])]).interval[1] > 0.1
    assert statistics.paired_change([np.array([[5, 0], [5, 0]])]) is None
    assert statistics.mcnemar(0, 0) == 1
    assert statistics.mcnemar(12, 30) == pytest.approx(scipy.stats.binomtest(12, 42).pvalue)


def judged(arch, accuracies, items=20_000, bits=2.6, artifact_bytes=25):
    """Each model is right on the first items, so all flips go one way. A rival's name is its size."""
    entrants, marks = [], {}
    for name, accuracy in ({"original": 0.5} | accuracies).items():
        manual = name not in ("original", "winner")
        entrants.append(tasks.Entrant(name, "peer" if manual else name, float(name) if manual else bits, None, manual))
        marks[name] = {"t": Marks(np.arange(items) < accuracy * items, None, np.zeros(items), np.zeros(items))}
    size = {"bits_per_weight": bits, "artifact_bytes": artifact_bytes, "original_bytes": 100}
    return {claim["name"]: claim for claim in claims.judged(arch, size, tasks.section(entrants, marks), "stand-in")}


@pytest.mark.parametrize(
    ("accuracies", "options", "verdict"),
    [
        ({"2.5": 0.45, "2.7": 0.4, "4.0": 0.6}, {}, "reproduced"),
        ({"2.5": 0.45, "2.7": 0.495}, {}, "not reproduced"),
        ({"2.5": 0.462}, {}, "inconclusive"),  # 3.8 points, but not the whole interval.
        ({"2.5": 0.475}, {}, "inconclusive"),  # Only as a relative change.
        ({"2.5": 0.2}, {"items": 2999}, "inconclusive"),
        ({"2.0": 0.2}, {}, "not tested"),
        ({"3.0": 0.2}, {"bits": 3.0}, "not tested"),
    ],
)
def test_the_verdict_on_salient_quantization(moe, accuracies, options, verdict):
    claim = judged(Checkpoint(moe).arch, {"winner": 0.5} | accuracies, **options)["MoE-Salient-AQ"]
    assert claim["verdict"] == verdict
    assert (claim["measured"] is None) == (verdict == "not tested")


@pytest.mark.parametrize(
    ("accuracy", "artifact_bytes", "verdict"),
    [
        (0.499, 25, "reproduced"),
        (0.495, 25, "inconclusive"),
        (0.49, 25, "not reproduced"),
        (0.5, 26, "not tested"),
        (0.499, 17, "reproduced"),
        (0.49, 17, "not tested"),
    ],
)
def test_the_verdict_on_deployment(llama, accuracy, artifact_bytes, verdict):
    found = judged(Checkpoint(llama).arch, {"winner": accuracy, "2.6": 0.1}, artifact_bytes=artifact_bytes)
    assert [claim["verdict"] for claim in found.values()] == ["not tested", "not tested", verdict]


def test_only_the_true_model_on_the_true_cards_is_as_published(moe):
    small, card = Checkpoint(moe).arch, "NVIDIA A100-SXM4-80GB"
    large = dataclasses.replace(small, layers=94, hidden=4096, heads=64, head_dim=128, mlp=1536, experts=128)
    large = dataclasses.replace(large, kv_heads=4, vocabulary=151_936)
    assert claims.scope(large, [card, card]) == "as published"
    assert {claims.scope(*case) for case in ((large, [card]), (large, ["cpu"] * 2), (small, [card] * 2))} == {
        "stand-in"
    }


def test_a_run_with_tasks_and_a_peer_and_then_without_their_data(spec_path, llama, tmp_path, monkeypatch, capsys):
    data, peer = made_up.pin(monkeypatch, tmp_path / "data"), shutil.copytree(llama, tmp_path / "copy")
    (peer / "peer.json").write_text(json.dumps({"name": "<b>twin", "bits_per_weight": 4.2}))
    flags = ("tasks=arc_easy,piqa,lambada", "task_items=4", "baselines=rtn")
    spec = spec_file.load(Path(spec_path), [f"--config.evaluation.{flag}" for flag in flags])
    spec = spec.model_copy(update={"evaluation": spec.evaluation.model_copy(update={"peers": (str(peer),)})})
    report = pipeline.run(spec, tmp_path / "run", tmp_path / "workspace")

    original, winner, rtn, twin = report["tasks"]["models"]
    assert report["tasks"]["items"] == {"arc_easy": 4, "piqa": 4, "lambada": 4}
    assert (twin["mean"], twin["manual"], rtn["manual"]) == (original["mean"], True, False)
    assert max(twin["kl"], report["peers"][0]["kl"]) < 1e-5 < winner["kl"]
    (baseline,) = report["baselines"]
    assert report["peers"][0]["other"]["kl"] < 1e-5 < baseline["other"]["kl"] != baseline["kl"]
    assert len(report["tasks"]["pairs"]) == 5
    assert [(claim["scope"], claim["verdict"]) for claim in report["claims"]][2] == ("stand-in", "not tested")
    assert "on 12 items" in report["claims"][2]["measured"]  # But the model is far smaller than the claim's.
    assert f"original {original['mean']:.2%}" in summary.of_report(report)
    assert "Deployment (stand-in): not tested" in summary.of_report(report)
    assert str(tmp_path) not in (tmp_path / "run" / "report.json").read_text()
    page = (tmp_path / "run" / "index.html").read_text()
    assert "Accuracy on tasks" in page and "&lt;b&gt;twin" in page and "<b>" not in page

    (data / "lambada_test.jsonl").unlink()
    measurement.check_inputs(spec)
    assert "HARNESS_DATA" in capsys.readouterr().err
    report = pipeline.run(spec, tmp_path / "run", tmp_path / "workspace")
    assert "tasks" not in report and {claim["verdict"] for claim in report["claims"]} == {"not tested"}
    assert any("lambada_test.jsonl" in note and str(tmp_path / "cache") not in note for note in report["notes"])
