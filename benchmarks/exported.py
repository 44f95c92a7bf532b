"""Exports a run for its target, scores the export in that runtime's reader, and compares it with the run's report.

    python benchmarks/exported.py RUN wiki.test.raw                                  # vllm: in transformers
    python benchmarks/exported.py RUN wiki.test.raw --llama-cpp llama.cpp/bin        # llama.cpp: in llama-results

An export for exllamav3 is decoded by tests/exl3_oracle.py, which shares no code with harness, and run in transformers.

The text is the run's evaluation text, and the original runs in transformers. It prints one JSON line, and exits with 1
if neither the KL nor the perplexity is within 2% of the report's on the same windows.
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from compressed_tensors.transform import TransformConfig, apply_transform_config
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import cli
from harness.data.windows import started
from harness.plan.runtimes import RUNTIMES
from harness.storage import artifact
from harness.storage.tokenizer import Tokenizer

TOLERANCE = 0.02

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("run", type=Path)
parser.add_argument("text", type=Path)
parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-results")
parser.add_argument("--original", help="a hub id or a folder; by default the report's")
parser.add_argument("--every", type=int, default=1, help="score only every so many of the report's windows")
arguments = parser.parse_args()

report = json.loads((arguments.run / "report.json").read_bytes())
target, shape = report["spec"]["target"], report["data"]["evaluation"]
if target not in RUNTIMES or (target == "llama.cpp") != bool(arguments.llama_cpp):
    parser.error("the run's c.target must be 'vllm' or 'exllamav3', or 'llama.cpp' with --llama-cpp")
source = arguments.original or report["spec"]["model"]["source"]
tokenizer = AutoTokenizer.from_pretrained(source)
tokens = tokenizer.encode(arguments.text.read_text("utf-8"), add_special_tokens=False, verbose=False)
total = len(tokens) // shape["window"]
windows = np.reshape(tokens[: total * shape["window"]], (total, -1))
start = Tokenizer(artifact.find(arguments.run)).prompt_start if report["record"].get("text_version", 1) > 1 else ()
windows = started(windows[np.arange(shape["windows"]) * total // shape["windows"]], start)


def in_llama_cpp(folder: Path, window: list[int]) -> torch.Tensor | None:
    """It takes text, so this is None if that gives other tokens: a window can begin or end within a character."""
    text = tokenizer.decode(window[len(start) :], clean_up_tokenization_spaces=False)  # It adds BOS itself.
    (folder / "text").write_bytes(text.encode())
    files = ["--model", folder / "model.gguf", "--binary-file", folder / "text", "--output", folder / "logits"]
    sizes = ["--ctx-size", str(2 * len(window)), "--threads", str(torch.get_num_threads())]
    done = subprocess.run([arguments.llama_cpp.resolve() / "llama-results", *files, *sizes], capture_output=True)
    if done.returncode:
        sys.exit(f"llama-results failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(folder / "logits").tensors}
    return torch.tensor(found["logits"]).reshape(len(window), -1) if found["tokens"].tolist() == window else None


def in_transformers(folder: Path) -> torch.nn.Module:
    """Loads an export, and adds the rotations of its inputs that vLLM would, which transformers leaves out."""
    if target == "exllamav3":
        decode = runpy.run_path(str(Path(__file__).parents[1] / "tests/exl3_oracle.py"))["to_transformers"]
        return AutoModelForCausalLM.from_pretrained(decode(folder, folder / "decoded"), dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if rotations := json.loads((folder / "config.json").read_bytes())["quantization_config"].get("transform_config"):
        apply_transform_config(model, TransformConfig.model_validate(rotations))
    return model


scored = {}
with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
    if status := cli.main(["export", str(arguments.run), scratch, "--format", RUNTIMES[target].export]):
        sys.exit(status)
    nbytes = sum(path.stat().st_size for path in Path(scratch).iterdir())
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    export = None if arguments.llama_cpp else in_transformers(Path(scratch))
    for i in range(0, len(windows), arguments.every):
        row = torch.tensor(windows[i])
        logits = export(row[None]).logits[0] if export else in_llama_cpp(Path(scratch), row.tolist())
        if logits is None:
            print(f"llama.cpp has other tokens for window {i}, which is left out.", file=sys.stderr)
            continue
        log_p, log_q = original(row[None]).logits[0, :-1].log_softmax(-1), logits[:-1].log_softmax(-1)
        kl = torch.linalg.vecdot(log_p.exp(), log_p - log_q).mean()
        scored[i] = kl.item(), torch.nn.functional.nll_loss(log_q, row[1:]).item()
        print(f"Window {i}: KL {kl:.4f}, reported {report['quality']['windows']['kl'][i]:.4f}", file=sys.stderr)
if not scored:
    sys.exit("No window could be scored.")

kl, loss = np.mean(list(scored.values()), axis=0)
our_kl, our_loss = (np.take(report["quality"]["windows"][name], list(scored)).mean() for name in ("kl", "loss"))
result = {"target": target, "bits_per_weight": report["size"]["bits_per_weight"], "bytes": nbytes}
result |= {"windows": len(scored), "kl": kl, "reported_kl": our_kl}
print(json.dumps(result | {"perplexity": np.exp(loss), "reported_perplexity": np.exp(our_loss)}))
sys.exit(int(min(abs(kl / our_kl - 1), abs(np.exp(loss - our_loss) - 1)) > TOLERANCE))
