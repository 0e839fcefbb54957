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
from torch_tpu._api.execution import EagerMode, get_eager_mode

# How many compiles with one call stack are looked at, to tell whether it is settling.
_WATCHED = 24
# One compile in more executions than this is not worth a warning.
_MOST_EXECUTIONS_A_COMPILE = 64

_OURS = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))
_LIBRARIES = (*_OURS, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")

_Stack = tuple[tuple[str, int], ...]
# For each call stack, the count of executions and the backward pass at its latest compiles.
_compiles_at: dict[_Stack, collections.deque[tuple[float, int]]] = {}
_warned_at: set[str] = set()


class BadIndexError(IndexError, RuntimeError):
    """PyTorch raises the one or the other, depending on the op, its operands and the device."""


def _lines(frame: FrameType | None) -> _Stack:
    return tuple((each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame))


def _stack() -> _Stack:
    # No frame may be kept in a variable here. The cycle would keep the caller's tensors alive
    # until the next garbage collection, and so change the next program.
    lines = _lines(sys._getframe())
    if all(file == __file__ for file, _ in lines):
        # A backward pass ends on a thread of the autograd engine, with no Python code above it.
        return _lines(sys._current_frames().get(threading.main_thread().ident or 0))
    return lines


def _place(stack: _Stack) -> str:
    """The innermost line of the user's code, and the library line under it if there is one."""
    library = next((f"{file}:{line}" for file, line in stack if not file.startswith(_OURS)), "?")
    user = next((f"{file}:{line}" for file, line in stack if not file.startswith(_LIBRARIES)), "")
    return library if user in ("", library) else f"{user} (through {library})"


def current_place() -> str:
    return _place(_stack())


def _keeps_compiling(stack: _Stack) -> bool:
    """Whether the code comes back to one place again and again, and compiles no less often.

    A first step may compile many programs, but from different stacks or in one backward pass. And
    while buckets fill, compiles become rarer.
    """
    compiles = _compiles_at.setdefault(stack, collections.deque(maxlen=_WATCHED))
    backward_pass = torch._C._current_graph_task_id()
    if backward_pass >= 0 and compiles and compiles[-1][1] == backward_pass:
        return False
    compiles.append((_C.metrics()["executions"], backward_pass))
    if len(compiles) < _WATCHED:
        return False
    first, middle, last = (compiles[i][0] for i in (0, _WATCHED // 2, -1))
    is_steady = last - middle <= 1.25 * (middle - first)
    return is_steady and last - first <= _WATCHED * _MOST_EXECUTIONS_A_COMPILE


def warn(text: str) -> None:
    warnings.warn(f"torch_tpu: {text}", stacklevel=2)


def compiled(text: str) -> None:
    stack = _stack()
    place = _place(stack)
    if _C.log_compiles():
        print(f"torch_tpu: compiled {text}. Cut at {place}", file=sys.stderr)
    if get_eager_mode() is not EagerMode.DEFER_AND_FUSE:
        return  # One line may call any number of ops, each with a program of its own.
    if _keeps_compiling(stack) and place not in _warned_at:
        _warned_at.add(place)
        warnings.warn(
            f"torch_tpu: {place} has compiled {_WATCHED} programs and keeps compiling. "
            f"The latest was {text}. Set TORCH_TPU_LOG_COMPILES=1 to see the reason for each.",
            stacklevel=2,
        )
