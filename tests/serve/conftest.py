import contextlib
import json
import shutil
import threading

import numpy as np
import pytest
import tiny
import tokenizers

from harness.export import hf
from harness.models import families
from harness.models.mixed_matrix import Formats
from harness.runtime.batch import Batch
from harness.serve import app, server
from harness.storage import seal, synthetic
from harness_kernels import Format


@pytest.fixture(scope="session")
def run(tmp_path_factory, llama):
    """A run's folder with random codes and the tiny tokenizer, whose tokens are mostly single bytes."""
    folder = tmp_path_factory.mktemp("served") / "tiny-run"
    arch = families.from_config(json.loads((llama / "config.json").read_text()))
    formats = Formats((dict.fromkeys(arch.matrices, (Format(4),)),) * arch.layers, Format(8, 32))
    (folder / "artifact").mkdir(parents=True)
    files = [path for path in llama.iterdir() if path.suffix != ".safetensors"]
    synthetic.packed(arch, formats).save(folder / "artifact", files, {})
    return folder


@pytest.fixture(scope="session")
def exported(run):
    """The same model for transformers."""
    hf.export(run / "artifact", run.parent / "exported", "float32")
    return run.parent / "exported"


@pytest.fixture(scope="session")
def serving():
    @contextlib.contextmanager
    def serving(model, key=None):
        """Gives the URL of a server on a free loopback port."""
        with server.bind("127.0.0.1", 0) as listener:
            running = server.server(app.application(model, "tiny", key=key, local=True))
            thread = threading.Thread(target=running.run, args=[[listener]])
            thread.start()
            try:
                yield server.url(listener)
            finally:
                running.should_exit = True
                thread.join()

    return serving


@pytest.fixture
def edited(run, tmp_path):
    """A copy of the artifact, after a function has changed its files."""

    def edited(change):
        folder = shutil.copytree(run / "artifact", tmp_path / "artifact")
        change(folder)
        seal.write(folder)
        return folder

    return edited


@pytest.fixture
def with_start_token(edited):
    """The artifact, with a tokenizer that puts `<end>` before a text."""

    def add_start(folder):
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.post_processor = tokenizers.processors.TemplateProcessing("<end> $A", special_tokens=[("<end>", 0)])
        backend.save(str(folder / "tokenizer.json"))

    return edited(add_start)


@pytest.fixture
def script(loaded, monkeypatch):
    """Makes the model write a given text or tokens, and then end. `loaded` is the test module's own."""

    def script(reply, tokenizer=loaded.tokenizer):
        tokens, batch, starts = [*(tokenizer.encode(reply) if isinstance(reply, str) else reply), 0], loaded.batch, {}
        rows = 50 * np.eye(tiny.VOCABULARY, dtype=np.float32)[tokens]

        def read(slot, prompt):
            starts[slot] = len(prompt)
            return rows[0], Batch.read(batch, slot, prompt)[1]

        def step(slots, tokens):
            Batch.step(batch, slots, tokens)
            return rows[[batch.length(slot) - starts[slot] for slot in slots]]

        monkeypatch.setattr(batch, "read", read)
        monkeypatch.setattr(batch, "step", step)
        monkeypatch.setattr(batch, "has_room_to_check", lambda slot: False)
        return tokens

    return script
