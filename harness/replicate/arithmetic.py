"""Checks that a report agrees with itself: its figures are worked out again from its scores, as a run does."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.compress.design import Design, fits
from harness.data.retrieval import Context, Question
from harness.evaluate import quality, statistics
from harness.evaluate.exam import Marks
from harness.models.architecture import MLP, Architecture
from harness.planning import MACHINE_KEYS, Plan
from harness.replicate import rebuild
from harness.replicate.pairs import Pair
from harness.replicate.published import Published
from harness.replicate.result import Check
from harness.report import Section, claims, comparisons, long_context, sections, tasks
from harness.report.comparisons import keys, paired_keys
from harness.report.tasks import ORIGINAL, WINNER, Entrant
from harness.spec import StudyClaim
from harness.study import comparing

_ITEM_ROUNDING = 1e-4  # A report keeps six digits of each item's scores.
_PROSE = ("instead", "notes")


def _part(name: str, reported: Section, found: Section) -> list[Check]:
    """Only the keys that were found are compared."""
    return Pair.of({key: reported.get(key) for key in found}, found, "arithmetic", name).same()


def of_plan(published: Published, made: Plan) -> list[Check]:
    theirs, ours = published.report["plan"], made.section
    theirs = {"result_fits": theirs["fits"]} | theirs  # In an older plan, `fits` is about the result alone.
    shared = [key for key in ours if key in theirs and key not in (*MACHINE_KEYS, *_PROSE)]
    whole = Pair.of(theirs, {key: ours[key] for key in shared}, "plan", "plan")
    return [check for part in whole.parts() for check in part.same()]


def of_planned(published: Published, made: Plan) -> list[Check]:
    again = sections.planned(published.spec, made.section, made.cost)
    whole = Pair.of(published.report, again, "plan")
    checks = [check for key in ("size", "search", "claims") for check in whole[key].same()]
    return [*of_plan(published, made), *checks, *(whole["plan"][key].shown() for key in ("seconds", "disk_bytes"))]


def of_study(study: Section, reports: dict[str, Section]) -> list[Check]:
    declared = [StudyClaim.model_validate(claim) for claim in study["declared"]]
    whole = Pair.of(study, comparing.figures(study["runs"], declared, reports), "arithmetic")
    labels = (
        Pair(comparing.unnumbered(value, its), its, "arithmetic", f"runs[{run['name']}].settings.{key}")
        for run in study["runs"]
        for key, value in run["settings"].items()
        for its in [comparing.value_of(key, reports[run["name"]]["spec"])]
    )
    return [check for part in (*whole.parts(), *labels) for check in part.same()]


def of_measured(published: Published, made: Plan) -> list[Check]:
    """`made` has the run's split of memory."""
    report, kept, deployment = published.report, published.record, made.deployment
    blueprints = {WINNER: kept.winner} | kept.baselines
    designs = {name: rebuild.designed(deployment.arch, deployment.extent, one) for name, one in blueprints.items()}
    scope = claims.scope(deployment.arch, [report["speed"]["device"]] * min(report["speed"]["devices"], 1024))
    verdicts = claims.section(published.spec.claims, deployment.arch, report, scope)
    return [
        *_record(published, made, designs),
        *_method(report, designs[WINNER]),
        *_quality(report, designs),
        *_part("speed", report["speed"], comparisons.of_speed(report["speed"])),
        *(_tasks(report, deployment.arch, designs) if "tasks" in report else ()),
        *(_long_context(report["long_context"]) if "long_context" in report else ()),
        *(_retrieval(report["retrieval"]) if "retrieval" in report else ()),
        *Pair.of(report["claims"], verdicts, "arithmetic", "claims").same(),
    ]


def _record(published: Published, made: Plan, designs: dict[str, Design]) -> Iterator[Check]:
    """The baselines must be the shipped recipes whose names they bear, and none that fits may be left out."""
    kept, search, deployment = published.record, published.spec.search, made.deployment
    effort = kept.effort
    if not (0 <= effort.tuning <= 1 and effort.swaps <= search.swaps and effort.evaluations <= search.evaluations):
        raise ValueError("its record has more effort than its spec allows")
    has_cache = any(one.cache for one in (kept.winner, *kept.baselines.values()))
    if has_cache and not made.profiles_cache:
        raise ValueError("its record has a packed cache, and its spec has none")
    np.broadcast_to(np.array(kept.emphasis, float), designs[WINNER].losses.shape)
    limits = dataclasses.replace(deployment.limits, kl=deployment.limits.kl and kept.limits.kl)  # A cache takes some.
    yield from Pair.of(kept.section()["limits"], dataclasses.asdict(limits), "plan", "record.limits").same()
    shipped = {
        name: {"recipe": recipe.with_tuning(effort.tuning), "cache": made.baseline_cache(name)}
        for name, recipe in made.baselines.items()
        if fits(deployment.arch, recipe, rebuild.settled(limits, designs[WINNER]))
    }
    used = {
        name: {"recipe": one.recipe, "cache": one.cache and one.cache.recipe} for name, one in kept.baselines.items()
    }
    theirs, ours = (
        {
            name: {key: recipe and recipe.model_dump(mode="json") for key, recipe in its.items()}
            for name, its in side.items()
        }
        for side in (used, shipped)
    )
    yield from Pair(theirs, ours, "arithmetic", "record.baselines").same()


