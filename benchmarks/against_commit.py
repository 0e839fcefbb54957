"""Times the workloads on this build and on an earlier one, which take turns step by step.

`make replay BASE=<commit>` leaves the earlier one in build/replay/<commit>/package.
"""

import argparse
import contextlib
import pathlib
import statistics
import sys
import tempfile

from peers import WARM_UP_STEPS, Worker
from workloads import WORKLOADS

# An editable install is found before anything on the path.
WITH_PACKAGE = """
import os, runpy, sys
sys.meta_path[:] = [each for each in sys.meta_path if "ScikitBuild" not in type(each).__name__]
del sys.argv[0]
sys.path[:0] = [sys.argv.pop(0), os.path.dirname(sys.argv[0])]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def compare(name: str, package: pathlib.Path, seconds: float, warm_up: int) -> str:
    with contextlib.ExitStack() as stack:
        workers, firsts = [], []
        for python in ([sys.executable, "-c", WITH_PACKAGE, str(package)], [sys.executable]):
            folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
            workers.append(Worker(name, "tpu", python, folder))
            stack.enter_context(workers[-1].process)
            first, *_ = [workers[-1].ask("step") for _ in range(warm_up)]
            firsts.append(first["seconds"])
        ratios: list[float] = []
        spent = 0.0
        while len(ratios) < 5 or spent < seconds:
            # Each goes first as often as second, and follows itself as often as the other.
            a, b, c, d = (workers[turn].ask("step")["seconds"] for turn in (0, 1, 1, 0))
            ratios.append((b + c) / (a + d))
            spent += a + b + c + d
    low, median, high = statistics.quantiles(ratios)
    return (
        f"| {name} | {firsts[0]:.2f} | {firsts[1]:.2f} | {median:.2f} ({low:.2f} to {high:.2f}) |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=pathlib.Path, help="the folder that holds its torch_tpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=15, help="of warm steps, for each")
    parser.add_argument("--warm-up", type=int, default=WARM_UP_STEPS, help="steps before those")
    options = parser.parse_args()
    if not (options.package / "torch_tpu").is_dir():
        parser.error(f"expected a folder that holds torch_tpu, but got {options.package}")
    print("| Workload | First call before, s | Now | Warm step, now over before (quartiles) |")
    print("|---|---|---|---|")
    for name in options.workloads:
        row = compare(name, options.package.absolute(), options.seconds, options.warm_up)
        print(row, flush=True)


if __name__ == "__main__":
    main()
