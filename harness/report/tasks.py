"""The report's `tasks` section. docs/tasks.md describes its keys."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from harness.evaluate import statistics
from harness.evaluate.exam import Marks
from harness.evaluate.subject import Subject
from harness.report import Section

ORIGINAL = "original"
WINNER = "winner"


@dataclasses.dataclass(frozen=True)
class Entrant:
    name: str
    role: Literal["original", "winner", "baseline", "peer"]
    bits_per_weight: float
    subject: Subject
    manual: bool = False  # Whether it counts as a manual design.


def _on_task(marks: Marks) -> Section:
    figures = {"acc": float(marks.acc.mean()), "kl": float(marks.kl.mean())}
    if marks.acc_norm is None:
        return figures | {"perplexity": float(np.exp(min(-marks.likelihood.mean(), statistics.LARGEST_LOG)))}
    return figures | {"acc_norm": float(marks.acc_norm.mean())}


def _model(entrant: Entrant, by_task: Mapping[str, Marks]) -> Section:
    mean = statistics.mean_of_tasks([marks.acc for marks in by_task.values()])
    kl = statistics.mean_of_tasks([marks.kl for marks in by_task.values()])
    return {
        "name": entrant.name,
        "role": entrant.role,
        "bits_per_weight": entrant.bits_per_weight,
        "manual": entrant.manual,
        "mean": mean.value,
        "mean_interval": np.clip(mean.interval, 0, 1).tolist(),
        "kl": kl.value,
        "kl_interval": np.maximum(kl.interval, 0).tolist(),
        "by_task": {task: _on_task(marks) for task, marks in by_task.items()},
    }


def _in_percent(name: str, estimate: statistics.Estimate | None) -> Section:
    return {
        name: estimate and 100 * estimate.value,
        f"{name}_interval": estimate and [100 * end for end in estimate.interval],
        f"{name}_lower_bound": estimate and 100 * estimate.lower_bound,
        f"detectable_{name}": estimate and 100 * estimate.detectable,
    }


def _change(tables: Sequence[np.ndarray]) -> Section:
    total, difference = np.sum(tables, axis=0), statistics.paired_difference(tables)
    gained, lost = int(total[1, 0]), int(total[0, 1])
    return {
        **_in_percent("points", difference),
        **_in_percent("relative", statistics.paired_change(tables)),
        "gained": gained,
        "lost": lost,
        "flips": (gained + lost) / int(total.sum()),
        "mcnemar_p": statistics.mcnemar(gained, lost),
    }


def _pair(marks: Mapping[str, Mapping[str, Marks]], model: str, against: str) -> Section:
    tables = {task: statistics.cross(its.acc, marks[against][task].acc) for task, its in marks[model].items()}
    by_task = {task: _change([table]) for task, table in tables.items()}
    return {"model": model, "against": against, **_change(list(tables.values())), "by_task": by_task}


def section(entrants: Sequence[Entrant], marks: Mapping[str, Mapping[str, Marks]]) -> Section:
    """`marks` are by model and task."""
    rivals = [name for name in marks if name not in (ORIGINAL, WINNER)]
    pairs = [(name, ORIGINAL) for name in (WINNER, *rivals)] + [(WINNER, name) for name in rivals]
    return {
        "items": {task: len(its.acc) for task, its in marks[ORIGINAL].items()},
        "models": [_model(entrant, marks[entrant.name]) for entrant in entrants],
        "pairs": [_pair(marks, *pair) for pair in pairs],
    }
