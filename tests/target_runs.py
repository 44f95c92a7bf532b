"""Plans, runs and exports for other runtimes, as the tests of several targets need them."""

import json
from pathlib import Path

import numpy as np
import scipy.special
import tiny

from harness import cli
from harness.models import families
from harness.pipeline import planning
from harness.spec import loading


def arch_of(family, shards=1, **changes):
    config = tiny.SHAPES | tiny.EXTRAS.get(family, {}) | changes
    return families.from_config({"model_type": family, **config}, shards)


def flags(**overrides):
    return [f"--config.{key.replace('__', '.')}={value}" for key, value in overrides.items()]


def planned(path, **overrides):
    return planning.plan(loading.load(Path(path), flags(**overrides)))


def run_and_export(spec_path, folder, format, **overrides):
    places = ["--out", str(folder / "run"), "--workspace", str(folder / "workspace")]
    assert cli.main(["run", spec_path, *places, *flags(**overrides)]) == 0
    assert cli.main(["export", str(folder / "run"), str(folder / "out"), "--format", format]) == 0
    return json.loads((folder / "run/report.json").read_text())


def kl_in_transformers(original, export, spec_path):
    import transformers

    text = Path(spec_path).with_name("evaluation.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(original)(text, add_special_tokens=False).input_ids
    windows = np.reshape(ids[: len(ids) // 64 * 64], (-1, 64))
    batch = windows[np.arange(4) * len(windows) // 4]
    p, q = (scipy.special.log_softmax(tiny.logits(model, batch)[:, :-1], axis=-1) for model in (original, export))
    return (np.exp(p) * (p - q)).sum(-1).mean()
