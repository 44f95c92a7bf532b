"""The spec: its defaults, its checks and its typed form.

A spec file starts from `defaults()`. `check` turns the result into a frozen `Spec`, which is all
that the rest of the program sees. The string under a field is its description in docs/spec.md:
run scripts/update_docs.py after changing one.
"""

import types
import typing
from collections.abc import Callable
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

import pydantic
from ml_collections import config_dict
from pydantic import AfterValidator, BeforeValidator, Field

from harness.common.errors import InputError, choices
from harness.common.quantities import parse_duration, parse_size

__all__ = ["Spec", "check", "defaults"]

SELF = "self"
PINNED_TEXTS = ("wikitext2-valid", "wikitext2-test", "pride-and-prejudice")  # Names, where a text is otherwise a path.
BUILT_IN_TASKS = ("arc_easy", "piqa", "lambada", "gsm8k", "ifeval")
HUB_TEXT = "hf://datasets/"  # How the address of a data set on the hub starts.
HUB_ID = r"[A-Za-z0-9][\w.-]{0,95}/[A-Za-z0-9][\w.-]{0,95}"
NO_LLM = "none"
CONFIG_OWNER = "_name_or_path"  # The key in which transformers notes whose config it is.
_USUAL_VARIANTS = 12
_USUAL_CACHES = 40
_USUAL_LONG_WINDOWS = 4
_USUAL_CONTEXTS = 2

Objective = Literal["kl", "decode_speed", "size", "long_context"]
ProposerName = Literal["graph", "llm", "random"]
Target = Literal["harness", "vllm", "llama.cpp", "exllamav3"]
DeviceKind = Literal["gpu", "cpu", "mac"]
PaperClaim = Literal["MoE-Salient-AQ", "Q-Enhance", "Deployment"]
Metric = Literal[
    "kl", "other_kl", "long_kl", "perplexity", "accuracy", "relative_accuracy", "retrieval", "size", "speed"
]
PAPER_CLAIMS: tuple[PaperClaim, ...] = typing.get_args(PaperClaim)
_MOST_CLAIMS = 64


def _typed_as_text(parse: Callable[[str], float]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def _address(text: str) -> str:
    try:
        return str(pydantic.HttpUrl(text))
    except pydantic.ValidationError:
        raise ValueError("this is not an address such as 'http://localhost:8080/v1'") from None


def _names(given: Any) -> Any:
    """Splits names at commas and spaces, and drops repeats.

    On the command line, `a,b` arrives as a single name, and nothing as an empty one.
    """
    if not isinstance(given, tuple | list) or not all(isinstance(name, str) for name in given):
        return given
    return tuple(dict.fromkeys(" ".join(given).replace(",", " ").split()))


def is_recipe_file(name: str) -> bool:
    """Whether a recipe's name is the path of a file, and not the name of a shipped one."""
    return name.lower().endswith((".json", ".py"))


def is_method_file(name: str) -> bool:
    """Whether a recipe's name is that of a method in Python."""
    return name.lower().endswith(".py")


def recipe_name(name: str) -> str:
    """Returns what a report calls a recipe: a file's name without its folder."""
    return PurePath(name).name if is_recipe_file(name) else name


def _recipes(given: Any) -> Any:
    """Does `_names`, but keeps a file's path whole if it has spaces."""
    if not isinstance(parts := _with_commas(given), tuple) or not all(isinstance(part, str) for part in parts):
        return given
    return tuple(dict.fromkeys(name for part in parts for name in ([part] if is_recipe_file(part) else part.split())))


def _with_commas(given: Any) -> Any:
    """Splits names at commas only, for names that may hold spaces, and drops repeats."""
    if not isinstance(given, tuple | list) or not all(isinstance(name, str) for name in given):
        return given
    return tuple(dict.fromkeys(filter(None, map(str.strip, ",".join(given).split(",")))))


Size = Annotated[int, Field(gt=0), _typed_as_text(parse_size)]
Bandwidth = Annotated[int, Field(gt=0), _typed_as_text(lambda text: parse_size(text.removesuffix("/s")))]
Duration = Annotated[float, Field(gt=0), _typed_as_text(parse_duration)]
Name = Annotated[str, Field(min_length=1)]
Url = Annotated[str, AfterValidator(_address)]
Windows = Annotated[int, Field(ge=1, le=65_536)]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)


