"""The kernels of bitsandbytes for "tpu"."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from bitsandbytes.functional import get_4bit_type
from torch import Tensor
from torch.nn import functional

from torch_tpu._quantized.weights import Packed

_NESTED_BLOCK = 256


@functools.cache
def _code_book(kind: str) -> list[float]:
    numbers: list[float] = get_4bit_type(kind, device="cpu").tolist()
    return numbers


def _packed(codes: Tensor, scales: Tensor, block: int, kind: str, rows: int) -> Packed:
    codes = codes.view(-1).view(torch.uint8).view(rows, -1)
    return Packed(codes, scales.view(rows, -1), None, 4, block, 1, True, _code_book(kind))


def dequantize_blockwise(
    codes: Tensor, scales: Tensor, book: Tensor, block: int, dtype: torch.dtype
) -> Tensor:
    numbers = functional.pad(book[codes.flatten().int()], (0, -codes.numel() % block))
    scaled = numbers.view(-1, block) * scales.view(-1, 1)
    return scaled.flatten()[: codes.numel()].view(codes.shape).to(dtype)


def dequantize_4bit(
    codes: Tensor, scales: Tensor, block: int, kind: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    # Blocks run on from one row into the next.
    rows = math.prod(shape[:-1]) if shape[-1] % block == 0 else 1
    weights = _packed(codes, scales, block, kind, rows).unpack(dtype)
    return weights.flatten()[: math.prod(shape)].view(tuple(shape))


def gemm_4bit(
    x: Tensor,
    codes: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    block: int,
    kind: str,
    bias: Tensor | None = None,
    scale_codes: Tensor | None = None,
    scale_book: Tensor | None = None,
    scale_offset: Tensor | None = None,
) -> Tensor:
    if scale_codes is not None and scale_book is not None and scale_offset is not None:
        scales = dequantize_blockwise(scale_codes, scales, scale_book, _NESTED_BLOCK, torch.float32)
        scales = scales + scale_offset
    if (group := math.gcd(shape[1], block)) == 1:
        return functional.linear(
            x, dequantize_4bit(codes, scales, block, kind, shape, x.dtype), bias
        )
    if group < block:
        scales = scales.repeat_interleave(block // group)[: math.prod(shape) // group]
    return _packed(codes, scales, group, kind, shape[0]).linear(x, bias)


def int8_linear(x: Tensor, state: Any, bias: Tensor | None) -> Tensor:
    """LLM.int8(), with a mask for the columns that hold an outlier in place of a list of them.

    Dettmers, Lewis, Belkada and Zettlemoyer, "LLM.int8()" (2022).
    """
    rows = x.detach().reshape(-1, x.shape[-1]).half()
    is_outlier = rows.abs() >= (state.threshold or math.inf)
    peak = torch.where(is_outlier, 0, rows.abs()).amax(1, keepdim=True).float()
    rounded = (rows * (127 / peak.clamp(min=1e-30))).round() * (peak / 127)
    seen = torch.where(is_outlier.any(0), x.detach(), rounded.view(x.shape).to(x.dtype))
    if x.requires_grad:
        seen = seen + (x - x.detach())
    return Packed.in_blocks(state.CB, state.SCB / 127).linear(seen, bias)
