"""What a process imports and compiles before it answers. `benchmarks/first_token.py` has the times."""

import os
import re
import subprocess
import sys

import pytest

from harness import cli
from harness.common import user_cache
from harness.runtime.batch import Batch
from harness.serve import model
from harness.serve.generation_request import GenerationRequest

NEVER = {"torch", "scipy", "matplotlib", "ml_collections", "networkx", "optax", "pyarrow", "openai", "gguf"}
NEVER |= {f"harness.{part}" for part in ("spec", "compress", "data", "evaluate", "pipeline", "export", "report.schema")}
LOAD = (
    "import sys, harness; print(harness.load(sys.argv[1]).generate([{'role': 'user', 'content': 'it'}], max_tokens=3))"
)


def started(cache, *arguments):
    """Runs Python. Returns its output, the modules that it imported, and the programs that it compiled."""
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {user_cache.FOLDER_VARIABLE: str(cache), "JAX_LOG_COMPILES": "1", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-v", *map(str, arguments)]
    done = subprocess.run(command, env=environment, input="it\n", capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    modules = set(re.findall(r"(?m)^import '([\w.]+)'", done.stderr))
    return done.stdout, modules, re.findall(r"Finished XLA compilation of (\S+)", done.stderr)


@pytest.mark.slow
def test_a_second_start_needs_neither_transformers_nor_the_compiler(run, tmp_path):
    generate = ["-m", "harness", "generate", run, "--prompt=it", "--chat", "--max-tokens=3"]
    text, modules, programs = started(tmp_path, *generate)
    assert "transformers" in modules
    assert not modules & NEVER
    assert programs
    again, modules, programs = started(tmp_path, *generate)
    assert (again, programs) == (text, [])
    assert not modules & {*NEVER, "transformers"}


@pytest.mark.exhaustive
def test_chat_and_the_python_api_start_as_lightly(run, tmp_path, capsys):
    assert cli.main(["generate", str(run), "--prompt=it", "--chat", "--max-tokens=3"]) == 0
    expected = capsys.readouterr().out
    for arguments in (["-m", "harness", "chat", run, "--max-tokens=3"], ["-c", LOAD, run]):
        started(tmp_path, *arguments)
        text, modules, programs = started(tmp_path, *arguments)
        assert (text.strip(), programs) == (expected.strip(), [])
        assert not modules & {*NEVER, "transformers"} - {"ml_collections", "harness.spec"}


def test_the_first_token_does_not_wait_for_a_decoding_step(run, monkeypatch):
    loaded = model.StoredModel(run).load(slots=1, context=128)
    monkeypatch.setattr(Batch, "step", lambda *_: pytest.fail("a step came first"))
    assert next(loaded.engine().stream(GenerationRequest(prompt=[5, 6], limit=4))).written == 1
