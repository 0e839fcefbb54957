"""`torch.tpu.distributed`: what the backend "tpu_dist" adds to `torch.distributed`."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, overload

import torch

from torch_tpu import _C
from torch_tpu._api import refusals
from torch_tpu._api.topology import topology_aware_mesh

__all__ = ["set_tpu_launch_env", "spmd_safe", "topology_aware_mesh"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@contextlib.contextmanager
def _fusion() -> Iterator[None]:
    # What is pending before and after may differ between the ranks.
    _C.cut()
    _C.enter_fusion()
    try:
        yield
    finally:
        _C.leave_fusion()
        _C.cut()


@overload
def spmd_safe() -> contextlib.AbstractContextManager[None]: ...
@overload
def spmd_safe(function: Callable[_Arguments, _Result], /) -> Callable[_Arguments, _Result]: ...
def spmd_safe(function: Any = None, /) -> Any:
    """Promises that all ranks run the same ops here, so that collectives may join their programs.

    Use it as a decorator, or as `with spmd_safe():`. It holds for every thread of the process.
    The ranks compare each such program before they run it, and raise if the promise is broken.
    """
    if function is None:
        return contextlib.nullcontext() if torch.compiler.is_compiling() else _fusion()

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        with spmd_safe():
            return function(*args, **kwargs)

    return fused


def set_tpu_launch_env(*args: object, **kwargs: object) -> None:
    """Scripts for Google's backend call this. Here each rank prepares its own environment."""


def _refused_setting(name: str) -> property:
    refused = refusals.refused(f"distributed.{name}", refusals.TRANSFERS)
    return property(refused, refused)


class _Module(types.ModuleType):
    window_num_stripes = _refused_setting("window_num_stripes")
    window_stripe_chunk_mb = _refused_setting("window_stripe_chunk_mb")


sys.modules[__name__].__class__ = _Module
