"""The backend of torch.compile. Importing this package does not import Dynamo."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu import _C

_Function = TypeVar("_Function", bound=Callable[..., Any])


# The custom ops that only record a graph, as ATen's do, and so can be part of a program.
recording_ops = {"torch_attn::_varlen_attn", "torch_attn::_varlen_attn_backward"}


def constant(function: _Function) -> _Function:
    """Is `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Every `mode` means the same here."""
    from torch_tpu._compile import aot

    return aot.compile_graph(graph, example_inputs, options or {})


def export_stablehlo(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    path: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Writes the program of `model(*args, **kwargs)` for a TPU, as StableHLO text.

    Its parameters are a module's parameters, its buffers, and then the tensors among the
    arguments. Its results are the tensors that the call returns. Nothing is run, and the tensors
    may be on any device, "meta" included.
    """
    state: dict[str, torch.Tensor] = {}
    if isinstance(model, torch.nn.Module):
        state = dict([*model.named_parameters(), *model.named_buffers()])
    given = (state, (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {}))

    def tensors_of(tree: Any) -> list[Any]:
        return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

    def trace(stand_ins: list[Any]) -> list[Any]:
        unused = iter(stand_ins)
        state, args, kwargs = tree_map_only(torch.Tensor, lambda _: next(unused), given)
        with torch.no_grad():
            if isinstance(model, torch.nn.Module):
                return tensors_of(torch.func.functional_call(model, state, args, kwargs))
            return tensors_of(model(*args, **kwargs))

    text = _C.export_stablehlo(tensors_of(given), trace)
    with open(os.path.expanduser(path), "w") as file:
        file.write(text)
