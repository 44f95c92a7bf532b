"""The knowledge graph, in the workspace's database: published methods, faults, and every candidate ever tried.

method -builds-on-> method      method -uses-> operator      knob -part-of-> operator
knob -fixes-> fault             edit -turns-> knob
candidate -in-> search          candidate -child-of-> candidate
candidate -applies-> edit       (with the classes of tensor, and the gain that followed)
"""

import dataclasses
import importlib.resources
import json
import sqlite3
from collections.abc import Mapping
from typing import Any

from harness.evolve.candidate import Candidate
from harness.evolve.edits import Edit


@dataclasses.dataclass(frozen=True)
class Effect:
    """What followed when a candidate applied an edit."""

    search: str
    classes: tuple[str, ...]
    gain: float  # The fall in log KL, per share of the KL that those classes caused.
    credit: float  # 1 if it was the candidate's only edit.


class Graph:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        known = json.loads((importlib.resources.files(__package__) / "knowledge.json").read_text())
        with database:
            for fault, text in known["faults"].items():
                self._node("fault", fault, {"text": text})
            for knob, faults in known["knobs"].items():
                self._edge(self._node("knob", knob), "part-of", self._node("operator", knob.partition(".")[0]))
                for fault in faults:
                    self._edge(f"knob:{knob}", "fixes", f"fault:{fault}")
            for name, method in known["methods"].items():
                self._node("method", name, {"arxiv": method.get("arxiv")})
                for operator in method["uses"]:
                    self._edge(f"method:{name}", "uses", self._node("operator", operator))
                for earlier in method["builds_on"]:
                    self._edge(f"method:{name}", "builds-on", self._node("method", earlier))

    def _node(self, kind: str, name: str, data: Mapping[str, Any] | None = None) -> str:
        """Adds a node. One that exists keeps its data, unless new data is given."""
        conflict = "NOTHING" if data is None else "UPDATE SET data = excluded.data"
        statement = f"INSERT INTO nodes VALUES (?, ?, ?) ON CONFLICT (id) DO {conflict}"
        self._database.execute(statement, (f"{kind}:{name}", kind, json.dumps(data or {})))
        return f"{kind}:{name}"

    def _edge(self, source: str, relation: str, target: str, data: Mapping[str, Any] | None = None) -> None:
        values = (source, relation, target, json.dumps(data or {}))
        self._database.execute("INSERT OR IGNORE INTO edges VALUES (?, ?, ?, ?)", values)

    def _sources(self, relation: str, target: str) -> list[str]:
        query = "SELECT source FROM edges WHERE target = ? AND relation = ? ORDER BY rowid"
        return [source.partition(":")[2] for (source,) in self._database.execute(query, (target, relation))]

    def _data(self, node: str) -> Any:
        row = self._database.execute("SELECT data FROM nodes WHERE id = ?", (node,)).fetchone()
        return row and json.loads(row[0])

    def fault_text(self, fault: str) -> str:
        return self._data(f"fault:{fault}")["text"]

    def remedies(self, fault: str) -> list[str]:
        """The knobs that are known to act on a fault."""
        return self._sources("fixes", f"fault:{fault}")

    def precedents(self, operator: str) -> list[str]:
        """The published methods that use an operator."""
        return self._sources("uses", f"operator:{operator}")

    def begin(self, search: str, context: Mapping[str, Any]) -> list[Candidate]:
        """Registers a search, and returns what it has recorded so far."""
        if self._data(f"search:{search}") is None:
            (horizon,) = self._database.execute("SELECT max(rowid) FROM edges").fetchone()
            with self._database:
                self._node("search", search, {**context, "horizon": horizon})
        return [
            Candidate.model_validate(self._data(f"candidate:{name}"))
            for name in self._sources("in", f"search:{search}")
        ]

    def record(self, search: str, candidate: Candidate, effects: Mapping[Edit, Effect] | None = None) -> None:
        """Stores a candidate with its edges, all or nothing. Recording it again updates its data."""
        with self._database:
            node = self._node("candidate", f"{search}#{candidate.number}", candidate.model_dump(mode="json"))
            self._edge(node, "in", f"search:{search}")
            for parent in candidate.parents:
                self._edge(node, "child-of", f"candidate:{search}#{parent}")
            for edit, effect in (effects or {}).items():
                self._edge(self._node("edit", str(edit)), "turns", self._node("knob", edit.knob))
                self._edge(node, "applies", f"edit:{edit}", dataclasses.asdict(effect))

    def inherited(self, search: str) -> int:
        """How many candidates of earlier searches this one can learn from."""
        query = "SELECT count(DISTINCT source) FROM edges WHERE relation = 'applies' AND rowid <= ?"
        return self._database.execute(query, (self._data(f"search:{search}")["horizon"],)).fetchone()[0]

    def effects(self, search: str, edit: Edit) -> list[Effect]:
        """What this search knows of an edit: its own trials, and those from before it began.

        Later searches stay hidden, so that running one in between does not change how this one resumes.
        """
        horizon = self._data(f"search:{search}")["horizon"]
        query = "SELECT rowid, data FROM edges WHERE target = ? AND relation = 'applies' ORDER BY rowid"
        rows = ((rowid, json.loads(data)) for rowid, data in self._database.execute(query, (f"edit:{edit}",)))
        known = (data for rowid, data in rows if rowid <= horizon or data["search"] == search)
        return [Effect(**data | {"classes": tuple(data["classes"])}) for data in known]
