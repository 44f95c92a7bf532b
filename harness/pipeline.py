"""The flow: spec -> plan -> profile -> evolve -> compress -> compile -> evaluate -> report.

Every stage looks in the workspace first, so running it again is also how a run resumes.
"""

import dataclasses
import statistics
from pathlib import Path

import harness_kernels as kernels
from harness import preflight, progress
from harness.compress import data_free, profile, sizes
from harness.compress.job import Job
from harness.compress.proxy import Proxy
from harness.compress.recipe import Recipe
from harness.compress.sweep import Compressed, sweep
from harness.data.texts import Library, Texts
from harness.errors import InputError
from harness.evaluate.judge import Judge
from harness.evolve.search import Search
from harness.models import artifact, source
from harness.models.checkpoint import Checkpoint
from harness.models.tokenizer import Tokenizer
from harness.planning import Plan, plan
from harness.report import Section, folder, sections, summary
from harness.spec import Spec
from harness.workspace import files, store
from harness.workspace.arrays import DamagedError

_MOST_REPAIRS = 20


@dataclasses.dataclass(frozen=True)
class _Found:
    search: Search
    bought: int  # The evaluations that the spec's count and time allow.
    number: int
    winner: Compressed
    baselines: dict[str, Compressed]  # Those that fit the budget.


def run(spec: Spec, out: Path, workspace_root: Path) -> Section:
    """Writes the run into `out`, and returns its report."""
    planned = plan(spec)
    if not planned.deployment.fits:
        raise InputError(summary.refusal(planned.section))
    folder.check(out, planned=bool(planned.cost.missing))
    if planned.cost.missing:
        folder.write(out, report := sections.planned(spec, planned.section, planned.cost))
        return report
    preflight.check_inputs(planned, out, workspace_root)
    folder.claim(out)
    with store.open_workspace(workspace_root) as workspace:
        preflight.check_disk(planned, out, workspace)
        progress.say(summary.of_plan(planned.section))
        if reason := kernels.fallback_reason():
            progress.say(reason)
        checkpoint = Checkpoint(source.fetch(spec.model.source, spec.model.revision))
        folder.write(out, report := _mending(planned, workspace, checkpoint, out))
        workspace.trim(spec.budget.cache)
    return report


def _mending(planned: Plan, workspace: store.Workspace, checkpoint: Checkpoint, out: Path) -> Section:
    """The workspace drops an entry that it finds damaged, so another pass rebuilds it."""
    for _ in range(_MOST_REPAIRS):
        try:
            return _stages(planned, workspace, checkpoint, out)
        except DamagedError as error:
            progress.say(f"Rebuilding: {error.damage}")
    return _stages(planned, workspace, checkpoint, out)


def _stages(planned: Plan, workspace: store.Workspace, checkpoint: Checkpoint, out: Path) -> Section:
    spec, arch, digests = planned.spec, checkpoint.arch, checkpoint.digests(workspace)
    model = store.key("model", 1, digests)
    texts = Library(
        spec=spec,
        workspace=workspace,
        model=model,
        vocabulary=arch.vocabulary,
        tokenizer=Tokenizer(checkpoint.folder),
        load_writer=lambda: data_free.eight_bit_decoder(checkpoint, "Loading the model to write text"),
        can_write=planned.cost.can_write_text,
    ).texts()
    job = Job(
        workspace=workspace,
        checkpoint=checkpoint,
        model=model,
        calibration=texts.calibration.windows,
        search=texts.search.windows,
        seed=spec.seed,
    )
    judge, proxy = Judge(workspace, checkpoint, model), Proxy(workspace, profile.build(job), spec.seed)
    found = _evolve_and_compress(planned, job, proxy, judge)
    size: Section = {
        "original_bytes": checkpoint.nbytes,
        "artifact_sha256": _store_artifact(found.winner, digests, out),
        "artifact_bytes": files.folder_size(out / folder.ARTIFACT),
        "bits_per_weight": arch.bits_per_weight(found.winner.design.stored_bytes),
    }
    measured = _evaluate(found, out / folder.ARTIFACT, size["artifact_sha256"], texts, judge)
    revision = source.revision(spec.model.source, checkpoint.folder)
    recipes = {name: one.design.recipe for name, one in ({"winner": found.winner} | found.baselines).items()}
    return sections.head(spec, "measured") | {
        "model": {"family": arch.family, "revision": revision, "sha256": digests},
        "size": size,
        **measured,
        "plan": planned.section,
        "data": sections.data(texts),
        "method": sections.method(found.winner.design),
        "profile": sections.profile(proxy, recipes),
        "search": sections.search(found.search, found.number),
        "notes": sections.upsets(measured["baselines"], size["bits_per_weight"]) + _notes(planned, texts, found),
    }


