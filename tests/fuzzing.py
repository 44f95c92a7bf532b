"""What the fuzzers share. They are seeded, and `HARNESS_FUZZ=100` gives each 100 times its usual examples."""

import collections
import contextlib
import copy
import functools
import json
import operator
import os
import random

import hypothesis
from hypothesis import strategies as st

NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    16,
    0.5,
    -0.5,
    1e-300,
    1e300,
    10**6,
    2**31,
    10**12,
    2**63,
    10**30,
    float("nan"),
    float("inf"),
]
OTHERS = [None, True, False, "", "x", "1", "../x", "\x1b[2J", "\ud800", "$\\frac{$", [], [[]], [None], [1], {}, {"": 1}]


def examples(count):
    return hypothesis.settings(
        max_examples=max(round(count * float(os.environ.get("HARNESS_FUZZ", 1))), 1),
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],  # A case is a few edits: shrinking gains little.
    )


def at(document, path):
    return functools.reduce(operator.getitem, path, document)


def paths(value, path=()):
    if path:
        yield path
    for key, part in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from paths(part, (*path, key))


class Mutator:
    """Edits a JSON document. A list's items count as one place, or long lists of numbers would get all the edits."""

    def __init__(self, document, words=()):
        self._document, self._words, kinds = document, words, collections.defaultdict(list)
        for path in paths(document):
            kinds[tuple(key if isinstance(key, str) else 0 for key in path)].append(path)
        self._kinds = list(kinds.values())

    def edits(self):
        return st.integers(0, 2**64).map(self._edits)

    def _edits(self, seed):
        """hypothesis would favour the first of thousands of places."""
        rng = random.Random(seed)
        return [self._edit(rng) for _ in range(rng.choice([1, 1, 1, 2, 3]))]

    def _edit(self, rng):
        path = rng.choice(rng.choice(self._kinds))
        old, other = at(self._document, path), rng.choice(rng.choice(self._kinds))
        match old:
            case bool():
                like = [not old]
            case int() | float():
                like = [old + 1, old - 1, 2 * old, old // 2, -old, float(old), *NUMBERS]
            case str():
                like = [old[:-1], old + old, old.upper(), old.replace("4", "9" * 20), f" {old}\n", *self._words]
            case list():
                like = [old[:1], old[1:], old[::-1], old + old[:1], [old]]
            case _:
                like = [{**(old or {}), "extra": 1}]
        pool = rng.choices([like, NUMBERS, OTHERS, [at(self._document, other)], [REMOVED]], [5, 1, 2, 1, 1])[0]
        return path, rng.choice(pool)

    def edited(self, edits):
        return edited(self._document, edits)


REMOVED = ...


def edited(document, edits):
    """An edit whose place an earlier one took away is skipped."""
    document = json.loads(json.dumps(document))
    for (*parents, last), value in edits:
        with contextlib.suppress(LookupError, TypeError):
            if value is REMOVED:
                del at(document, parents)[last]
            else:
                at(document, parents)[last] = copy.deepcopy(value)
    return document
