"""Printing looks at each element several times, which is work for the host."""

import functools
from typing import Any

import torch

# Up to here, fetching all of a tensor costs less than running a program to pick what is shown.
_SMALL_BYTES = 1 << 20


def _edges(x: torch.Tensor, count: int) -> torch.Tensor:
    """What a summary shows, with one more row in the place of those that it leaves out."""
    for axis, size in enumerate(x.shape):
        if size > 2 * count + 1:
            x = torch.cat([x.narrow(axis, 0, count + 1), x.narrow(axis, size - count, count)], axis)
    return x


def print_from_the_host(module: Any) -> None:
    text_of = module._tensor_str

    @functools.wraps(text_of)
    def from_host(x: torch.Tensor, indent: int) -> Any:
        if x.device.type != "tpu" or x.layout != torch.strided or x.is_nested or x.numel() == 0:
            return text_of(x, indent)
        if x.numel() <= module.PRINT_OPTS.threshold or x.nbytes <= _SMALL_BYTES:
            return text_of(x.cpu(), indent)
        shown = _edges(x, module.PRINT_OPTS.edgeitems).cpu()
        with module.printoptions(threshold=0):
            return text_of(shown, indent)

    module._tensor_str = from_host
