"""How the time of scans, sorts, scatters and pooling gradients grows, beside the CPU's."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

Tensor = torch.Tensor
SIZES = (10**5, 10**6)


def pooling_gradient(pool: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def gradient(x: Tensor, index: Tensor) -> Tensor:
        image = x.view(1, 1, -1, 500).detach().requires_grad_()
        return torch.autograd.grad(pool(image).square().sum(), image)[0]

    return gradient


OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "logcumsumexp": lambda x, index: x.logcumsumexp(0),
    "sort": lambda x, index: x.sort().indices,
    "unique": lambda x, index: index.unique(),
    "scatter_add": lambda x, index: x.scatter_add(0, index, x),
    "scatter_reduce": lambda x, index: x.scatter_reduce(0, index, x, "amax"),
    "index_put": lambda x, index: x.index_put((index,), x, accumulate=True),
    "max_pool2d gradient": pooling_gradient(lambda x: F.max_pool2d(x, 3, 2)),
    "avg_pool2d gradient": pooling_gradient(lambda x: F.avg_pool2d(x, 3, 2)),
    "adaptive gradient": pooling_gradient(lambda x: F.adaptive_avg_pool2d(x, (x.size(2) // 3, 77))),
}


def milliseconds(op: Callable[[Tensor, Tensor], Tensor], size: int, device: str) -> float:
    x, index = torch.randn(size).to(device), torch.randint(size, (size,)).to(device)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        op(x, index).cpu()
        times.append(time.perf_counter() - start)
    return min(times) * 1000


def main() -> None:
    print(f"{'ms':22}{'tpu 1e5':>9}{'1e6':>9}{'growth':>8}{'cpu 1e5':>12}{'1e6':>9}{'growth':>8}")
    for name, op in OPS.items():
        row = [[milliseconds(op, size, device) for size in SIZES] for device in ("tpu", "cpu")]
        print(
            f"{name:22}" + "   ".join(f"{a:9.2f}{b:9.2f}{b / a:8.1f}" for a, b in row), flush=True
        )


if __name__ == "__main__":
    main()
