"""Runs clang-tidy over the build's sources, skipping those that passed since they were built."""

import argparse
import concurrent.futures
import pathlib
import subprocess
import sys
from typing import Any

import compile_commands

CONFIG = pathlib.Path(__file__).parents[1] / ".clang-tidy"


def check(entry: dict[str, Any]) -> bool:
    # The object file is newer than the source and than every header that it includes.
    built = pathlib.Path(entry["directory"], entry["output"])
    passed = built.with_suffix(".tidy")
    changed = max(built.stat().st_mtime, CONFIG.stat().st_mtime)
    if passed.exists() and passed.stat().st_mtime > changed:
        return True
    _, *flags, _ = entry["arguments"]
    run = subprocess.run(
        ["clang-tidy", "--quiet", entry["file"], "--", *flags], capture_output=True, text=True
    )
    if run.returncode == 0:
        passed.touch()
    else:
        print(run.stdout, run.stderr, sep="", end="", flush=True)
    return run.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=pathlib.Path)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    sources = compile_commands.read(options.build)
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        return 0 if all(list(pool.map(check, sources))) else 1


if __name__ == "__main__":
    sys.exit(main())
