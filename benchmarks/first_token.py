"""Times the first token of `generate`, `chat`, `serve` and `harness.load`, from the start of the process.

    python benchmarks/first_token.py RUN

A cold start has an empty start-up cache; a warm one has what the same command left there. The files are in the system's
page cache for both. `reply` is the time until a short reply has ended, and `cpu` the CPU time of all the process's
threads until the first token. Importing JAX alone is timed too, as the floor. All are medians, in seconds.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator

import psutil

from harness.common import cpus, user_cache

PROMPT = "The capital of France is"
TOKENS = 8
LOAD = f"""
import sys, harness
for piece in harness.load(sys.argv[1]).stream({PROMPT!r}, max_tokens={TOKENS}):
    print(piece, end="", flush=True)
"""


def commands(run: str) -> dict[str, list[str]]:
    return {
        "import jax": ["-c", "import jax; print(flush=True)"],
        "generate": ["-m", "harness", "generate", run, "--prompt", PROMPT, f"--max-tokens={TOKENS}"],
        "chat": ["-m", "harness", "chat", run, f"--max-tokens={TOKENS}"],
        "serve": ["-m", "harness", "serve", run, "--port=0", "--name=model"],
        "harness.load": ["-c", LOAD, run],
    }


def printed(process: subprocess.Popen) -> Iterator[object]:
    """Yields each piece of a command's output. `chat` reads the prompt."""
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write(f"{PROMPT}\n".encode())
    while piece := process.stdout.read1():
        yield piece


def served(process: subprocess.Popen) -> Iterator[object]:
    """Asks the server as soon as it prints its address, and yields each piece of the reply."""
    if not (url := process.stdout.readline().decode().strip()):
        return
    body = {"model": "model", "messages": [{"role": "user", "content": PROMPT}], "max_tokens": TOKENS, "stream": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        for line in response:
            if line.startswith(b"data: {") and json.loads(line[6:])["choices"][0]["delta"].get("content"):
                yield line


def timed(name: str, arguments: list[str], cache: str) -> dict[str, float]:
    unwanted = ("JAX_COMPILATION_CACHE_DIR", "HARNESS_API_KEY")
    environment = {key: value for key, value in os.environ.items() if key not in unwanted}
    environment[user_cache.FOLDER_VARIABLE] = cache
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    times: dict[str, float] = {}
    began = time.perf_counter()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([sys.executable, *arguments], env=environment, stderr=log, **pipes) as process,
    ):
        try:
            for _ in (served if name == "serve" else printed)(process):
                times["reply"] = time.perf_counter() - began
                if "first" not in times:
                    times |= {"first": times["reply"], "cpu": sum(psutil.Process(process.pid).cpu_times()[:2])}
        finally:
            process.kill()
        if not times:
            log.seek(0)
            sys.exit(f"{name} wrote no text:\n{log.read().decode(errors='replace')}")
    return times


def medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {key: round(statistics.median(times[key] for times in rounds), 2) for key in ("first", "reply", "cpu")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=list(commands("")))
    arguments = parser.parse_args()
    for name, command in commands(arguments.run).items():
        if name in (arguments.only or [name]):
            cold, warm = [], []
            for _ in range(arguments.rounds):
                with tempfile.TemporaryDirectory() as cache:
                    cold.append(timed(name, command, cache))
                    warm.append(timed(name, command, cache))
            print(json.dumps({"what": name, "cores": cpus.cores(), "cold": medians(cold), "warm": medians(warm)}))


if __name__ == "__main__":
    main()
