"""What `torch.cuda` means in a rewritten program: `torch.tpu`, and the names of CUDA alone."""

import contextlib
import dataclasses
import functools
import sys
import types
from typing import Any

import torch

from torch_tpu._api import device as tpu
from torch_tpu._api import hardware, refusals
from torch_tpu._api.submodules import profiler as _profiler
from torch_tpu._cli.run.unmapped import UnmappedName

__path__: list[str] = []

# Programs test for this capability, Ampere's, to learn that bfloat16 and TF32 are there.
_CAPABILITY = 8, 0

globals().update({name: getattr(tpu, name) for name in tpu.__all__ if name != "eager_mode"})
CUDAGraph = tpu.TPUGraph
OutOfMemoryError = torch.OutOfMemoryError
memory_cached, max_memory_cached = tpu.memory_reserved, tpu.max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = tpu.reset_peak_memory_stats


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    reason = refusals.WITHOUT_MEANING.get(name, "only CUDA has it")
    raise UnmappedName.here(f"torch.cuda.{name}: {reason}")


def get_device_capability(device: Any = None) -> tuple[int, int]:
    return _CAPABILITY


@dataclasses.dataclass(frozen=True)
class _Properties(hardware._DeviceProperties):
    major: int = _CAPABILITY[0]
    minor: int = _CAPABILITY[1]


def get_device_properties(device: Any = None) -> _Properties:
    return _Properties(**vars(tpu.get_device_properties(device)))


def ipc_collect() -> None:
    """No memory is shared between processes, so there is none to collect."""


class _TensorType(type):
    """`Tensor.type` reads the name of such a class."""

    dtype: torch.dtype
    on_host: Any

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        given = [x.cpu() if isinstance(x, torch.Tensor) else x for x in args]
        tensor: torch.Tensor = cls.on_host(*given).to("tpu" if device is None else device)
        return tensor

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, torch.Tensor) and (x.device.type, x.dtype) == ("tpu", cls.dtype)


for _kind in [
    "BFloat16",
    "Bool",
    "Byte",
    "Char",
    "Double",
    "Float",
    "Half",
    "Int",
    "Long",
    "Short",
]:
    _type = getattr(torch, f"{_kind}Tensor")
    globals()[f"{_kind}Tensor"] = _TensorType(
        f"torch.tpu.{_kind}Tensor", (), {"dtype": _type.dtype, "on_host": _type}
    )


def _autocast(
    enabled: bool = True, dtype: torch.dtype | None = None, cache_enabled: bool = True
) -> torch.autocast:
    return torch.autocast("tpu", dtype, enabled, cache_enabled)


def _public(module: Any) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _submodule(name: str, **members: Any) -> types.ModuleType:
    module = sys.modules[f"{__name__}.{name}"] = types.ModuleType(f"{__name__}.{name}")
    vars(module).update(
        members,
        __getattr__=lambda member: __getattr__(
            member if member.startswith("__") else f"{name}.{member}"
        ),
    )
    return module


_ranges: list[contextlib.AbstractContextManager[None]] = []


def _push_range(name: str) -> int:
    _ranges.append(_profiler.named_scope(name))
    _ranges[-1].__enter__()
    return len(_ranges) - 1


def _pop_range() -> int:
    if not _ranges:
        return -1
    _ranges.pop().__exit__(None, None, None)
    return len(_ranges)


def _mark(name: str) -> None:
    _push_range(name)
    _pop_range()


class _GradScaler(torch.amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("tpu", *args, **kwargs)


amp = _submodule(
    "amp",
    __path__=[],
    autocast=_autocast,
    GradScaler=_GradScaler,
    autocast_mode=_submodule("amp.autocast_mode", autocast=_autocast),
    grad_scaler=_submodule("amp.grad_scaler", GradScaler=_GradScaler),
    custom_fwd=functools.partial(torch.amp.custom_fwd, device_type="tpu"),
    custom_bwd=functools.partial(torch.amp.custom_bwd, device_type="tpu"),
)
nvtx = _submodule(
    "nvtx",
    range=lambda text, *args, **kwargs: _profiler.named_scope(text.format(*args, **kwargs)),
    range_push=_push_range,
    range_pop=_pop_range,
    mark=_mark,
)
graphs = _submodule("graphs", CUDAGraph=CUDAGraph, **_public(tpu.graphs))
memory, random, streams = (
    _submodule(x, **_public(getattr(tpu, x))) for x in ("memory", "random", "streams")
)