_Checked = typing.TypeVar("_Checked", bound=_Section)


class Model(_Section):
    source: Name
    """A hub id or a folder."""
    revision: Name | None = None
    """A hub branch, tag or commit. By default the latest."""
    config: dict[str, Any] | None = None
    """The keys of the model's `config.json`, so that planning needs no network."""


class Hardware(_Section):
    device: Name = "local"
    """`local` is this machine's first NVIDIA GPU, or else its CPU. Or a catalogue device, or a name of your own."""
    count: Annotated[int, Field(ge=1, le=1024)] = 1
    """The devices that the model is sharded over. On a machine with fewer, it runs on one."""
    memory: Size | None = None
    """The memory of a device of your own, or a correction to the catalogue's."""
    bandwidth: Bandwidth | None = None
    """The same for its memory bandwidth."""
    kind: DeviceKind | None = None
    """What a device of your own is."""
    cores: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The cores of a server of the catalogue, or of a `cpu` or a `mac` of your own, which has 8 by default."""

    @pydantic.model_serializer(mode="wrap")
    def _without_unset_description(self, serialize: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omits `kind` and `cores` while they are unset, so that they change no stored key of such a spec."""
        return {
            key: value for key, value in serialize(self).items() if value is not None or key not in ("kind", "cores")
        }


class Workload(_Section):
    context: Annotated[int, Field(ge=1, le=2**24)] | None = None
    """Tokens of KV cache for each sequence. By default 4,096, or the model's limit if less."""
    batch: Annotated[int, Field(ge=1, le=65_536)] = 1
    """Sequences at a time."""


class Budget(_Section):
    memory: Size | None = None
    """For each device: weights, KV cache, activations and runtime. By default all of the device's."""
    bits_per_weight: Annotated[float, Field(gt=0, le=64)] | None = None
    """All stored bits of the layers' matrices, over their weights. By default as memory allows, up to 8-bit codes. If
    memory allows less, it decides, and a note says so."""
    embedding_bits: Literal[2, 3, 4, 5, 6, 7, 8, 16] = 8
    """The bits of the embedding and the head; 16 leaves them as floats. Without `bits_per_weight` it is a ceiling."""
    decode_speed: Annotated[float, Field(gt=0)] | None = None
    """A floor on the predicted tokens/s with the context half full. A note says if the measured speed is lower."""
    kl: Annotated[float, Field(gt=0)] | None = None
    """Asks for the smallest model whose KL on its worst kind of text is no higher. `size` becomes the first
    objective."""
    kv_bits: Annotated[float, Field(gt=0, le=16)] | None = None
    """Quantizes the KV cache: the most bits for each value of a full cache, with every byte counted. 16 keeps it as
    is."""
    time: Duration | None = None
    """For the whole run, with the download. The plan turns it into recorded amounts of tuning, swaps and evaluations,
    so only a dry run reads a clock. The search gets at least half of the spare time, if it can use that."""
    cache: Size = Field(default=typing.cast(int, "20 GiB"))
    """What the workspace keeps of earlier runs' entries."""


