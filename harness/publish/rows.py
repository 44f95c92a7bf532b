"""The leaderboard's rows: a run's winner, its peers, and the models of a comparison."""

import contextlib
from typing import Annotated, Literal, Self, cast

import pydantic

from harness.report import MALFORMED, AnySection, Section, reading
from harness.report.pages import wording
from harness.report.pages.tables import one_line
from harness.report.schema.run import MeasuredReport, RunReport
from harness.report.tasks import WINNER
from harness.spec.schema import SELF

Line = Annotated[str, pydantic.AfterValidator(one_line)]
Interval = tuple[float, float] | None

OWN_FORMAT = "harness"
_SHOWN_DIGITS = 6  # Of a hash that tells two things of one name apart.


class Stored(pydantic.BaseModel):
    """A part of an `entry.json`."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)


class Identified(Stored):
    """What belongs to one report. Its hashes are of the canonical JSON."""

    sha256: str = pydantic.Field(pattern="^[0-9a-f]{64}$")  # Of the report as it was given.
    copy_sha256: str | None = None  # Of the site's copy, if that differs.

    @property
    def digests(self) -> list[str]:
        """The hashes of both versions, since a replication of either counts for this report."""
        return [self.sha256, *filter(None, [self.copy_sha256])]


class PassageScore(Stored):
    """A model's mean KL over the kinds of the shipped passages."""

    text: Line
    tokens_sha256: str
    kl: float
    kl_interval: Interval


class Row(Identified):
    """One compressed model's figures, as one report gives them."""

    name: Line
    path: str  # Of its report's folder, from the entry's.
    status: Literal["measured", "planned"]
    model: Line  # The original.
    hardware: Line = ""  # That a run's spec names.
    bits_per_weight: float
    artifact_bytes: int | None  # None if its size is only declared.
    text: Line | None = None
    kl: float | None = None
    kl_interval: Interval = None
    perplexity: float | None = None
    perplexity_interval: Interval = None
    accuracy: float | None = None
    accuracy_interval: Interval = None
    verdict: str | None = None  # On whether it still works.
    tokens_per_second: float | None = None
    device: Line | None = None  # That it was timed on.

    # Entries of 0.1.0 lack the rest.
    is_run: bool = True  # False for a peer and for a model of a comparison.
    format: Line = OWN_FORMAT
    notes: tuple[Line, ...] = ()  # What a reader of its figures must know.
    original_sha256: str | None = None  # Of the original's weights and config.
    tokens_sha256: str | None = None  # Of what `kl` was measured on.
    artifact_sha256: str | None = None
    accuracy_items: Line | None = None  # The tasks, each with its number of items.
    passages: PassageScore | None = None

    @property
    def made_for(self) -> str | None:
        """The spec's hardware, unless that is just the machine of the run."""
        return None if self.hardware.endswith(" x local") else self.hardware or None

    @property
    def text_name(self) -> str:
        """The text's name and size, without its tokens' hash, which differs from one tokenizer to the next."""
        return (self.text or "").removesuffix(f" ({short(self.tokens_sha256 or '')})")

    def on_passages(self) -> Self | None:
        """Returns the row with its KL on the shipped passages, if it has that as well as its KL on a text."""
        if not self.passages or self.passages.tokens_sha256 == self.tokens_sha256:
            return None
        return self.model_copy(update=dict(self.passages) | {"perplexity": None, "perplexity_interval": None})


def short(digest: str) -> str:
    """Returns as much of a hash as is shown."""
    return digest[:_SHOWN_DIGITS]


