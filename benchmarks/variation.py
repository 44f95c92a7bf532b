"""How far a report's figures move when it is replicated with other threads, instruction sets and back ends.

    python benchmarks/variation.py REPORT SCRATCH [SETTING ...] [--config.KEY=VALUE ...]

Each setting replicates the report in a process and a workspace of its own. For each kind of figure, the table gives
the largest relative difference from the report, and the largest share of a tolerance that was used. The tolerances in
harness/replicate/tolerances.py come from it. SCRATCH keeps the results, so a second call only prints them.
"""

import collections
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from harness import cli, replicate
from harness.evaluate import speed
from harness_kernels import native

# For each: the threads, the kernels' lanes (0 for the reference back end), and what XLA and OpenBLAS may use.
SETTINGS = {
    "2-threads": (2, 16, None, None),
    "1-thread": (1, 16, None, None),
    "avx2": (2, 8, "AVX2", "Haswell"),
    "portable": (1, 4, "SSE4_2", "Nehalem"),
    "reference": (2, 0, None, None),
}
_CHILD = "--child"


def _limit_kernels(most: int) -> None:
    """As if the processor had no wider vectors, or the kernels had not been built."""
    lanes, kernel = native.lanes, native.kernel

    def limited(*arguments: Any, **options: Any) -> Callable[..., Any]:
        def call(*arrays: Any, **attributes: Any) -> Any:
            narrowed = {"lanes": np.int64(most)} if "lanes" in attributes else {}
            return kernel(*arguments, **options)(*arrays, **attributes | narrowed)

        return call

    if most:
        native.lanes, native.kernel = lambda wanted=most: lanes(min(wanted, most)), limited
    else:
        native.load = lambda: "The benchmark asks for the reference back end."


def _replicate(report: str, folder: Path, setting: str, overrides: list[str]) -> None:
    threads, lanes, instructions, core = SETTINGS[setting]
    environment = os.environ | {"PJRT_NPROC": str(threads)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    if instructions:
        flags = f"{environment.get('XLA_FLAGS', '')} --xla_cpu_max_isa={instructions}".strip()
        environment |= {"XLA_FLAGS": flags, "OPENBLAS_CORETYPE": core, "ONEDNN_MAX_CPU_ISA": instructions}
    places = ["--out", str(folder / "out"), "--workspace", str(folder / "workspace")]
    command = [sys.executable, __file__, _CHILD, str(lanes), "replicate", report, *places, *overrides]
    subprocess.run(command, env=environment, check=False)


def main(arguments: list[str]) -> None:
    report, scratch, *named = (one for one in arguments if not one.startswith("--"))
    rows: dict[str, dict[str, tuple[float, float]]] = collections.defaultdict(dict)
    for setting in (settings := named or list(SETTINGS)):
        if not (Path(scratch, setting, "out") / replicate.REPLICATION).exists():
            _replicate(report, Path(scratch, setting), setting, [one for one in arguments if one.startswith("--")])
        for check in replicate.read(Path(scratch, setting, "out"))["checks"]:
            if check["tolerance"] and check["found"]:
                error, row = abs(check["reported"] - check["found"]), rows[re.sub(r"\[\d+\]", "", check["name"])]
                row[setting] = max(row.get(setting, (0, 0)), (error / abs(check["found"]), error / check["tolerance"]))
    print(f"| Figure | {' | '.join(settings)} |\n|{'---|' * (len(settings) + 1)}")
    for name, row in rows.items():
        cells = ("{:.2%} ({:.2f})".format(*row[setting]) if setting in row else "" for setting in settings)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    if sys.argv[1:2] == [_CHILD]:
        _limit_kernels(int(sys.argv[2]))
        speed.decode_rates = lambda decoders: {name: [1.0] * 5 for name in decoders}  # It is slow, and not judged.
        sys.exit(cli.main(sys.argv[3:]))
    main(sys.argv[1:])
