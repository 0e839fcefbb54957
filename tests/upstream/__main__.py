"""Runs the tests on the CPU and on the device, and compares the failures with failures.toml."""

import argparse
import collections
import os
import pathlib
import subprocess
import sys
import tomllib

from support import BUILD, QUICK_CODE

from torch_tpu._cli.compat.runner import Journal
from upstream import download
from upstream.plugin import without_device

FILES = [
    *("torch", "indexing", "view_ops", "reductions", "shape_ops", "sort_and_select"),
    *("scatter_gather_ops", "type_promotion", "tensor_creation_ops", "serialization"),
]
HERE, FOLDER = pathlib.Path(__file__).absolute().parent, BUILD / "upstream"


def run(device, options, tests):
    out = FOLDER / f"{device}-{options.variant}"
    journal, build = out / "pytest.jsonl", BUILD / "installed"
    is_stale = journal.exists() and journal.stat().st_mtime < build.stat().st_mtime
    if device == "tpu" and is_stale and not options.again:
        journal.unlink()
    command = [sys.executable, "-m", "torch_tpu", "compat", "pytest", f"--out={out}"]
    command += [f"--jobs={options.jobs}", f"--timeout={options.timeout}"]
    command += ["--again=failed"] if options.again and device == "tpu" else []
    command += ["--", "-c", os.devnull, "--rootdir=.", "--noconftest", "-p", "upstream.plugin"]
    command += [f"--on={device}", f"--variant={options.variant}"]
    settings = {"PYTHONPATH": str(HERE.parent), "XLA_FLAGS": QUICK_CODE, "OMP_NUM_THREADS": "1"}
    settings |= {"TORCH_TPU_FALLBACK": "warn", "TORCH_TPU_CACHE_DIR": "off"}
    files = [f"test_{name}.py" for name in options.files]
    ended = subprocess.run([*command, *files], cwd=tests, env=os.environ | settings, check=False)
    if ended.returncode not in (0, 1):
        sys.exit(ended.returncode)
    outcomes = Journal(journal).outcomes.items()
    return {without_device(x): outcome for x, outcome in outcomes if x.split("::")[0] in files}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=FILES, help="such as shape_ops")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=int, default=60)
    parser.add_argument("--variant", type=int, default=0, help="0 prefers float32; others draw")
    parser.add_argument("--again", action="store_true", help="repeat the failures alone")
    options = parser.parse_args()
    tests = download.pytorchs_tests(FOLDER)
    reference, ours = (run(device, options, tests) for device in ("cpu", "tpu"))
    # A test that skips itself on this device is for other devices alone.
    counted = {
        case: outcome
        for case, outcome in ours.items()
        if reference[case].status == "passed" and outcome.status != "skipped"
    }
    reasons = tomllib.loads((HERE / "failures.toml").read_text())
    known = {name for group in reasons["failures"] for name in group["tests"]}
    unexplained = 0
    for case, outcome in counted.items():
        if outcome.status == "failed" and case.rpartition("::")[2] not in known:
            unexplained += 1
            print(f"{case}: {outcome.detail[:300]}")
    counts = collections.Counter(outcome.status for outcome in counted.values())
    print(f"Of {len(counted)} that pass on the CPU: {dict(counts)}. {unexplained} have no reason.")
    return 1 if unexplained else 0


sys.exit(main())
