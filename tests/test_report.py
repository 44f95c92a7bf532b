import base64
import json
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from harness import pipeline, spec_file
from harness.compress.recipe import CLASSES, Recipe, shipped
from harness.data import retrieval
from harness.evaluate.statistics import rank_correlation
from harness.evolve import edits
from harness.evolve.brief import Context
from harness.evolve.candidate import Candidate
from harness.evolve.edits import Edit
from harness.evolve.knowledge import Knowledge
from harness.evolve.reasoning import Reasoner, judged
from harness.report import long_context, page, plots, sections, story, summary

MARKUP = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def stored(spec_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    spec = spec_file.load(Path(spec_path), ["--config.search.evaluations=8", "--config.search.start=rtn"])
    pipeline.run(spec, folder / "run", folder / "workspace")
    return (folder / "run" / "report.json").read_text()


@pytest.fixture
def report(stored):
    return json.loads(stored)


def retold(start, told):
    recipe = start
    for entry in told:
        edit = Edit(entry["knob"], None, entry["value"])
        if edit.knob in edits.FIELDS:
            recipe = recipe.model_copy(update={edit.knob: edit.after})
        else:
            classes = CLASSES if entry["subgoals"] == ["model"] else entry["subgoals"]
            recipe = recipe.model_copy(update={t: edits.apply(recipe.steps(t), [edit]) for t in classes})
    return recipe


def test_the_story_applied_to_the_start_gives_any_candidate(report):
    search = report["search"]
    candidates = [Candidate.model_validate(candidate) for candidate in search["candidates"]]
    assert retold(candidates[0].recipe, search["story"]) == Recipe.model_validate(report["method"]["recipe"])
    for candidate in filter(lambda c: c.metrics, candidates):
        assert (
            retold(candidates[0].recipe, story.told(story.surviving(candidates, candidate.number))) == candidate.recipe
        )
    marked = {node["name"] for node in search["graph"]["nodes"] if node["winner"] and node["kind"] == "operator"}
    assert marked >= {entry["operator"] for entry in search["story"]}


def test_the_story_follows_each_class_and_leaves_out_what_was_undone():
    reasoner = Reasoner(Knowledge(), Context(family="llama", parameters=1, bits=4, device="local"), [])
    candidates = [Candidate(number=0, proposer="start", recipe=shipped("rtn"))]

    def breed(parent, mates, **moves):
        recipe, chain = candidates[parent].recipe, []
        for subgoal, move in moves.items():
            for tensors in CLASSES if subgoal == "model" else [subgoal]:
                steps = candidates[base := mates.get(tensors, parent)].recipe.steps(tensors)
                recipe = recipe.model_copy(update={tensors: edits.apply(steps, move)})
            chain += judged(reasoner.chain(subgoal, base, steps.root, move, {}), 0.1) if move else []
        born = {"parents": (parent, *mates.values()), "mates": mates, "recipe": recipe, "chain": chain}
        candidates.append(Candidate(number=len(candidates), proposer="graph", **born))

    rotate, scale, correct = (Edit(name, False, True) for name in ("hadamard", "scale", "correct"))
    block = Edit("hadamard.block", edits.OPERATORS["hadamard"]().block, 32)
    breed(0, {}, qkv=[rotate], o=[rotate], down=[rotate, block])
    breed(0, {}, qkv=[scale], gate_up=[scale])
    breed(1, {"gate_up": 2}, gate_up=[], down=[rotate.reversed()])
    breed(3, {}, model=[correct])
    told = story.told(story.surviving(candidates, 4))
    assert [(entry["candidate"], entry["edit"], entry["subgoals"]) for entry in told] == [
        (1, "add hadamard", ["qkv", "o"]),
        (2, "add scale", ["gate_up"]),
        (4, "add correct", ["model"]),
    ]
    assert retold(candidates[0].recipe, told) == candidates[4].recipe


def test_text_from_an_llm_or_a_user_stays_text(report):
    search, name = report["search"], r"$\oops{$ <i> 量"
    search["winner"] = max(c["number"] for c in search["candidates"] if "metrics" in c)
    search["lineage"] = [c["number"] for c in search["candidates"]]
    search["candidates"][search["winner"]]["reason"] = report["spec"]["goal"] = MARKUP
    search["operators"] = [{"name": MARKUP, "formula": MARKUP, "text": MARKUP, "candidate": 1}]
    report["goal"] = {"constraints": {"budget.kl": {"value": 0.1, "phrase": MARKUP}}}
    for node in search["graph"]["nodes"]:
        node["name"] = name
    html = page.render(report)
    assert "<script" not in html and html.count("&lt;script&gt;") >= 6
    assert name in ET.fromstring(base64.b64decode(plots.draw(report)["graph"].partition(",")[2])).itertext()


def with_long_contexts(report, name):
    rng, at = np.random.default_rng(0), np.arange(0, 8191, 4)
    sized = {"subject": None, "bits_per_weight": 4, "weight_bytes": 10**8, "cache_bits": 3, "cache_bytes": 10**7}
    scored = [
        (
            long_context.Contender(name=its, role=role, packed_cache=True, **sized),
            rng.exponential(kl + at / 1e5, (2, 3, 2048)),
        )
        for its, role, kl in (("winner", "winner", 0.05), (name, "baseline", 0.2))
    ]
    questions = tuple(retrieval.Question(task, d, ()) for task in ("needle", "variable") for d in range(5))
    contexts = [retrieval.Context(np.zeros(length), questions) for length in retrieval.lengths(8192) * 2]
    shares = {"original": 0.9, "winner": 0.8, name: 0.2, "gptq": 0.9}
    marks = {its: (rng.random((6, 10, 1)) < share) * np.array([1, 5]) - [0, 5.1] for its, share in shares.items()}
    lineage = [
        {"number": n, "proposer": name, "changes": [name] * n, "predicted_kl": 0.1, "chain": [name] * n}
        for n in range(3)
    ]
    report["method"]["split"] = [
        {"cache_bits": b, "bits_per_weight": 5 - b / 5, "weights_kl": b / 50, "cache_kl": 4**-b, "chosen": b == 3}
        for b in (2, 2.5, 3, 4, 8, 16)
    ]
    report["search"]["cache"] = {"evaluations": 3, "lineage": lineage}
    report["method"]["cache"] = {"bits": 3, "bytes": 10**7, "predicted_kl": 0.1, "steps": {"keys": name}}
    report["method"]["cache"]["layer_bits"] = {"keys": [4, 3.5, 3], "values": [2, 2.5, 3]}
    rates = {"tokens_per_second": {"packed": 3, "16-bit": 2}, "rounds": {"packed": [3], "16-bit": [2]}}
    report["cache"] = dict.fromkeys(("bytes", "planned_bytes", "unpacked_bytes"), 10**7) | {"context": 8192, "batch": 1}
    report["cache"] |= {"allocated": True, "decoding": rates | {"context": 8192, "ratio": 1.5}}
    report["long_context"] = long_context.by_position(8192, at, scored, [(one, kl / 2) for one, kl in scored])
    report["retrieval"] = long_context.retrieval(contexts, marks)
    return json.loads(json.dumps(report, allow_nan=False))


def test_the_page_shows_long_contexts_with_names_as_text(report):
    report = with_long_contexts(report, f"_$\\x^$ 日{MARKUP}")
    html = page.render(report)
    assert "<script" not in html and html.count("&lt;script&gt;") >= 10
    assert all(f"<h2>{title}</h2>" in html for title in ("The KV cache", "Loss by position", "Retrieval"))
    assert all(f"\n{row}" in summary.of_report(report) for row in ("Cache", "Long KL", "Retrieval"))


def test_the_summary_counts_an_llms_failures_and_tokens(report):
    counts = {"proposed": 5, "advanced": 1, "failed": 2, "failures": {"the reply was invalid": 2}}
    report["search"] |= {"proposers": {"llm": counts}, "llm": {"tokens": 1234, "requests": 9, "repairs": 4}}
    line = "llm: 5 proposed, 1 advanced, 2 failed (2 because the reply was invalid); 1,234 tokens in 9 requests"
    assert line in summary.of_report(report)


@pytest.mark.parametrize(("cluster", "shown"), [("tcp://private:8786", "(a cluster)"), ("local", "local")])
def test_the_spec_names_no_folder_or_address(spec_path, cluster, shown):
    spec = spec_file.load(Path(spec_path), [])
    search = spec.search.model_copy(update={"knowledge": "/private/mine.json", "cluster": cluster})
    llm = spec.llm.model_copy(update={"replay": "/private/report.json"})
    public = sections.head(spec.model_copy(update={"search": search, "llm": llm}), "planned")["spec"]
    assert "private" not in json.dumps(public)
    assert (public["search"]["knowledge"], public["search"]["cluster"]) == ("mine.json", shown)


def test_the_rank_correlation_is_scipys_also_with_ties():
    first, second = np.random.default_rng(0).integers(6, size=(2, 40)).tolist()
    assert rank_correlation(first, second) == pytest.approx(scipy.stats.spearmanr(first, second).statistic)
