"""Modules and functions whose forward and backward passes are each one replay."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torch_tpu._api.graphs import Pool, TPUGraph, graph


class _Graphs:
    """The two graphs of one callable, and the tensors that they read and write."""

    def __init__(
        self, function: Callable[..., Any], samples: Any, warm_ups: int, allow_unused: bool
    ) -> None:
        given, layout = tree_flatten(samples)
        if not all(isinstance(x, Tensor) for x in given):
            kinds = ", ".join(type(x).__name__ for x in given)
            raise TypeError(f"make_graphed_callables expected tensors as samples, but got {kinds}")
        self.inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in given]
        self.parameters = [*function.parameters()] if isinstance(function, torch.nn.Module) else []
        self.wanted = [x for x in (*self.inputs, *self.parameters) if x.requires_grad]
        self.allow_unused = allow_unused
        arguments = tree_unflatten(self.inputs, layout)
        for _ in range(warm_ups):
            outputs = [x for x in tree_leaves(function(*arguments)) if _has_gradient(x)]
            self._differentiate(outputs, [torch.zeros_like(x) for x in outputs])

        self.forward, self.backward = TPUGraph(), TPUGraph()
        with graph(self.forward):
            outputs, self.layout = tree_flatten(function(*arguments))
        self.is_differentiable = [_has_gradient(x) for x in outputs]
        roots = [x for x in outputs if _has_gradient(x)]
        self.output_grads = [torch.empty_like(x) for x in roots]
        with graph(self.backward):
            self.grads = self._differentiate(roots, self.output_grads)
        self.outputs = [x.detach() if isinstance(x, Tensor) else x for x in outputs]

    def _differentiate(self, roots: list[Tensor], grads: list[Tensor]) -> tuple[Tensor | None, ...]:
        if not roots or not self.wanted:
            return (None,) * len(self.wanted)
        return torch.autograd.grad(roots, self.wanted, grads, allow_unused=self.allow_unused)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = tree_leaves((args, kwargs))
        sizes = [getattr(x, "shape", None) for x in given]
        if sizes != [x.shape for x in self.inputs]:
            raise RuntimeError(
                f"a graphed callable expected tensors of sizes {[x.shape for x in self.inputs]}, "
                f"as its samples were, but got {sizes}"
            )
        return tree_unflatten(_Replay.apply(self, *given, *self.parameters), self.layout)


def _has_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _own(x: Any) -> Any:
    """A clone shares the buffer, and keeps it when the next replay replaces it."""
    return x.clone() if isinstance(x, Tensor) else x


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, *given: Tensor) -> tuple[Any, ...]:
        ctx.graphs = graphs
        for static, x in zip(graphs.inputs, given, strict=False):
            static.copy_(x)
        graphs.forward.replay()
        outputs = tuple(map(_own, graphs.outputs))
        pairs = zip(outputs, graphs.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(x for x, has in pairs if isinstance(x, Tensor) and not has))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        graphs = ctx.graphs
        wanted = (x for x, has in zip(given, graphs.is_differentiable, strict=True) if has)
        for static, x in zip(graphs.output_grads, wanted, strict=True):
            static.copy_(x)
        graphs.backward.replay()
        grads = dict(zip(map(id, graphs.wanted), graphs.grads, strict=True))
        return None, *(_own(grads.get(id(x))) for x in (*graphs.inputs, *graphs.parameters))


def _check_module(module: torch.nn.Module) -> None:
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
        raise RuntimeError(
            "make_graphed_callables expected a module with no hooks. Register them afterwards"
        )
    if any(x.requires_grad for x in module.buffers()):
        raise RuntimeError("make_graphed_callables expected buffers that need no gradient")


def _install(module: torch.nn.Module, graphs: _Graphs) -> torch.nn.Module:
    """In its other mode, training or evaluation, the module runs as before."""
    plain, was_training = module.forward, module.training

    def forward(*args: Any, **kwargs: Any) -> Any:
        return (graphs if module.training == was_training else plain)(*args, **kwargs)

    module.forward = forward
    return module


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Pool | None = None,
) -> Any:
    """Takes a callable and a tuple of tensors, or a tuple of each. A module is changed in place."""
    if torch.is_autocast_enabled("tpu") and torch.is_autocast_cache_enabled():
        raise RuntimeError(
            "make_graphed_callables does not support the autocast caching. Set cache_enabled=False"
        )
    if isinstance(callables, tuple):
        pairs = zip(callables, sample_args, strict=True)
        return tuple(
            make_graphed_callables(*x, num_warmup_iters, allow_unused_input) for x in pairs
        )
    is_module = isinstance(callables, torch.nn.Module)
    if is_module:
        _check_module(callables)
    graphs = _Graphs(callables, sample_args, num_warmup_iters, allow_unused_input)
    return _install(callables, graphs) if is_module else graphs
