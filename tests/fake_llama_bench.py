"""A stand-in for the `llama-bench` of llama.cpp, of ik_llama.cpp, or of an old llama.cpp that has no depth.

Its file's name says which it is. It has that program's flags and JSON keys, and speeds that depend on the flags alone.
"""

import json
import sys
from pathlib import Path

COMMON = ["-m", "-p", "-n", "-t", "-fa", "-r", "-o"]
FLAGS = {
    "old": COMMON,
    "llama.cpp": [*COMMON, "-d", "--repack"],
    "ik_llama.cpp": [*COMMON, "-gp", "-rtr", "-mqkv", "-muge", "-fmoe"],
}


def install(folder, name):
    """Writes the program into a folder, and returns its path."""
    (program := folder / name).write_text(f"#!{sys.executable} -SE\n{Path(__file__).read_text()}")
    program.chmod(0o755)
    return program


def calls(program):
    """Returns the arguments of each call so far."""
    return program.with_name(f"{program.name}.calls").read_text().splitlines()


def speeds(given):
    """Returns each test's tokens per second. Flash attention and repacking help decoding from an empty context."""
    flash, repacked = given.get("-fa") == "1", "1" in (given.get("-rtr"), given.get("--repack"))
    decoding = 30 + 10 * flash + 8 * repacked + 5 * (given.get("-mqkv") == "1") - 3 * (given.get("-fmoe") == "0")
    at_depth = 12 if flash else 15
    tests = [600 - 100 * flash - 50 * repacked] if given.get("-p") != "0" else []
    tests += [at_depth if "-d" in given else decoding] if given.get("-n") != "0" else []
    return tests + [at_depth] * ("-gp" in given)


def main(program, *arguments):
    name = Path(program).name
    with Path(f"{program}.calls").open("a") as log:
        print(*arguments, file=log)
    if arguments == ("--help",):
        print("usage: llama-bench [options]", *(f"  {flag}, --long-name <n>" for flag in FLAGS[name]), sep="\n")
        return
    given = dict(zip(arguments[::2], arguments[1::2], strict=True))
    if unknown := set(given) - set(FLAGS[name]):
        sys.exit(f"error: invalid parameter for argument: {unknown.pop()}")
    if "broken" in given["-m"] or given.get("-muge") == "1":
        sys.exit("main: error: failed to load model")
    build = {"build_commit": "abc1234", "backends": "CPU"}
    if name == "ik_llama.cpp":
        build = {"build_commit": "def5678", "cuda": "cuda" in given["-m"], "metal": False, "blas": False}
    about = build | {"model_type": "llama Q4_0", "model_size": 9, "n_threads": int(given["-t"])}
    assert given["-o"] == "json"
    print(json.dumps([about | {"samples_ts": [speed] * int(given["-r"])} for speed in speeds(given)], indent=2))


if __name__ == "__main__":
    main(*sys.argv)
