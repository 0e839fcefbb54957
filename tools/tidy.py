"""Runs clang-tidy over the build's sources, skipping those that passed since they were built."""

import argparse
import concurrent.futures
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

import compile_commands

CONFIG = pathlib.Path(__file__).parents[1] / ".clang-tidy"


def object_file(entry: dict[str, Any]) -> pathlib.Path:
    return pathlib.Path(entry["directory"], entry["output"])


def as_module(headers: pathlib.Path, scratch: pathlib.Path) -> list[str]:
    """Flags that have Clang read these headers once for all files, which halves its time."""
    module = scratch / f"{headers.parent.name}.modulemap"
    module.write_text(f'module shared [system] {{ header "{headers}" export * }}')
    return [
        "-fmodules",
        "-fno-implicit-module-maps",
        f"-fmodule-map-file={module}",
        f"-fmodules-cache-path={scratch}",
        f"-include{headers}",
    ]


def check(entry: dict[str, Any], modules: dict[pathlib.Path, list[str]]) -> bool:
    # The object file is newer than the source and than every header that it includes.
    built = object_file(entry)
    passed = built.with_suffix(".tidy")
    changed = max(built.stat().st_mtime, CONFIG.stat().st_mtime)
    if passed.exists() and passed.stat().st_mtime > changed:
        return True
    _, *flags, _ = entry["arguments"]
    flags += next((modules[folder] for folder in built.parents if folder in modules), [])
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
    with (
        tempfile.TemporaryDirectory() as scratch,
        concurrent.futures.ThreadPoolExecutor(options.jobs) as pool,
    ):
        precompiled = options.build.resolve().glob("CMakeFiles/*.dir/cmake_pch.hxx")
        modules = {file.parent: as_module(file, pathlib.Path(scratch)) for file in precompiled}
        return 0 if all(list(pool.map(lambda entry: check(entry, modules), sources))) else 1


if __name__ == "__main__":
    sys.exit(main())
