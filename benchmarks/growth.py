"""How time and memory grow with the batch, the sequence and pending ops; and the host's costs."""

import argparse
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from worker import peak_megabytes
from workloads import SYSTEMS, small_ops


def training_step(batch: int, length: int) -> Callable[[], Any]:
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True).to("tpu")
    x = torch.randn(batch, length, 256).to("tpu")
    return lambda: torch.autograd.grad(layer(x).square().sum(), layer.linear1.bias)[0].cpu()


def pending_ops(count: int) -> Callable[[], Any]:
    step = small_ops(SYSTEMS["tpu"], count).step
    return lambda: step().cpu()


CASES: dict[str, tuple[Callable[[int], Callable[[], Any]], int]] = {
    "batch": (lambda size: training_step(size, 128), 16),
    "sequence": (lambda size: training_step(1, size), 1024),
    "ops": (pending_ops, 40_000),
}


def measure(case: str, size: int) -> None:
    step = CASES[case][0](size)
    torch.tpu.reset_peak_memory_stats()
    seconds = min(timeit.repeat(step, number=1, repeat=4))
    process = peak_megabytes()
    device = torch.tpu.max_memory_allocated() >> 20
    print(f"{case} {size}: {seconds * 1e3:.0f} ms, {device} MB on the device, {process} MB in all")


def report_import() -> None:
    """Times only what `import torch` does for us, since the rest varies by more than that."""
    script = """if True:
        import importlib.metadata, time, torch
        (ours,) = importlib.metadata.entry_points(group="torch.backends", name="torch_tpu")
        start = time.perf_counter()
        ours.load()()
        print(time.perf_counter() - start)
    """
    # An installed package has its bytecode, so the first run must be allowed to write it.
    settings = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "PYTHONDONTWRITEBYTECODE": ""}
    runs = [subprocess.check_output([sys.executable, "-c", script], env=settings) for _ in range(7)]
    print(f"import torch: {statistics.median(map(float, runs)) * 1e3:.0f} ms more")


def report_upload() -> None:
    x, batch = torch.randn(4096, 4096).to("tpu"), torch.randn(256, 1024).pin_memory()
    for _ in range(2):
        # XLA's CPU plugin runs a program of nothing but kernels on the caller's thread.
        y = (x @ x + x) @ x
        torch.tpu.Event(enable_timing=True).record()
        start = time.perf_counter()
        batch.to("tpu", non_blocking=True)
        uploaded = time.perf_counter()
        torch.tpu.synchronize()
        finished = time.perf_counter()
        del y
    print(
        f"an upload of 1 MB: {(uploaded - start) * 1e3:.1f} ms, "
        f"beside a program that ran {(finished - uploaded) * 1e3:.0f} ms longer"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    if child := parser.parse_args().child:
        measure(child[0], int(child[1]))
    else:
        report_import()
        report_upload()
        for name, (_, size) in CASES.items():
            for factor in (1, 10):
                case = ["--child", name, str(factor * size)]
                subprocess.run([sys.executable, __file__, *case], check=True)
