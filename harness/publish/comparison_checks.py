"""The type of a `comparison.json`, and the checks that its figures follow from its own scores."""

from collections.abc import Iterator
from typing import Annotated, NotRequired

import pydantic
from typing_extensions import TypedDict

from harness.compare import result
from harness.replicate.pairs import Pair, compare_keys
from harness.replicate.result import Check
from harness.report import Section, kinds, sections
from harness.report.schema.quality import PassageScores, WindowScores


class _Original(TypedDict):
    name: str
    bytes: pydantic.PositiveInt
    sha256: dict[str, str]


class _Text(TypedDict):
    name: str
    windows: int
    window: int
    notes: list[str]
    tokens_sha256: NotRequired[str]


class _Model(TypedDict):
    name: str
    format: str
    bits_per_weight: pydantic.PositiveFloat
    file_bytes: pydantic.PositiveInt | None
    schemes: dict[str, float]
    notes: list[str]
    sha256: dict[str, str]
    passages: PassageScores
    windows: NotRequired[WindowScores]


class Comparison(TypedDict):
    """The parts of a comparison that were measured or counted. The rest follows from these."""

    original: _Original
    text: _Text | None
    models: Annotated[list[_Model], pydantic.Field(min_length=1)]


def is_comparison(document: object) -> bool:
    """Tells a comparison's JSON from a run's or a study's."""
    return isinstance(document, dict) and "original" in document and not {"spec", "kind"} & document.keys()


def against_scores(comparison: Section) -> Iterator[Check]:
    """Works out each model's figures, the front and the pairs again, and checks that all had the same passages."""
    text = comparison["text"]
    models = comparison["models"]
    for model in models:
        name = f"models[{model['name']}]"
        found: Section = {**kinds.section(model["passages"])}
        if text:
            found |= sections.on_text(model["windows"])
            yield from compare_keys("text", text, {"windows": len(model["windows"]["kl"])})
        else:
            found |= {"kl": found["mean_kind_kl"], "kl_interval": found["mean_kind_kl_interval"]}
            found |= dict.fromkeys(("windows", "perplexity", "perplexity_interval"))
        yield from compare_keys(name, model, found)
        same_passages = {key: models[0]["passages"][key] for key in ("tokens_sha256", "kind")}
        yield from compare_keys(f"{name}.passages", model["passages"], same_passages)
    paired = result.add_comparisons({"models": models})
    yield from Pair.of(models, paired["models"], "arithmetic", "models").column("front").same()
    yield from Pair.of(comparison.get("pairs"), paired["pairs"], "arithmetic", "pairs").same()
