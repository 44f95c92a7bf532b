"""The flow: spec -> plan -> profile -> evolve -> compress -> compile -> evaluate -> report."""

from pathlib import Path

import huggingface_hub.constants

import harness_kernels as kernels
from harness import progress
from harness.compress import data_free, profile, sizes, sweep
from harness.compress.job import Job
from harness.compress.proxy import Proxy
from harness.compress.recipe import Recipe
from harness.data import texts
from harness.errors import InputError
from harness.evaluate.judge import Judge
from harness.evolve.search import Search
from harness.models import artifact, source
from harness.models.checkpoint import Checkpoint
from harness.models.tokenizer import Tokenizer
from harness.plan import cost, local
from harness.planning import Plan, plan
from harness.report import Section, folder, sections, summary
from harness.spec import SELF, Spec
from harness.workspace import files, store
from harness.workspace.arrays import DamagedError

_MOST_REPAIRS = 20


def run(spec: Spec, out: Path, workspace_root: Path) -> Section:
    """Writes the run into `out`, and returns its report. Work that the workspace holds is not done again."""
    planned = plan(spec)
    if not planned.deployment.fits:
        raise InputError(summary.refusal(planned.section))
    folder.check(out, planned=bool(planned.cost.missing))
    if planned.cost.missing:
        folder.write(out, report := _planned_report(planned))
        return report
    _check_inputs(planned, out, workspace_root)
    folder.claim(out)
    with store.open_workspace(workspace_root) as workspace:
        progress.say(summary.of_plan(planned.section))
        if reason := kernels.fallback_reason():
            progress.say(reason)
        checkpoint = Checkpoint(source.fetch(spec.model.source, spec.model.revision))
        for repairs in range(_MOST_REPAIRS + 1):
            try:
                report = _Run(planned, workspace, checkpoint, out).report()
                break
            except DamagedError as error:  # The workspace has dropped the entry.
                if repairs == _MOST_REPAIRS:
                    raise
                progress.say(f"Rebuilding an entry: {error.damage}")
        folder.write(out, report)
        workspace.trim(spec.budget.cache)
    return report


def _planned_report(planned: Plan) -> Section:
    section = planned.section
    size = {"original_bytes": planned.cost.checkpoint_bytes, "artifact_bytes": planned.cost.artifact_bytes}
    return sections.head(planned.spec, "planned") | {
        "size": size | {"bits_per_weight": section["bits_per_weight"]},
        "plan": section,
        "search": {"evaluations": 0, "reused": 0},
        "notes": section["notes"],
    }


def _check_inputs(planned: Plan, out: Path, workspace_root: Path) -> None:
    """Finds what would stop the run, before anything is downloaded."""
    spec, costs = planned.spec, planned.cost
    if out.resolve().is_relative_to(workspace_root.resolve()) or workspace_root.resolve().is_relative_to(out.resolve()):
        raise InputError("--out and --workspace must be separate folders, with neither inside the other.")
    texts.check(spec)
    if SELF in texts.sources(spec).values() and not costs.can_write_text:
        raise InputError(
            "The model is too large to write its own text here. Set c.data.calibration and c.data.evaluation."
        )
    needs = {out: costs.artifact_bytes, workspace_root: costs.workspace_bytes}
    needs = {path: max(size - files.folder_size(path), 0) for path, size in needs.items()}
    if not source.is_local(spec.model.source):
        present = source.cached_bytes(spec.model.source, spec.model.revision)
        needs[Path(huggingface_hub.constants.HF_HUB_CACHE)] = max(costs.checkpoint_bytes - present, 0)
    cost.check_disk(needs)
    local.start_jax()


