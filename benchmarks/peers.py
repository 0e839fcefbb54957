"""Times workloads on this backend and on its peers, which take turns."""

import argparse
import contextlib
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
from typing import Any

import limits
import numpy
import report
from workloads import SYSTEMS, WORKLOADS

HERE = pathlib.Path(__file__).parent
# pytorch/xla compiles anew for each token of `generate`, and torchax has no `backward()`.
RUNS_ONLY = {
    "xla": {"bert", "resnet50", "unet", "gpt-train", "dlrm-train", "small-ops"},
    "torchax": {"bert", "resnet50", "unet"},
    "inductor": set(WORKLOADS) - {"small-ops"},
    "tpu-compile": set(WORKLOADS) - {"small-ops"},
}
WARM_UP_STEPS = 3


class Worker:
    def __init__(self, name: str, system: str, python: list[str], folder: pathlib.Path) -> None:
        self.result_file, self.log = folder / f"{system}.npy", folder / f"{system}.log"
        self.title = f"{name} on {system}"
        settings = {
            "TPU_SKIP_MDS_QUERY": "1",
            "PJRT_DEVICE": "CPU",
            "JAX_PLATFORMS": "cpu",
            "TORCH_TPU_PLATFORM": "cpu" if system.startswith("tpu") else "off",
            "TORCH_TPU_CPU_KERNELS": "0" if system == "tpu-plain" else "1",
            "TORCH_TPU_CACHE_DIR": str(folder / f"{system}-xla"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / f"{system}-torch"),
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*python, HERE / "worker.py", name, system, self.result_file],
                env=os.environ | settings,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def ask(self, request: str) -> Any:
        assert self.process.stdin and self.process.stdout
        print(request, file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            raise SystemExit(f"{self.title} failed:\n{self.log.read_text()[-4000:]}")
        return json.loads(reply)


def difference(result: Any, expected: Any) -> float:
    """The share of tokens that differ, or the largest error relative to the largest value."""
    if result.dtype.kind == "i":
        return float((result != expected).mean())
    return float(abs(result - expected).max() / abs(expected).max())


def measure(name: str, pythons: dict[str, str], rounds: int) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers: dict[str, Worker] = {}
        results: dict[str, Any] = {}
        for system, python in pythons.items():
            worker = workers[system] = Worker(name, system, [python], folder)
            stack.enter_context(worker.process)
            first, *_ = [worker.ask("step") for _ in range(WARM_UP_STEPS)]
            error = difference(numpy.load(worker.result_file), numpy.load(folder / "eager.npy"))
            results[system] = {"first_s": first["seconds"], "difference": error, "ms": []}
        for _ in range(rounds):
            for system, worker in workers.items():
                # A short step would mostly measure the caches that the last system emptied.
                replies = [worker.ask("step")]
                while len(replies) < 9 and sum(reply["seconds"] for reply in replies) < 0.5:
                    replies.append(worker.ask("step"))
                seconds = statistics.median(reply["seconds"] for reply in replies)
                results[system]["ms"].append(seconds / replies[0]["units"] * 1e3)
                results[system]["mb"] = replies[-1]["mb"]
        return {"systems": results, **workers["eager"].ask("count")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, help="beside eager and tpu")
    parser.add_argument("--peer-python", help="that of an environment with requirements-peers.txt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=pathlib.Path, help="keeps measurements; a later run adds")
    parser.add_argument("--chart", type=pathlib.Path, help="where to draw an SVG chart")
    options = parser.parse_args()
    for file in filter(None, (options.json, options.chart)):
        file.parent.mkdir(parents=True, exist_ok=True)
    pythons = dict.fromkeys(["eager", "tpu"], sys.executable)
    for system in options.systems or ["inductor", "xla", "torchax", "tpu-compile", "tpu-plain"]:
        if system not in ("xla", "torchax"):
            pythons[system] = sys.executable
        elif options.peer_python:
            pythons[system] = options.peer_python
        else:
            print(f"Leaving out {system}, which needs --peer-python", file=sys.stderr)

    run: dict[str, Any] = {
        "flops_per_second": limits.float32_flops_per_second(),
        "bytes_per_second": limits.bytes_per_second(),
        "workloads": {},
    }
    if options.json and options.json.exists():
        run["workloads"] = json.loads(options.json.read_text())["workloads"]
    for name in options.workloads:
        print(f"Measuring {name}", file=sys.stderr)
        able = {s: python for s, python in pythons.items() if name in RUNS_ONLY.get(s, {name})}
        run["workloads"][name] = measure(name, able, options.rounds)
        if options.json:
            options.json.write_text(json.dumps(run))
    print(report.tables(run))
    if options.chart:
        options.chart.write_text(report.chart(run))


if __name__ == "__main__":
    main()
