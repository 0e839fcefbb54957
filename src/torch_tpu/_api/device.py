"""`torch.tpu`: what `torch.cuda` offers, for device "tpu"."""

import contextlib
import dataclasses
import difflib
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from torch_tpu import _C
from torch_tpu._api import optimizers
from torch_tpu._api.execution import (
    EagerMode,
    eager_mode,
    get_eager_mode,
    metrics,
    platform,
    set_eager_mode,
)
from torch_tpu._api.graphed_callables import make_graphed_callables
from torch_tpu._api.graphs import TPUGraph, graph, graph_pool_handle, is_current_stream_capturing
from torch_tpu._api.index import Device, device_index
from torch_tpu._api.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)
from torch_tpu._api.planner import plan
from torch_tpu._api.random import (
    default_generators,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_tpu._api.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    stream,
    synchronize,
)
from torch_tpu._compile import constant, export_stablehlo

__all__ = [
    "EagerMode",
    "Event",
    "Stream",
    "TPUGraph",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "eager_mode",
    "empty_cache",
    "export_stablehlo",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_eager_mode",
    "get_rng_state",
    "get_rng_state_all",
    "graph",
    "graph_pool_handle",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "make_graphed_callables",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "metrics",
    "plan",
    "platform",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_eager_mode",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]

# Makes this a package, so that `import torch.tpu.pallas` works.
__path__ = [os.path.join(os.path.dirname(__file__), "submodules")]
_SUBMODULES = ("distributed", "ops", "pallas")

_prepared = False


def _lazy_init() -> None:
    """PyTorch calls this before the device is first named, even by programs that never use it."""
    global _prepared
    if _prepared:
        return
    _prepared = True
    _C.refuse_other_layouts()
    optimizers.install()
    known = _C.setting_names()
    for name in os.environ:
        if name.startswith("TORCH_TPU_") and name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            warnings.warn(f"{name} is not a setting. Did you mean {nearest}?", stacklevel=2)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"torch.tpu.{name}")
    # Activation checkpointing saves the device's random state only if it finds this to be true.
    if name == "_initialized":
        return is_initialized()
    raise AttributeError(f"module 'torch.tpu' has no attribute {name!r}")


def _is_in_bad_fork() -> bool:
    return _C.in_bad_fork()


def is_available() -> bool:
    """True even with a wrong setting or no plugin: the first tensor then says what to fix."""
    return True


def is_initialized() -> bool:
    """Whether the runtime has started, as the first tensor makes it, or a device is chosen."""
    # While this is false, PyTorch's tracing takes the current device to be the first.
    return (_C.started() or _C.current_device() != 0) and not _C.in_bad_fork()


def init() -> None:
    """Starts the runtime now."""
    torch.empty(0, device="tpu")


@constant
def device_count() -> int:
    return _C.device_count()


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device: Device) -> None:
    """A negative index changes nothing."""
    torch.accelerator.set_device_index(device_index(device))


class device(torch.accelerator.device_index):
    """Makes a device current inside a `with` block. None or a negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        index = device_index(device)
        super().__init__(index if index >= 0 else None)


@contextlib.contextmanager
def device_of(obj: torch.Tensor | torch.UntypedStorage) -> Iterator[None]:
    """Makes the device of `obj` current, if it is a TPU."""
    with device(obj.device if obj.device.type == "tpu" else -1):
        yield


@dataclasses.dataclass(frozen=True)
class _DeviceProperties:
    name: str
    total_memory: int


@constant
def get_device_name(device: Device = None) -> str:
    """What the plugin calls the device: "cpu" on the CPU platform."""
    return _C.device_kind(device_index(device))


def get_device_properties(device: Device = None) -> _DeviceProperties:
    return _DeviceProperties(name=get_device_name(device), total_memory=mem_get_info(device)[1])


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]
