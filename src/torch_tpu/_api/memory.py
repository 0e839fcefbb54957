"""Memory statistics. Each of these launches pending work first, so that it is counted."""

from typing import Any

import torch

from torch_tpu._api.index import Device, device_index


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(device_index(device))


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


def empty_cache() -> None:
    """Returns to the system the spare memory that the CPU platform keeps for its programs."""
    torch.accelerator.empty_cache()
