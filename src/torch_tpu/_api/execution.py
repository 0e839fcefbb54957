"""How ops are run, and what running them has cost."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch_tpu import _C
from torch_tpu._compile import constant

_Function = TypeVar("_Function", bound=Callable[..., Any])


class EagerMode(enum.Enum):
    DEFER_AND_FUSE = 0
    """Ops are recorded, and run as one program when a result is needed. The default."""
    DEFER_NEVER = 1
    """Each op is launched as a program of its own."""
    DEFER_NEVER_AND_LAUNCH_BLOCKING = 2
    """Each op is launched and waited for, so that its errors raise at the call."""

    def __call__(self, mode: "EagerMode") -> contextlib.AbstractContextManager[None]:
        """`torch.tpu.eager_mode` is the current mode, and may be called as the function below."""
        return eager_mode(mode)


def get_eager_mode() -> EagerMode:
    return EagerMode(_C.eager_mode())


def _change_mode(mode: EagerMode) -> EagerMode:
    if not isinstance(mode, EagerMode):
        raise TypeError(f"expected a torch.tpu.EagerMode, but got {mode!r}")
    previous = get_eager_mode()
    _C.cut()
    _C.set_eager_mode(mode.value)
    return previous


@contextlib.contextmanager
def eager_mode(mode: EagerMode) -> Iterator[None]:
    """Sets the mode inside a `with` block."""
    previous = _change_mode(mode)
    try:
        yield
    finally:
        _restore_mode(previous)


def _restore_mode(previous: EagerMode) -> None:
    try:
        _C.cut()
    finally:
        _C.set_eager_mode(previous.value)


class _ModeChange:
    """A change that has been made. As a `with` block or a decorator, it lasts no longer."""

    def __init__(self, mode: EagerMode) -> None:
        self._mode = mode
        self._unclaimed = [_change_mode(mode)]
        self._entered: list[EagerMode] = []

    def __enter__(self) -> None:
        previous = _change_mode(self._mode)
        self._entered.append(self._unclaimed.pop() if self._unclaimed else previous)

    def __exit__(self, *_: object) -> None:
        _restore_mode(self._entered.pop())

    def __call__(self, function: _Function) -> _Function:
        if self._unclaimed:
            _restore_mode(self._unclaimed.pop())
        return eager_mode(self._mode)(function)


def set_eager_mode(mode: EagerMode) -> _ModeChange:
    """Sets the mode of the whole process, and launches what was pending.

    In `with set_eager_mode(mode):`, the mode before returns at the end of the block.
    """
    return _ModeChange(mode)


@constant
def platform() -> str:
    """What runs the programs: "tpu", "cpu", "cuda" or the path of a plugin."""
    return _C.platform()


def metrics() -> dict[str, float]:
    """Counts since the process started. Reading them launches nothing."""
    return _C.metrics()
