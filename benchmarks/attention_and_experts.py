"""What long attention costs in memory and in time, and how the time of a ragged product grows."""

import functools
import importlib.util
import os
import sys
import timeit
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex

from torch_tpu import _C

Tensor = torch.Tensor


def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return linear(q, k, v)


def linear(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def report_attention() -> None:
    inputs = [torch.randn(1, 4, 8192, 128).bfloat16().to("tpu").requires_grad_() for _ in range(3)]
    os.environ["TORCH_TPU_VERIFY"] = "v6e-1"
    for name, attend, flash in [("flash", linear, 1), ("tiles", linear, 0), ("dense", dense, 0)]:
        _C.set_pallas_mode(flash)
        _C.forget_programs()
        _C.take_verified_temporary_bytes()
        torch.autograd.grad(attend(*inputs).sum(), inputs)[0].cpu()
        megabytes = _C.take_verified_temporary_bytes() / 2**20
        print(f"attention over 8,192 tokens for v6e-1, {name}: {megabytes:.1f} MB of temporaries")
    del os.environ["TORCH_TPU_VERIFY"]


def report_blocks() -> None:
    def run(mask: flex.BlockMask) -> None:
        torch.autograd.grad(attend(*inputs, block_mask=mask).sum(), inputs)[0].cpu()

    inputs = [torch.randn(1, 4, 8192, 64).to("tpu").requires_grad_() for _ in range(3)]
    attend: Any = torch.compile(flex.flex_attention)
    for name, is_seen in {
        "causal": lambda b, h, i, j: i >= j,
        "a window of 256": lambda b, h, i, j: (i >= j) & (i - j < 256),
    }.items():
        mask = flex.create_block_mask(is_seen, None, None, 8192, 8192, "tpu")
        best = min(timeit.repeat(functools.partial(run, mask), number=1, repeat=4))
        print(f"flex_attention over 8,192 tokens and back, {name}: {best * 1e3:.0f} ms")


def multiply(x: Tensor, weights: Tensor, sizes: Tensor) -> None:
    torch.tpu.ops.ragged_dot(x, weights, sizes).cpu()


def report_ragged() -> None:
    for rows, groups in [(4096, 4), (4096, 64), (16384, 64)]:
        x, weights = torch.randn(rows, 512).to("tpu"), torch.randn(groups, 512, 512).to("tpu")
        sizes = torch.full((groups,), rows // groups).to("tpu")
        call = functools.partial(multiply, x, weights, sizes)
        best = min(timeit.repeat(call, number=1, repeat=12))
        print(f"ragged product of {rows} rows in {groups} groups: {best * 1e3:.0f} ms")


if __name__ == "__main__":
    os.environ["TORCH_TPU_CACHE_DIR"] = "off"
    if importlib.util.find_spec("libtpu"):
        report_attention()
    else:
        print("Leaving out attention, which needs libtpu", file=sys.stderr)
    report_blocks()
    report_ragged()
