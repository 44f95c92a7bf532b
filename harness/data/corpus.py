"""The texts that a spec names, as a model's tokens. They need its tokenizer, and none of its weights."""

import dataclasses
import functools
import importlib.resources
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from harness import progress
from harness.data import VERSION, files, rows, stretches, tokenizing, windows
from harness.data.sources import Source, locate
from harness.errors import InputError
from harness.models import source as model_files
from harness.models.tokenizer import Tokenizer
from harness.quantities import GIB
from harness.spec import SELF, Spec
from harness.workspace import store
from harness.workspace.arrays import Arrays

OTHER_WINDOWS = 4
_LONGEST = 32 * GIB  # Characters, once unpacked.
# Some chat templates write today's date, and a run must give the same tomorrow.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format | replace('%Y', '2025') | replace('%m', '01') | replace('%d', '01')"
    " | replace('%B', 'January') | replace('%b', 'Jan') }}{% endmacro %}"
)
_SAMPLE = str(importlib.resources.files(__package__) / "technical.txt")


def names(spec: Spec) -> dict[str, str]:
    """What the spec gives for each role."""
    data = spec.data
    return {
        "calibration": data.calibration,
        "evaluation": data.evaluation,
        "other": data.other or _SAMPLE,
        "long": data.long or data.evaluation,
    }


def located(spec: Spec, version: int = VERSION) -> dict[str, Source]:
    """By role, but for those that the model writes."""
    return {role: locate(name, role, version) for role, name in names(spec).items() if name != SELF}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Corpus:
    spec: Spec
    workspace: store.Workspace
    model: Path  # The folder with the tokenizer.
    vocabulary: int
    context: int = 2  # The length of long windows.
    version: int = VERSION  # Of the rules for reading. Only a replication asks for an older one.

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model)

    @functools.cached_property
    def sources(self) -> dict[str, Source]:
        return located(self.spec, self.version)

    def name(self, role: str) -> str:
        return self.sources[role].name if role in self.sources else SELF

    def where(self, role: str) -> str:
        return self.sources[role].where if role in self.sources else SELF

    def digest(self, role: str) -> str | None:
        return self.sources[role].digest(self.workspace) if role in self.sources else None

    def key(self, role: str) -> store.Key | None:
        """That of a role's tokens."""
        if role not in self.sources:
            return None
        paths = (self.model / name for name in model_files.SUPPORT_FILES)
        tokenizer = [self.workspace.file_digest(path) for path in paths if path.is_file()]
        formats = [files.suffix(path) for path in self.sources[role].files.values()]
        return store.key("tokens", 2, tokenizer, self.digest(role), formats, self.spec.data.columns)

    def _stored(self, role: str, name: str) -> np.ndarray:
        key = self.key(role)
        assert key is not None
        if not self.workspace.has(key):
            self.workspace.put(key, self._tokenized(self.sources[role]))
        return self.workspace.get(key, [name])[name]

    def _tokenized(self, source: Source) -> Arrays:
        """The first pass finds any bad row, and the `facts`: the length, then which named columns are there."""
        reading = rows.Reading(self.spec.data.columns)
        paths, length = list(source.files.values()), 0
        for piece in files.pieces(progress.track(paths, f"Reading {source.name}"), reading):
            if (length := length + len(piece)) > _LONGEST:
                raise InputError(f"{source.where} has over {_LONGEST:,} characters, which is the limit. Give a part.")
        if not length:
            raise InputError(f"{source.where} holds no text. Give one that has some, or 'self' for generated text.")
        if self.tokenizer.backend.chat_template:
            reading = dataclasses.replace(reading, chat=self._conversation)
        tokens = tokenizing.tokens(tokenizing.sample(files.pieces(paths, reading), length), self.tokenizer.encode)
        if tokens.max(initial=0) >= self.vocabulary:
            raise InputError(
                f"The tokenizer gives tokens for {source.where} that the model lacks. Use the model's own tokenizer."
            )
        windows.cut(tokens, self.spec.evaluation.window, source.where)  # Refuses a text of a few tokens.
        return {"tokens": tokens, "facts": np.array([length, *reading.met()])}

    def _conversation(self, messages: rows.Messages) -> str:
        backend = self.tokenizer.backend
        try:
            template = _FIXED_DATE + backend.get_chat_template()
            return backend.apply_chat_template(messages, chat_template=template, tokenize=False)
        except Exception as error:  # A template is a program, run in Jinja's sandbox.
            raise InputError(f"the model's chat template refuses these messages ({error}). Correct the row.") from None

    def tokens(self, role: str) -> np.ndarray:
        return self._stored(role, "tokens")

    def pool(self, role: str) -> np.ndarray:
        """All of a text's windows."""
        return windows.cut(self.tokens(role), self.spec.evaluation.window, self.where(role))

    def held_out(self, written: Mapping[str, np.ndarray]) -> Arrays:
        """The windows that calibration must not see, by role: of the named texts, and of some that were written."""
        found = {}
        for role, count in (("evaluation", self.spec.evaluation.windows), ("other", OTHER_WINDOWS)):
            if role in self.sources or role in written:
                pool = self.pool(role) if role in self.sources else written[role]
                found[role] = pool[windows.spaced(len(pool), count)]
        if self.spec.long_windows and "long" in self.sources:
            found["long"] = stretches.spread(self.tokens("long"), self.spec.long_windows, self.context)
        return found

    def shared(self, calibration: np.ndarray, held_out: Mapping[str, np.ndarray]) -> np.ndarray:
        """Which calibration windows overlap held-out ones. Two at least must not."""
        found = np.zeros(len(calibration), bool)
        for role, part in held_out.items():
            found |= windows.overlapping(calibration, part)
            if (~found).sum() < 2:
                raise InputError(
                    f"The calibration text ({self.where('calibration')}) is all but the same as the {role} text "
                    f"({self.where(role)}), which must be unseen. Give different texts, such as another in "
                    f"c.data.{role}."
                )
        return found

    def misleads(self, calibration: np.ndarray, can_write: bool) -> bool:
        """Whether the model's own text has to take the named one's place."""
        if (repetitive := windows.is_repetitive(calibration)) and not can_write:
            raise InputError(f"{self.where('calibration')} only repeats a few tokens. Give varied text.")
        return repetitive

    def check(self, can_write: bool) -> None:
        """Finds what is wrong with the named texts, and says at once if they overlap."""
        met = np.any([self._stored(role, "facts")[1:] for role in self.sources], axis=0)
        if absent := [name for name, is_met in zip(self.spec.data.columns, met, strict=True) if not is_met]:
            raise InputError(f"None of the texts has a column {absent[0]!r}. Correct c.data.columns.")
        if "calibration" not in self.sources or self.misleads(pool := self.pool("calibration"), can_write):
            return
        if count := self.shared(pool, self.held_out({})).sum():
            progress.say(overlap_note(count))

    def notes(self) -> list[str]:
        """On what was left unread."""
        notes = []
        for role, source in self.sources.items():
            if source.skipped:
                notes.append(f"{source.skipped} files of {source.name} were passed over, as notices or not text.")
            if (length := self._stored(role, "facts")[0]) > tokenizing.WHOLE:
                notes.append(f"{source.name} has {length:,} characters, so evenly spaced parts of it were read.")
        return list(dict.fromkeys(notes))


def overlap_note(count: int) -> str:
    return f"{count} windows of the calibration text overlap held-out text, and were left out."
