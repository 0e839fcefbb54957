"""An identity that the compiler moves nothing across."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tpu import _C
from torch_tpu._compile import recording_ops

_NAME = "torch_tpu::optimization_barrier"


@torch.library.custom_op(_NAME, mutates_args=(), device_types="tpu")
def _barrier(inputs: list[Tensor]) -> list[Tensor]:
    # Each link of the chain waits for those before it, and each result for the last link.
    *_, last = itertools.accumulate(inputs, lambda anchor, x: _C.after(x, anchor))
    return [_C.after(x, last) for x in inputs]


@_barrier.register_fake
def _(inputs: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def _backward(context: Any, grads: list[Tensor]) -> list[Tensor]:
    return optimization_barrier(grads)


_barrier.register_autograd(_backward)
recording_ops.add(_NAME)


def optimization_barrier(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Copies of `inputs`. Nothing is computed from any of them until all have been computed."""
    if isinstance(inputs, Tensor):
        raise TypeError("optimization_barrier expected a list of tensors, but got a tensor")
    return _barrier(list(inputs)) if inputs else []
