"""The evaluation stage. The winner's figures belong to the very bytes that are shipped."""

from collections.abc import Mapping
from pathlib import Path

from harness.compress.compressed import Compressed
from harness.data.texts import Texts
from harness.models import artifact
from harness.report import Section, experts, sections
from harness.spec import Spec
from harness.workspace import store


def measure(
    spec: Spec, winner: Compressed, baselines: Mapping[str, Compressed], path: Path, size: Section, texts: Texts
) -> Section:
    """The report's measured sections, for the artifact at `path`."""
    judge, windows = winner.job.judge, texts.evaluation.windows
    shipped, key = artifact.load(path), store.key("shipped", 1, size["artifact_sha256"])
    scores = judge.score(key, shipped, windows, "Scoring the winner")
    other = judge.score(key, shipped, texts.other.windows, "Scoring on other text")
    compared = []
    for name, one in baselines.items():
        its_scores = judge.score(one.key, one.model(), windows, f"Scoring {name}")
        bits = shipped.arch.bits_per_weight(one.design.stored_bytes)
        compared.append(sections.baseline(name, bits, its_scores, scores))
    measured = {"quality": sections.quality(scores) | {"other": sections.quality(other)}, "baselines": compared}
    if shipped.arch.experts:
        measured["experts"] = experts.section(winner, judge.routing_agreement(key, shipped, windows))
    return measured | {"speed": judge.speed(key, shipped), "notes": sections.upsets(compared, size["bits_per_weight"])}