def of_run(report: RunReport, place: Section) -> list[Row]:
    """Returns the row of a run's winner, and then its peers'. `place` has the `name`, the `path` and the hashes."""
    plan = report["plan"]
    shared = place | {"status": report["status"], "model": report["spec"]["model"]["source"]}
    winner = {
        "hardware": f"{len(plan['device_bytes'])} x {plan['device']}",
        "bits_per_weight": report["size"]["bits_per_weight"],
        "artifact_bytes": report["size"]["artifact_bytes"],
    }
    if report["status"] == "planned":
        return [Row.model_validate(shared | winner)]
    shared |= {"original_sha256": _original_digest(report.get("model")), **_evaluation_text(report)}
    winner |= {
        **_scores(report["quality"]),
        **_accuracy(report, WINNER),
        "artifact_sha256": report["size"]["artifact_sha256"],
        "tokens_per_second": report["speed"]["decode_tokens_per_second"],
        "device": _timed_device(report),
        "notes": ["It is scored through its packed KV cache."] if "cache" in report else [],
    }
    peers = (_files(peer) | _scores(peer) | _accuracy(report, peer["name"]) for peer in report["peers"])
    return [Row.model_validate(shared | values) for values in (winner, *peers)]


def of_comparison(comparison: AnySection, digests: Section) -> list[Row]:
    """Returns a row for each model of a comparison."""
    original = comparison["original"]
    shared = digests | {"path": "", "status": "measured", "model": original["name"]}
    shared["original_sha256"] = _original_digest(original)
    text = comparison["text"]
    return [
        Row.model_validate(shared | _files(model) | _scores(model) | (_text(text) if text else _passages(model)))
        for model in comparison["models"]
    ]


def _original_digest(original: object) -> str | None:
    """Returns one hash for the files that decide an original's outputs, or None if the report does not list them."""
    with contextlib.suppress(*MALFORMED):
        by_file = cast(Section, original)["sha256"]
        if weights := sorted(digest for name, digest in by_file.items() if name.endswith(".safetensors")):
            return reading.digest({"config": by_file.get("config.json"), "weights": weights})
    return None


def _text(text: AnySection) -> Section:
    digest = text.get("tokens_sha256")
    label = f"{text['name']}, {text['windows']} x {text['window']}"
    return {"text": f"{label} ({short(digest)})" if digest else label, "tokens_sha256": digest}


def _evaluation_text(report: MeasuredReport) -> Section:
    text = report["data"]["evaluation"]
    if text["name"] != SELF:
        return _text(text)
    name = "the public mixture" if wording.has_stand_in_text(report) else "the model's own text"
    return _text({**text, "name": name})


def _passages(model: AnySection) -> Section:
    digest = model["passages"]["tokens_sha256"]
    return {
        "text": f"{len(model['passages']['kl'])} shipped passages ({short(digest)})",
        "tokens_sha256": digest,
        "kl": model["mean_kind_kl"],
        "kl_interval": model["mean_kind_kl_interval"],
    }


def _scores(model: AnySection) -> Section:
    return {
        **{key: model.get(key) for key in ("kl", "kl_interval", "perplexity", "perplexity_interval")},
        "verdict": model["verdict"]["level"] if "verdict" in model else None,
        "passages": _passages(model) if "passages" in model else None,
    }


def _files(model: AnySection) -> Section:
    """Describes the files of a peer, or of a comparison's model. One of our artifacts has the hash that its run has."""
    digests = sorted(model["sha256"].values())
    return {
        "is_run": False,
        "name": model["name"],
        "format": model.get("format", "not recorded"),
        "notes": model.get("notes", ()),
        "bits_per_weight": model["bits_per_weight"],
        "artifact_bytes": model.get("file_bytes"),
        "artifact_sha256": digests[0] if len(digests) == 1 else reading.digest({"files": digests}),
    }


def _accuracy(report: MeasuredReport, name: str) -> Section:
    for scored in report["tasks"]["models"] if "tasks" in report else ():
        if scored["name"] == name:
            items = ", ".join(f"{count:,} of {task}" for task, count in sorted(report["tasks"]["items"].items()))
            return {"accuracy": scored["mean"], "accuracy_interval": scored["mean_interval"], "accuracy_items": items}
    return {}


def _timed_device(report: MeasuredReport) -> str | None:
    name = report["speed"].get("device_name")
    count = report["speed"].get("devices", 1)
    return f"{count} x {name}" if name and count > 1 else name
