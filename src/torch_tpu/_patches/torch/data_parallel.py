"""nn.DataParallel takes any accelerator, but has only CUDA's means to move tensors."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._utils import _get_device_index, _handle_complex
from torch.utils._pytree import tree_leaves

Tensor = torch.Tensor


def _device(name: Any) -> torch.device:
    index = _get_device_index(name, optional=True, allow_cpu=True)
    return torch.device("tpu", index) if index >= 0 else torch.device("cpu")


def _fill(out: Sequence[Tensor], parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(each.copy_(part) for each, part in zip(out, parts, strict=True))


def broadcast(tensor: Tensor, devices: Any = None, *, out: Any = None) -> tuple[Tensor, ...]:
    if (devices is None) == (out is None):
        raise RuntimeError("Exactly one of 'devices' and 'out' must be specified")
    tensor = _handle_complex(tensor)
    if out is not None:
        return _fill(out, [tensor] * len(out))
    return tuple(tensor.to(_device(each)) for each in devices)


def broadcast_coalesced(tensors: Any, devices: Any, buffer_size: int = 0) -> list[list[Tensor]]:
    return [[_handle_complex(x).to(_device(each)) for x in tensors] for each in devices]


def reduce_add(inputs: Sequence[Tensor], destination: Any = None) -> Tensor:
    if len({x.shape for x in inputs}) != 1:
        raise ValueError(f"reduce_add expected one size, but got {[x.shape for x in inputs]}")
    return functools.reduce(torch.add, [x.to(_device(destination)) for x in inputs])


def scatter(
    tensor: Tensor,
    devices: Any = None,
    chunk_sizes: Any = None,
    dim: int = 0,
    streams: Any = None,
    *,
    out: Any = None,
) -> tuple[Tensor, ...]:
    tensor = _handle_complex(tensor)
    if out is not None:
        return _fill(out, tensor.split([each.size(dim) for each in out], dim))
    parts = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    return tuple(part.to(_device(each)) for part, each in zip(parts, devices, strict=False))


def gather(tensors: Any, dim: int = 0, destination: Any = None, *, out: Any = None) -> Tensor:
    target = _device(destination) if out is None else out.device
    return torch.cat([_handle_complex(x).to(target) for x in tensors], dim, out=out)


def _unless_cuda(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (theirs if torch.cuda.is_available() else ours)(*args, **kwargs)

    return choose


def move_between_devices(module: Any) -> None:
    for ours in (broadcast, broadcast_coalesced, reduce_add, scatter, gather):
        setattr(module, ours.__name__, _unless_cuda(ours, getattr(module, ours.__name__)))


def _is_on_host(tensors: Any) -> bool:
    return all(x.is_cpu for x in tensors if isinstance(x, Tensor))


def leave_host_models_alone(module: Any) -> None:
    """With no GPU, the wrapper does nothing for a model on the CPU, and programs rely on that. So a
    model goes to the device only when it is moved, or is called with tensors that are there."""
    wrapper = module.DataParallel
    construct, forward, apply = wrapper.__init__, wrapper.forward, wrapper.parallel_apply

    def state_of(model: torch.nn.Module) -> Any:
        return itertools.chain(model.parameters(), model.buffers())

    @functools.wraps(construct)
    def construct_in_place(self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        stays = not torch.cuda.is_available() and _is_on_host(state_of(module))
        construct(self, torch.nn.Identity() if stays else module, *args, **kwargs)
        self.module = module

    @functools.wraps(forward)
    def forward_where_it_is(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        is_ours = self.device_ids and self.src_device_obj.type == "tpu"
        if is_ours and _is_on_host(state_of(self.module)):
            if _is_on_host(tree_leaves((inputs, kwargs))):
                return self.module(*inputs, **kwargs)
            self.module.to(self.src_device_obj)
        return forward(self, *inputs, **kwargs)

    @functools.wraps(apply)
    def apply_under_autocast(self: Any, replicas: Any, *args: Any, **kwargs: Any) -> Any:
        """Its threads are told only of CUDA's autocast."""
        if torch.is_autocast_enabled("tpu"):
            dtype = torch.get_autocast_dtype("tpu")
            replicas = [torch.autocast("tpu", dtype)(each.__call__) for each in replicas]
        return apply(self, replicas, *args, **kwargs)

    wrapper.__init__, wrapper.forward = construct_in_place, forward_where_it_is
    wrapper.parallel_apply = apply_under_autocast
