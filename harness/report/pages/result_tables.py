"""The tables of what a run measured."""

from collections.abc import Sequence

from harness.common.quantities import MIB
from harness.evaluate import statistics
from harness.report import AnySection, Section, comparisons
from harness.report.pages import wording
from harness.report.pages.tables import Cell, Number, ReportTable
from harness.report.schema.run import MeasuredReport
from harness.report.schema.speed import Speed
from harness.report.schema.tasks import TaskModel
from harness.report.tasks import original_bits

_DETECTABLE = "A detectable difference is the least that this sample would show four times in five."


def figure(section: AnySection, key: str, form: str, scale: float = 1, shift: float = 0) -> Number | None:
    """Returns `section[key] * scale + shift` as a table's cell, with its interval if it has one. None if absent."""
    if section.get(key) is None:
        return None
    number = Number(section[key], section.get(f"{key}_interval"))
    return Number(
        scale * number.value + shift, number.interval and [scale * end + shift for end in number.interval], form
    )


class _Difference(Number):
    """A relative difference, which reads as a factor from 100% on."""

    @property
    def text(self) -> str:
        return wording.difference(self.value, self.form)


def detectable(section: AnySection, key: str, form: str) -> Number | None:
    """Returns the least detectable difference in a ratio as a table's cell. None if absent."""
    return None if section.get(key) is None else _Difference(section[key], form=form)


def _change(section: AnySection, key: str, form: str = "+.1%") -> Number | None:
    """Returns a ratio as its distance from 1."""
    return figure(section, key, form, shift=-1)


def quality(report: MeasuredReport) -> ReportTable:
    """Tabulates each model's size, KL and perplexity."""
    winner = report["quality"]
    text = report["data"]["evaluation"]
    bits = Number(original_bits(report["size"]["original_bytes"], report["plan"]["parameters"]), form=".3f")
    zero = Number(0, form="d")
    rows: list[list[Cell]] = [["original", bits, zero, zero, figure(winner, "original_perplexity", ".2f"), None]]
    for model in comparisons.models(report):
        kls = figure(model, "kl", ".4f"), figure(model.get("other", {}), "kl", ".4f")
        size = figure(model, "bits_per_weight", ".3f")
        rows.append([model["name"], size, *kls, figure(model, "perplexity", ".2f"), model["front"]])
    caption = (
        f"Quality against size, on {text['windows']:d} windows of {text['window']:d} tokens, with 95% intervals. "
        "KL is to the original, in nats a token."
    )
    return ReportTable(
        "quality", caption, ("Model", "Bits", "KL", "KL, other text", "Perplexity", "On the front"), rows
    )


def paired_comparisons(report: MeasuredReport) -> ReportTable:
    """Tabulates the winner's change from each other model, paired by window.

    A perplexity's own interval is mostly the text's spread, which pairing takes away.
    """
    original: Section = {"name": "original", **comparisons.with_original(report["quality"])}
    rows = [
        [
            model["name"],
            _change(model, "kl_ratio"),
            detectable(model, "kl_ratio_detectable", ".1%"),
            _change(model, "other_kl_ratio"),
            _change(model, "perplexity_ratio", "+.2%"),
            detectable(model, "perplexity_ratio_detectable", ".2%"),
        ]
        for model in (original, *comparisons.rivals(report))
    ]
    columns = ("Against", "KL", "Detectable in KL", "KL, other text", "Perplexity", "Detectable in perplexity")
    caption = f"The winner's change from each other model, paired by window. Below zero, it is better. {_DETECTABLE}"
    return ReportTable("comparisons", caption, columns, rows).without_empty_columns()


def _accuracy(model: TaskModel, task: str, key: str, items: int) -> Number | None:
    """Returns an accuracy in percent. Its interval is worked out again, as an older report has none."""
    if (share := figure(model["by_task"][task], key, "")) is None:
        return None
    return figure(comparisons.keys(key, statistics.accuracy([share.value], [items])), key, ".1f", 100)


