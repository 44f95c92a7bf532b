"""The cascade's last levels, where models are really packed: the finalists' race, then trials."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from harness.compress import refine
from harness.compress.compressed import Compressed
from harness.compress.design import design
from harness.compress.job import Job
from harness.compress.operators import Correct
from harness.compress.proxy import Proxy
from harness.compress.recipe import CLASSES, Recipe, Steps, shipped
from harness.evaluate import statistics
from harness.evolve import chains, conversation, diagnosis, edits, questions, reasoning, scoring, selection
from harness.evolve.agents import GOAL
from harness.evolve.candidate import Candidate, Link, Member
from harness.evolve.desk import View
from harness.evolve.edits import Edit
from harness.evolve.planner import ROOT, Slot
from harness.evolve.search import Search
from harness.spec import ProposerName

ROLE = "judge"
_FEW_WINDOWS = 4
_LEAST_RACE = 3 * _FEW_WINDOWS  # On a shorter text, reading a model twice costs more than a race saves.


@dataclasses.dataclass(frozen=True)
class Finals:
    search: Search
    job: Job
    proxy: Proxy

    def winner(self, trials: int, beside: list[Compressed]) -> Candidate:
        """`beside` are other models to be packed, which can share the finalists' sweep."""
        best = self.search.history.candidates[self._race(beside)]
        while len(self.search.trials) < trials and self._able(best):
            trial, won = self._trial(best)
            self.search.trials.append(trial)
            best = trial if won else best
        return best

    def _once(self, name: str, compute: Callable[[], dict[str, Any]]) -> Any:
        """Its result depends on where the search ended."""
        name = f"{name} after {len(self.search.history.candidates) - 1}"
        return self.search.desk.board.once(ROLE, name, GOAL, compute)

    def _race(self, beside: list[Compressed]) -> int:
        search, brief = self.search, self.search.brief
        finalists = {member.number: member for member in search.finalists()}
        if len(finalists) == 1:
            return 0
        scores = self._once(f"race of {len(finalists)}", lambda: self._scores(finalists, beside))
        measured = []
        for number, kls in zip(finalists, scores["kl"], strict=True):
            candidate, member, kl = search.history.candidates[number], finalists[number], float(np.mean(kls))
            candidate.search_kl, candidate.search_windows = kl, len(kls)
            search.desk.graph.record(candidate)
            extra = scoring.bytes_between(self.job.arch, kl, member.metrics.predicted_kl) if brief.limits.kl else 0
            metrics = member.metrics.model_copy(update={"predicted_kl": kl, "size": member.metrics.size + extra})
            if len(kls) == len(self.job.search):
                measured.append(dataclasses.replace(member, metrics=metrics))
        return selection.ranked(measured, brief.objectives)[0].number

    def _scores(self, finalists: Mapping[int, Member], beside: list[Compressed]) -> dict[str, Any]:
        """Each draft's KL by window. One that is clearly behind after a few windows gets no more."""
        brief, search = self.search.brief, self.job.search
        designs = [design(self.proxy, member.recipe, brief.limits) for member in finalists.values()]
        drafts = dict(zip(finalists, refine.drafts(self.job, self.proxy, designs, beside), strict=True))
        behind: dict[int, np.ndarray] = {}
        if brief.objectives[0] == "kl" and len(search) >= _LEAST_RACE:
            few = {n: one.search_kl(f"Screening finalist {n}", _FEW_WINDOWS) for n, one in drafts.items()}
            leader = min(few.values(), key=np.mean)
            behind = {n: kl for n, kl in few.items() if statistics.interval((kl - leader).tolist())[0] > 0}
        kls = (behind[n] if n in behind else one.search_kl(f"Scoring finalist {n}") for n, one in drafts.items())
        return {"kl": [kl.tolist() for kl in kls]}

    def _trial(self, best: Candidate) -> tuple[Candidate, bool]:
        """One edit that the proxy cannot judge. It wins if its gain on the search text exceeds its standard error."""
        search, number, ended = self.search, len(self.search.candidates), len(self.search.history.candidates)
        view = search.desk.view(ended)
        view = dataclasses.replace(view, reviewer=view.reviewer.knowing(c.recipe for c in search.trials if c.recipe))
        name = f"trial {number} of candidate {best.number}"
        trial = Candidate.model_validate(
            self._once(name, lambda: self._tried(view, best, number).model_dump(mode="json"))
        )
        named = chains.discoveries(view.reasoner, trial) if trial.advanced else {}
        trial.named = tuple(named)
        search.desk.graph.record(trial, named, trials_from=ended)
        return trial, trial.advanced

    def _tried(self, view: View, best: Candidate, number: int) -> Candidate:
        search, recipe = self.search, best.recipe
        assert recipe is not None
        limits = refine.at_own_size(design(self.proxy, recipe, search.brief.limits), search.brief.limits)
        (draft,) = refine.drafts(self.job, self.proxy, [design(self.proxy, recipe, limits)])
        kl = float(draft.search_kl("Scoring the best so far").mean())
        faults = diagnosis.of_packed(draft.errors_by_depth(), kl, draft.design.predicted_kl)
        trial = self._proposed(view, best, number, faults).model_copy(update={"trial": True})
        if trial.recipe is None:
            return trial
        before, after = refine.compared(self.job, self.proxy, [recipe, trial.recipe], limits)
        gain, changes = math.log((before.mean() + 1e-30) / (after.mean() + 1e-30)), before - after
        found = {
            "chain": tuple(reasoning.judged(_links(view, best, trial.recipe, faults), gain)),
            "changes": edits.describe(recipe, trial.recipe),
            "metrics": scoring.metrics(search.proxy, trial.recipe, search.brief),
            "advanced": bool(len(changes) > 1 and changes.mean() > changes.std(ddof=1) / len(changes) ** 0.5),
        }
        return trial.model_copy(update=found | {"search_kl": float(after.mean()), "search_windows": len(after)})

    def _able(self, best: Candidate) -> list[ProposerName]:
        """The proposers that can make a trial. An LLM writes a prior, which needs an allocation to act on."""
        allocates = best.recipe is not None and best.recipe.allocation == "profile"
        return [name for name in self.search.active() if name != "llm" or allocates]

    def _proposed(self, view: View, best: Candidate, number: int, faults: Mapping[str, float]) -> Candidate:
        search, recipe, rng = self.search, best.recipe, np.random.default_rng([self.search.brief.seed, number, 2])
        assert recipe is not None
        able = self._able(best)
        proposer = able[len(search.trials) % len(able)]
        slot = Slot(
            number=number, proposer=proposer, parent=best.number, subgoal=ROOT, leaves=(), among=tuple(search.active())
        )
        if search.llm and proposer == "llm":
            question = questions.prior(view, recipe, faults, search.trials)
            return conversation.ask(search.llm, question, slot, search.tokens_left(), rng)
        tried = {link.edit for trial in search.trials for link in trial.chain}
        options = {}
        for child in _beyond_the_proxy(view, recipe):
            (link,) = _links(view, best, child, faults)
            if link.edit not in tried and not view.reviewer.objection(child):
                options[child] = link.predicted + link.doubt * rng.normal() / 2 if proposer == "graph" else rng.random()
        if not options:
            return slot.candidate(failure="every edit of the parent has been tried")
        reason = "The proxy cannot judge this, so both models were packed and measured."
        return slot.candidate(recipe=max(options, key=options.__getitem__), reason=reason)


def _beyond_the_proxy(view: View, recipe: Recipe) -> Iterator[Recipe]:
    fields: list[dict[str, Any]] = [{"fold": True}]
    fields += [{name: getattr(shipped("tuned"), name)} for name in ("block_tuning", "distillation")]
    fields += [{"prior": prior} for prior in view.reasoner.formulas["prior"] if recipe.allocation == "profile"]
    children = (recipe.model_copy(update=update) for update in fields)
    yield from (child for child in children if edits.of_fields(recipe, child))
    if not any(isinstance(step, Correct) for tensors in CLASSES for step in recipe.steps(tensors).root):
        yield recipe.model_copy(update={t: Steps.of([*recipe.steps(t).root, Correct(strength=1)]) for t in CLASSES})


def _links(view: View, parent: Candidate, child: Recipe, faults: Mapping[str, float]) -> list[Link]:
    assert parent.recipe is not None
    chain = functools.partial(view.reasoner.chain, ROOT, parent.number, parent.recipe.down.root, faults=faults)
    return chain(edits.of_fields(parent.recipe, child) or [Edit("correct", False, True)])
