"""The Python API: `harness.run`, `harness.load` and `harness.try_method`. docs/python.md describes it.

Each does what its command does. They import their work when they are called, as the commands do.
"""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, cast

from ml_collections import config_dict

from harness.common import cpus, imports
from harness.common.errors import InputError
from harness.spec import grid, loading, schema
from harness.workspace.store import DEFAULT_ROOT

PathLike = str | os.PathLike[str]
SpecLike: TypeAlias = PathLike | config_dict.ConfigDict
Prompt = str | Sequence[Mapping[str, Any]]

_LEAST_CONTEXT = 512


def _path(given: PathLike) -> Path:
    return Path(os.path.expanduser(given))


def _spec(given: SpecLike) -> schema.Spec | grid.StudyGrid:
    cpus.limit_threads()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    return loading.of_config(given) if isinstance(given, config_dict.ConfigDict) else loading.load_any(_path(given))


class Model:
    """A run's quantized model. Its weights are read when it first generates."""

    def __init__(self, run: Path, draft: Path | None = None) -> None:
        with imports.uncollected():
            from harness.serve.model import ServedModel, StoredModel

        self._stored = StoredModel(run, draft=draft)
        self._served: ServedModel | None = None

    def stream(
        self, prompt: Prompt, *, max_tokens: int = 128, temperature: float = 0.0, seed: int = 0
    ) -> Iterator[str]:
        """Yields the text of `generate` piece by piece."""
        from harness.serve import terminal
        from harness.serve.generation_request import GenerationRequest
        from harness.serve.prompts import TooLongError
        from harness.serve.sampling import Sampling

        if max_tokens < 1 or seed < 0 or not 0 <= temperature < float("inf"):
            raise InputError("max_tokens must be at least 1, and temperature and seed at least 0.")
        encoder = self._stored.encoder
        if isinstance(prompt, str):
            tokens = encoder.plain(terminal.well_formed(prompt))
        else:
            tokens = encoder.chat([dict(message) for message in prompt])
        if (limit := min(max_tokens, encoder.context - len(tokens))) < 1:
            raise TooLongError(encoder.context, len(tokens))
        if self._served is None or self._served.context < len(tokens) + limit:
            self._served = None  # Its memory is free before the larger one is loaded.
            context = max(1 << (len(tokens) + limit - 1).bit_length(), _LEAST_CONTEXT)
            self._served = self._stored.load(slots=1, context=min(context, encoder.context))
        sampling = Sampling(temperature=temperature, seed=(seed,))
        continues = isinstance(prompt, str)
        layout = None if continues else encoder.reply_layout(tokens)
        request = GenerationRequest(prompt=tokens, limit=limit, sampling=sampling, layout=layout, continues=continues)
        return (event.text for event in self._served.engine().stream(request))

    def generate(self, prompt: Prompt, *, max_tokens: int = 128, temperature: float = 0.0, seed: int = 0) -> str:
        """Returns a text's continuation, or the answer to chat messages without its thinking. Greedy by default."""
        return "".join(self.stream(prompt, max_tokens=max_tokens, temperature=temperature, seed=seed))


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run or study."""

    path: Path
    report: dict[str, Any] = dataclasses.field(repr=False)  # The contents of its `report.json`.

    def __fspath__(self) -> str:
        return str(self.path)


def run(spec: SpecLike, out: PathLike | None = None, *, workspace: PathLike = DEFAULT_ROOT) -> Run:
    """Compresses, measures and reports, as `harness run` does. It resumes by itself.

    Args:
        spec: a spec's file, or a config from `harness.spec.defaults()`.
        out: the run's folder. By default it is `runs/` and the file's name, or `runs/run` for a config.
        workspace: where intermediate work is kept.

    Raises:
        InputError: for bad input or an impossible budget.
    """
    loaded = _spec(spec)
    from harness.pipeline import flow
    from harness.report import reading
    from harness.study import running

    name = "run" if isinstance(spec, config_dict.ConfigDict) else Path(spec).stem
    folder = Path("runs", name) if out is None else _path(out)
    if isinstance(loaded, grid.StudyGrid):
        running.run(loaded, folder, _path(workspace))
    else:
        flow.run(loaded, folder, _path(workspace))
    return Run(folder, reading.read(folder))


def load(run: PathLike, *, draft: PathLike | None = None) -> Model:
    """Opens the model of a run: its folder, its artifact's folder, or what `run` returned.

    `draft` is a smaller model's run, which speeds decoding up by guessing the next tokens.
    """
    cpus.limit_threads()
    return Model(_path(run), _path(draft) if draft else None)


def try_method(
    method: PathLike,
    spec: SpecLike,
    *,
    workspace: PathLike = DEFAULT_ROOT,
    stage: str | None = None,
    second_model: PathLike | None = None,
    hypothesis: str | None = None,
    predict: float | None = None,
    fault: str | None = None,
    parent: int | None = None,
    time_limit: float | None = None,
) -> dict[str, Any]:
    """Scores a recipe or a method, and returns what `harness try --json` prints. The keywords are its flags.

    A method that fails raises nothing: its result has the verdict "failed", and a `failure`.
    """
    if isinstance(loaded := _spec(spec), grid.StudyGrid):
        raise InputError("A method is tried on the spec of one run. Remove its c.study.")
    from harness.attempt import flow
    from harness.evolve.graph.tries import Proposal

    options = flow.TryOptions(
        workspace=_path(workspace),
        stage=cast(Any, stage),
        second_model=None if second_model is None else os.fspath(second_model),
        time_limit=time_limit,
        proposal=Proposal(hypothesis, predict, fault, parent),
    )
    return flow.attempt(os.fspath(method), loaded, options)