def tasks(report: MeasuredReport) -> ReportTable | None:
    """Tabulates each model's accuracy on each task."""
    if not (scored := report.get("tasks")):
        return None
    items = scored["items"]
    rows = list[list[Cell]]()
    for model in scored["models"]:
        name = f"{model['name']} (manual)" if model["manual"] else model["name"]
        kl = figure(model, "kl", ".4f")
        accuracies = (_accuracy(model, task, "acc", count) for task, count in items.items())
        rows.append([name, *accuracies, figure(model, "mean", ".2f", 100), None if model["role"] == "original" else kl])
    counts = ", ".join(f"{count:,} of {task}" for task, count in items.items())
    details = report["task_details"]["tasks"] if "task_details" in report else []
    metrics = "".join(f"; for {task['name']}, {task['accuracy']}" for task in details if task["accuracy"])
    caption = (
        f"{'Accuracy' if metrics else 'Zero-shot accuracy'} in percent (lm-evaluation-harness's acc{metrics}), with "
        f"95% intervals. The items: {counts}."
    )
    if scored["models"][0]["kl"] is not None:
        caption += " KL is to the original, on the right answers' tokens."
    return ReportTable("tasks", caption, ("Model", *items, "Mean", "KL on the answers"), rows).without_empty_columns()


def task_scores(report: MeasuredReport) -> ReportTable | None:
    """Tabulates all scores of the tasks that are scored by likelihood."""
    if not (scored := report.get("tasks")):
        return None
    rows = [
        [
            model["name"],
            task,
            *(_accuracy(model, task, key, count) for key in ("acc", "acc_norm")),
            figure(model["by_task"][task], "perplexity", ".2f"),
            None if model["role"] == "original" else figure(model["by_task"][task], "kl", ".4f"),
        ]
        for task, count in scored["items"].items()
        for model in scored["models"]
        if "kl" in model["by_task"][task]  # `task_details` has the scores of the others.
    ]
    if not rows:
        return None
    columns = ("Model", "Task", "acc, %", "acc_norm, %", "Perplexity", "KL on the answers")
    return ReportTable(
        "task_scores", "Each task's own scores, with 95% intervals.", columns, rows
    ).without_empty_columns()


def task_pairs(report: MeasuredReport) -> ReportTable | None:
    """Tabulates the paired changes in mean accuracy."""
    if not (scored := report.get("tasks")):
        return None
    rows = [
        [
            f"{pair['model']} against {pair['against']}",
            *(figure(pair, key, "+.2f") for key in ("points", "relative")),
            figure(pair, "detectable_points", ".2f"),
            *(figure(pair, key, ",") for key in ("gained", "lost")),
            figure(pair, "flips", ".1%"),
            figure(pair, "mcnemar_p", ".2g"),
        ]
        for pair in scored["pairs"]
    ]
    columns = ("Pair", "Points", "Relative, %", "Detectable, points", "Gained", "Lost", "Flipped", "McNemar's p")
    caption = (
        f"Changes in the mean accuracy, paired by item. An answer is flipped if it is gained or lost. {_DETECTABLE}"
    )
    return ReportTable("task_comparisons", caption, columns, rows)


def long_context(report: MeasuredReport) -> ReportTable | None:
    """Tabulates each model's size and its KL late in a long context."""
    if not (long := report.get("long_context")):
        return None
    rows = [
        [
            model["name"] + suffix,
            *(figure(model, key, ".2f") for key in ("bits_per_weight", "cache_bits")),
            figure(model, "total_bytes", ",.1f", 1 / MIB),
            figure(model, "last_quarter_kl", ".4f"),
            _change(model, "ratio"),
            detectable(model, "ratio_detectable", ".0%"),
        ]
        for group, suffix in ((long["models"], ""), (long["cache_alone"], ", cache alone"))
        for model in group
    ]
    columns = ("Model", "Bits, weights", "Bits, cache", "MiB in all", "KL", "The winner's change", "Detectable")
    caption = (
        f"KL over the last quarter of {long['windows']:d} windows of {long['window']:,} tokens, through each model's "
        f"own cache. Changes are paired by window. {_DETECTABLE}"
    )
    return ReportTable("long_context", caption, columns, rows).without_empty_columns()


