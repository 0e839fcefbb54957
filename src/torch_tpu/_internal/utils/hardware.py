"""None of these starts the runtime."""

from torch_tpu._api import hardware
from torch_tpu._pallas import chips

TpuVersion = hardware.TpuVersion


def get_tpu_device_name() -> str:
    """Of this host's chips. With none, it is of the chip that kernels are exported for."""
    return (hardware.host_version() or chips.stand_in()).value


def get_tpu_topology(world_size: int | None = None) -> str | None:
    return hardware.slice_of(world_size)


def get_hbm_bytes_per_device() -> int | None:
    chip = hardware.chip_of(hardware.host_version())
    return chip.memory and chip.memory // chip.devices
