"""Times decoding alone, and beside other work on the same cores.

    python benchmarks/sharing.py RUN

The other work is one busy process, one for each core, or a second decoder. It prints one JSON line.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from harness.common import cpus
from harness.runtime.generation import Generator
from harness.storage import artifact

TOKENS = 64
BUSY = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]


def tokens_per_second(generator: Generator, seconds: float) -> float:
    """Decodes short replies for about so long."""
    token = np.zeros(1, np.int32)
    began = time.perf_counter()
    count = 0
    while time.perf_counter() - began < seconds:
        if count % TOKENS:
            generator.step(token)
        else:
            generator.start(token[None])
        count += 1
    return count / (time.perf_counter() - began)


@contextlib.contextmanager
def beside(commands: Sequence[Sequence[str]]) -> Iterator[None]:
    """Runs other processes, each of which prints a line once it is at work."""
    with contextlib.ExitStack() as stack:
        for command in commands:
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--seconds", type=float, default=4.0, help="of each timing")
    parser.add_argument("--forever", action="store_true", help="be the second decoder")
    arguments = parser.parse_args()

    generator = Generator(artifact.load(artifact.find(arguments.run)).decoder(), TOKENS)
    generator.start(np.zeros((1, 1), np.int32))
    if arguments.forever:
        print(flush=True)
        tokens_per_second(generator, float("inf"))
    others = {
        "one_busy_process": [BUSY],
        "a_busy_process_on_each_core": [BUSY] * cpus.cores(),
        "a_second_decoder": [[sys.executable, __file__, str(arguments.run), "--forever"]],
    }
    alone = tokens_per_second(generator, arguments.seconds)
    shares = {}
    for name, commands in others.items():
        with beside(commands):
            shares[name] = tokens_per_second(generator, arguments.seconds) / alone
    print(json.dumps({"cores": cpus.cores(), "tokens_per_second": alone, "share_of_that_beside": shares}))


if __name__ == "__main__":
    main()
