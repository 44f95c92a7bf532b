import contextlib
import json
import sqlite3

import numpy as np
import pytest

from harness.compress.operators import SEARCHED
from harness.compress.recipe import shipped
from harness.evolve import edits, proposers, selection
from harness.evolve.candidate import Candidate, Member, Metrics
from harness.evolve.diagnosis import Doctor
from harness.evolve.graph import Effect, Graph


def member(number, kl, moved=0, recipe="fast"):
    shares = dict.fromkeys(edits.EVERY_CLASS, kl / 4)
    sizes = {"stored_bytes": 0, "bytes_per_token": moved, "class_bits": dict.fromkeys(shares, 3)}
    return Member(number, shipped(recipe), Metrics(predicted_kl=kl, class_kl=shares, allocation_gap=0, **sizes))


def test_a_search_improves_on_its_start_and_records_every_candidate(search, tmp_path):
    found = search(20, search__proposers=("graph", "random"))
    assert found.evaluations == 20
    assert found.finalists()[0].metrics.predicted_kl < 0.8 * found.members[0].metrics.predicted_kl
    assert found.members[0] in found.finalists()
    assert len({m.recipe for m in found.members}) == 21
    assert all(m.metrics.stored_bytes <= found.members[0].metrics.stored_bytes for m in found.members)
    with contextlib.closing(sqlite3.connect(tmp_path / "workspace" / "workspace.sqlite")) as database:
        stored = database.execute("SELECT data FROM nodes WHERE kind = 'candidate' ORDER BY rowid").fetchall()
        links = database.execute("SELECT source, target FROM edges WHERE relation = 'child-of'").fetchall()
    assert [Candidate.model_validate_json(data) for (data,) in stored] == found.candidates
    parents = {(c.number, parent) for c in found.candidates for parent in c.parents}
    assert {tuple(int(node.partition("#")[2]) for node in link) for link in links} == parents


def test_a_search_resumes_as_if_nothing_had_come_between(search):
    search(4)
    search(6, search__population=2)
    resumed, straight = search(10), search(10, workspace="fresh")
    assert resumed.candidates == straight.candidates
    assert (resumed.reused, straight.reused, search(3).evaluations) == (4, 0, 3)
    assert (resumed.inherited, search(1, search__population=2).inherited) == (0, 4)


def test_the_walk_learns_from_earlier_searches(workspace, profiled):
    graph, parent, edit = Graph(workspace.database), member(0, 1.0), edits.Edit("grid.group", 0, 256)

    def times_proposed(name):
        graph.begin(name, {})
        walk = proposers.GraphWalk(graph, name, Doctor(profiled))
        children = [walk(parent, [parent], [], np.random.default_rng(seed)).recipe for seed in range(60)]
        return sum(edit in edits.between(parent.recipe, child) for child in children)

    before = times_proposed("first")
    graph.record("first", Candidate(number=1, proposer="graph"), {edit: Effect("first", edits.EVERY_CLASS, 0.2, 1.0)})
    assert times_proposed("second") > before + 5


@pytest.mark.parametrize("name", ["rtn", "sparsegpt", "default"])
def test_an_edit_is_read_back_from_its_result(name):
    recipe = shipped(name)
    for edit in edits.possible(recipe.down):
        assert edits.between(recipe, edits.apply(recipe, ("o", "down"), edit)) == {edit: ("o", "down")}


def test_every_setting_is_valid_and_can_be_reached_from_a_fault(workspace, profiled):
    graph = Graph(workspace.database)
    knobs = {knob for fault in Doctor(profiled).faults(member(0, 1.0), "down") for knob in graph.remedies(fault)}
    for name, operator in SEARCHED.items():
        for field, values in edits.settings(operator).items():
            assert f"{name}.{field}" in knobs
            assert [json.dumps(getattr(operator(**{field: v}), field)) for v in values] == list(map(json.dumps, values))


def test_the_first_objective_ranks_and_the_rest_shape_the_front():
    members = [member(0, 0.3, 10), member(1, 0.1, 30), member(2, 0.2, 30), member(3, 0.25, 20)]
    assert [m.number for m in selection.survivors(members, ("kl",), 3)] == [1, 2, 3]
    assert [m.number for m in selection.survivors(members, ("kl", "decode_speed"), 3)] == [1, 3, 0]
    assert selection.ranked(members, ("decode_speed", "kl"))[0].number == 0


def test_under_a_floor_on_quality_that_none_reaches_a_smaller_but_far_worse_candidate_loses(search):
    found = search(20, search__proposers=("graph", "random"), budget__kl=1e-6)
    best, least = found.finalists()[0].metrics, min(m.metrics.predicted_kl for m in found.members)
    assert best.predicted_kl < 1.3 * least
    assert best.stored_bytes > min(m.metrics.stored_bytes for m in found.members)
