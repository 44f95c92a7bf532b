"""A run's disjoint texts: calibration, search, evaluation, and one of another kind."""

import dataclasses
import functools
import importlib.resources
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from harness.data import files, generated, pinned, stretches, windows
from harness.errors import InputError
from harness.models.decoder import Decoder
from harness.models.tokenizer import Tokenizer
from harness.spec import SELF, Spec
from harness.workspace import store
from harness.workspace.arrays import Arrays, select

OTHER_WINDOWS = 4
_LONG_WINDOWS = {"calibration": 2, "search": 1}
_HAYSTACK_TOKENS = 2**18
_WRITTEN = "written"  # Before a role, in a stored choice of windows: what the model wrote for it.
_SAMPLE = Path(str(importlib.resources.files(__package__) / "technical.txt"))


@dataclasses.dataclass(frozen=True)
class Text:
    name: str  # A file's name without its folder, a pinned text's name, or "self".
    sha256: str | None  # Of the file.
    windows: np.ndarray  # [count, length] tokens
    generated: np.ndarray  # Further windows, which the model wrote.

    @property
    def mixed(self) -> np.ndarray:
        return np.concatenate([self.windows, self.generated])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Texts:
    calibration: Text
    search: Text
    evaluation: Text
    other: Text
    notes: tuple[str, ...]
    written: Arrays  # By role: all of the model's own text that these were chosen from.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongTexts:
    """Windows as long as the context, where the texts allow."""

    calibration: Text
    search: Text
    evaluation: Text  # It may have no windows.
    haystack: np.ndarray  # Tokens of the evaluation's source, for retrieval. They do not depend on `long_windows`.
    notes: tuple[str, ...]
    written: Arrays


def sources(spec: Spec) -> dict[str, str]:
    return {
        "calibration": spec.data.calibration,
        "evaluation": spec.data.evaluation,
        "other": spec.data.other or str(_SAMPLE),
    }


def locate(source: str) -> Path:
    """A text's file, given its path or a pinned text's name."""
    return pinned.fetch(source) if source in pinned.TEXTS else Path(source)


