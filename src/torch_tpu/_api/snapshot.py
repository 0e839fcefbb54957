"""Which tensors hold a device's memory, as a table and in the form that PyTorch's viewer opens.

The runtime lists its buffers, with the op that made each. Python knows what they are called.
"""

import gc
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_tpu import _C
from torch_tpu._api.index import Device, device_index
from torch_tpu._api.memory import max_memory_allocated, mem_get_info, memory_allocated

_UNNAMED = "another tensor"
_HIDDEN = "kept by autograd, a graph or pending ops"
_MOST_ROWS = 20
# The runtime has the names of C++.
_DTYPES = {"Byte": "uint8", "Char": "int8", "ComplexFloat": "cfloat", "ComplexDouble": "cdouble"}


def _addresses(tensor: torch.Tensor) -> Iterator[int]:
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from _addresses(inner)
        return
    with torch._C.DisableTorchFunction():
        if torch._C._has_storage(tensor) and tensor.device.type == "tpu":
            yield _C.buffer_address(tensor.untyped_storage())


def _named_tensors(objects: list[Any]) -> Iterator[tuple[str, str, Any]]:
    """The kind, the name and the tensor, with the better names first."""

    def instances(kind: type) -> list[Any]:
        # Not isinstance, which would wake lazy objects.
        return [each for each in objects if issubclass(type(each), kind)]

    modules = [each for each in instances(torch.nn.Module) if "_modules" in vars(each)]
    children = {id(child) for each in modules for child in each._modules.values()}
    parameters: dict[int, str] = {}
    for root in (each for each in modules if id(each) not in children):
        for name, parameter in torch.nn.Module.named_parameters(root, type(root).__name__):
            parameters.setdefault(id(parameter), name)
            yield "parameters", name, parameter
            yield "gradients", f"{name}.grad", parameter.grad if parameter.is_leaf else None
        for name, buffer in torch.nn.Module.named_buffers(root, type(root).__name__):
            yield "buffers", name, buffer
    for optimizer in instances(torch.optim.Optimizer):
        for parameter, state in vars(optimizer).get("state", {}).items():
            owner = parameters.get(id(parameter), "a parameter")
            for key, value in state.items() if isinstance(state, dict) else ():
                yield "optimiser state", f"{key} of {owner}", value
    for name, value in list(vars(sys.modules["__main__"]).items()):
        yield "other tensors", name, value
    for tensor in instances(torch.Tensor):
        yield "other tensors", _UNNAMED, tensor


def _holders() -> dict[int, tuple[str, str]]:
    """By the address of a buffer, its kind and its name."""
    holders: dict[int, tuple[str, str]] = {}
    for kind, name, tensor in _named_tensors(gc.get_objects()):
        if issubclass(type(tensor), torch.Tensor):
            for address in _addresses(tensor):
                holders.setdefault(address, (kind, name))
    return holders


def _live_buffers(index: int) -> list[_C.BufferRecord]:
    if not _C.started():
        return []
    memory_allocated(index)  # Launches what is pending.
    return [each for each in reversed(_C.live_buffers(index)) if each.bytes > 0]


def _indices() -> list[int]:
    return [_C.current_device()] if _C.is_rank() else list(range(_C.device_count()))


def _describe(buffer: _C.BufferRecord) -> str:
    dtype = str(getattr(torch, _DTYPES.get(buffer.dtype, buffer.dtype.lower())))
    return f"{dtype.removeprefix('torch.')}{buffer.shape}" + (
        f" from {buffer.origin}" if buffer.origin else ""
    )


def _frames(buffer: _C.BufferRecord, holders: dict[int, tuple[str, str]]) -> list[dict[str, Any]]:
    """The viewer shows these as a stack. That of Python would be of a cut, and not of the op."""
    kind, name = holders.get(buffer.address, (_HIDDEN, ""))
    lines = [_describe(buffer), *([name, kind] if name else [])]
    return [{"filename": "tpu", "line": 0, "name": line} for line in lines]


