"""`torch-tpu cache`."""

import argparse
import contextlib
import os
import pathlib
import re
import sys

from torch_tpu import _C
from torch_tpu._planner.report import size

# The directory may hold the user's own files. A writer that was killed leaves the longer form.
_ENTRY = re.compile(r"[0-9a-f]{32}\.tpuprogram(\.\w{6})?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show")


def _visit(directory: str, clear: bool) -> list[int]:
    sizes = []
    with contextlib.suppress(FileNotFoundError):
        for name in filter(_ENTRY.fullmatch, os.listdir(directory)):
            # Other processes evict entries too.
            with contextlib.suppress(FileNotFoundError):
                sizes.append(pathlib.Path(directory, name).stat().st_size)
                if clear:
                    pathlib.Path(directory, name).unlink()
    return sizes


def describe(directory: str) -> str:
    limit, sizes = _C.cache_bytes(), _visit(directory, clear=False)
    return f"{directory}: {len(sizes)} entries, {size(sum(sizes))} of at most {size(limit)}"


def run(options: argparse.Namespace) -> int:
    directory = _C.cache_directory()
    if not directory:
        print("The disk cache is off (TORCH_TPU_CACHE_DIR).")
        return 0
    try:
        if options.action == "clear":
            sizes = _visit(directory, clear=True)
            print(f"Removed {len(sizes)} entries, {size(sum(sizes))}, from {directory}")
        else:
            print(describe(directory))
    except (OSError, RuntimeError) as error:
        print(f"torch-tpu cache: {error}", file=sys.stderr)
        return 1
    return 0
