"""Streams and events. A device runs its programs in order, whichever stream is current."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import torch

from torch_tpu._api import refusals
from torch_tpu._api.index import Device, device_index


class Stream(torch.Stream):
    # Google's streams may be pinned to a kind of core. All of ours are dense.
    pinned, is_dense, is_sparse = "dense", True, False

    def __new__(
        cls, device: Device = None, priority: int = 0, *, pinned: str | None = None, **identity: Any
    ) -> Self:
        if pinned == "sparse":
            refusals.refuse('Stream(pinned="sparse")', refusals.SPARSE_CORE)
        if pinned not in (None, "dense"):
            raise ValueError(f'expected pinned to be "dense" or "sparse", but got {pinned!r}')
        if identity:
            return super().__new__(cls, **identity)
        place = torch.device("tpu", device_index(device))
        return super().__new__(cls, place, priority=priority)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "tpu"


class Event(metaclass=_EventType):
    """Makes a plain `torch.Event`, whose methods refuse instances of a subclass."""

    def __new__(  # type: ignore[misc]
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> torch.Event:
        if interprocess:
            raise NotImplementedError('events of device "tpu" cannot be shared between processes')
        return torch.Event("tpu", enable_timing=enable_timing)


def _with_id(stream_id: int, device: Device) -> Stream:
    current = torch.accelerator.current_stream(device_index(device))
    return Stream(
        stream_id=stream_id, device_index=current.device_index, device_type=current.device_type
    )


def current_stream(device: Device = None) -> Stream:
    return _with_id(torch.accelerator.current_stream(device_index(device)).stream_id, device)


def default_stream(device: Device = None) -> Stream:
    return _with_id(0, device)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


@contextlib.contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    """Makes a stream current inside a `with` block. None changes nothing."""
    with contextlib.nullcontext() if stream is None else stream:
        yield


class StreamContext:
    """What `stream` does, as a class. It may be entered again."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._entered.append(stream(self.stream))
        self._entered[-1].__enter__()

    def __exit__(self, *_: object) -> None:
        self._entered.pop().__exit__(None, None, None)


def synchronize(device: Device = None) -> None:
    """Runs all pending work, waits for it, and raises any error that no read has raised."""
    torch.accelerator.synchronize(device_index(device))