class Data(_Section):
    calibration: Name = SELF
    """The text for calibration and search. `self` is the model's answers to shipped prompts of every kind."""
    evaluation: Name = SELF
    """The text for the report's KL and perplexity."""
    other: Name | None = None
    """Text of another kind, scored on up to 4 windows. By default a technical sample that ships with harness."""
    long: Name | None = None
    """The text on which long contexts are measured. By default the evaluation text."""
    columns: Annotated[tuple[Name, ...], BeforeValidator(_with_commas)] = ()
    """The columns that hold the text in tables and JSON, if not the usual ones."""
    calibration_windows: Windows = 64
    """Windows for the Hessians. An MoE with many experts needs more."""
    search_windows: Windows = 16
    """Further windows of the calibration text, for the profile and the search."""
    generated_windows: Annotated[int, Field(ge=0, le=65_536)] | None = None
    """Windows of the default calibration that are added to a named one. By default a quarter of
    `calibration_windows`."""

    @property
    def written_roles(self) -> list[str]:
        """The roles whose text the model must write itself. For calibration, public text can stand in."""
        return [role for role in ("evaluation", "other") if getattr(self, role) == SELF]

    @property
    def mixture_windows(self) -> int:
        """The windows of the default calibration mix that the calibration and search texts take."""
        return self.calibration_windows + self.search_windows if self.calibration == SELF else self.mixed_in

    @property
    def mixed_in(self) -> int:
        """The windows of the model's own text beside a named calibration text, so that no one domain dominates."""
        if self.calibration == SELF:
            return 0
        return self.calibration_windows // 4 if self.generated_windows is None else self.generated_windows


class Evaluation(_Section):
    window: Annotated[int, Field(ge=8, le=32_768)] = 512
    """Tokens in a window, for all the texts."""
    windows: Annotated[Windows, Field(ge=2)] = 16
    """Windows of the evaluation text."""
    passages: Annotated[int, Field(ge=0, le=1024)] = 16
    """The most shipped passages of each kind of text; 16 takes all. With 0 there is no verdict and there are no
    answers, and `budget.kl` bounds only the search text's KL."""
    answers: Annotated[int, Field(ge=0, le=1024)] = 24
    """The most checked prompts that the original and the quantized model answer; 24 takes all."""
    baselines: Annotated[tuple[Name, ...], BeforeValidator(_recipes)] = ("rtn", "gptq")
    """Recipes to measure beside the winner, named as `search.start` is. Each costs a packed copy of the model."""
    tasks: Annotated[tuple[Name, ...], BeforeValidator(_names)] = ()
    """Tasks to score: `arc_easy`, `piqa`, `lambada`, `gsm8k`, `ifeval`, or any of lm-evaluation-harness's."""
    task_items: Annotated[int, Field(ge=2)] | None = None
    """Items of each task, as a fixed random sample. By default all."""
    long_windows: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Windows of `workload.context` tokens, for KL by position. By default 4 under `long_context`, else 0."""
    retrieval_contexts: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Retrieval contexts at each of three lengths. By default 2 under `long_context`, else 0."""
    cache_alone: bool = False
    """Also scores each packed KV cache with the original's weights."""
    peers: tuple[Name, ...] = ()
    """Other quantizations of the model to score beside ours, named as for `harness compare`."""

    @property
    def named_baselines(self) -> dict[str, str]:
        """Each of `baselines`, by its name in a report."""
        return {recipe_name(given): given for given in self.baselines}