def check(spec: Spec) -> None:
    """Reads the named files, so that a bad one is found before any long work."""
    for source in {*sources(spec).values(), spec.data.long or SELF} - {SELF}:
        files.read(locate(source))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Library:
    """Gives a model's texts as windows of its tokens."""

    spec: Spec
    workspace: store.Workspace
    model: store.Key
    vocabulary: int
    tokenizer: Tokenizer
    load_writer: Callable[[], Decoder]  # Called only if text has to be generated.
    can_write: bool
    context: int = 2  # The length of long windows.
    recorded: Mapping[str, np.ndarray] | None = None  # An earlier run's `written`. With it, nothing is sampled.

    def texts(self) -> Texts:
        spec, named = self.spec, sources(self.spec)
        digests = {role: None if s == SELF else self.workspace.file_digest(locate(s)) for role, s in named.items()}
        counts = {
            "calibration": spec.data.calibration_windows,
            "search": spec.data.search_windows,
            "evaluation": spec.evaluation.windows,
        }
        suffixes = {role: "" if s == SELF else locate(s).suffix.lower() for role, s in named.items()}
        given = [self.model, digests, suffixes, counts, spec.evaluation.window, spec.seed, self.recorded]
        key = store.key("texts", 4, *given, *self._long_identity if spec.long_windows else ())
        chosen = self.workspace.arrays(key, lambda: self._choose(named, counts))

        notes = [
            f"The {role} text gave only {chosen[role].size} of the {count * spec.evaluation.window} tokens asked for."
            for role, count in counts.items()
            if chosen[role].size < count * spec.evaluation.window
        ]
        if dropped := int(chosen["dropped"][0]):
            notes.append(f"{dropped} windows of the calibration text overlap held-out text, and were left out.")
        if chosen["replaced"][0]:
            notes.append("The calibration text only repeats a few tokens, so the model's own text took its place.")
            named["calibration"], digests["calibration"] = SELF, None
        origin = {role: role for role in named} | {"search": "calibration"}
        written, mixed_in = select(chosen, _WRITTEN), Arrays()
        if spec.data.mixed_in and self.can_write and named["calibration"] != SELF:
            written["calibration"] = self._written("calibration", spec.data.mixed_in)
            mixed_in = self._mixed_in(chosen, written["calibration"])
        if spec.data.mixed_in and not self.can_write:
            notes.append("The model is too large to write text here, so none was added to the calibration text.")
        texts = {
            role: Text(Path(named[of]).name, digests[of], chosen[role], mixed_in.get(role, chosen[role][:0]))
            for role, of in origin.items()
        }
        return Texts(**texts, notes=tuple(notes), written=written)

    @property
    def _long_source(self) -> str:
        return self.spec.data.long or self.spec.data.evaluation

    @property
    def _long_identity(self) -> tuple[str | None, str | None, int, int]:
        """What decides the long evaluation windows. The file's digest comes first."""
        path = None if self._long_source == SELF else locate(self._long_source)
        digest, suffix = (self.workspace.file_digest(path), path.suffix.lower()) if path else (None, None)
        return digest, suffix, self.context, self.spec.long_windows

    @functools.cached_property
    def _long_tokens(self) -> np.ndarray:
        """Of a named long text."""
        tokens = self._tokens(locate(self._long_source))
        windows.cut(tokens, self.context, self._long_source)  # Refuses a text of a few tokens.
        return tokens

    def long(self, texts: Texts) -> LongTexts:
        spec, source, context, (digest, *_) = self.spec, self._long_source, self.context, self._long_identity
        short = [(text.sha256, text.mixed) for text in (texts.calibration, texts.search, texts.evaluation, texts.other)]
        key = store.key("long texts", 3, self.model, self._long_identity, short, spec.seed, self.recorded)
        chosen = self.workspace.arrays(key, lambda: self._choose_long(texts, source, context))

        origins = dict.fromkeys(_LONG_WINDOWS, (texts.calibration.name, texts.calibration.sha256))
        origins["evaluation"] = Path(source).name, digest
        wanted, found, notes = _LONG_WINDOWS | {"evaluation": spec.long_windows}, {}, []
        for role, count in wanted.items():
            its = chosen.get(role, np.empty((0, context), np.int32))
            found[role] = Text(*origins[role], its, its[:0])
            if count and (digest is None if role == "evaluation" else chosen["joined"][0]):
                notes.append(f"The long {role} text is short windows joined, so little in it depends on distant text.")
            if its.size < count * context:
                have, length = its.shape
                notes.append(f"The long {role} text gave {have} x {length} tokens, not {count} x {context}.")
        return LongTexts(**found, haystack=chosen["haystack"], notes=tuple(notes), written=select(chosen, _WRITTEN))

    def _choose_long(self, texts: Texts, source: str, context: int) -> Arrays:
        spec, short, count = self.spec, texts.calibration.windows.shape[1], sum(_LONG_WINDOWS.values())
        written = Arrays()
        if source != SELF:
            tokens = self._long_tokens
        elif self.can_write:
            written[f"{_WRITTEN}.evaluation"] = own = self._written("evaluation", spec.evaluation.windows)
            tokens = own.ravel()
        else:
            tokens = texts.evaluation.windows.ravel()
        evaluation = stretches.spread(tokens, spec.long_windows, context)
        held_out, found = [evaluation, texts.evaluation.windows, texts.other.windows], None
        if texts.calibration.sha256:
            pool = self._tokens(locate(spec.data.calibration))
            found = stretches.unseen(pool, count, context, min(2 * short, context), held_out)
        if found is not None:
            chosen = dict(zip(_LONG_WINDOWS, np.split(found, [_LONG_WINDOWS["calibration"]]), strict=True))
        else:
            chosen = {}
            for role, its_count in _LONG_WINDOWS.items():
                parts = getattr(texts, role).mixed
                if not len(parts := parts[~stretches.shared(parts, [evaluation])]):
                    raise InputError(
                        f"The {role} text ({spec.data.calibration}) is all but the same as the long evaluation text "
                        f"({source}), which must be unseen. Name another text in c.data.long."
                    )
                chosen[role] = stretches.joined(parts, its_count, context)
        haystack = stretches.middle(tokens, min(_HAYSTACK_TOKENS, len(tokens) * 7 // 8))
        chosen |= {"haystack": haystack, "joined": np.array([found is None])} | written
        return chosen | ({"evaluation": evaluation} if len(evaluation) else {})

    def _mixed_in(self, chosen: Arrays, written: np.ndarray) -> Arrays:
        """The model's own text, shared between calibration and search in proportion."""
        data, length = self.spec.data, chosen["calibration"].shape[1]
        written = written[:, : written.shape[1] // length * length].reshape(
            -1, length
        )  # A short text has short windows.
        for role in ("evaluation", "other"):
            written = written[~windows.overlapping(written, chosen[role])] if len(written) else written
        search = round(len(written) * data.search_windows / (data.calibration_windows + data.search_windows))
        return {"search": written[:search], "calibration": written[search:]}

    @functools.cached_property
    def _writer(self) -> Decoder:
        return self.load_writer()

    def _choose(self, named: dict[str, str], counts: dict[str, int]) -> Arrays:
        wanted = {
            "calibration": counts["calibration"] + counts["search"],
            "evaluation": counts["evaluation"],
            "other": OTHER_WINDOWS,
        }
        pools = {
            role: self._written(role, wanted[role]) if named[role] == SELF else self._read(locate(named[role]))
            for role in sorted(named, key=lambda role: named[role] == SELF)  # Files first: they can fail.
        }
        replaced = named["calibration"] != SELF and windows.is_repetitive(pools["calibration"])
        if replaced:
            if not self.can_write:
                raise InputError(f"{named['calibration']} only repeats a few tokens. Give varied text.")
            pools["calibration"] = self._written("calibration", wanted["calibration"])
        held_out = {
            role: pools[role][windows.spaced(len(pools[role]), wanted[role])] for role in ("evaluation", "other")
        }
        shared, unseen = np.zeros(len(pools["calibration"]), bool), dict(held_out)
        if self.spec.long_windows and self._long_source != SELF:
            unseen["long"] = stretches.spread(self._long_tokens, self.spec.long_windows, self.context)
            named = named | {"long": self._long_source}
        for role, part in unseen.items():
            shared |= windows.overlapping(pools["calibration"], part)
            if (~shared).sum() < 2:
                raise InputError(
                    f"The calibration text ({named['calibration']}) is all but the same as the {role} text "
                    f"({named[role]}), which must be unseen. Give different texts, such as another in c.data.{role}."
                )
        calibration, search = windows.split(pools["calibration"][~shared], counts["calibration"], counts["search"])
        workarounds = {"dropped": np.array([shared.sum()]), "replaced": np.array([replaced])}
        own = [role for role in pools if named[role] == SELF or (role == "calibration" and replaced)]
        written = {f"{_WRITTEN}.{role}": pools[role] for role in own}
        return held_out | {"calibration": calibration, "search": search} | workarounds | written

    def _tokens(self, path: Path) -> np.ndarray:
        tokens = np.array(self.tokenizer.encode(files.read(path)), np.int32)
        if tokens.max(initial=0) >= self.vocabulary:
            raise InputError(
                f"The tokenizer gives tokens for {path} that the model lacks. Use the model's own tokenizer."
            )
        return tokens

    def _read(self, path: Path) -> np.ndarray:
        return windows.cut(self._tokens(path), self.spec.evaluation.window, str(path))

    def _written(self, role: str, count: int) -> np.ndarray:
        window, seed, batches = self.spec.evaluation.window, self.spec.seed, -(-count // generated.BATCH)
        if self.recorded is not None:
            tokens = self.recorded.get(role, np.empty(0))
            if tokens.shape != (count, window) or not 0 <= tokens.min() <= tokens.max() < self.vocabulary:
                raise InputError(f"The report lacks the {count} x {window} tokens of {role} text that the model wrote.")
            return tokens

        def batch(number: int) -> Arrays:
            rng = np.random.default_rng([seed, number, *role.encode()])
            title = f"Writing the {role} text ({number + 1}/{batches})"
            return {"tokens": generated.write(self._writer, self.tokenizer.start_token, window, rng, title)}

        keys = [store.key("written", 2, self.model, role, window, seed, number) for number in range(batches)]
        parts = [self.workspace.arrays(key, functools.partial(batch, n))["tokens"] for n, key in enumerate(keys)]
        return np.concatenate(parts)[:count]
