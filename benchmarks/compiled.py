"""What a call of a compiled graph costs on the host, and what checkpointing saves."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

Tensor = torch.Tensor


def microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(500):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        torch.tpu.synchronize()
    return statistics.median(times) * 1e6


def report_overhead() -> None:
    """Dynamo's guards and prologue are timed by themselves, with a backend that does nothing."""
    inputs = [torch.ones(8).to("tpu") for _ in range(300)]

    def total(tensors: list[Tensor]) -> Tensor:
        return torch.stack(tensors).sum(0)

    def nothing(graph: Any, example_inputs: Any) -> Callable[..., Any]:
        return lambda *arguments: arguments[:1]

    backends: list[Any] = ["tpu", nothing]
    whole, dynamo = (
        microseconds(functools.partial(torch.compile(total, backend=backend), inputs))
        for backend in backends
    )
    print(f"a call with 300 inputs: {whole:.0f} us, of which Dynamo takes {dynamo:.0f}")


def layer(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return x + F.gelu(x @ up) @ down


def peak_megabytes(compiled: bool, call: Callable[..., Tensor]) -> float:
    """Above the weights and the input. Temporaries are counted as the compiler reports them."""
    x = torch.randn(4096, 128).to("tpu")
    weights = [
        [
            (torch.randn(shape) / 50).to("tpu").requires_grad_()
            for shape in ((128, 1024), (1024, 128))
        ]
        for _ in range(12)
    ]

    def loss(x: Tensor) -> Tensor:
        for up, down in weights:
            x = call(x, up, down)
        return x.square().mean()

    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    (torch.compile(loss, backend="tpu", fullgraph=True) if compiled else loss)(x).backward()
    return float(torch.tpu.max_memory_allocated() - before) / 2**20


def main() -> None:
    report_overhead()
    for compiled in (False, True):
        plain = peak_megabytes(compiled, layer)
        saved = peak_megabytes(compiled, functools.partial(checkpoint, layer, use_reentrant=False))
        mode = "compiled" if compiled else "eager"
        print(
            f"peak of a training step, {mode}: {plain:.0f} MB, and {saved:.0f} with checkpointing"
        )


if __name__ == "__main__":
    main()
