"""The driver of `llama-bench`, and the random artifacts that are timed beside it."""

import json
import runpy
from pathlib import Path

import fake_llama_bench
import pytest

from harness.bench.llama_cpp import LlamaBench, Workload
from harness.common.errors import InputError
from harness.plan import local
from harness.storage import artifact

RANDOM_ARTIFACT = Path(__file__).parents[1] / "benchmarks/random_artifact.py"
CONFIG = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 64, "max_position_embeddings": 128}


def peer(folder, name, file="model.gguf"):
    (folder / file).touch()
    return LlamaBench(fake_llama_bench.install(folder, name), folder / file)


def test_the_search_keeps_what_is_faster_and_passes_over_what_fails(tmp_path):
    ik = peer(tmp_path, "ik_llama.cpp", "cuda.gguf")
    assert ik.tune(Workload(decoded=128)) == {"-fa": 1, "-rtr": 1, "-mqkv": 1, "-muge": 0, "-fmoe": 1}
    assert ik.tune(Workload(prompt=512)) == {"-fa": 0, "-rtr": 0, "-mqkv": 1, "-muge": 0, "-fmoe": 1}
    assert (ik.project, ik.about.backend_names, ik.about.n_threads) == ("ik_llama.cpp", "CUDA", local.threads())
    assert len(fake_llama_bench.calls(tmp_path / "ik_llama.cpp")) == 2 + 6 + 3


@pytest.mark.parametrize(("name", "flags"), [("llama.cpp", "-n 64 -d 8128"), ("ik_llama.cpp", "-n 0 -gp 8128,64")])
def test_each_program_is_given_a_depth_in_its_own_way(tmp_path, name, flags):
    timed, workload = peer(tmp_path, name), Workload(decoded=64, depth=8128)
    assert timed.seconds(workload, timed.tune(workload)) == pytest.approx(1 / 15)
    *trials, last = fake_llama_bench.calls(tmp_path / name)
    assert flags in last and not any("8128" in call for call in trials)


@pytest.mark.parametrize(
    "output", ["", "[]", '[{"build_commit": "a", "model_type": "b", "model_size": 1, "samples_ts": [0]}]']
)
def test_a_program_that_answers_otherwise_is_refused(tmp_path, output):
    (program := tmp_path / "program").write_text(
        f"#!/bin/sh\n[ $1 = --help ] && echo ' -m -p -n -o' || echo '{output}'\n"
    )
    program.chmod(0o755)
    with pytest.raises(InputError, match="Correct --llama-bench"):
        LlamaBench(program, program)


@pytest.fixture
def random_artifact(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def write(*options):
        runpy.run_path(str(RANDOM_ARTIFACT))["main"](
            [str(tmp_path), str(tmp_path / "out"), "--recipe=default", *options]
        )
        return artifact.load(tmp_path / "out")

    return write


def test_a_random_artifact_averages_a_size_with_neighbouring_rates(random_artifact):
    model = random_artifact("--size=2.9")
    matrices = [
        (format, *model.arch.shapes[name][1:]) for block in model.formats.blocks for name, (format,) in block.items()
    ]
    assert {(format.code, format.bits) for format, _, _ in matrices} == {("trellis", 2.5), ("trellis", 3)}
    stored = sum(format.nbytes(rows, columns) for format, rows, columns in matrices)
    assert 2.87 < 8 * stored / (3 * (4 * 256 * 256 + 3 * 256 * 512)) <= 2.9


def test_a_random_artifact_takes_half_bits_in_turn(random_artifact):
    assert [block["q"][0].bits for block in random_artifact("--bits", "2.5", "4").formats.blocks] == [2.5, 4, 2.5]


@pytest.mark.parametrize("option", ["--size=1", "--size=nan", "--bits=2.6"])
def test_a_rate_that_the_recipe_lacks_is_refused(random_artifact, option, capsys):
    with pytest.raises(SystemExit):
        random_artifact(option)
    assert "This recipe" in capsys.readouterr().err
