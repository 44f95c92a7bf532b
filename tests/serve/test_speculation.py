"""Speculative decoding. Its texts are compared with plain decoding's, and it is timed by a simulated clock."""

import dataclasses
import json

import numpy as np
import pytest
import tiny

from harness import cli
from harness.common.errors import InputError
from harness.runtime.batch import Batch
from harness.serve.engine import Engine
from harness.serve.generation_request import GenerationRequest
from harness.serve.model import StoredModel
from harness.serve.sampling import Sampling
from harness.serve.speculation.guesses import DraftModel, looked_up
from harness.serve.speculation.speculator import Speculator
from harness.storage import artifact
from harness.storage.tokenizer import Tokenizer

CONTEXT = 384
# With few tokens to choose from, a reply often repeats itself, and often parts from what it repeats.
FEW_TOKENS = dict.fromkeys(range(40, 43), 60.0)


@pytest.fixture(scope="module")
def batches(run):
    """The model's, and a draft's that is the same model."""
    decoder = artifact.load(run / "artifact").decoder()
    return Batch(decoder, 2, CONTEXT), Batch(decoder, 1, CONTEXT, exact=False)


class Machine:
    """Gives an engine that speculates on a simulated clock. A plain step takes 1 s."""

    def __init__(self, run, batches, monkeypatch, row_seconds, draft_seconds=None):
        self.now = 0.0
        self.batch, draft_batch = batches
        for batch in batches:
            batch.reset()
        self._take_time(monkeypatch, self.batch, "step", lambda *_: 1)
        self._take_time(monkeypatch, self.batch, "check", lambda _, tokens: 1 + row_seconds * (len(tokens) - 1))
        self._take_time(monkeypatch, draft_batch, "step", lambda *_: draft_seconds)
        draft = DraftModel(draft_batch, tiny.VOCABULARY, CONTEXT) if draft_seconds else None
        speculator = Speculator(self.batch, draft, lambda: self.now)
        self.tally = speculator.tally
        tokenizer = Tokenizer(run / "artifact")
        self.engine, self.plain = Engine(self.batch, tokenizer, speculator), Engine(self.batch, tokenizer)

    def _take_time(self, monkeypatch, batch, name, seconds):
        def timed(*arguments):
            self.now += seconds(*arguments)
            return getattr(Batch, name)(batch, *arguments)

        monkeypatch.setattr(batch, name, timed)

    def speed_up(self, *generations):
        """Asserts that speculation changes no reply, and returns how much quicker it is."""
        began = self.now
        replies = list(self.engine.complete(generations))
        speculating = self.now - began
        for reply, plain in zip(replies, self.plain.complete(generations), strict=True):
            assert dataclasses.replace(reply, reused=0) == dataclasses.replace(plain, reused=0)
        return (self.now - began - speculating) / speculating


@pytest.fixture
def machine(run, batches, monkeypatch):
    return lambda *seconds: Machine(run, batches, monkeypatch, *seconds)


def request(limit=200, temperature=0.0, bias=None, seed=0, **fields):
    sampling = Sampling(temperature=temperature, logit_bias=bias or {}, seed=(seed,))
    fields = {"ignore_eos": True, "top": 2} | fields
    return GenerationRequest(prompt=tiny.tokens(9, seed=seed).tolist(), limit=limit, sampling=sampling, **fields)


def test_the_lookup_continues_the_longest_and_latest_match():
    rng = np.random.default_rng(0)
    for _ in range(300):
        text = rng.integers(0, rng.integers(1, 6), rng.integers(1, 30)).tolist()
        matches = [
            (length, end)
            for end in range(1, len(text))
            for length in range(1, end + 1)
            if text[end - length : end] == text[-length:]
        ]
        extended = list(text)
        for i in range(5 * bool(matches)):
            extended.append(extended[max(matches)[1] + i])
        assert [guess.token for guess in looked_up(np.array(text), 5)] == extended[len(text) :]


@pytest.mark.parametrize("draft_seconds", [None, 0.05])
@pytest.mark.parametrize("temperature", [0.0, 0.3, 3.0])
def test_replies_are_the_same_whichever_guesses_are_right(machine, temperature, draft_seconds):
    fast = machine(0.01, draft_seconds)
    for seed, limit in enumerate((90, 2, 37)):
        fast.speed_up(request(limit, temperature, FEW_TOKENS, seed))
    assert fast.tally.accepted > 10
    assert fast.tally.checked > fast.tally.accepted or not temperature


def test_a_reply_ends_among_right_guesses_at_its_stop_and_at_the_end_of_the_context(machine):
    fast = machine(0.01, 0.05)
    (whole,) = fast.plain.complete([request(60, bias=FEW_TOKENS, temperature=3.0)])
    for start in range(30, 38):
        fast.speed_up(request(60, bias=FEW_TOKENS, temperature=3.0, stops=[whole.text[start : start + 9]]))
    assert fast.speed_up(request(CONTEXT - 8)) > 3


def test_a_reply_speculates_once_the_others_have_ended(machine):
    fast = machine(0.01, 0.05)
    assert fast.speed_up(request(20, seed=1), request(100, seed=2), request(20, seed=3)) > 1.5
    assert fast.tally.steps + fast.tally.accepted < 100


@pytest.mark.parametrize(
    ("row_seconds", "draft_seconds", "generation"),
    [
        (1.2, None, request(370, bias={40: 60.0})),
        (0.2, 1.0, request(370, temperature=0.2)),
        (0.3, None, request(370, temperature=50.0, bias=dict.fromkeys(range(40, 50), 1000.0))),
        (0.3, 0.1, request(370, temperature=50.0)),
    ],
    ids=["dear checks", "a slow draft", "wrong lookups", "a wrong draft"],
)
def test_it_stops_where_it_does_not_pay(machine, row_seconds, draft_seconds, generation):
    assert machine(row_seconds, draft_seconds).speed_up(generation) > 0.95


def test_generate_writes_the_same_with_a_draft(run, capsys):
    flags = ["generate", str(run), "--prompt", "a b a b", "--max-tokens", "24"]
    assert cli.main([*flags, "--no-speculation"]) == 0
    plain = capsys.readouterr().out
    assert cli.main([*flags, "--draft", str(run)]) == 0
    assert capsys.readouterr().out == plain != "\n"


def test_a_draft_with_another_tokenizer_is_refused(run, edited):
    def swap_two_tokens(folder):
        described = json.loads((folder / "tokenizer.json").read_text())
        vocabulary = described["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
        (folder / "tokenizer.json").write_text(json.dumps(described))

    with pytest.raises(InputError, match="2 tokens differ"):
        StoredModel(run, draft=edited(swap_two_tokens))