def _evolve_and_compress(planned: Plan, job: Job, proxy: Proxy, judge: Judge) -> _Found:
    budget = planned.deployment.block_bytes
    search = Search(planned.spec, job.workspace, proxy, planned.start, budget)
    # What a time budget buys depends on the machine, so it is recorded: a run may resume on another.
    bought = job.workspace.fact(
        job.key("evaluations", 1, planned.spec.model_dump(exclude={"model", "data", "llm"})),
        lambda: planned.cost.evaluations,
    )
    search.run(bought)

    def designed(recipe: Recipe) -> Compressed:
        return Compressed(job, proxy.design(recipe, budget), planned.spec.budget.embedding_bits)

    finalists = {member.number: designed(member.recipe) for member in search.finalists()}
    baselines = {name: designed(r) for name, r in planned.baselines.items() if sizes.totals(job.arch, r)[0] <= budget}
    sweep(job, [*finalists.values(), *baselines.values()])
    number = 0
    if len(finalists) > 1:
        scores = {n: judge.score(f.key, f.model(), job.search, f"Scoring finalist {n}") for n, f in finalists.items()}
        number = search.decide({n: statistics.fmean(score["kl"]) for n, score in scores.items()})
    return _Found(search, bought, number, finalists[number], baselines)


def _store_artifact(winner: Compressed, original_digests: dict[str, str], out: Path) -> str:
    """Writes the artifact unless it is there and whole. Returns its digest."""
    path, recipe = out / folder.ARTIFACT, winner.design.recipe

    def write() -> str:
        with files.building(path) as partial:
            about = {"recipe": recipe.model_dump(mode="json"), "original_sha256": original_digests}
            winner.model().save(partial, winner.job.checkpoint.support_files, about)
            folder.retract(out)
        return files.folder_digest(path)

    expected = winner.job.workspace.fact(store.key("artifact", artifact.FORMAT_VERSION, winner.key, recipe), write)
    return expected if files.folder_digest(path) == expected else write()


def _evaluate(found: _Found, path: Path, digest: str, texts: Texts, judge: Judge) -> Section:
    """The winner's figures belong to the very bytes that are shipped."""
    shipped, key, windows = artifact.load(path), store.key("shipped", 1, digest), texts.evaluation.windows
    scores = judge.score(key, shipped, windows, "Scoring the winner")
    other = judge.score(key, shipped, texts.other.windows, "Scoring on other text")
    baselines = []
    for name, one in found.baselines.items():
        its_scores = judge.score(one.key, one.model(), windows, f"Scoring {name}")
        bits = shipped.arch.bits_per_weight(one.design.stored_bytes)
        baselines.append(sections.baseline(name, bits, its_scores, scores))
    quality = sections.quality(scores) | {"other": sections.quality(other)}
    return {"quality": quality, "baselines": baselines, "speed": judge.speed(key, shipped)}


def _notes(planned: Plan, texts: Texts, found: _Found) -> list[str]:
    bought, asked = found.bought, planned.spec.search.evaluations
    notes = [*planned.deployment.notes(), *texts.notes, *found.search.notes(bought), *found.winner.notes()]
    if bought < asked:
        outcome = f"only {bought} of the {asked} evaluations" if bought else "no evaluation, so there was no search"
        notes.append(f"c.budget.time is predicted to buy {outcome}.")
    left_out = (name for name in planned.baselines if name not in found.baselines)
    notes += [f"The baseline {name} does not fit the budget, and was left out." for name in left_out]
    if reason := kernels.fallback_reason():
        notes.append(reason)
    return notes
