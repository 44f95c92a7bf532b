"""Times a GGUF file with the `llama-bench` of llama.cpp or of ik_llama.cpp, on as many threads as our kernels have."""

import contextlib
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import pydantic

from harness.common.errors import InputError
from harness.plan import local

Switches = Mapping[str, int]  # Flags of llama-bench, each with 0 or 1.

# The switches that change speed and not the model, each with the value that is tried first. A program is given those
# that its help lists: flash attention; repacking at load, in each program's spelling; and merged projections.
_SWITCHES = {"-fa": 1, "--repack": 1, "-rtr": 1, "-mqkv": 0, "-muge": 0, "-fmoe": 1}
_FOR_PREFILL = ("-fa", "--repack", "-rtr")  # The rest save a cost per matmul, which a prompt's tokens share.
_TRIAL_TOKENS = 16
_TRIAL_REPETITIONS = 3
_TRIAL_DEPTH = 1024  # Deep enough for attention to show, and far quicker to fill than a long context.
_IK_BACKENDS = {"cuda": "CUDA", "vulkan": "Vulkan", "metal": "Metal", "sycl": "SYCL", "blas": "BLAS"}


class Workload(NamedTuple):
    """A prompt, or else tokens that are decoded after `depth` untimed ones."""

    prompt: int = 0
    decoded: int = 0
    depth: int = 0


class Result(pydantic.BaseModel):
    """What is used of an entry of `llama-bench -o json`."""

    model_config = pydantic.ConfigDict(protected_namespaces=(), extra="allow")

    build_commit: str
    backends: str | None = None  # ik_llama.cpp has a boolean for each instead.
    model_type: str
    model_size: int
    samples_ts: list[Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]] = pydantic.Field(min_length=1)

    @property
    def backend_names(self) -> str:
        return self.backends or ",".join(name for key, name in _IK_BACKENDS.items() if getattr(self, key, 0)) or "CPU"

    @property
    def tokens_per_second(self) -> float:
        """The speed of the fastest repetition."""
        return max(self.samples_ts)


class LlamaBench:
    """Times one GGUF file with one program. Short trials find the fastest switches for each workload."""

    def __init__(self, program: Path, model: Path) -> None:
        for path, flag in ((program, "--llama-bench"), (model, "--gguf")):
            if not path.is_file():
                raise InputError(f"{path} is not a file. Correct {flag}.")
        if "," in str(model.resolve()):
            raise InputError(f"llama-bench takes a comma for a list. Move {model} to a path that has none.")
        self.name = model.name
        self._program = program.resolve()
        self._model = model.resolve()
        self._flags = set(self._call(["--help"]).replace(",", " ").split())
        if not {"-m", "-p", "-n", "-o"} <= self._flags:
            raise self._not_llama_bench()
        self.project = "ik_llama.cpp" if "-rtr" in self._flags else "llama.cpp"
        self._switches: Switches = {flag: value for flag, value in _SWITCHES.items() if flag in self._flags}
        self.about = self._run(Workload(decoded=1), {})

    def require_depth(self) -> None:
        """Raises `InputError` if the program cannot time decoding apart from the prompt before it."""
        if not {"-d", "-gp"} & self._flags:
            raise InputError(f"{self._program} has neither -d nor -gp. Build a newer one, or leave out --context.")

    def tune(self, workload: Workload) -> Switches:
        """Flips each switch that matters to a workload in turn, keeps it if that is faster, and returns them all.

        The search starts from the previous one's result. Switches with which the program fails are passed over.
        """
        flags: Sequence[str]
        if workload.prompt:
            trial, repetitions, flags = workload, 1, _FOR_PREFILL
        elif workload.depth:
            trial, repetitions, flags = Workload(0, _TRIAL_TOKENS, min(workload.depth, _TRIAL_DEPTH)), 1, ("-fa",)
        else:
            trial, repetitions, flags = Workload(decoded=_TRIAL_TOKENS), _TRIAL_REPETITIONS, tuple(_SWITCHES)

        def speed(switches: Switches) -> float:
            with contextlib.suppress(InputError):  # If all fail, the timing itself reports why.
                return self._run(trial, switches, repetitions).tokens_per_second
            return 0

        fastest = speed(self._switches)
        for flag in filter(self._switches.__contains__, flags):
            flipped = {**self._switches, flag: 1 - self._switches[flag]}
            if (tried := speed(flipped)) > fastest:
                self._switches, fastest = flipped, tried
        return self._switches

    def seconds(self, workload: Workload, switches: Switches) -> float:
        """Runs a workload once, and returns the seconds for one of its timed tokens."""
        return 1 / self._run(workload, switches).tokens_per_second

    def _run(self, workload: Workload, switches: Switches, repetitions: int = 1) -> Result:
        tokens: dict[str, object] = {"-p": workload.prompt, "-n": workload.decoded}
        if workload.depth and "-d" in self._flags:
            tokens["-d"] = workload.depth
        elif workload.depth:
            tokens |= {"-n": 0, "-gp": f"{workload.depth},{workload.decoded}"}
        options = {"-m": self._model, "-t": local.threads(), **tokens, **switches, "-r": repetitions, "-o": "json"}
        output = self._call([str(word) for pair in options.items() for word in pair])
        try:
            (result,) = pydantic.TypeAdapter(list[Result]).validate_json(output)
        except ValueError:
            raise self._not_llama_bench() from None
        return result

    def _call(self, arguments: Sequence[str]) -> str:
        try:
            return subprocess.run(
                [self._program, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                check=True,
            ).stdout
        except subprocess.CalledProcessError as error:
            reason = error.stderr.strip().rpartition("\n")[2] or f"status {error.returncode}"
            raise InputError(f"{self._program} could not time {self.name} ({reason}). Check both files.") from None
        except OSError:
            raise self._not_llama_bench() from None

    def _not_llama_bench(self) -> InputError:
        return InputError(f"{self._program} does not run or answer as llama-bench. Correct --llama-bench.")