class Search(_Section):
    evaluations: Annotated[int, Field(ge=0, le=100_000)] = 100
    """New candidates to score; 0 applies `search.start` as it is. Raise it to continue a search."""
    start: Name = "default"
    """The recipe that the search starts from: a shipped one, a `.json` file, or a method's `.py` file."""
    proposers: Annotated[tuple[ProposerName, ...], Field(min_length=1), BeforeValidator(_names)] = ("graph", "llm")
    """What proposes candidates."""
    population: Annotated[int, Field(ge=1, le=1024)] = 6
    """The candidates that can be parents."""
    finalists: Annotated[int, Field(ge=1, le=64)] = 2
    """Candidates that are packed as drafts and measured against the start."""
    swaps: Annotated[int, Field(ge=0, le=16)] = 4
    """Measured moves of bits between groups of matrices. They also run when `evaluations` is 0."""
    trials: Annotated[int, Field(ge=0, le=16)] = 0
    """How many of the evaluations go to edits that only a packed model can judge."""
    variants: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Kernel variants to autotune for each costly matmul. By default 12 if `decode_speed` is an objective or has a
    floor, else 0."""
    caches: Annotated[int, Field(ge=0, le=4096)] | None = None
    """KV cache recipes to try. By default 40 under `long_context`, unless `evaluations` is 0; else 0."""
    early_artifact: bool = False
    """Stores the start's artifact before the search, and lets one candidate challenge it. `finalists`, `swaps` and
    `trials` then do not apply."""
    batch: Annotated[int, Field(ge=1, le=256)] = 4
    """Candidates in a round, which are scored together. Raise it for a GPU or a cluster."""
    thorough: bool = False
    """Scores on more rows and layers: three times the work, and half the noise."""
    inherit: bool = True
    """Whether the search learns from the workspace's earlier ones."""
    time: Duration | None = None
    """Ends the search after the round in which its tasks' times add up to this. The finalists are not counted."""
    llm_tokens: Annotated[int, Field(ge=0)] | None = None
    """Ends the LLM's part. It counts prompts and replies, but not the request about the goal. No proposal begins with
    under 2,000 left."""
    knowledge: Name | None = None
    """A file that extends the knowledge graph."""
    cluster: Name | None = None
    """`local`, or the address of a Ray cluster. By default the work stays in process."""


