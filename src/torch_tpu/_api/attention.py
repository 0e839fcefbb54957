"""Attention with a window or segments, as an op that autograd and torch.compile know."""

from typing import Any

import torch
from torch import Tensor

from torch_tpu import _C
from torch_tpu._compile import recording_ops


@torch.library.custom_op("torch_tpu::attend", mutates_args=(), device_types="tpu")
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_segments: Tensor | None,
    key_segments: Tensor | None,
    scale: float,
    behind: int | None,
    ahead: int | None,
) -> list[Tensor]:
    """Gives the output and its log-sum-exp."""
    segments = [x for x in (query_segments, key_segments) if x is not None]
    return _C.attend([query, key, value, *segments], len(segments) == 2, scale, behind, ahead)


@torch.library.custom_op("torch_tpu::attend_backward", mutates_args=(), device_types="tpu")
def _gradients(
    tensors: list[Tensor], has_segments: bool, scale: float, behind: int | None, ahead: int | None
) -> list[Tensor]:
    return _C.attend(tensors, has_segments, scale, behind, ahead)


@attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    rows = query.shape[:3]
    wide = torch.promote_types(query.dtype, torch.float32)
    return [query.new_empty((*rows, value.shape[3])), query.new_empty(rows, dtype=wide)]


@_gradients.register_fake
def _(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*(x for x in inputs[:5] if x is not None), *output)
    ctx.pattern = (inputs[3] is not None, *inputs[5:])


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    return (*_gradients([*ctx.saved_tensors, gradients[0]], *ctx.pattern), *[None] * 5)


attend.register_autograd(_backward, setup_context=_save)
recording_ops.update(["torch_tpu::attend", "torch_tpu::attend_backward"])
