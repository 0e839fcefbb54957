"""The ways in which a caller may name a device."""

import torch

Device = torch.device | str | int | None


def device_index(device: Device) -> int:
    """None, and "tpu" without an index, mean the current device."""
    if isinstance(device, int):
        return device
    if device is not None:
        device = torch.device(device)
        if device.type != "tpu":
            raise ValueError(f"Expected a tpu device, but got: {device}")
        if device.index is not None:
            return device.index
    return torch.accelerator.current_device_index()
