"""Writes runs together with their models, texts and workspace, so that a later release can resume and replicate them.

PYTHONPATH=tests python tests/samples/make_resumable.py tests/samples/resumable/NUMBER.tar.xz

| Folder | Holds |
|---|---|
| `runs/bos` | a finished run of the model `bos`, whose tokenizer adds BOS, calibrated on text that the model wrote |
| `runs/plain` | a finished run of the model `plain`, whose tokenizer adds nothing, calibrated on `calibration.txt` |
| `runs/interrupted` | a run of `plain` that was stopped after its first packed layer |
| `site` | both finished runs, published |

`arguments.json` gives each run's command line.
"""

import json
import shutil
from pathlib import Path
from unittest import mock

import make
import tiny
import tokenizers
import torch

from harness import cli
from harness.workspace import store

SPEC = f"""{make.COMMON_SPEC}\
    c.model.source, c.budget.bits_per_weight = "plain", 4.5
    c.evaluation.windows, c.search.start = 4, "gptq"
    return c
"""
OVERRIDES = {
    "bos": ["--config.model.source=bos", "--config.data.calibration=self"],
    "plain": [],
    "interrupted": ["--config.budget.bits_per_weight=3.5"],
}
ARGUMENTS = {
    name: ["run", "sample.py", "--out", f"runs/{name}", "--workspace", "workspace", *overrides]
    for name, overrides in OVERRIDES.items()
}


def save_models():
    shapes = make.SHAPES | {"num_hidden_layers": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    tiny.model("llama", **shapes).to(torch.bfloat16).save_pretrained("plain")
    tiny.save_tokenizer("plain")
    shutil.copytree("plain", "bos")
    backend = tokenizers.Tokenizer.from_file("bos/tokenizer.json")
    backend.post_processor = tokenizers.processors.TemplateProcessing("<end> $A", special_tokens=[("<end>", 0)])
    backend.save("bos/tokenizer.json")
    tiny.edit_json(Path("bos/tokenizer_config.json"), bos_token="<end>")


def run_until_a_block_is_stored(arguments):
    def put(workspace, key, values, store_entry=store.Workspace.put):
        store_entry(workspace, key, values)
        if key.startswith("block/"):
            raise KeyboardInterrupt

    with mock.patch.object(store.Workspace, "put", put):
        assert cli.main(arguments) == 130


def main(archive):
    save_models()
    make.save_texts()
    Path("sample.py").write_text(SPEC)
    Path("arguments.json").write_text(json.dumps(ARGUMENTS, indent=1))
    with mock.patch("matplotlib.figure.Figure.savefig"):  # Plots would be most of the archive.
        make.harness(*ARGUMENTS["bos"])
        make.harness(*ARGUMENTS["plain"])
        make.harness("publish", "runs/bos", "runs/plain", "--site", "site")
    run_until_a_block_is_stored(ARGUMENTS["interrupted"])
    make.pack(archive, sorted(path.name for path in Path().glob("[!_]*")), pages=True)


if __name__ == "__main__":
    make.in_scratch_folder(main)
