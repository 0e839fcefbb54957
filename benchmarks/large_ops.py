"""Warm factorisations of 512 by 512, and scans and selections of a million, against the CPU."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch


def seconds(op: Callable[[torch.Tensor], Any], x: torch.Tensor) -> float:
    times = []
    for _ in range(25):
        start = time.perf_counter()
        result = op(x)
        torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times[5:])


def main() -> None:
    torch.manual_seed(0)
    square, line = torch.randn(512, 512), torch.randn(1_000_000)
    definite = square @ square.T + torch.eye(512)
    cases: dict[str, tuple[Callable[[torch.Tensor], Any], torch.Tensor]] = {
        "svd": (torch.linalg.svd, square),
        "eigh": (torch.linalg.eigh, definite),
        "inv": (torch.linalg.inv, square),
        "cholesky": (torch.linalg.cholesky, definite),
        "qr": (torch.linalg.qr, square),
        "cumsum": (lambda x: x.cumsum(0), line),
        "cummax": (lambda x: x.cummax(0), line),
        "topk 10": (lambda x: x.topk(10), line),
        "topk 1,000": (lambda x: x.topk(1000), line),
        "topk 100,000": (lambda x: x.topk(100_000), line),
        "median": (torch.median, line),
        "cumsum of rows": (lambda x: x.cumsum(1), line.view(1000, 1000)),
        "cummax of rows": (lambda x: x.cummax(1), line.view(1000, 1000)),
        "topk 10 of rows": (lambda x: x.topk(10), line.view(1000, 1000)),
        "median of rows": (lambda x: x.median(1), line.view(1000, 1000)),
    }
    print("| Op | CPU, ms | Ours, ms | Ratio |\n|---|---|---|---|")
    for name, (op, x) in cases.items():
        theirs, ours = seconds(op, x), seconds(op, x.to("tpu"))
        print(
            f"| {name} | {theirs * 1e3:.2f} | {ours * 1e3:.2f} | {ours / theirs:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