class Llm(_Section):
    model: Name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """A hub id or folder to run in process, a server's model, or `none`."""
    base_url: Url | None = None
    """An OpenAI-compatible server, such as `http://localhost:8080/v1`. Its key is read from `OPENAI_API_KEY`."""
    timeout: Duration = Field(default=typing.cast(float, "2 min"))
    """How long a server may take over a whole reply."""
    replay: Name | None = None
    """A run's folder or `report.json`, whose recorded replies stand in for the LLM."""
    run_code: bool = False
    """Lets `harness campaign` run the Python that a server's LLM writes. It runs only inside bubblewrap."""

    @pydantic.model_serializer(mode="wrap")
    def _without_unset_consent(self, serialize: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omits `run_code` while it is off, so that it changes no stored key of such a spec."""
        return {key: value for key, value in serialize(self).items() if value or key != "run_code"}


class Claim(_Section):
    """A bound on the winner's figure. docs/reports.md says what each metric's figure is."""

    name: Annotated[str, Field(min_length=1, max_length=120)]
    metric: Metric
    against: Name = "original"  # Or the name of a baseline or a peer.
    at_most: Annotated[float, Field(strict=True)] | None = None
    at_least: Annotated[float, Field(strict=True)] | None = None
    scope: Literal["as published", "stand-in"] = "as published"  # Whether the run is the one that the claim is about.


def _claim(given: Any) -> Any:
    if isinstance(given, str):
        if given not in PAPER_CLAIMS:
            raise ValueError(f"the paper has no claim {given!r}. {choices(given, PAPER_CLAIMS)} Your own is a dict.")
        return given
    example = "{'name': 'Halves the KL', 'metric': 'kl', 'against': 'gptq', 'at_most': 0.5}"
    try:
        claim = Claim.model_validate(given.to_dict() if isinstance(given, config_dict.ConfigDict) else given)
    except pydantic.ValidationError as error:
        problems = "; ".join(": ".join([*map(str, problem["loc"]), problem["msg"]]) for problem in error.errors())
        raise ValueError(f"{given!r} is not a claim ({problems}). One looks like {example}") from None
    if claim.at_most is None and claim.at_least is None:
        raise ValueError(f"the claim {claim.name!r} needs a bound, 'at_most' or 'at_least', as in {example}")
    if claim.at_most is not None and claim.at_least is not None and claim.at_least > claim.at_most:
        raise ValueError(f"the claim {claim.name!r} cannot hold, as its 'at_least' is above its 'at_most'")
    return claim


def _claims(given: Any) -> Any:
    if isinstance(given, tuple) and {"name", "metric"} <= set(map(str, given)):  # A dict's keys, cast to a tuple.
        raise ValueError("it takes a tuple, so one claim needs a comma after it: ({'name': ...},)")
    if not isinstance(given := _names(given), tuple | list):
        return given
    if len(given) > _MOST_CLAIMS:
        raise ValueError(f"there are {len(given):,} claims, and at most {_MOST_CLAIMS} are allowed")
    claims = tuple(map(_claim, given))
    names = [claim if isinstance(claim, str) else claim.name for claim in claims]
    for name, claim in zip(names, claims, strict=True):
        if names.count(name) > 1 or (name in PAPER_CLAIMS and name is not claim):
            raise ValueError(f"the name {name!r} is taken. Give each of your own claims a name of its own")
    return claims


class StudyClaim(_Section):
    """That the KL of one named run is at most so many times another's."""

    name: Name
    run: Name
    against: Name
    at_most: Annotated[float, Field(gt=0)] = 1.0
    test: Literal["means", "signed-rank"] = "means"  # The second suits results that are skewed over seeds.
    claimed: Name | None = None  # In words.
    scope: Literal["as published", "stand-in"] = "as published"


class Study(_Section):
    """It makes several specs of one. Keys are written as in overrides: "budget.bits_per_weight"."""

    sweep: dict[str, Annotated[tuple[Any, ...], Field(min_length=1)]] | None = None
    """Keys with their values. A run is made for every combination."""
    runs: dict[Name, dict[str, Any]] | None = None
    """Named runs: the keys that each changes, and its own `sweep` and `about`."""
    only: Annotated[tuple[Name, ...], BeforeValidator(_names)] = ()
    """The named runs to make. By default all."""
    claims: tuple[StudyClaim, ...] = ()
    """Bounds on the ratio of two named runs' KLs."""
    about: Name | None = None
    """A description for the study's report."""


class Spec(_Section):
    model: Model
    hardware: Hardware
    workload: Workload
    budget: Budget
    goal: Annotated[str, Field(max_length=2000)] | None = None
    """What you want, in plain English."""
    objectives: Annotated[tuple[Objective, ...], Field(min_length=1), BeforeValidator(_names)] = ("kl",)
    """The first picks the winner, and all shape the Pareto front. Candidates fill the budget, so to get a smaller or
    faster model, set `budget.kl` or `budget.decode_speed`."""
    data: Data
    evaluation: Evaluation
    claims: Annotated[tuple[PaperClaim | Claim, ...], BeforeValidator(_claims)] = ()
    """What the report gives verdicts on: the paper's claims by name, and your own as dicts."""
    search: Search
    target: Target = "harness"
    """The runtime that is to load the result. It confines the run to that runtime's formats. Several make a study
    with a run for each, and these share one profile."""
    instead: Name | None = None
    """A spec to suggest where this one can only be planned."""
    llm: Llm
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The seed of all random numbers."""

    @pydantic.model_validator(mode="after")
    def _has_a_proposer(self) -> Self:
        if self.search.evaluations and not self.proposers:
            raise ValueError("the only proposer is 'llm', but llm.model is 'none'; add 'graph' to search.proposers")
        return self

    @property
    def ranking(self) -> tuple[Objective, ...]:
        """The objectives by which candidates are ranked.

        Under a floor on quality, candidates are all about as good, so the smallest is the best.
        """
        asked = ("kl" if name == "long_context" else name for name in self.objectives)  # The cache adds to the KL.
        return tuple(dict.fromkeys(("size", *asked) if self.budget.kl else asked))

    @property
    def wants_long_context(self) -> bool:
        return "long_context" in self.objectives

    @property
    def long_windows(self) -> int:
        """`evaluation.long_windows`, or its default for these objectives."""
        given = self.evaluation.long_windows
        usual = _USUAL_LONG_WINDOWS if self.wants_long_context else 0
        return usual if given is None else given

    @property
    def retrieval_contexts(self) -> int:
        """`evaluation.retrieval_contexts`, or its default for these objectives."""
        given = self.evaluation.retrieval_contexts
        usual = _USUAL_CONTEXTS if self.wants_long_context else 0
        return usual if given is None else given

    @property
    def cache_evaluations(self) -> int:
        """`search.caches`, or its default for these objectives."""
        usual = _USUAL_CACHES if self.wants_long_context and self.search.evaluations > 0 else 0
        return usual if self.search.caches is None else self.search.caches

    @property
    def wants_speed(self) -> bool:
        return "decode_speed" in self.objectives or self.budget.decode_speed is not None

    @property
    def kernel_evaluations(self) -> int:
        """`search.variants`, or its default for these objectives."""
        usual = _USUAL_VARIANTS if self.wants_speed else 0
        return usual if self.search.variants is None else self.search.variants

    @property
    def proposers(self) -> tuple[ProposerName, ...]:
        """`search.proposers`, without "llm" if there is neither an LLM nor a replay."""
        return tuple(
            name for name in self.search.proposers if name != "llm" or self.llm.model != NO_LLM or self.llm.replay
        )


def _type_as_written(annotation: Any) -> type:
    """Returns the type that a spec file writes for an optional value. Sizes and durations are text."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return _type_as_written(typing.get_args(annotation)[0])
    if annotation in (Size, Bandwidth, Duration):
        return str
    if typing.get_origin(annotation) is Literal:
        return type(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) is Annotated:
        return typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


def _defaults_of(section: type[_Section]) -> config_dict.ConfigDict:
    config = config_dict.ConfigDict()
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, _Section):
            config[name] = _defaults_of(field.annotation)
        elif field.is_required() or field.default is None:
            config[name] = config_dict.placeholder(_type_as_written(field.annotation))
        else:
            config[name] = field.default
    return config