def _segment(index: int, buffer: _C.BufferRecord, frames: list[dict[str, Any]]) -> dict[str, Any]:
    sizes = dict.fromkeys(["total_size", "allocated_size", "active_size"], buffer.bytes)
    common = {"address": buffer.address, "requested_size": buffer.bytes, "frames": frames}
    return {
        **common,
        **sizes,
        "device": index,
        "stream": 0,
        "segment_type": "large",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "blocks": [{**common, "size": buffer.bytes, "state": "active_allocated"}],
    }


def _events(buffer: _C.BufferRecord, frames: list[dict[str, Any]]) -> list[dict[str, Any]]:
    freeing = ["free_requested", "free_completed", "segment_free"]
    common = {"addr": buffer.address, "size": buffer.bytes, "stream": 0, "time_us": buffer.time}
    return [
        {"action": action, **common, "frames": frames}
        for action in (freeing if buffer.is_freed else ["segment_alloc", "alloc"])
    ]


def _snapshot(device: Device = None, augment_with_fx_traces: bool = False) -> dict[str, Any]:
    """Of all devices, as CUDA's is. Without a history, the trace has the buffers that live."""
    live = {index: _live_buffers(index) for index in _indices()}
    holders = _holders()
    segments = []
    traces: list[list[dict[str, Any]]] = [[] for _ in range(max(live) + 1)]
    for index, buffers in live.items():
        segments += [_segment(index, each, _frames(each, holders)) for each in buffers]
        for each in _C.memory_history(index) or buffers:
            traces[index] += _events(each, _frames(each, holders)) if each.bytes else []
    return {
        "segments": segments,
        "device_traces": traces,
        "allocator_settings": {},
        "external_annotations": [],
    }


def memory_snapshot(
    mempool_id: tuple[int, int] | None = None, include_traces: bool = True
) -> list[dict[str, Any]]:
    """A segment for each buffer. Its frames name its tensor. Graphs have no pools of their own."""
    segments: list[dict[str, Any]] = _snapshot()["segments"]
    return [each for each in segments if mempool_id in (None, each["segment_pool_id"])]


def _dump_snapshot(
    filename: str | os.PathLike[str] = "dump_snapshot.pickle", augment_with_fx_traces: bool = False
) -> None:
    """Writes the file that https://pytorch.org/memory_viz opens."""
    data = pickle.dumps(_snapshot())
    with open(os.path.expanduser(filename), "wb") as file:
        file.write(data)


def _record_memory_history(
    enabled: str | bool | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: Device = None,
    clear_history: bool = False,
    **hints: object,
) -> None:
    """Keeps the latest allocations and frees for the snapshot. They have ops, and no stacks."""
    if enabled not in ("all", "state", True, False, None):
        raise ValueError(f'expected enabled to be "all", "state" or None, but got {enabled!r}')
    length = max(max_entries, 1) if enabled in ("all", True) else 0
    for index in _indices() if device is None else [device_index(device)]:
        _C.keep_memory_history(index, length, clear_history)


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{power and 1}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """What is in use, by kind; and unless `abbreviated`, the largest buffers."""
    index = device_index(device)
    buffers, holders = _live_buffers(index), _holders()
    lines = [
        f"Memory of tpu:{index}: {_size(memory_allocated(index))} in {len(buffers)} buffers, "
        f"a peak of {_size(max_memory_allocated(index))}, of {_size(mem_get_info(index)[1])}"
    ]
    kinds: dict[str, list[int]] = {}
    for buffer in buffers:
        kinds.setdefault(holders.get(buffer.address, (_HIDDEN,))[0], []).append(buffer.bytes)
    for kind, sizes in sorted(kinds.items(), key=lambda item: -sum(item[1])):
        lines.append(f"{_size(sum(sizes)):>12}  {kind} ({len(sizes)})")
    if buffers and not abbreviated:
        lines.append("The largest:")
        for buffer in sorted(buffers, key=lambda each: -each.bytes)[:_MOST_ROWS]:
            name = holders.get(buffer.address, ("", _HIDDEN))[1]
            lines.append(f"{_size(buffer.bytes):>12}  {name}: {_describe(buffer)}")
    return "\n".join(lines)
