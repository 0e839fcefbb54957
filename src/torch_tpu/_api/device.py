"""`torch.tpu`: what `torch.cuda` offers, for device "tpu"."""

import contextlib
import difflib
import importlib
import os
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from torch_tpu import _C, __version__
from torch_tpu._api import optimizer_hooks, options, refusals
from torch_tpu._api.counters import _clear_cache, _get_cache_misses, _get_cache_stats  # noqa: F401
from torch_tpu._api.execution import (
    EagerMode,
    get_eager_mode,
    metrics,
    platform,
    set_eager_mode,
)
from torch_tpu._api.graphed_callables import make_graphed_callables
from torch_tpu._api.graphs import TPUGraph, graph, graph_pool_handle, is_current_stream_capturing
from torch_tpu._api.hardware import (
    TpuVersion,
    _DeviceProperties,  # noqa: F401
    get_device_name,
    get_device_properties,
)
from torch_tpu._api.index import Device, device_index
from torch_tpu._api.memory import (
    device_memory_used,
    empty_cache,
    get_per_process_memory_fraction,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from torch_tpu._api.options import Precision, precision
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
from torch_tpu._api.snapshot import memory_snapshot, memory_summary
from torch_tpu._api.streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
    synchronize,
)
from torch_tpu._api.topology import topology_aware_mesh
from torch_tpu._compile import constant, export_stablehlo

__all__ = [
    "EagerMode",
    "Event",
    "LayoutContext",
    "Precision",
    "Stream",
    "StreamContext",
    "TPUGraph",
    "TpuLayout",
    "TpuVersion",
    "__version__",
    "can_device_access_peer",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "device_memory_used",
    "device_of",
    "eager_mode",  # noqa: F822
    "empty_cache",
    "export_stablehlo",
    "get_amp_supported_dtype",
    "get_arch_list",
    "get_device_capability",
    "get_device_layout_if_materialized",
    "get_device_name",
    "get_device_properties",
    "get_eager_mode",
    "get_per_process_memory_fraction",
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
    "is_tf32_supported",
    "make_graphed_callables",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "metrics",
    "plan",
    "platform",
    "precision",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_eager_mode",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
    "topology_aware_mesh",
]

# Makes this a package, so that `import torch.tpu.pallas` works.
__path__ = [os.path.join(os.path.dirname(__file__), "submodules")]
_SUBMODULES = (
    *("compiler", "distributed", "graphs", "memory", "ops"),
    *("optimizers", "pallas", "profiler", "random", "streams"),
)

TpuLayout = refusals.refused("TpuLayout", refusals.LAYOUTS)
LayoutContext = refusals.refused("LayoutContext", refusals.LAYOUTS)
get_device_layout_if_materialized = refusals.refused(
    "get_device_layout_if_materialized", refusals.LAYOUTS
)

_prepared = False


def _lazy_init() -> None:
    """PyTorch calls this before the device is first named, even by programs that never use it."""
    global _prepared
    if _prepared:
        return
    _prepared = True
    _C.register_other_layouts()
    optimizer_hooks.install()
    known = _C.setting_names()
    for name in os.environ:
        if name in refusals.OTHER_SETTINGS:
            warnings.warn(f"{name} has no effect: {refusals.OTHER_SETTINGS[name]}", stacklevel=2)
        elif name.startswith("TORCH_TPU_") and name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            warnings.warn(f"{name} is not a setting. Did you mean {nearest}?", stacklevel=2)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"torch.tpu.{name}")
    # Activation checkpointing saves the device's random state only if it finds this to be true.
    if name == "_initialized":
        return is_initialized()
    reason = f": {refusals.WITHOUT_MEANING[name]}" if name in refusals.WITHOUT_MEANING else ""
    raise AttributeError(f"module 'torch.tpu' has no attribute {name!r}{reason}")


class _Module(types.ModuleType):
    """Gives the module the names that may be assigned to."""

    @property
    def eager_mode(self) -> EagerMode:
        return get_eager_mode()

    @eager_mode.setter
    def eager_mode(self, mode: EagerMode) -> None:
        set_eager_mode(mode)

    @property
    def allow_excess_precision(self) -> bool:
        """Whether XLA may skip the roundings between ops on bfloat16 or float16."""
        return options.allows_excess_precision()

    @allow_excess_precision.setter
    def allow_excess_precision(self, allows: bool) -> None:
        options.allow_excess_precision(allows)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *_SUBMODULES, "eager_mode", "allow_excess_precision"})


sys.modules[__name__].__class__ = _Module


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


def get_device_capability(device: Device = None) -> dict[str, Any]:
    """The dtypes that it supports, as `torch.accelerator` and `torch.xpu` give them."""
    return torch.accelerator.get_device_capability(device_index(device))


def get_arch_list() -> list[str]:
    """The generations of chips that are known. Programs are compiled for the one at hand."""
    return [version.name.lower() for version in TpuVersion]


def can_device_access_peer(device: Device, peer_device: Device) -> bool:
    """Whether a tensor is copied from the one to the other without the host."""
    indices = {device_index(device), device_index(peer_device)}
    if not indices <= set(range(device_count())):
        raise AssertionError("Invalid device id")
    return len(indices) == 2 and not _C.is_rank()


def is_tf32_supported() -> bool:
    """PyTorch's switches for TF32 choose three bfloat16 passes."""
    return True


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]