def defaults() -> config_dict.ConfigDict:
    """Every key with its default. It is locked, so a misspelt key is an error with a suggestion."""
    config = _defaults_of(Spec)
    config.study = _defaults_of(Study)
    target = config.target
    del config.target
    config.target = config_dict.FieldReference(target, field_type=object)  # One name, or several.
    return config.lock()


def targets(config: config_dict.ConfigDict) -> tuple[Any, ...]:
    """Returns what a config names as its target or targets. They are not checked."""
    given = config.target
    names = _names((given,) if isinstance(given, str) else given)
    return tuple(names) if isinstance(names, tuple | list) and names else (given,)


def check(config: config_dict.ConfigDict) -> Spec:
    """Returns the typed spec, or raises an `InputError` that lists every bad key. `c.study` is not part of it."""
    return check_values({key: value for key, value in config.to_dict().items() if key != "study"})


def check_values(values: dict[str, Any]) -> Spec:
    """Does `check` for a dict of a spec's sections."""
    return _checked(Spec, values, "c")


def check_study(values: dict[str, Any]) -> Study:
    """Returns the typed `c.study`, or raises an `InputError` that lists every bad key."""
    return _checked(Study, values, "c.study")


def _checked(section: type[_Checked], values: dict[str, Any], root: str) -> _Checked:
    try:
        return section.model_validate(values)
    except pydantic.ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join([root, *(part for part in problem["loc"] if isinstance(part, str))])
            if problem["type"] == "too_short" and problem["input"]:
                continue  # It is short only because a bad item was dropped.
            if problem["input"] is None:
                problems.append(f"{key} is not set")
            elif problem["type"] == "value_error":
                problems.append(f"{key}: {problem['ctx']['error']}")
            else:
                problems.append(f"{key} = {problem['input']!r}: {problem['msg']}")
        raise InputError("The spec needs fixing:\n  " + "\n  ".join(problems)) from None
