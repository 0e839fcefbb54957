"""Memory statistics. Each of these launches pending work first, so that it is counted."""

from typing import Any

import torch

from torch_tpu import _C
from torch_tpu._api.index import Device, device_index

# For each capped device, its fraction and its total.
_caps: dict[int, tuple[float, int]] = {}


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(device_index(device))


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, value in memory_stats(device).items():
        *branches, leaf = path.split(".")
        level = nested
        for branch in branches:
            level = level.setdefault(branch, {})
        level[leaf] = value
    return nested


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated(device_index(device))


def max_memory_allocated(device: Device = None) -> int:
    """The peak includes the scratch memory of programs."""
    return torch.accelerator.max_memory_allocated(device_index(device))


def memory_reserved(device: Device = None) -> int:
    return torch.accelerator.memory_reserved(device_index(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(device_index(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(device_index(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(device_index(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Free and total bytes."""
    return torch.accelerator.get_memory_info(device_index(device))


def device_memory_used(device: Device = None) -> int:
    """By every process, where the device is the host's memory."""
    free, total = mem_get_info(device)
    return total - free


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """From now on, what would take more than this share of the total raises OutOfMemoryError."""
    if not isinstance(fraction, (int, float)):
        raise TypeError(f"Invalid type for fraction argument, must be `float`: got {fraction!r}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    index = _own(device_index(device))
    # Asking again would launch what is pending, which the old cap may refuse.
    total = _caps[index][1] if index in _caps else mem_get_info(index)[1]
    _C.cap_memory(index, int(fraction * total) if fraction < 1 else None)
    _caps[index] = float(fraction), total


def get_per_process_memory_fraction(device: Device = None) -> float:
    return _caps.get(_own(device_index(device)), (1.0, 0))[0]


def _own(index: int) -> int:
    """To a rank, every index means its own device."""
    return _C.current_device() if _C.is_rank() else index


def empty_cache() -> None:
    """Returns to the system the spare memory that the CPU platform keeps for its programs."""
    torch.accelerator.empty_cache()
