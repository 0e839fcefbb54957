"""How ops are run, and what running them has cost."""

import contextlib
import enum
from collections.abc import Iterator

from torch_tpu import _C
from torch_tpu._compile import constant


class EagerMode(enum.Enum):
    DEFER_AND_FUSE = 0
    """Ops are recorded, and run as one program when a result is needed. The default."""
    DEFER_NEVER = 1
    """Each op is launched as a program of its own."""
    DEFER_NEVER_AND_LAUNCH_BLOCKING = 2
    """Each op is launched and waited for, so that its errors raise at the call."""


def get_eager_mode() -> EagerMode:
    return EagerMode(_C.eager_mode())


def set_eager_mode(mode: EagerMode) -> None:
    """Sets the mode of the whole process, and launches what was pending."""
    if not isinstance(mode, EagerMode):
        raise TypeError(f"expected a torch.tpu.EagerMode, but got {mode!r}")
    _C.cut()
    _C.set_eager_mode(mode.value)


@contextlib.contextmanager
def eager_mode(mode: EagerMode) -> Iterator[None]:
    """Sets the mode inside a `with` block."""
    previous = get_eager_mode()
    set_eager_mode(mode)
    try:
        yield
    finally:
        set_eager_mode(previous)


@constant
def platform() -> str:
    """What runs the programs: "tpu", "cpu", "cuda" or the path of a plugin."""
    return _C.platform()


def metrics() -> dict[str, float]:
    """Counts since the process started. Reading them launches nothing."""
    return _C.metrics()
