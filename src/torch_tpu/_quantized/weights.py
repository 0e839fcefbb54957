"""Weights that stay packed, as ops that autograd and torch.compile know."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tpu import _C
from torch_tpu._compile import recording_ops

# The numbers of float4_e2m1fn.
FLOAT4 = tuple(sign * x for sign in (1.0, -1.0) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


@torch.library.custom_op("torch_tpu::multiply_packed", mutates_args=(), device_types="tpu")
def _multiply(
    x: Tensor,
    sizes: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    bits: int,
    group: int,
    block_rows: int,
    high_first: bool,
    code_book: Sequence[float],
) -> Tensor:
    form = bits, group, block_rows, high_first, code_book
    return _C.multiply_packed(x, sizes, codes, scales, offsets, form, x.dtype)


@torch.library.custom_op("torch_tpu::unpack", mutates_args=(), device_types="tpu")
def _unpack(
    dtype: torch.dtype,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    bits: int,
    group: int,
    block_rows: int,
    high_first: bool,
    code_book: Sequence[float],
) -> Tensor:
    return _C.unpack(
        codes, scales, offsets, (bits, group, block_rows, high_first, code_book), dtype
    )


@_multiply.register_fake
def _(x: Tensor, sizes: Tensor | None, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[-2])


@_unpack.register_fake
def _(dtype: torch.dtype, *fields: Any) -> Tensor:
    weights = Packed(*fields)
    *rows, length = weights.codes.shape
    return weights.codes.new_empty(*rows, length * 8 // weights.bits, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])
    ctx.form = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    sizes, *tensors = ctx.saved_tensors
    weights = _unpack(grad.dtype, *tensors, *ctx.form)
    if sizes is None:
        return grad @ weights, *[None] * 9
    return torch._grouped_mm(grad, weights, sizes.cumsum(0, dtype=torch.int32)), *[None] * 9


_multiply.register_autograd(_backward, setup_context=_save)
recording_ops.update(["torch_tpu::multiply_packed", "torch_tpu::unpack"])


class Packed(NamedTuple):
    """With the meaning of ir::PackedWeights. They get no gradient."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None
    bits: int
    group: int
    block_rows: int = 1
    high_first: bool = False
    code_book: Sequence[float] = ()

    @classmethod
    def in_blocks(
        cls,
        codes: Tensor,
        scales: Tensor,
        block: Sequence[int] | None = None,
        *,
        bits: int = 8,
        zero_points: Tensor | None = None,
        code_book: Sequence[float] = (),
    ) -> "Packed":
        """Without the sizes of a `block`, the scales divide the matrix evenly."""
        if scales.dim() < codes.dim():
            scales = scales.reshape(*codes.shape[:-2], -1, 1)
        sizes = codes.shape[-2], codes.shape[-1] * 8 // bits
        rows, group = (
            given if given and math.ceil(size / given) == count else math.ceil(size / count)
            for size, count, given in zip(sizes, scales.shape[-2:], block or (0, 0), strict=True)
        )
        offsets = None if zero_points is None else -zero_points.view(scales.shape).float() * scales
        return cls(codes, scales, offsets, bits, group, rows, code_book=code_book)

    def unpack(self, dtype: torch.dtype) -> Tensor:
        weights: Tensor = _unpack(dtype, *self)
        return weights

    def linear(self, x: Tensor, bias: Tensor | None = None, sizes: Tensor | None = None) -> Tensor:
        """With a matrix for each expert, `sizes` counts the consecutive rows of each."""
        if torch.is_autocast_enabled("tpu"):
            x = x.to(torch.get_autocast_dtype("tpu"))
        rows = x.reshape(-1, x.shape[-1])
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or type(rows) is not Tensor:
            y = _multiply(rows, sizes, self.codes.detach(), self.scales.detach(), *self[2:])
        else:
            # The op's own Python takes longer than recording it.
            y = _C.multiply_packed(rows, sizes, *self[:3], self[3:], x.dtype)
        y = y.view(*x.shape[:-1], y.shape[1])
        result: Tensor = y if bias is None else y + bias.to(y.dtype)
        return result
