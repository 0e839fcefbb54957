"""What the runtime has to tell the user, with the line of their code that it concerns."""

import collections
import os
import sys
import sysconfig
import threading
import traceback
import warnings
from types import FrameType

import torch

from torch_tpu import _C
from torch_tpu._execution import EagerMode, get_eager_mode

# A loop that settles needs fewer compiles than this, even over many buckets.
_RESTLESS_AFTER = 24

_OURS = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))
_LIBRARIES = (*_OURS, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")

_compiles_at: collections.Counter[str] = collections.Counter()


def _lines(frame: FrameType | None) -> list[tuple[str, int]]:
    return [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)]


def _place() -> str:
    """The innermost line of the user's code, and the library line under it if there is one."""
    # No frame may be kept in a variable here. The cycle would keep the caller's tensors alive
    # until the next garbage collection, and so change the next program.
    lines = _lines(sys._getframe())
    if all(file == __file__ for file, _ in lines):
        # A backward pass ends on a thread of the autograd engine, with no Python code above it.
        lines = _lines(sys._current_frames().get(threading.main_thread().ident or 0))
    library = next((f"{file}:{line}" for file, line in lines if not file.startswith(_OURS)), "?")
    user = next((f"{file}:{line}" for file, line in lines if not file.startswith(_LIBRARIES)), "")
    return library if user in ("", library) else f"{user} (through {library})"


def warn(text: str) -> None:
    warnings.warn(f"torch_tpu: {text}", stacklevel=2)


def compiled(text: str) -> None:
    place = _place()
    if _C.log_compiles():
        print(f"torch_tpu: compiled {text}. Cut at {place}", file=sys.stderr)
    if get_eager_mode() is not EagerMode.DEFER_AND_FUSE:
        return  # One line may call any number of ops, each with a program of its own.
    _compiles_at[place] += 1
    if _compiles_at[place] == _RESTLESS_AFTER:
        warnings.warn(
            f"torch_tpu: {place} has compiled {_RESTLESS_AFTER} programs and keeps compiling. "
            f"The latest was {text}. Set TORCH_TPU_LOG_COMPILES=1 to see the reason for each.",
            stacklevel=2,
        )
