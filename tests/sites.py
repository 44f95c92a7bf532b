"""Made-up runs, comparisons and replications to publish, and the leaderboard that they give."""

import csv
import json

import reports
from harness import cli
from harness.compare.result import add_comparisons
from harness.replicate import result
from harness.report import kinds, reading, sections

SMALL = {"name": "Small", "metric": "size", "at_most": 0.9}
MARKUP = "=<img src=x onerror=alert(1)>}\\input{"
# Each file's name, format, bits per weight, MiB and KL. The last is on the front only by its whole size.
FILES = (("Q4", "GGUF", 4.5, 100, 0.05), ("awq", "AWQ", 3.0, 150, 0.1), ("Q3", "GGUF", 3.5, 70, 0.2))


def saved(folder, kl=0.02, model="a/model", bits=4.0, changes=None):
    """A report that agrees with itself, with these figures, and `changes` at their dotted paths."""
    report = reports.published("protocol_w_3.3")
    for path, change in (changes or {}).items():
        report = reports.edited(report, path, change)
    report = reports.rederived(reports.edited(report, "quality.windows.kl", lambda kls: [kl] * len(kls)), SMALL)
    report["plan"]["bits_per_weight"] *= bits / report["size"]["bits_per_weight"]
    report["spec"]["model"]["source"], report["size"]["bits_per_weight"] = model, bits
    return stored(folder, report)


def stored(folder, report):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.json").write_text(json.dumps(report))
    (folder / "index.html").write_text("a stranger's page")
    return folder


def replicated(run, folder, agrees):
    check = result.Check(name="quality.kl", reported=1.0, found=1.0 + (not agrees), tolerance=0.1, agrees=agrees)
    folder.mkdir()
    (folder / "replication.json").write_text(json.dumps(result.build(reading.read(run), "it", "rebuild", [check], [])))
    return folder


def publish(site, *given):
    return cli.main(["publish", *map(str, given), "--site", str(site)])


def compared(folder, files=FILES, with_text=True):
    """A comparison that has the original of `saved`'s reports, and their evaluation text or none."""
    report = reports.published("protocol_w_3.3")
    models = []
    for name, format, bits, mib, kl in files:
        model = {"name": name, "format": format, "bits_per_weight": bits, "file_bytes": mib and mib * 2**20}
        model |= {"revision": None, "schemes": {}, "notes": [], "sha256": {name: reading.digest({name: bits})}}
        model |= kinds.section(reports.passage_scores({"chat": kl, "code": kl}))
        if with_text:
            windows = report["quality"]["windows"]
            model |= sections.on_text(windows | {"kl": [kl * (0.8 + n % 2 * 0.4) for n in range(len(windows["kl"]))]})
        else:
            model |= {"kl": model["mean_kind_kl"], "kl_interval": model["mean_kind_kl_interval"]}
        models.append(model)
    text = {key: report["data"]["evaluation"][key] for key in ("name", "sha256", "windows", "window", "tokens_sha256")}
    comparison = {"format_version": 1, "original": report["model"] | {"name": "a/model", "bytes": 2**28}}
    comparison |= add_comparisons({"text": text | {"notes": []} if with_text else None, "models": models})
    folder.mkdir(parents=True)
    (folder / "comparison.json").write_text(json.dumps(comparison | {"environment": report["environment"]}))
    return folder


def board(site):
    with (site / "tables" / "leaderboard.csv").open(newline="") as file:
        return list(csv.DictReader(file))