def retrieval(report: MeasuredReport) -> ReportTable | None:
    """Tabulates each model's retrieval scores."""
    if not (section := report.get("retrieval")):
        return None
    rows = [
        [
            model["name"],
            *(
                figure(part, "exact_match", ".1f", 100)
                for part in (model, *(model["by_task"][task] for task in section["questions"]))
            ),
            figure(model, "log_probability", ".2f"),
        ]
        for model in section["models"]
    ]
    counts = " and ".join(f"{count:,} {task}s" for task, count in section["questions"].items())
    caption = (
        f"Retrieval of {counts} from {section['contexts']:d} contexts: exact matches in percent, and the whole "
        "answer's log-probability in nats. The intervals' unit is a context, as its questions share one cache."
    )
    columns = ("Model", "Exact match", *(f"Of {task}s" for task in section["questions"]), "Log-probability")
    return ReportTable("retrieval", caption, columns, rows)


def _recovery_cell(recovered: AnySection | None) -> Cell:
    """Returns a recovered share, or the reason why it has no interval."""
    if not recovered or not recovered["interval"]:
        return recovered["reason"] if recovered else None
    return Number(recovered["share"], recovered["interval"], ".0%")


def retrieval_pairs(report: MeasuredReport) -> ReportTable | None:
    """Tabulates the winner's paired changes in retrieval, and the share of each baseline's loss it recovers."""
    if not (section := report.get("retrieval")):
        return None
    recovery: dict[str, AnySection] = {entry["baseline"]: entry for entry in section["recovery"]}
    pairs: Sequence[AnySection] = section.get("pairs") or [{"against": name} for name in recovery]
    rows = [
        [
            pair["against"],
            figure(pair, "points", "+.1f"),
            figure(pair, "points_detectable", ".1f"),
            *(figure(pair, key, ",") for key in ("gained", "lost")),
            *(_recovery_cell(recovery.get(pair["against"], {}).get(key)) for key in ("exact_match", "log_probability")),
        ]
        for pair in pairs
    ]
    columns = ("Against", "Points", "Detectable", "Gained", "Lost", "Recovered, match", "Recovered, log-probability")
    caption = (
        "The winner's change in exact matches, paired by context, and the share of a baseline's loss to the original "
        f"that it recovers. {_DETECTABLE}"
    )
    return ReportTable("retrieval_comparisons", caption, columns, rows).without_empty_columns() if rows else None


def speed(report: MeasuredReport) -> ReportTable:
    """Tabulates the measured and the predicted decoding speeds."""
    figures: Speed = {**report["speed"], **comparisons.of_speed(report["speed"])}
    hardware = report["spec"]["hardware"]
    all_rows = list[list[Cell]]()
    for name, key, ratio in (
        (f"the winner, on the {figures['backend']} kernels", "decode_tokens_per_second", ""),
        ("the original, in float32", "float32_tokens_per_second", "float32_ratio"),
        ("the limit of this machine's memory", "limit_tokens_per_second", "bandwidth_share"),
    ):
        all_rows.append([name, figure(figures, key, ",.1f"), figure(figures, ratio, ".2f"), "measured"])
    predicted = {"predicted_tokens_per_second": "the winner, from its kernels' rates"}
    if hardware["device"] != "local" or not figures["bandwidth"]:
        where = "this machine" if hardware["device"] == "local" else f"{hardware['count']} x {hardware['device']}"
        predicted["predicted_limit_tokens_per_second"] = f"the limit of the memory of {where}"
    all_rows += [[name, figure(figures, key, ",.0f"), None, "predicted"] for key, name in predicted.items()]
    caption = (
        f"Decoding at batch 1 and a short context: the median of {len(figures['rounds']['packed'])} rounds. The "
        "interval is their range, which for five rounds holds the true median 94% of the time."
    )
    caption = caption if figures["rounds"]["packed"] else "Decoding at batch 1 and a short context was not timed."
    rows = [row for row in all_rows if row[1]]
    return ReportTable(
        "speed", caption, ("", "Tokens/s", "The winner's over it", "Basis"), rows, None
    ).without_empty_columns()
