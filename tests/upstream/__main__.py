"""Runs a suite on the CPU and on the device, and compares the failures with failures.toml."""

import argparse
import collections
import dataclasses
import os
import pathlib
import subprocess
import sys
import tempfile
import tomllib

from support import BUILD, QUICK_CODE

from torch_tpu._cli.compat.runner import Journal
from upstream import download
from upstream.variants import without_device

FILES = [
    *("torch", "indexing", "view_ops", "reductions", "shape_ops", "sort_and_select"),
    *("scatter_gather_ops", "type_promotion", "tensor_creation_ops", "serialization"),
]
HERE, FOLDER = pathlib.Path(__file__).absolute().parent, BUILD / "upstream"
SETTINGS = {
    "PYTHONPATH": str(HERE.parent),
    "XLA_FLAGS": QUICK_CODE,
    "OMP_NUM_THREADS": "1",
    "TORCH_TPU_FALLBACK": "warn",
    # Importing Transformers' suite would look for kernels on the Hub.
    "HF_HUB_OFFLINE": "1",
}


@dataclasses.dataclass
class Run:
    tests: pathlib.Path
    out: pathlib.Path
    arguments: list[str]
    settings: dict[str, str]


def file_of(part):
    folder, slash, name = part.rpartition("/")
    return f"{folder}{slash}test_{name}.py"


def pytorch(device, options):
    arguments = ["-p", "upstream.variants", f"--on={device}", f"--variant={options.variant}"]
    arguments += ["--rootdir=.", *map(file_of, options.parts or FILES)]
    out = FOLDER / f"{device}-{options.variant}"
    return Run(download.pytorchs_tests(FOLDER), out, arguments, {})


def transformers(device, options):
    file = HERE / "transformers_common.py"
    arguments = [f"--rootdir={HERE}", *([f"{file}::{name}" for name in options.parts] or [file])]
    if device == "tpu":
        arguments += ["-p", "upstream.reference"]
        arguments += [f"--reference={FOLDER / 'transformers-cpu/pytest.jsonl'}"]
    settings = {"TRANSFORMERS_TEST_DEVICE": device}
    tests = download.transformers_tests(FOLDER)
    return Run(tests, FOLDER / f"transformers-{device}", arguments, settings)


def outcomes(device, options):
    run = SUITES[options.suite](device, options)
    journal, build = run.out / "pytest.jsonl", BUILD / "installed"
    is_stale = journal.exists() and journal.stat().st_mtime < build.stat().st_mtime
    if device == "tpu" and is_stale and not options.again:
        journal.unlink()
    command = [sys.executable, "-m", "torch_tpu", "compat", "pytest", f"--out={run.out}"]
    command += [f"--jobs={options.jobs}", f"--timeout={options.timeout}"]
    command += ["--again=failed"] if options.again and device == "tpu" else []
    command += ["--", "-c", os.devnull, "-p", "no:cacheprovider", "--noconftest", *run.arguments]
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | SETTINGS | run.settings | {"TORCH_TPU_CACHE_DIR": cache}
        ended = subprocess.run(command, cwd=run.tests, env=settings, check=False)
    if ended.returncode not in (0, 1):
        sys.exit(ended.returncode)
    named = without_device if options.suite == "pytorch" else str
    return {named(case): outcome for case, outcome in Journal(journal).outcomes.items()}


def report(title, counted, known):
    """Gives the number of failures that have no reason."""
    failed = [case for case, outcome in counted.items() if outcome.status == "failed"]
    unexplained = [case for case in failed if not case.endswith(known)]
    for case in unexplained:
        print(f"{case}: {counted[case].detail[:300]}")
    counts = collections.Counter(outcome.status for outcome in counted.values())
    print(f"Of {len(counted)} {title}: {dict(counts)}. {len(unexplained)} have no reason.")
    return len(unexplained)


SUITES = {"pytorch": pytorch, "transformers": transformers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument(
        "parts", nargs="*", help="such as shape_ops, nn/pooling or LlamaForCausalLM"
    )
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=int, default=600)
    parser.add_argument("--variant", type=int, default=0, help="0 prefers float32; others draw")
    parser.add_argument("--again", action="store_true", help="repeat the failures alone")
    parser.add_argument("--cpu-alone", action="store_true", help="only make the reference")
    options = parser.parse_intermixed_args()
    reference = outcomes("cpu", options)
    if options.cpu_alone:
        return 0
    reasons = tomllib.loads((HERE / "failures.toml").read_text())
    known = tuple(f"::{name}" for group in reasons["failures"] for name in group["tests"])
    # A test that skips itself on this device is for other devices alone.
    ours = {case: x for case, x in outcomes("tpu", options).items() if x.status != "skipped"}

    def where_the_cpu(status):
        return {case: x for case, x in ours.items() if reference[case].status == status}

    report("that skip the CPU", where_the_cpu("skipped"), known)
    return 1 if report("that pass on the CPU", where_the_cpu("passed"), known) else 0


sys.exit(main())
