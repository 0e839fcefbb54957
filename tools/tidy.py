"""Runs clang-tidy over the build's sources, skipping those that passed since they were built."""

import argparse
import collections
import concurrent.futures
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

import compile_commands

CONFIG = pathlib.Path(__file__).parents[1] / ".clang-tidy"
BATCH = 16

Entry = dict[str, Any]


def object_file(entry: Entry) -> pathlib.Path:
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


def is_stale(entry: Entry) -> bool:
    # The object file is newer than the source and than every header that it includes.
    built = object_file(entry)
    passed = built.with_suffix(".tidy")
    changed = max(built.stat().st_mtime, CONFIG.stat().st_mtime)
    return not passed.exists() or passed.stat().st_mtime <= changed


def batches(entries: list[Entry]) -> list[list[Entry]]:
    """Files of one folder and with the same flags, the longest batches first."""
    alike = collections.defaultdict(list)
    for entry in entries:
        alike[object_file(entry).parent].append(entry)
    parts = [x[i : i + BATCH] for x in alike.values() for i in range(0, len(x), BATCH)]
    return sorted(parts, key=len, reverse=True)


def check(batch: list[Entry], modules: dict[pathlib.Path, list[str]]) -> bool:
    """Most of a file's time goes to its headers, so several are first tried as one."""
    _, *flags, source = batch[0]["arguments"]
    folders = object_file(batch[0]).parents
    flags += next((modules[folder] for folder in folders if folder in modules), [])
    flags.append(f"-iquote{pathlib.Path(source).parent}")
    with tempfile.NamedTemporaryFile("w", suffix=".cc") as joined:
        joined.writelines(pathlib.Path(entry["file"]).read_text() for entry in batch)
        joined.flush()
        file = joined.name if len(batch) > 1 else source
        command = ["clang-tidy", "--quiet", f"--config-file={CONFIG}", file, "--", *flags]
        run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode == 0:
        for entry in batch:
            object_file(entry).with_suffix(".tidy").touch()
        return True
    if len(batch) > 1:
        # Their private names may merely clash.
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        return all([check(half, modules) for half in halves])
    print(run.stdout, run.stderr, sep="", end="", flush=True)
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=pathlib.Path)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    work = batches(list(filter(is_stale, compile_commands.read(options.build))))
    with (
        tempfile.TemporaryDirectory() as scratch,
        concurrent.futures.ThreadPoolExecutor(options.jobs) as pool,
    ):
        precompiled = options.build.resolve().glob("CMakeFiles/*.dir/cmake_pch.hxx")
        modules = {file.parent: as_module(file, pathlib.Path(scratch)) for file in precompiled}
        return 0 if all(list(pool.map(lambda batch: check(batch, modules), work))) else 1


if __name__ == "__main__":
    sys.exit(main())
