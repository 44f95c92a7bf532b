"""The commands that a user can type after a run, quoted for the shell."""

import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.common.errors import InputError
from harness.plan import runtimes
from harness.plan.machine import THIS_MACHINE
from harness.report import AnySection
from harness.storage import artifact
from harness.storage.tokenizer import Tokenizer

_PROMPT = "The capital of France is"
_SETTING = re.compile(r'c\.([\w.]+) = "?([^",]+)"?')  # As a plan's `nearest` writes one.


class NextStep(NamedTuple):
    """A command to suggest, and what it is for."""

    purpose: str
    arguments: Sequence[str | Path]  # Of `harness`.


def after_run(run: Path, target: str) -> list[NextStep]:
    """Returns the ways to try, serve and export a measured run's model."""
    if _can_chat(run):
        first = NextStep("Talk to it", ["chat", run])
    else:
        first = NextStep("Try it", ["generate", run, "--prompt", _PROMPT])
    serve = NextStep("Serve it with OpenAI's API", ["serve", run])
    if target == runtimes.OWN:
        return [first, serve, NextStep("Write it, dequantized, for transformers", ["export", run, _beside(run, "hf")])]
    return [first, _export(run, target, "it"), serve]


def _export(run: Path, target: str, what: str) -> NextStep:
    format = next(runtime.export for name, runtime in runtimes.RUNTIMES.items() if name == target)
    return NextStep(f"Write {what} for {target}", ["export", run, _beside(run, format), "--format", format])


def after_study(study: Path, measured: Sequence[tuple[Path, str]]) -> list[NextStep]:
    """Returns how to use a study's first measured run, export one for each other target, and publish the study."""
    publish = NextStep("Put the study on a static site", ["publish", study, "--site", _beside(study, "site")])
    if not measured:
        return [publish]
    first_of = {target: next(run for run, same in measured if same == target) for _, target in measured}
    others = (target for target in first_of if target not in (measured[0][1], runtimes.OWN))
    return [*after_run(*measured[0]), *(_export(first_of[target], target, "a run") for target in others), publish]


def after_planned(plan: AnySection, spec: Path, flags: Sequence[str | Path]) -> list[NextStep]:
    """Returns how to get a run that was only planned, with `flags`, done after all."""
    there = "" if plan["run_on"] == THIS_MACHINE else f" on a machine with {plan['run_on']}"
    steps = instead(plan, spec)
    if plan["run_fits"] and there:
        return [*steps, NextStep(f"Do this run{there}", _run_arguments(spec, flags, ", ".join(plan["run_assumes"])))]
    if plan["run_fits"] is None:
        return [
            *steps,
            NextStep("Plan it, if the device is a GPU", _plan_arguments(spec, [*flags, "--config.hardware.kind=gpu"])),
        ]
    if change := next((change for change in plan["nearest"] if change.startswith("c.")), None):
        return [NextStep(f"Do this run{there} with {change}", _run_arguments(spec, flags, change)), *steps]
    return [
        *steps,
        NextStep("See whether another machine can do this run, by typing there", _plan_arguments(spec, flags)),
    ]


def instead(plan: AnySection, spec: Path) -> list[NextStep]:
    """Returns the step that runs the plan's `instead`, if that file is found from the spec's folder or from here."""
    if not (name := plan["instead"]):
        return []
    candidates = (folder / os.path.expanduser(name) for folder in (spec.parent, Path(), *spec.absolute().parents))
    path = next(filter(Path.is_file, candidates), None)
    return [NextStep("Run a spec that suits this machine", ["run", path])] if path else []


def text(steps: Sequence[NextStep]) -> str:
    """Lays the steps out, with each command on a line of its own."""
    lines = (f"  {step.purpose}:\n    {shlex.join([*_program(), *map(_word, step.arguments)])}" for step in steps)
    return "\n".join(["Next", *lines])


def _run_arguments(spec: Path, flags: Sequence[str | Path], advice: str) -> list[str | Path]:
    """Returns the arguments of `run` for its earlier flags, with the settings that a plan's advice names."""
    settings = {f"--config.{key}": value for key, value in _SETTING.findall(advice)}
    return ["run", spec, *_without(flags, settings), *(f"{flag}={value}" for flag, value in settings.items())]


def _plan_arguments(spec: Path, flags: Sequence[str | Path]) -> list[str | Path]:
    """Returns the arguments of `plan` for a run's flags, of which it takes all but `--out`."""
    return ["plan", spec, *_without(flags, ["--out"])]


def _without(flags: Sequence[str | Path], names: Collection[str]) -> list[str | Path]:
    """Drops some flags, whether they are written `--name=value` or `--name value`."""
    pairs = itertools.pairwise(["", *flags])
    return [flag for before, flag in pairs if before not in names and str(flag).partition("=")[0] not in names]


def _can_chat(run: Path) -> bool:
    try:
        Tokenizer(artifact.find(run)).chat_text([{"role": "user", "content": "Hello"}])
    except InputError:
        return False
    return True


def _beside(folder: Path, suffix: str) -> Path:
    """Returns a path next to a folder, named after it, where nothing exists yet."""
    if folder.name in ("", ".."):
        folder = folder.resolve()
    stem = f"{folder.name}-{suffix}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not os.path.lexists(path := folder.parent / name))


def _word(argument: str | Path) -> str:
    """Keeps a path from being read as a flag."""
    return f"./{argument}" if isinstance(argument, Path) and str(argument).startswith("-") else str(argument)


def _program() -> list[str]:
    """Returns how the user started harness: through scripts/harness, as a module, by its path or by its name."""
    if typed := os.environ.get("HARNESS_COMMAND"):
        return [typed]
    started = Path(sys.argv[0])
    if started.parts[-2:] == ("harness", "__main__.py"):
        return [sys.executable, "-m", "harness"]
    on_path = shutil.which("harness")
    is_elsewhere = started.name == "harness" and not (on_path and started.exists() and started.samefile(on_path))
    return [sys.argv[0] if is_elsewhere else "harness"]
