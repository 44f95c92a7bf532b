"""Scores retrieval by teacher forcing. An answer whose every token is the likeliest is what greedy decoding writes."""

import functools
from collections.abc import Sequence

import numpy as np

from harness.data.retrieval import Context
from harness.evaluate import likelihood
from harness.evaluate.subject import Subject
from harness.models import stream
from harness.workspace import store

SCORES = ("exact_match", "log_probability")


def _score(subject: Subject, context: Context, title: str) -> list[list[float]]:
    ends, tokens = subject.ends(), context.tokens
    states = stream.run(ends, subject.layer, tokens[None], title)["states"][0]
    answers = [[(at - 1, int(tokens[at])) for at in q.answer] for q in context.questions]
    known = likelihood.scored(ends, states, [pair for answer in answers for pair in answer], None, None)
    return [[float(all(known[p][1] for p in pairs)), float(sum(known[p][0] for p in pairs))] for pairs in answers]


def marks(workspace: store.Workspace, subject: Subject, contexts: Sequence[Context], title: str) -> list[np.ndarray]:
    """For each context, [questions, SCORES]. Each is kept by itself."""
    found = []
    for number, context in enumerate(contexts, 1):
        key = store.key("retrieval", 1, subject.key, context.tokens, context.questions)
        score = functools.partial(_score, subject, context, f"{title} ({number}/{len(contexts)})")
        found.append(np.array(workspace.fact(key, score)))
    return found
