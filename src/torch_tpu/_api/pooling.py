"""Max pooling that keeps no indices, and so has no gradient but the one that is asked for."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_Sizes = Sequence[int]


def forward(rank: int) -> Callable[..., Tensor]:
    def pool(
        input: Tensor,
        kernel_size: _Sizes,
        stride: _Sizes,
        padding: _Sizes,
        dilation: _Sizes,
        ceil_mode: bool,
    ) -> Tensor:
        """As in torch.nn.functional, with no gradient."""
        op: Callable[..., Tensor] = getattr(torch, f"max_pool{rank}d")
        return op(input.detach(), kernel_size, stride, padding, dilation, ceil_mode)

    pool.__name__ = pool.__qualname__ = f"max_pool{rank}d"
    return pool


def backward(rank: int) -> Callable[..., Tensor]:
    def gradient(
        grad_output: Tensor,
        input: Tensor,
        kernel_size: _Sizes,
        stride: _Sizes,
        padding: _Sizes,
        dilation: _Sizes,
        ceil_mode: bool,
    ) -> Tensor:
        """The gradient of `input`, whose maxima are found again."""
        grad, x = grad_output.detach(), input.detach()
        window = [kernel_size, stride or kernel_size, padding, dilation]
        if rank == 1:
            grad, x = grad.unsqueeze(-2), x.unsqueeze(-2)
            window = [
                [first, *([sizes] if isinstance(sizes, int) else sizes)]
                for first, sizes in zip((1, 1, 0, 1), window, strict=True)
            ]
        name = f"max_pool{max(rank, 2)}d_with_indices"
        _, indices = getattr(torch.ops.aten, name)(x, *window, ceil_mode)
        op: Callable[..., Tensor] = getattr(torch.ops.aten, f"{name}_backward")
        return op(grad, x, *window, ceil_mode, indices).view(input.shape)

    gradient.__name__ = gradient.__qualname__ = f"max_pool{rank}d_backward"
    return gradient
