"""The start recipe against the spec's baselines, on its evaluation text and on texts of other kinds.

python benchmarks/domains.py benchmarks/protocol_w.py --texts book.txt code.py [--config.KEY=VALUE ...]
"""

import argparse
import json
from pathlib import Path

import setting

from harness.compress import refine
from harness.compress.compressed import Compressed
from harness.compress.design import design
from harness.compress.sweep import sweep
from harness.data import files, rows, tokenizing, windows
from harness.evaluate import statistics
from harness.models.tokenizer import Tokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--texts", type=Path, nargs="+", required=True)
with setting.opened(parser) as s:
    job, spec, limits = s.job, s.plan.spec, s.plan.deployment.limits
    texts = {s.texts.evaluation.name: s.texts.evaluation.windows}
    for path in s.arguments.texts:
        tokenizer = Tokenizer(job.checkpoint.folder)
        tokens = tokenizing.tokens(files.pieces([path], rows.Reading()), tokenizer.encode)
        whole = windows.started(windows.cut(tokens, spec.evaluation.window, str(path)), tokenizer.prompt_start)
        texts[path.name] = whole[windows.spaced(len(whole), spec.evaluation.windows)]
    emphasis, _ = refine.swap(job, s.proxy, s.plan.start, limits, spec.search.swaps)
    packed = {spec.search.start: refine.build(job, s.proxy, s.plan.start, limits, emphasis)}
    packed |= {n: Compressed(job, s.proxy.profile, design(s.proxy, r, limits)) for n, r in s.plan.baselines.items()}
    sweep(list(packed.values()))
    for name, one in packed.items():
        row = {
            "recipe": name,
            "bits": job.arch.bits_per_weight(one.design.stored_bytes),
            "predicted": one.design.predicted_kl,
        }
        for text, its_windows in texts.items():
            kl = job.judge.streamed_kl(one.key, one.model(), its_windows, f"Scoring {name} on {text}")
            row[text] = [float(kl.mean()), *statistics.interval(kl)]
        print(json.dumps(row), flush=True)
