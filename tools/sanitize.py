"""Builds under the sanitizers, and runs the C++ tests and a slice of the Python ones."""

import argparse
import os
import pathlib
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parents[1]
SLICE = [
    "tests/tensor/test_semantics.py",
    "tests/tensor/test_views.py",
    "tests/ops/test_errors_and_fallback.py",
    "tests/tensor/test_random_programs.py",
    "tests/platform/test_cpu_kernels.py",
    "tests/graphs/test_graphs.py",
    "tests/graphs/test_decoding.py",
]
SETTINGS = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TORCH_TPU_PLATFORM": "cpu",
    "TORCH_TPU_VERIFY": "off",
    "TORCH_TPU_CACHE_DIR": "off",
    # Singletons are never destroyed, on purpose.
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    # The plugin is not instrumented, so its own synchronisation cannot be seen.
    "TSAN_OPTIONS": "ignore_noninstrumented_modules=1",
}
# Loads the sanitized module in place of the installed one, which the tests' subprocesses still use.
PYTEST = """
import importlib.util, os, sys, torch
del os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"], os.environ["LD_PRELOAD"]
name = os.path.basename(sys.argv[1]).partition(".")[0]
spec = importlib.util.spec_from_file_location(f"torch_tpu.{name}", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
import pytest, torch_tpu
sys.exit(pytest.main(["-q", "-s", "-m", "not slow", *sys.argv[2:]]))
"""


def run(*command: object, **settings: str) -> None:
    environment = os.environ | SETTINGS | settings
    subprocess.run(list(map(str, command)), env=environment, cwd=ROOT, check=True)


def build(folder: pathlib.Path, sanitizers: str, target: str, jobs: int) -> None:
    # With vptr, UBSan would need type information that torch's libraries do not export.
    flags = f"-fsanitize={sanitizers} -fno-sanitize=vptr -fno-sanitize-recover=all -g1 -O1"
    options = ["-DTORCH_TPU_TESTS=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    options += ["-DTORCH_TPU_ALLOW_UNOPTIMIZED=ON"]
    run("cmake", "-GNinja", "-B", folder, f"-DCMAKE_CXX_FLAGS={flags}", *options)
    run("cmake", "--build", folder, "-j", jobs, "--target", target, "--", "--quiet")


def runtime_library(name: str) -> str:
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=pathlib.Path)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    for name, sanitizers in (("thread", "thread"), ("address", "address,undefined")):
        folder = options.build.absolute() / name
        build(folder, sanitizers, "core_test", options.jobs)
        with tempfile.TemporaryDirectory() as scratch:
            # ThreadSanitizer cannot cope with every address that Linux may choose.
            run("setarch", "-R", folder / "core_test", scratch)
    build(folder, sanitizers, "all", options.jobs)
    preload = f"{runtime_library('libasan.so')} {runtime_library('libstdc++.so')}"
    command = [sys.executable, "-c", PYTEST, next(folder.glob("_C_*.so")), *SLICE]
    run(*command, LD_PRELOAD=preload, TORCH_DEVICE_BACKEND_AUTOLOAD="0")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