def _method(report: Section, winner: Design) -> Iterator[Check]:
    method, search = sections.method(winner, ()), report["search"]
    yield from _part("size", report["size"], {"bits_per_weight": winner.arch.bits_per_weight(winner.stored_bytes)})
    decided = ("recipe", "steps", "bits", "variants", "embedding_bits")
    yield from _part("method", report["method"], {key: method[key] for key in decided})
    scored = sum("metrics" in candidate for candidate in search["candidates"])
    yield from _part("search", search, {"evaluations": scored - 1})
    theirs = search["candidates"][search["winner"]]
    yield from _part(f"search.candidates[{search['winner']}]", theirs, {"recipe": method["recipe"]})
    if winner.arch.experts:
        experts, bits = report["experts"], {matrix: winner.of_matrix(winner.bits, matrix) for matrix in MLP}
        found = {
            "bits": {matrix: table.tolist() for matrix, table in bits.items()},
            "pruned": np.argwhere(bits["down"] == 0).tolist(),
            "routing_agreement": float(np.mean(experts["routing_agreement_by_layer"])),
        }
        yield from _part("experts", experts, found)
        if coverage := experts["coverage"]:
            tokens = np.array(coverage["tokens"])
            counts = {"least": int(tokens.min()), "mean": float(tokens.mean()), "unreached": int((tokens == 0).sum())}
            yield from _part("experts.coverage", coverage, counts)


def _quality(report: Section, designs: dict[str, Design]) -> Iterator[Check]:
    def scores(model: Section) -> tuple[Any, Any]:
        return model["windows"], model["other"]["windows"]

    winner = sections.quality(*scores(report["quality"]))
    yield from Pair.of(report["quality"], winner | comparisons.with_original(winner), "arithmetic", "quality").same()
    names = [[one["name"] for one in report["baselines"]], [name for name in designs if name != WINNER]]
    yield from Pair(sorted(names[0]), sorted(names[1]), "arithmetic", "baselines").same()
    for group in ("baselines", "peers"):
        for theirs in report[group]:
            name, design = theirs["name"], designs.get(theirs["name"])
            bits = design.arch.bits_per_weight(design.stored_bytes) if design else theirs["bits_per_weight"]
            yield from _part(f"{group}[{name}]", theirs, sections.baseline(name, bits, *scores(theirs), winner))


def _marks(items: Section) -> Marks:
    acc_norm = np.array(items["acc_norm"], bool) if "acc_norm" in items else None
    return Marks(np.array(items["acc"], bool), acc_norm, *(np.array(items[key], float) for key in ("likelihood", "kl")))


def _tasks(report: Section, arch: Architecture, designs: dict[str, Design]) -> list[Check]:
    theirs, size = report["tasks"], report["size"]
    unscored: Any = None  # The section has no use for the models themselves.
    entrants = [
        Entrant(ORIGINAL, "original", 8 * size["original_bytes"] / arch.parameters, unscored),
        Entrant(WINNER, "winner", size["bits_per_weight"], unscored),
    ]
    for one in report["baselines"]:
        manual = claims.is_manual(one["name"], designs[one["name"]].recipe)
        entrants.append(Entrant(one["name"], "baseline", one["bits_per_weight"], unscored, manual))
    entrants += [Entrant(one["name"], "peer", one["bits_per_weight"], unscored, True) for one in report["peers"]]
    marks = {one["name"]: {task: _marks(its) for task, its in one["by_item"].items()} for one in theirs["models"]}
    found = tasks.section(entrants, marks)
    return Pair.of({key: theirs.get(key) for key in found}, found, "arithmetic", "tasks").same(_ITEM_ROUNDING)


def _long_context(long: Section) -> Iterator[Check]:
    if not 2 <= (length := long["window"]) <= 2**24:
        raise ValueError("its long_context.window is out of range")
    _, weights = np.unique(
        quality.positions(length, quality.stride(length)) * long_context.BINS // length, return_counts=True
    )
    for group in ("models", "cache_alone"):
        ours = next((one["last_quarter_kl_by_window"] for one in long[group] if one["role"] == "winner"), None)
        for one in long[group]:
            late = one["last_quarter_kl_by_window"]
            found = keys("last_quarter_kl", statistics.mean(late).within(0))
            found |= paired_keys("ratio", statistics.ratio(ours, late) if ours and one["role"] != "winner" else None)
            found |= {"kl": float(np.average(one["kl_by_bin"], weights=weights))}
            found |= {"total_bytes": one["weight_bytes"] + one["cache_bytes"]}
            yield from _part(f"long_context.{group}[{one['name']}]", one, found)


def _retrieval(retrieval: Section) -> list[Check]:
    contexts = [
        Context(np.broadcast_to(0, length), tuple(Question(task, depth, ()) for task, depth in asked))
        for length, asked in zip(retrieval["context_lengths"], retrieval["asked"], strict=True)
    ]
    marks = {one["name"]: [np.array(its, float) for its in one["by_question"]] for one in retrieval["models"]}
    return Pair.of(retrieval, long_context.retrieval(contexts, marks), "arithmetic", "retrieval").same()
