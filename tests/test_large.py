"""The path of specs/qwen235b_dualA100.py: planned at its true size, and run on tiny models. Nothing is downloaded."""

import dataclasses
import errno
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import matplotlib
import pytest
import tiny

from harness import cli
from harness.common.errors import InputError
from harness.common.quantities import GIB
from harness.compress.compressed import Compressed
from harness.data import pinned
from harness.evolve.recipes.search import RecipeSearch
from harness.pipeline import dry_run, flow, planning, preflight
from harness.plan import cost, devices, disk, machine, run_memory
from harness.plan.work import Work
from harness.runtime.generation import Generator
from harness.spec import loading
from harness.storage import artifact, seal, source
from harness.workspace import files

SPECS = Path(__file__).parents[1] / "specs"
DUAL, SINGLE = SPECS / "qwen235b_dualA100.py", SPECS / "qwen235b_singleA100.py"
LAPTOP = machine.Machine(cores=4, host_memory=16 * GIB)
SERVER = machine.Machine(cores=32, host_memory=128 * GIB, cards=2, card=devices.CATALOGUE["a100-80gb"])
OFFLINE = """
import sys
from harness import cli
from harness.data import pinned

def refuse(*_):
    raise OSError("no network")

pinned._download = refuse
sys.exit(cli.main())
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    monkeypatch.setattr(pinned, "_download", refuse)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("MPLCONFIGDIR", matplotlib.get_cachedir())  # Or it would list the fonts again.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(pinned.FOLDER_VARIABLE, raising=False)


def arguments(spec, folder, *overrides):
    places = ["--out", str(folder / "run"), "--workspace", str(folder / "workspace")]
    return ["run", str(spec), *places, *(f"--config.{override}" for override in overrides)]


def report_in(folder):
    return json.loads((folder / "run" / "report.json").read_text())


@pytest.mark.parametrize(("spec", "cards"), [(DUAL, 2), (SINGLE, 1)])
def test_without_the_hardware_the_run_is_planned_for_it(spec, cards, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(planning, "here", lambda: LAPTOP)
    assert cli.main(arguments(spec, tmp_path)) == 0
    report = report_in(tmp_path)
    plan, bits = report["plan"], report["plan"]["bits_by_class"]
    assert (report["status"], plan["run_on"]) == ("planned", f"{cards} x a100-80gb")
    assert (plan["parameters"], plan["kv_bytes_per_token"], plan["context"]) == (235_093_634_560, 192_512, 32768)
    assert [size <= 80 * GIB for size in plan["device_bytes"]] == [True] * cards
    assert report["size"]["artifact_bytes"] <= report["size"]["original_bytes"] / 4 == 470_187_269_120 / 4
    assert plan["download_seconds"] < plan["seconds"] <= 12 * 3600
    assert report["size"]["original_bytes"] + report["size"]["artifact_bytes"] < plan["disk_bytes"] <= 750e9
    attention, experts = 6_702_497_792, 227_096_395_776
    mean = (attention * bits["attention"] + experts * bits["experts"]) / (attention + experts)
    assert mean == pytest.approx(plan["bits_per_weight"])
    assert {claim["verdict"] for claim in report["claims"]} == {"not tested"}
    assert not plan["notes"]
    assert (SPECS.parent / plan["instead"]).is_file()
    assert plan["instead"] in capsys.readouterr().out
    assert plan["instead"] in (tmp_path / "run" / "index.html").read_text()


def test_with_the_hardware_the_time_buys_a_search(monkeypatch):
    monkeypatch.setattr(planning, "here", lambda: SERVER)
    planned = planning.plan(loading.load(DUAL))
    spec, arch = planned.spec, planned.deployment.arch
    assert (planned.cost.missing, planned.section["run_on"], arch.shards) == ((), "this machine", 2)
    assert 10 <= planned.cost.effort.evaluations <= spec.search.evaluations
    assert spec.data.calibration_windows * spec.evaluation.window * arch.active_experts / arch.experts >= 4096


def test_a_slower_pace_gives_up_the_search_and_still_makes_the_model(monkeypatch):
    monkeypatch.setattr(planning, "here", lambda: SERVER)
    planned = planning.plan(loading.load(DUAL))
    slow = dataclasses.replace(planned, pace=1.5).cost
    assert (slow.missing, slow.effort.evaluations) == ((), 0)
    low, high = map(float, re.search(r"take ([\d.]+) h to ([\d.]+) h", planned.section["run_assumes"][-1]).groups())
    assert low < planned.cost.seconds / 3600 < 12 < high


@pytest.mark.parametrize("name", ["dualA100", "singleA100", "dualA100_vllm", "dualA100_exl3"])
def test_the_shipped_reports_predict_what_a_plan_does_today(name, monkeypatch):
    monkeypatch.setattr(planning, "here", lambda: LAPTOP)
    shipped = json.loads((SPECS.parent / f"reports/qwen235b_{name}/report.json").read_text())["plan"]
    today = planning.plan(loading.load(SPECS / f"qwen235b_{name}.py")).section
    for key in ("seconds", "decode_tokens_per_second", "half_context_tokens_per_second"):
        assert [shipped[key], *shipped[f"{key}_range"]] == pytest.approx([today[key], *today[f"{key}_range"]], rel=0.03)


def test_a_layer_is_rounded_in_a_twentieth_of_the_steps_of_the_serial_order():
    planned = planning.plan(loading.load(DUAL))
    arch = planned.deployment.arch
    q, o, down = 4096 * 8192 // 16, 8192 * 4096 // 64, 8 * 1536 * 4096 // 64  # Columns times bands, on each card.
    assert Work(arch, 512, SERVER).serial_steps(planning.method(planned.start, arch)) < (q + o + down) / 20


def test_another_source_brings_its_own_config(moe, monkeypatch):
    config = source.read_json(moe / source.CONFIG) | {
        "max_position_embeddings": 64,
        "moe_intermediate_size": 8,
        "num_experts": 64,
        "num_local_experts": 64,
    }
    monkeypatch.setattr(source, "config", lambda *_: config)
    planned = planning.plan(loading.load(DUAL, ["--config.model.source=someone/else"]))
    assert (planned.spec.model.config, planned.deployment.arch.hidden, planned.deployment.fits) == (None, 96, True)
    assert (planned.deployment.context, planned.spec.evaluation.window) == (64, 64)
    assert "c.budget.bits_per_weight was raised" in planned.section["notes"][-1]


def test_the_spec_runs_on_two_devices_as_on_one(tmp_path):
    shapes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1, "max_position_embeddings": 64}
    model = tiny.save(tmp_path / "model", "qwen3_moe", **shapes)
    (text := tmp_path / "text.txt").write_text(tiny.text(1500))
    overrides = (f"model.source={model}", f"data.calibration={text}", "search.evaluations=1", "evaluation.windows=4")
    command = [sys.executable, "-c", OFFLINE, *arguments(DUAL, tmp_path / "2", *overrides)]
    with subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}) as on_two:
        assert cli.main(arguments(DUAL, tmp_path / "1", *overrides)) == 0
    assert on_two.returncode == 0
    two, one = report_in(tmp_path / "2"), report_in(tmp_path / "1")
    assert (two["status"], two["search"]["evaluations"], two["data"]["evaluation"]["name"]) == ("measured", 1, "self")
    assert artifact.load(tmp_path / "2" / "run" / "artifact").arch.shards == 2
    assert two["size"] == one["size"]
    assert two["quality"]["kl"] == pytest.approx(one["quality"]["kl"], rel=0.01)
    assert any("wrote its own evaluation text" in note for note in two["notes"])


@pytest.mark.parametrize("better", [True, False])
def test_an_artifact_comes_before_the_search_and_yields_only_to_a_better(spec_path, tmp_path, monkeypatch, better):
    def interrupt(*_):
        raise KeyboardInterrupt

    def interrupted():
        with monkeypatch.context() as patch:
            patch.setattr(RecipeSearch, "run", interrupt)
            assert cli.main(command) == 130
        return seal.digest(artifact.find(tmp_path / "run"))

    command = arguments(spec_path, tmp_path, "search.early_artifact=True", "search.start=rtn", "search.evaluations=3")
    early = interrupted()
    assert cli.main(["generate", str(tmp_path / "run"), "--prompt", "the", "--max-tokens", "2"]) == 0
    if not better:
        measured = Compressed.search_kl
        monkeypatch.setattr(Compressed, "search_kl", lambda *given: 1 / measured(*given))
    assert cli.main(command) == 0
    report = report_in(tmp_path)
    final = report["size"]["artifact_sha256"]
    assert sum("search_kl" in candidate for candidate in report["search"]["candidates"]) == 2
    assert (report["search"]["winner"] != 0, final != early) == (better, better)
    assert (interrupted(), report_in(tmp_path)) == (final, report)
    assert {path.stat().st_nlink for path in (tmp_path / "run" / "artifact" / "blocks").rglob("c.*")} == {1}

    (tmp_path / "run" / "artifact").rename(files.displaced(tmp_path / "run" / "artifact"))  # As a kill could leave it.
    assert seal.digest(artifact.find(tmp_path / "run")) == final


@pytest.fixture
def hub(monkeypatch, moe, spec_path, tmp_path):
    """A spec whose tiny model counts as large, and lies on a mock of the hub. Also the downloads of its weights."""
    fetched, config = [], source.read_json(moe / source.CONFIG)
    monkeypatch.setattr(cost, "_LARGE_BYTES", 0)
    monkeypatch.setattr(source, "config", lambda *_: config)
    monkeypatch.setattr(source, "cached_bytes", lambda *_: GIB * len(fetched))
    monkeypatch.setattr(source, "without_weights", lambda *_: moe)
    monkeypatch.setattr(source, "fetch", lambda *_: fetched.append(moe) or moe)
    monkeypatch.setattr("jax.clear_caches", lambda: None)  # Or every later test would trace its programs again.
    (tmp_path / "spec.py").write_text(
        "import runpy\n"
        "def get_config():\n"
        f"    c = runpy.run_path({spec_path!r})['get_config']()\n"
        f"    c.model.source, c.model.config, c.search.start = 'some/model', {config!r}, 'rtn'\n"
        f"    c.data.calibration = {str(Path(spec_path).with_name('calibration.txt'))!r}\n"
        f"    c.data.evaluation = {str(Path(spec_path).with_name('evaluation.txt'))!r}\n"
        "    c.data.generated_windows = 0\n"
        "    return c\n"
    )
    return tmp_path / "spec.py", fetched


def test_a_contradicted_config_stops_the_run(hub, moe, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(source, "config", lambda *_: source.read_json(moe / source.CONFIG) | {"num_hidden_layers": 3})
    assert (cli.main(arguments(hub[0], tmp_path)), hub[1]) == (2, [])
    assert "in: layers" in capsys.readouterr().err


def test_the_rehearsal_catches_wrong_decoding(hub, tmp_path, monkeypatch, capsys):
    step = Generator.step
    monkeypatch.setattr(Generator, "step", lambda *given: 1.1 * step(*given))
    assert (cli.main(arguments(hub[0], tmp_path)), hub[1]) == (1, [])
    assert "No weights were downloaded" in capsys.readouterr().err
    assert not (tmp_path / "workspace" / "rehearsal").exists()


def test_a_slow_rehearsal_asks_for_more_time_and_is_not_repeated(hub, tmp_path, monkeypatch, capsys):
    (spec, fetched), rehearse = hub, dry_run.rehearse
    monkeypatch.setattr(dry_run, "rehearse", lambda *given: rehearse(*given) | {"pace": 1e6})
    assert (cli.main(arguments(spec, tmp_path, "budget.time=1h")), fetched) == (2, [])
    assert not (tmp_path / "run" / "report.json").exists()
    enough = re.search(r'Set c.budget.time = "(.+?)"', capsys.readouterr().err)[1]

    monkeypatch.delattr(dry_run, "rehearse")
    for _ in ("downloading", "downloaded"):
        assert cli.main(arguments(spec, tmp_path, f"budget.time={enough}")) == 0
        report = report_in(tmp_path)
        assert (report["status"], report["rehearsal"]["pace"]) == ("measured", 1e6)
    assert report["rehearsal"]["decoding_error"] < dry_run.TOLERANCE / 3
    assert "The rehearsal" in (tmp_path / "run" / "index.html").read_text()


def test_a_model_too_large_for_the_card_is_scored_a_layer_at_a_time(llama, spec_path, tmp_path, monkeypatch):
    command = arguments(spec_path, tmp_path, "search.start=rtn")
    assert cli.main(command) == 0
    whole = report_in(tmp_path)
    monkeypatch.setattr(run_memory, "is_streamed", lambda *_: True)
    monkeypatch.delattr(artifact.PackedModel, "decoder")
    assert cli.main(command) == 0
    streamed = report_in(tmp_path)
    assert streamed["quality"]["kl"] == pytest.approx(whole["quality"]["kl"], rel=0.02)
    assert streamed["quality"]["kl"] != whole["quality"]["kl"]
    assert (streamed["speed"]["decode_tokens_per_second"], streamed["size"]) == (None, whole["size"])
    assert "scored a layer at a time" in (tmp_path / "run" / "index.html").read_text()
    places = ["--out", str(tmp_path / "again"), "--workspace", str(tmp_path / "workspace")]
    texts = [
        f"--config.data.{role}={Path(spec_path).with_name(f'{role}.txt')}" for role in ("calibration", "evaluation")
    ]
    assert cli.main(["replicate", str(tmp_path / "run"), *places, *texts, f"--config.model.source={llama}"]) == 0


def test_pinned_text_that_cannot_be_had_stops_a_run_that_needs_it(moe, tmp_path):
    with pytest.raises(InputError, match=pinned.FOLDER_VARIABLE):
        overrides = [f"--config.model.source={moe}", "--config.data.calibration=wikitext2-valid"]
        flow.run(loading.load(DUAL, overrides), tmp_path / "run", tmp_path / "workspace")


def test_a_large_model_in_a_folder_is_rehearsed_too(spec_path, workspace, monkeypatch):
    monkeypatch.setattr(cost, "_LARGE_BYTES", 0)
    monkeypatch.setattr(dry_run, "rehearse", lambda *_: {"pace": 3.0})
    assert preflight.rehearsed(planning.plan(loading.load(Path(spec_path))), workspace)[0].pace == 3


def test_this_machines_pace_and_cache_say_nothing_of_other_hardware(monkeypatch, tmp_path):
    monkeypatch.setattr(planning, "here", lambda: LAPTOP)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    planned = planning.plan(loading.load(DUAL))
    there, here = planned.section["seconds"], planned.cost.download_seconds
    repository = tmp_path / "models--Qwen--Qwen3-235B-A22B"
    for name, text in {
        "refs/main": "abc",
        "snapshots/abc/config.json": "{}",
        "snapshots/abc/1.safetensors": "",
    }.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    os.truncate(repository / "snapshots/abc/1.safetensors", 10**8)
    assert planned.cost.download_seconds == pytest.approx(here - 1, abs=1e-6)
    assert dataclasses.replace(planned, pace=5).section["seconds"] == there


def test_the_disk_check_counts_what_is_stored_and_what_cannot_be_linked(spec_path, workspace, tmp_path, monkeypatch):
    def needs(*overrides):
        planned, found = planning.plan(loading.load(Path(spec_path), overrides)), {}
        monkeypatch.setattr(disk, "check", found.update)
        preflight.check_disk(planned, out, workspace)
        return found[workspace.root], found[out] / planned.cost.artifact_bytes

    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    (out := tmp_path / "run").mkdir()
    first, small = needs()
    monkeypatch.setattr(cost, "LINKED_FROM", 0)
    linked = needs("--config.budget.time=8h")[1]
    (workspace.root / "block").write_bytes(bytes(first // 2))
    monkeypatch.setattr(os, "link", refuse)
    resumed, copied = needs("--config.budget.time=9h")
    assert resumed == pytest.approx(first / 2, rel=0.1)
    assert linked < small == copied == 1
