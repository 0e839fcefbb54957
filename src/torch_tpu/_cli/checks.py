"""The checks of `torch-tpu doctor --full`. Each runs as `python -m` this module, with its name."""

import copy
import sys
import timeit
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from torch_tpu import _C
from torch_tpu._api import device

CHECKS: dict[str, Callable[[], str]] = {}
# These run under torchrun.
ON_RANKS = ("collectives",)


def _tpu() -> Any:
    """The command imports this module even where the device is not registered."""
    return torch.get_device_module("tpu")


def _check(function: Callable[[], str]) -> Callable[[], str]:
    return CHECKS.setdefault(function.__name__, function)


def _compare(program: Callable[..., Any], *inputs: Any, tolerance: float = 1e-3) -> None:
    def run(place: str) -> Any:
        moved = (copy.deepcopy(x).to(place) for x in inputs)
        return tree_map_only(Tensor, lambda x: x.detach().cpu(), program(*moved))

    torch.testing.assert_close(run("tpu"), run("cpu"), rtol=tolerance, atol=tolerance)


def _with_gradients(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def run(*inputs: Tensor) -> Any:
        y = function(*(x.requires_grad_() for x in inputs))
        return y, torch.autograd.grad(y.float().sin().sum(), inputs)

    return run


class _Decoder(nn.Module):
    def __init__(self, width: int = 256, layers: int = 4) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(512, width), nn.Linear(width, 512)
        self.mixers = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(layers))

    def forward(self, tokens: Tensor, cache: dict[int, Tensor] | None = None) -> Any:
        x = self.embedding(tokens)
        for i, mixer in enumerate(self.mixers):
            mixed = mixer(functional.rms_norm(x, x.shape[2:])).unflatten(2, (3, -1, 64))
            query, both = mixed[:, :, 0].transpose(1, 2), mixed[:, :, 1:].permute(2, 0, 3, 1, 4)
            if cache is not None:
                both = cache[i] = torch.cat([cache[i], both], 3) if i in cache else both
            y = functional.scaled_dot_product_attention(
                query, both[0], both[1], is_causal=x.shape[1] > 1
            )
            x = x + functional.silu(y.transpose(1, 2).flatten(2))
        return self.head(x)


@torch.no_grad()
def _generate(model: _Decoder, tokens: Tensor, count: int = 12) -> Tensor:
    cache: dict[int, Tensor] = {}
    for _ in range(count):
        tokens = model(tokens, cache)[:, -1:].argmax(2)
        tokens.cpu()
    return tokens


@_check
def operators() -> str:
    torch.backends.cudnn.allow_tf32 = False
    programs: list[Callable[[Tensor], Tensor]] = [
        lambda x: (x @ x.mT).softmax(2).cumsum(1).sort().values,
        lambda x: functional.max_pool2d(functional.conv2d(x[None], x[None, :, :3, :3]), 2),
        lambda x: functional.interpolate(x[None], scale_factor=1.5, mode="bilinear"),
        lambda x: x.gather(2, x.argsort(2)).scatter_add(1, x.argsort(1), x.erf()),
        lambda x: functional.layer_norm(x, x.shape[2:]).topk(3).values.logsumexp(0),
        lambda x: torch.fft.rfft(x).abs(),
        lambda x: torch.linalg.cholesky(x @ x.mT + 9 * torch.eye(16, device=x.device)),
        lambda x: x[x > 0].double().exp().float() * (x.long() @ x.long().mT).max(),
    ]
    for program in programs:
        _compare(_with_gradients(program), torch.randn(3, 16, 24))
    return f"{len(programs)} programs match the CPU, with their gradients"


@_check
def padding() -> str:
    _C.set_padding_mode(2)
    for length in (20, 25, 31, 27):
        _compare(
            lambda model, x: model(x).mean(1), _Decoder(64, 1), torch.randint(512, (2, length))
        )
    if not device.metrics()["padded_executions"]:
        raise RuntimeError("no program was padded")
    return "padding that holds NaN changes no result"


@_check
def donation() -> str:
    x = torch.zeros(1 << 20).to("tpu")
    device.reset_peak_memory_stats()
    before = device.memory_allocated()
    x.add_(1)
    device.synchronize()
    if (extra := device.max_memory_allocated() - before) >= x.nbytes:
        raise RuntimeError(f"an update in place took {extra} more bytes")
    torch.testing.assert_close(x.cpu(), torch.ones(1 << 20))
    return "an update in place reused its buffer"


@_check
def attention() -> str:
    def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    inputs = torch.randn(3, 1, 2, 1100, 128)
    _compare(_with_gradients(causal), *inputs)
    q, k, v = (x[0, :, :40].transpose(0, 1).to("tpu") for x in inputs)
    table, starts, lengths = (torch.tensor(x).to("tpu") for x in ([[1]], [0, 40], [40]))
    y = _tpu().ops.paged_attention(q, k, v, q.new_zeros(2, 2, 128, 256), table, starts, lengths)
    expected = causal(*inputs)[0, :, :40].transpose(0, 1)
    torch.testing.assert_close(y.cpu(), expected, rtol=1e-3, atol=1e-3)
    return "long and paged attention match the CPU"


@_check
def training() -> str:
    def train(model: _Decoder, tokens: Tensor) -> list[float]:
        optimizer, losses = torch.optim.AdamW(model.parameters()), []
        for _ in range(4):
            optimizer.zero_grad()
            (loss := functional.cross_entropy(model(tokens).mT, tokens.roll(-1, 1))).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    _compare(train, _Decoder(), torch.randint(512, (4, 64)), tolerance=1e-2)
    return "four steps of AdamW match the CPU"


@_check
def generation() -> str:
    _compare(_generate, _Decoder(), torch.randint(512, (2, 9)))
    return "greedy tokens match the CPU"


@_check
def collectives() -> str:
    def exchange(x: Tensor) -> Tensor:
        x = x + rank
        dist.all_reduce(x)
        dist.all_gather_into_tensor(whole := x.new_empty(size * len(x)), x.sin() + rank)
        dist.all_to_all_single(mixed := torch.empty_like(whole), whole.cos())
        dist.reduce_scatter_tensor(x, mixed)
        return x

    def pass_on(x: Tensor) -> Tensor:
        sent = dist.P2POp(dist.isend, x + rank, (rank + 1) % size)
        for work in dist.batch_isend_irecv([sent, dist.P2POp(dist.irecv, x, (rank - 1) % size)]):
            work.wait()
        return x

    dist.init_process_group()
    rank, size = dist.get_rank(), dist.get_world_size()
    for program in (exchange, _tpu().distributed.spmd_safe(exchange), pass_on):
        _compare(program, torch.randn(8))
    dist.destroy_process_group()
    return f"alone, fused and as messages, on {size} ranks"


@_check
def speed() -> str:
    def best(work: Callable[[], Any]) -> float:
        return min(timeit.repeat(work, number=1, repeat=12))

    side = 2048 if _C.is_host() else 8192
    one, x = torch.ones(1).to("tpu"), torch.randn(side, side).to("tpu", torch.bfloat16)
    model, prompt = _Decoder(1024, 8).to("tpu", torch.bfloat16), torch.arange(9)[None].to("tpu")
    launch, product = best(lambda: (one + 1).item()), best(lambda: (x @ x).sum().item())
    token = best(lambda: _generate(model, prompt)) / 12
    return (
        f"a launch and its read take {launch * 1e6:.0f} us, a bfloat16 product runs at "
        f"{2 * side**3 / product / 1e12:.2f} TFLOP/s, and a token takes {token * 1e3:.1f} ms"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    print(CHECKS[sys.argv[1]]())