class _Run:
    """The stages after the plan. Each looks in the workspace first."""

    def __init__(self, planned: Plan, workspace: store.Workspace, checkpoint: Checkpoint, out: Path) -> None:
        self.planned, self.spec, self.workspace, self.checkpoint, self.out = (
            planned,
            planned.spec,
            workspace,
            checkpoint,
            out,
        )
        self.budget = planned.deployment.block_bytes
        self.digests = checkpoint.digests(workspace)
        model = store.key("model", 1, self.digests)
        self.judge = Judge(workspace, checkpoint, model)
        self.texts = texts.Library(
            spec=self.spec,
            workspace=workspace,
            model=model,
            vocabulary=checkpoint.arch.vocabulary,
            tokenizer=Tokenizer(checkpoint.folder),
            load_writer=lambda: data_free.eight_bit_decoder(checkpoint, "Loading the model to write text"),
        ).texts()
        self.job = Job(
            workspace=workspace,
            checkpoint=checkpoint,
            model=model,
            calibration=self.texts.calibration.windows,
            search=self.texts.search.windows,
            seed=self.spec.seed,
        )
        self.proxy = Proxy(workspace, profile.build(self.job), self.spec.seed)

    def report(self) -> Section:
        spec, arch = self.spec, self.checkpoint.arch
        search = Search(spec, self.workspace, self.proxy, self.planned.start, self.budget)
        search.run(self.planned.cost.evaluations)

        finalists = {member.number: self._designed(member.recipe) for member in search.finalists()}
        affordable = {n: r for n, r in self.planned.baselines.items() if sizes.totals(arch, r)[0] <= self.budget}
        baselines = {name: self._designed(its) for name, its in affordable.items()}
        sweep.sweep(self.job, [*finalists.values(), *baselines.values()])
        number = (
            search.decide({n: self._search_kl(n, one) for n, one in finalists.items()}) if len(finalists) > 1 else 0
        )
        winner = finalists[number]

        digest = self._store_artifact(winner)
        shipped = artifact.load(self.out / folder.ARTIFACT)
        scores = self.judge.score(winner.key, shipped, self.texts.evaluation.windows, "Scoring the winner")
        other = self.judge.score(winner.key, shipped, self.texts.other.windows, "Scoring on other text")
        compared = [
            sections.baseline(
                name,
                arch.bits_per_weight(one.design.stored_bytes),
                self.judge.score(one.key, one.model(), self.texts.evaluation.windows, f"Scoring {name}"),
                scores,
            )
            for name, one in baselines.items()
        ]
        return sections.head(spec, "measured") | {
            "model": {
                "family": arch.family,
                "revision": source.revision(spec.model.source, self.checkpoint.folder),
                "sha256": self.digests,
            },
            "size": {
                "original_bytes": self.checkpoint.nbytes,
                "artifact_bytes": files.folder_size(self.out / folder.ARTIFACT),
                "artifact_sha256": digest,
                "bits_per_weight": arch.bits_per_weight(winner.design.stored_bytes),
            },
            "quality": sections.quality(scores) | {"other": sections.quality(other)},
            "baselines": compared,
            "speed": self.judge.speed(winner.key, shipped),
            "plan": self.planned.section,
            "data": {
                role: sections.text(getattr(self.texts, role))
                for role in ("calibration", "search", "evaluation", "other")
            },
            "method": sections.method(winner.design),
            "profile": sections.profile(self.proxy, {"winner": winner.design.recipe, **affordable}),
            "search": sections.search(search, number),
            "notes": self._notes(search, winner, self.planned.baselines.keys() - affordable.keys()),
        }

    def _designed(self, recipe: Recipe) -> sweep.Compressed:
        return sweep.Compressed(self.job, self.proxy.design(recipe, self.budget), self.spec.budget.embedding_bits)

    def _search_kl(self, number: int, finalist: sweep.Compressed) -> float:
        kl = self.judge.score(finalist.key, finalist.model(), self.job.search, f"Scoring finalist {number}")["kl"]
        return sum(kl) / len(kl)

    def _store_artifact(self, winner: sweep.Compressed) -> str:
        """Writes the artifact unless it is there and whole. Returns its digest."""
        path = self.out / folder.ARTIFACT

        def write() -> str:
            with files.building(path) as partial:
                about = {"recipe": winner.design.recipe.model_dump(mode="json"), "original_sha256": self.digests}
                winner.model().save(partial, self.checkpoint.support_files, about)
                folder.retract(self.out)
            return files.folder_digest(path)

        key = store.key("artifact", artifact.FORMAT_VERSION, winner.key, winner.design.recipe)
        expected = self.workspace.fact(key, write)
        return expected if files.folder_digest(path) == expected else write()

    def _notes(self, search: Search, winner: sweep.Compressed, left_out: set[str]) -> list[str]:
        bought, asked = self.planned.cost.evaluations, self.spec.search.evaluations
        notes = [*self.planned.deployment.notes(), *self.texts.notes, *search.notes(bought)]
        notes += self.workspace.fact(store.key("notes", 1, winner.key), winner.notes)
        if bought < asked:
            outcome = f"only {bought} of the {asked} evaluations" if bought else "no evaluation, so there was no search"
            notes.append(f"c.budget.time is predicted to buy {outcome}.")
        notes += [f"The baseline {name} does not fit the budget, and was left out." for name in sorted(left_out)]
        return [*notes, *filter(None, [kernels.fallback_reason()])]
