"""Copies of a step's arguments whose tensors are on "tpu", and take no memory."""

import copy
import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from torch_tpu import _C

# What copy.deepcopy shares instead of copying.
_SHARED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, str, bytes)


def reachable(root: object) -> Iterator[Any]:
    seen, unvisited = {id(root)}, [root]
    while unvisited:
        thing = unvisited.pop()
        yield thing
        if isinstance(thing, (torch.Tensor, *_SHARED)):
            continue
        for other in gc.get_referents(thing):
            if id(other) not in seen:
                seen.add(id(other))
                unvisited.append(other)


def unknown_like(tensor: torch.Tensor) -> torch.Tensor:
    stand_in = torch.empty_like(tensor, device="tpu", requires_grad=False)
    _C.make_unknown(stand_in)
    return stand_in


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        raise TypeError("plan takes whole tensors; shard them in the function given as `prepare`")
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(unknown_like(tensor), tensor.requires_grad)
    if tensor.is_meta:
        return unknown_like(tensor).requires_grad_(tensor.requires_grad)
    # Optimisers count their steps on the host, and ops accept such a tensor as a number.
    device = "cpu" if tensor.is_cpu and tensor.dim() == 0 else "tpu"
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)


def copy_to_device(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    tensors = (x for x in reachable(arguments) if isinstance(x, torch.Tensor))
    return copy.deepcopy(arguments, {id(x): _stand_in(x) for x in tensors})


def plain_tensors(things: Iterable[object]) -> Iterator[torch.Tensor]:
    """Those among `things`, and those that hold the shards, codes and scales of the others."""
    for x in things:
        if isinstance(x, DTensor):
            yield from plain_tensors([x._local_tensor])
        elif isinstance(x, torch.Tensor) and hasattr(x, "__tensor_flatten__"):
            yield from plain_tensors(getattr(x, name) for name in x.__tensor_flatten__()[0])
        elif isinstance(x, torch.Tensor):
            yield x
            # Where bitsandbytes keeps its scales.
            state = getattr(x, "quant_state", None)
            yield from plain_tensors([getattr(x, "SCB", None)])
            for each in filter(None, (state, getattr(state, "state2", None))):
                yield from plain_tensors([each.absmax, each.code])


def bytes_on_device(things: Iterable[object]) -> int:
    """Of the tensors among `things`. Those that share memory count once."""
    tensors = plain_tensors(things)
    storages = (x.untyped_storage() for x in tensors if x.device.type == "tpu")
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
