"""`harness bench` and the rates that it leaves for the plan. No test depends on how long anything takes."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import fake_llama_bench
import numpy as np
import pytest
import tiny

from harness import cli
from harness.bench import kernels, llama_cpp, model, peers, suite, text
from harness.common.errors import InputError
from harness.evaluate import device_rates, matmul_benchmark, timing
from harness.evolve.kernels import autotuning
from harness.models import families
from harness.pipeline import planning, preflight
from harness.plan import local, rates
from harness.report import kernel_variants
from harness.runtime.variants import MatmulProblem
from harness.spec import loading
from harness.workspace import store
from harness_kernels import WIDTHS, Format
from harness_kernels.product import cpu

RATES = rates.Rates(bandwidth=1e6, decoding=rates.Decoding.at_any_bits(0.1, 2, 3, 4), layer_seconds=0.01, measured=True)


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(timing, "uncached_bytes", lambda: 2**16)
    monkeypatch.setattr(peers, "_CPU_WORK", 1)
    monkeypatch.setattr(suite, "CPU_SHAPES", (suite.MatmulShape("experts", 64, 256, 2),))
    monkeypatch.setattr(suite, "ROWS", (1, 4, 128))
    monkeypatch.setattr(suite, "_OTHERS", (Format(4, outliers=50, rank=2),))
    monkeypatch.setattr(kernels, "_ROTATIONS", ((2, 64, 32),))
    monkeypatch.setattr(model, "DECODED", 4)
    monkeypatch.setattr(rates, "_LEAST_TIMED_BYTES", 0)
    monkeypatch.setattr(device_rates, "measure", lambda: RATES)

    def run(*arguments, rounds=1):
        options = f"--rounds={rounds}", f"--workspace={tmp_path / 'workspace'}"
        status = cli.main(["bench", *map(str, arguments), *options])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def finished(spec_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "uncached_bytes", lambda: 2**16)
        patch.setattr(rates, "_LEAST_TIMED_BYTES", 0)
        patch.setattr(device_rates, "measure", lambda: RATES)
        patch.setattr("harness.runtime.variants._MOST_IN_DECODING", 2)
        patch.setattr("harness.runtime.variants._MOST_IN_PREFILL", 1)
        options = [f"--out={folder / 'run'}", f"--workspace={folder / 'workspace'}", "--config.search.variants=2"]
        assert (
            cli.main(["run", spec_path, *options, "--config.search.start=rtn", "--config.budget.bits_per_weight=5"])
            == 0
        )
    return folder / "run"


def test_every_kernel_is_checked_and_timed_beside_its_peers(bench):
    status, out, _ = bench("--json")
    result = json.loads(out)
    assert (status, result["backend"], result["unavailable"]) == (0, "cpu", {})
    assert len(result["products"]) == 8
    for entry in result["products"]:
        assert 0 < entry["error"] < 6e-4 and set(entry["speedups"]) == {"float32", "torch int4"}
    assert result["rotations"][0]["error"] < 1e-5


def test_a_wrong_kernel_fails_the_command_and_the_others_are_still_timed(bench, monkeypatch, tmp_path):
    def matmul(x, matrix, index, knobs, right=cpu.matmul):
        return right(x, matrix, index, knobs=knobs) * (1.01 if matrix.format.code == "trellis" else 1)

    monkeypatch.setattr(cpu, "matmul", matmul)
    monkeypatch.setattr(suite, "ROWS", (1, 1, 16))
    monkeypatch.setattr(suite, "cases", lambda shapes, every=suite.cases: every(shapes)[:1])
    status, out, err = bench()
    assert status == 1 and "1 of the kernels failed" in err
    assert [("FAILED" in line) for line in out.splitlines() if line.startswith("experts")] == [0, 0, 1, 0]
    with store.inspect(tmp_path / "workspace") as workspace:
        assert rates.recall(workspace) is None


def test_a_run_searches_variants_and_reports_them_with_its_prediction(finished):
    report = json.loads((finished / "report.json").read_text())
    assert [(entry["problem"]["m"], entry["evaluations"]) for entry in report["speed"]["variants"]] == [
        (1, 2),
        (1, 2),
        (512, 2),
    ]
    assert report["plan"]["rates"] == "measured"
    # At one byte a microsecond: the weights, the head and a short cache, and then two layers at 0.01 s.
    read = report["size"]["bits_per_weight"] * 170_496 / 8 + Format(8, 128, scaled=True).nbytes(300, 96) + 64 * 384
    assert report["speed"]["predicted_tokens_per_second"] == pytest.approx(1 / (read / 1e6 + 0.02), rel=0.02)
    assert "Operator search" in (finished / "index.html").read_text()


def test_reported_variants_are_used_only_on_such_a_device(finished, monkeypatch):
    assert len(kernel_variants.reported(finished)) == 3 and kernel_variants.reported(finished / "artifact") == []
    monkeypatch.setattr(local, "device_name", lambda: "another")
    assert kernel_variants.reported(finished) == []


def test_a_model_is_timed_beside_both_peers_at_their_best(bench, finished, tmp_path):
    mainline, ik = (fake_llama_bench.install(tmp_path, name) for name in ("llama.cpp", "ik_llama.cpp"))
    (first := tmp_path / "q4 $(x).gguf").touch()
    (second := tmp_path / "iq2.gguf").touch()
    given = "--gguf", first, "--llama-bench", mainline, "--llama-bench", ik, "--gguf", second
    status, out, _ = bench(finished, *given, "--beside", finished / "artifact", "--json")
    result = json.loads(out)
    assert (status, result["fused"], len(result["variants"]), result["context"]) == (0, True, 3, None)
    assert [(peer["program"], peer["build"], peer["name"]) for peer in result["peers"]] == [
        ("llama.cpp", "abc1234", first.name),
        ("ik_llama.cpp", "def5678", second.name),
    ]
    for peer, decoding in zip(result["peers"], (48, 53), strict=True):
        assert (peer["decode_tokens_per_second"], peer["prefill_tokens_per_second"]) == pytest.approx((decoding, 600))
    (other,) = result["beside"]
    for entry, kind in itertools.product([other, *result["peers"]], ("decode", "prefill")):
        key = f"{kind}_tokens_per_second"
        assert entry[f"{kind}_ratio"] == pytest.approx(result[key] / entry[key])
    shown = text.of_model(result)
    assert "llama.cpp (CPU), q4 $(x).gguf" in shown and f"harness, {finished / 'artifact'}" in shown
    assert "llama.cpp abc1234, q4 $(x).gguf: decode with -fa 1 --repack 1; prefill with -fa 0 --repack 0." in shown


def test_decoding_at_a_context_fills_each_peers_cache_once(bench, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp, "_TRIAL_DEPTH", 8)
    program = fake_llama_bench.install(tmp_path, "ik_llama.cpp")
    (file := tmp_path / "model.gguf").touch()
    status, out, _ = bench(finished, "--llama-bench", program, "--gguf", file, "--context=96", "--json", rounds=3)
    result = json.loads(out)
    (peer,) = result["peers"]
    assert (status, result["context"], list(result["rounds"]), len(result["rounds"]["decode"])) == (
        0,
        96,
        ["decode"],
        3,
    )
    assert peer["rounds"] == {"decode": [pytest.approx(15)]} and peer["settings"]["decode"]["-fa"] == 0
    assert peer["decode_ratio"] == pytest.approx(result["decode_tokens_per_second"] / 15)
    assert sum("-gp 32,64" in call for call in fake_llama_bench.calls(program)) == 1
    assert "Decoding at 96" in text.of_model(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("RUN --llama-bench llama.cpp --gguf broken.gguf", "failed to load model"),
        ("RUN --llama-bench llama.cpp --gguf absent.gguf", "Correct --gguf"),
        ("RUN --llama-bench llama.cpp --gguf a,b.gguf", "comma"),
        ("RUN --llama-bench broken.gguf --gguf broken.gguf", "Correct --llama-bench"),
        ("RUN --gguf model.gguf", "give all of"),
        ("RUN --llama-bench llama.cpp --gguf model.gguf --llama-bench old", "give all of"),
        ("RUN --llama-bench old --gguf model.gguf --context 96", "neither -d nor -gp"),
        ("RUN --context 8", "--context must be at least"),
        ("RUN --context 100000000", "positions"),
        ("RUN --beside absent", "holds no artifact"),
        ("--context 96", "Give its RUN"),
    ],
)
def test_a_bad_comparison_is_refused(bench, finished, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("llama.cpp", "old"):
        fake_llama_bench.install(tmp_path, name)
    for name in ("model.gguf", "broken.gguf", "a,b.gguf"):
        Path(name).touch()
    status, _, err = bench(*(finished if word == "RUN" else word for word in arguments.split()))
    assert status == 2 and message in err


def test_the_plan_reads_what_the_benchmark_measured(bench, finished, spec_path, tmp_path, capsys):
    def plan(*overrides):
        assert cli.main(["plan", spec_path, "--json", f"--workspace={tmp_path / 'workspace'}", *overrides]) == 0
        return json.loads(capsys.readouterr().out)

    assert plan()["rates"] == "assumed" and not (tmp_path / "workspace").exists()
    bench(finished)
    measured = plan()
    # A trellis at two bytes' time a weight.
    read = 2 * 170_496 + Format(8, 128, scaled=True).nbytes(300, 96) + 64 * 384
    assert (measured["rates"], measured["decode_tokens_per_second"]) == (
        "measured",
        pytest.approx(1 / (read / 1e6 + 0.02)),
    )
    assert plan("--config.hardware.device=h100")["rates"] == "assumed"
    assert plan("--config.hardware.bandwidth=10 GB/s")["rates"] == "assumed"


def test_measured_rates_reach_the_search_only_if_it_wants_speed(spec_path):
    def limits(*overrides):
        return planning.plan(loading.load(Path(spec_path), overrides)).with_rates(RATES).deployment.limits

    assert limits().decoding == rates.ASSUMED_DECODING
    assert limits("--config.objectives=kl,decode_speed").decoding == RATES.decoding


def test_a_run_that_wants_speed_keeps_its_first_rates(spec_path, workspace, monkeypatch):
    def used(*overrides):
        planned = planning.plan(loading.load(Path(spec_path), overrides)).with_stored_rates(workspace.root)
        return preflight.with_measured_rates(planned, workspace).deployment.rates

    monkeypatch.setattr(rates, "_LEAST_TIMED_BYTES", 0)
    monkeypatch.setattr(device_rates, "measure", lambda: RATES)
    assert used("--config.objectives=decode_speed") == used() == RATES
    rates.remember(workspace, later := dataclasses.replace(RATES, bandwidth=2e6))
    assert used("--config.objectives=decode_speed", "--config.search.evaluations=9") == RATES
    assert used() == later


def test_a_run_goes_on_if_the_kernels_cannot_be_timed(spec_path, workspace, monkeypatch):
    def fail(*_):
        raise NotImplementedError("no lowering")

    monkeypatch.setattr(rates, "_LEAST_TIMED_BYTES", 0)
    monkeypatch.setattr(matmul_benchmark, "MatmulBenchmark", fail)
    monkeypatch.setattr(device_rates, "measure", fail)
    section = preflight.with_measured_rates(planning.plan(loading.load(Path(spec_path))), workspace).section
    assert section["rates"] == "assumed" and "no lowering" in section["notes"][0]
    assert autotuning.searched(workspace, [MatmulProblem(Format(4), 16, 32)], 1) == []


@pytest.mark.parametrize("damage", [{"winner": {"speed": 11}}, {"problem": None}])
def test_damaged_variants_are_refused(finished, tmp_path, damage):
    report = json.loads((finished / "report.json").read_text())
    report["speed"]["variants"][0] |= damage
    (tmp_path / "report.json").write_text(json.dumps(report))
    with pytest.raises(InputError, match="damaged kernel variants"):
        kernel_variants.reported(tmp_path)


@pytest.mark.parametrize("tiles", [7, pytest.param(2**70, marks=pytest.mark.exhaustive)])
def test_a_reported_variant_that_the_kernel_lacks_gets_no_traceback(finished, tmp_path, capsys, tiles):
    run = shutil.copytree(finished, tmp_path / "run")
    speed = json.loads((run / "report.json").read_text())["speed"]
    for entry in speed["variants"]:
        entry["winner"]["tiles"] = tiles
    tiny.edit_json(run / "report.json", speed=speed)
    assert cli.main(["generate", str(run), "--prompt", "it was in the", "--max-tokens", "2"]) == 2
    assert "kernel variant" in capsys.readouterr().err


def test_rates_are_worked_out_from_the_timings(monkeypatch):
    """A made-up device: 10 GB/s, 0.1 ns a weight for a trellis, 5 ps for a further row, 50 µs a layer."""

    def compiled(benchmark):
        format, m = benchmark.problem.format, benchmark.problem.m
        per_weight = max(format.bits / 8 / 1e10, 1e-10 * (format.code == "trellis")) + (m - 1) * 5e-12
        return matmul_benchmark.Compiled(None, lambda: benchmark.problem.weights * per_weight)

    narrow = device_rates._NARROW | {"num_hidden_layers": 1, "vocab_size": 16}
    arch = families.from_config(narrow)
    seconds = (arch.block_weights / 2 + 12 * 1024) / 1e10 + 50e-6
    monkeypatch.setattr(device_rates, "_NARROW", narrow)
    monkeypatch.setattr(
        matmul_benchmark.MatmulBenchmark, "__init__", lambda benchmark, problem: setattr(benchmark, "problem", problem)
    )
    monkeypatch.setattr(matmul_benchmark.MatmulBenchmark, "compiled", compiled)
    monkeypatch.setattr(device_rates.speed, "decode_clock", lambda *_: lambda: seconds)
    measured = device_rates.measure()
    assert (measured.bandwidth, measured.product_seconds) == pytest.approx((1e10, 5e-12), abs=0)
    assert measured.layer_seconds == pytest.approx(50e-6, rel=0.1)
    np.testing.assert_allclose([measured.decoding.grid, measured.decoding.trellis], [np.array(WIDTHS) / 8, np.ones(7)])


def test_the_gpu_suite_has_the_large_models_matmuls():
    problems = [problem for _, group in suite.cases(suite.GPU_SHAPES) for problem in group]
    for shape in ((8192, 4096, 1), (4096, 8192, 1), (1536, 4096, 8)):
        assert {MatmulProblem(suite.PLAIN, *shape, m) for m in (1, 16)} <= set(problems)
    assert {problem.format.bits for problem in problems} == set(WIDTHS)


@pytest.mark.parametrize(
    ("cache", "memory", "chain", "read"),
    [(32, 16_384, 128, 256), (256, 16_384, 1024, 1024), (256, 2048, 256, 512)],
    ids=["a laptop", "a server", "a small container on that server"],
)
def test_timing_outgrows_the_cache_within_the_memory(monkeypatch, cache, memory, chain, read):
    device, allocated = dataclasses.replace(local.cpu(), memory=memory << 20), []
    monkeypatch.setattr(local, "cache_bytes", lambda: cache << 20)
    monkeypatch.setattr(local, "cpu", lambda: device)
    monkeypatch.setattr(timing.jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(timing.jnp, "ones", lambda words, dtype: allocated.append(4 * words) or np.ones(1, dtype))
    timing.byte_clock()
    assert (timing.uncached_bytes(), allocated) == (chain << 20, [read << 20])
