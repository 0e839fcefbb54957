"""Makes work what PyTorch does through a storage's address, which here is no memory's."""

import functools
import multiprocessing.reduction
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_tpu import _C

Storage = torch.UntypedStorage


def _is_ours(x: Storage | torch.Tensor) -> bool:
    return x.device.type == "tpu"


def _override(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """On the device, `ours` is called instead, and is first given the original."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def choose(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(self):
            return ours(original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    setattr(owner, name, choose)


def _read_on_host(method: Any, storage: Storage, *args: Any) -> Any:
    return method(storage.cpu(), *args)


def _change_on_host(method: Any, storage: Storage, *args: Any) -> None:
    host = storage.cpu()
    method(host, *args)
    storage.copy_(host)


def _fill_from_file(method: Any, storage: Storage, *args: Any) -> Storage:
    storage.copy_(method(Storage(storage.nbytes()), *args))
    return storage


def _index(method: Any, storage: Storage, index: Any) -> Any:
    if isinstance(index, slice):
        _C.publish_address(storage)
    return method(storage, index)


def _iterate(_: Any, storage: Storage) -> Iterator[int]:
    yield from storage.cpu()


def go_through_the_host(module: Any) -> None:
    methods: dict[str, Callable[..., Any]] = {
        "_write_file": _read_on_host,
        "_set_from_file": _fill_from_file,
        "_byteswap": _change_on_host,
        "__getitem__": _index,
        "__iter__": _iterate,
    }
    for name, ours in methods.items():
        _override(module.UntypedStorage, name, ours)


def _arrive(contents: Storage, device: torch.device) -> Storage:
    # A pool waits for ever for a worker that could not unpickle its task.
    if _C.in_bad_fork():
        warnings.warn(
            'a forked process cannot use "tpu" once its parent has, so a tensor that was sent to '
            "it is on the CPU. Choose the 'spawn' start method",
            stacklevel=2,
        )
        return contents
    return Storage(contents.nbytes(), device=device).copy_(contents)


def _unpack(load: Callable[..., Any], arguments: tuple[Any, ...], device: torch.device) -> Storage:
    return _arrive(load(*arguments)._untyped_storage, device)


def _note_sharing(method: Any, storage: Any) -> Any:
    storage._was_meant_to_be_shared = True
    return method(storage)


def send_copies(module: Any) -> None:
    """The bytes travel in the message, so the sender need not outlive it."""

    def reduce(storage: Storage) -> Any:
        if not _is_ours(storage):
            return module.reduce_storage(storage)
        if hasattr(storage, "_was_meant_to_be_shared"):
            warnings.warn(
                'processes cannot share the memory of "tpu", so the other one gets a copy of this '
                "tensor, and neither sees what the other writes",
                stacklevel=2,
            )
        # Only a typed storage can be unpickled.
        typed = torch.TypedStorage(wrap_storage=storage.cpu(), dtype=torch.uint8, _internal=True)
        return _unpack, (*typed.__reduce__(), storage.device)

    _override(Storage, "share_memory_", _note_sharing)
    multiprocessing.reduction.register(Storage, reduce)


def exchange_through_dlpack(module: Any) -> None:
    """A capsule of the device's memory means something to this process's PyTorch alone."""

    def publishing(export: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        ours = describe(None, tensor)
        if kwargs.get("copy") and (kwargs.get("dl_device") or ours)[0] == ours[0]:
            tensor, kwargs["copy"] = tensor.clone(), None
        _C.publish_address(tensor.untyped_storage())
        return export(tensor, *args, **kwargs)

    def describe(_: Any, tensor: torch.Tensor) -> tuple[int, int]:
        return module.DLDeviceType.kDLExtDev, tensor.device.index

    take = torch._C._from_dlpack

    @functools.wraps(take)
    def take_with_owner(capsule: Any) -> torch.Tensor:
        x = take(capsule)
        if not _is_ours(x):
            return x
        # An empty one has no address to find its owner by.
        if x.numel() == 0:
            return x.new_empty_strided(x.shape, x.stride())
        return x.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())

    for name in ("_to_dlpack", "_to_dlpack_versioned"):
        _override(torch._C, name, publishing)
    _override(torch.Tensor, "__dlpack_device__", describe)
    vars(torch._C)["_from_dlpack"] = take_with_owner
    vars(torch)["to_dlpack"] = module.to_dlpack = torch._C._to_dlpack
