"""The analyst's first job, which comes before the plan: from the spec's goal to constraints."""

import contextlib
from pathlib import Path
from typing import Any

from harness import progress
from harness.evolve import goal, llm
from harness.spec import NO_LLM, Spec
from harness.workspace import store


def read(spec: Spec, workspace_root: Path | None) -> goal.Reading:
    """Only a server's model is asked: one small enough to run in this process is not to be trusted with a budget.

    With a workspace, a reply that was of use is stored, so that a run which resumes has the same constraints.
    """
    if not spec.llm.base_url or spec.llm.model == NO_LLM:
        return goal.read(spec)
    server, replies = llm.Server(spec.llm.model, spec.llm.base_url, spec.llm.timeout), {}
    with contextlib.ExitStack() as closing:
        opened: list[store.Workspace] = []

        def ask(prompt: str, schema: dict[str, Any]) -> str:
            key = store.key("goal", 1, prompt, schema)
            opened.extend([closing.enter_context(store.open_workspace(workspace_root))] if workspace_root else [])
            if opened and (stored := opened[0].recall(key)):
                return stored["reply"]
            exchange = server(llm.Request([{"role": "user", "content": prompt}], schema, spec.seed))
            if exchange.failure:
                progress.say(f"The LLM could not help with the goal: {exchange.failure}.")
            replies[key] = exchange.model_dump()
            return "" if exchange.failure else exchange.reply or ""

        reading = goal.read(spec, ask)
        for workspace in opened:
            workspace.remember(replies)
    return reading
