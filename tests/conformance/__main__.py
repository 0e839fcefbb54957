"""Runs the checks in parallel. Results are kept in a folder, and a later run goes on from there."""

import argparse
import collections
import importlib.util
import json
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import re
import signal
import sys

import torch
from support import QUICK_CODE

from . import checks, page

# The second pass sees what a TPU would: plain StableHLO, which the TPU compiler gets too.
PASSES = {
    "run": {"TORCH_TPU_VERIFY": "", "XLA_FLAGS": QUICK_CODE},
    "verify": {"TORCH_TPU_VERIFY": "v6e-1", "TORCH_TPU_CPU_KERNELS": "0"},
    "gpu": {"TORCH_TPU_VERIFY": "h100", "XLA_FLAGS": QUICK_CODE},
}
USUAL = ["run", "verify"]
SAMPLES = {"verify": 3, "gpu": 1}
PATIENCE_SECONDS = 900


def load(log):
    lines = log.read_text().splitlines(keepends=True) if log.exists() else []
    records = [json.loads(line) for line in lines if line.endswith("\n")]
    return {checks.Check(*check): checks.Outcome(*outcome) for check, outcome in records}


def note(log, check, outcome):
    with log.open("a") as file:
        file.write(json.dumps([check, outcome._replace(detail=outcome.detail[:1000])]) + "\n")


def work(name, log, queue, taken, current):
    os.environ.update(PASSES[name], TORCH_TPU_CACHE_DIR="off")
    torch.set_num_threads(1)
    while True:
        with taken.get_lock():
            current.value, taken.value = taken.value, taken.value + 1
        if current.value >= len(queue):
            return
        signal.alarm(PATIENCE_SECONDS)
        check = queue[current.value]
        note(log, check, checks.run(check, SAMPLES.get(name)))
        if sys.stderr.isatty():
            print(f"\r{name}: {taken.value} of {len(queue)}", end="", file=sys.stderr)


def run_pass(name, log, queue, jobs):
    context = multiprocessing.get_context("fork")
    taken, workers = context.Value("i"), {}
    while workers or taken.value < len(queue):
        while len(workers) < jobs and taken.value < len(queue):
            current = context.Value("i")
            process = context.Process(target=work, args=(name, log, queue, taken, current))
            process.start()
            workers[process.sentinel] = process, current
        for sentinel in multiprocessing.connection.wait(workers):
            process, current = workers.pop(sentinel)
            process.join()
            if process.exitcode != 0 and current.value < len(queue):
                note(
                    log,
                    queue[current.value],
                    checks.Outcome("crashed", f"exit status {process.exitcode}"),
                )


def main():
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="matched against NAME-FORM-DTYPE")
    parser.add_argument("--results", type=pathlib.Path, default="build/conformance")
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=list(USUAL))
    parser.add_argument("--again", choices=["misses", "all"], help="repeat finished checks")
    parser.add_argument("--page", type=pathlib.Path, help="where to write the coverage page")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    if "verify" in options.passes and not importlib.util.find_spec("libtpu"):
        print("WARNING: without libtpu, nothing is compiled for a TPU.")
        options.passes.remove("verify")

    tally = collections.Counter()
    for name in options.passes:
        log = options.results / f"{name}.jsonl"
        chosen = [check for check in checks.all_checks() if re.search(options.pattern, str(check))]
        if name == "gpu":
            firsts = {check.name: check for check in reversed(chosen)}
            chosen = [
                check for check in chosen if firsts[check.name] is check or check.form == "backward"
            ]
        if name == "verify":
            chosen = [check for check in chosen if check.form in ("forward", "backward")]
        done = {} if options.again == "all" else load(log)
        if options.again == "misses":
            done = {
                check: outcome
                for check, outcome in done.items()
                if outcome.status in ("pass", "empty")
            }
        run_pass(name, log, [check for check in chosen if check not in done], options.jobs)
        outcomes = load(log)
        for check in chosen:
            status, detail, *_ = outcomes[check]
            tally[status] += 1
            if status in ("wrong", "raised", "crashed") or (name, status) == ("gpu", "refused"):
                print(f"{name} {check} {status}: {' '.join(detail.split())[:300]}")
    print(", ".join(f"{count} {status}" for status, count in tally.most_common()))
    if options.page:
        options.page.write_text(
            page.render(*(load(options.results / f"{name}.jsonl") for name in USUAL))
        )
    return 1 if tally["wrong"] or tally["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
