"""Keeps a recurrent layer one op in a traced graph, where PyTorch would unroll it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tpu import _C
from torch_tpu._compile import recording_ops

# In the order of ops::Cell, with how many hidden sizes each saves at a step.
_CELLS = {"lstm": 6, "gru": 5, "rnn_tanh": 1, "rnn_relu": 1}


def _form(form: Sequence[int]) -> tuple[int, bool, bool, bool]:
    cell, has_biases, projects, bidirectional = form
    return cell, bool(has_biases), bool(projects), bool(bidirectional)


# csrc/torch/ops/recurrent.h describes the operands and the results.
@torch.library.custom_op("torch_tpu::recurrent_layer", mutates_args=(), device_types="tpu")
def _layer(operands: list[Tensor], form: list[int], saves: bool) -> list[Tensor]:
    return _C.run_layer(_form(form), operands, saves)


@_layer.register_fake
def _(operands: list[Tensor], form: list[int], saves: bool) -> list[Tensor]:
    x, states = operands[0], operands[1 : 3 if form[0] == 0 else 2]
    directions, batch, width = states[0].shape
    saved = width + states[-1].shape[2] * list(_CELLS.values())[form[0]]
    tapes = [x.new_empty(x.shape[0], batch, saved) for _ in range(directions if saves else 0)]
    finals = [state.new_empty(state.shape) for state in states]
    return [x.new_empty(x.shape[0], batch, directions * width), *finals, *tapes]


@torch.library.custom_op("torch_tpu::recurrent_gradients", mutates_args=(), device_types="tpu")
def _gradients(operands: list[Tensor], rest: list[Tensor], form: list[int]) -> list[Tensor]:
    return _C.layer_gradients(_form(form), [*operands, *rest])


@_gradients.register_fake
def _(operands: list[Tensor], rest: list[Tensor], form: list[int]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in operands]


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    operands, ctx.form, _ = inputs
    ctx.count, ctx.results = len(operands), 3 if ctx.form[0] == 0 else 2
    ctx.save_for_backward(*operands, *output[ctx.results :])


def _backward(ctx: Any, grads: list[Tensor]) -> Any:
    saved = list(ctx.saved_tensors)
    rest = [*saved[ctx.count :], *grads[: ctx.results]]
    return _gradients(saved[: ctx.count], rest, ctx.form), None, None


_layer.register_autograd(_backward, setup_context=_save)
recording_ops.update(["torch_tpu::recurrent_layer", "torch_tpu::recurrent_gradients"])


def _layers(
    name: str,
    x: Tensor,
    hidden: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    directions, count = 1 + bidirectional, len(weights) // depth
    projects = count // directions % 2
    form = [list(_CELLS).index(name), int(has_biases), projects, int(bidirectional)]
    x = x.transpose(0, 1) if batch_first else x
    finals = []
    for i in range(depth):
        operands = [
            torch.dropout(x, dropout, train) if i > 0 and dropout else x,
            *(state[i * directions : (i + 1) * directions] for state in states),
            *weights[i * count : (i + 1) * count],
        ]
        saves = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
        x, *rest = _layer(operands, form, saves)
        finals.append(rest[: len(states)])
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


@functools.cache
def register_kernels() -> None:
    """These are for Python's dispatcher, which is on only while a graph is traced."""
    for name in _CELLS:
        op = getattr(torch.ops.aten, name).input
        op.py_impl(torch._C.DispatchKey.AutogradPrivateUse1)(functools.partial(_layers, name))
