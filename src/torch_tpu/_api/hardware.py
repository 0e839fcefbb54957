"""What is known of this host's chips. Only a device's properties start the runtime."""

import dataclasses
import enum
import functools
from typing import NamedTuple

import torch

from torch_tpu import _C
from torch_tpu._api.index import Device, device_index
from torch_tpu._api.memory import mem_get_info
from torch_tpu._compile import constant


class TpuVersion(enum.Enum):
    V4 = "TPU v4"
    V5E = "TPU v5e"
    V5P = "TPU v5p"
    V6E = "TPU v6e"
    V7 = "TPU v7"
    V8I = "TPU v8i"
    V8T = "TPU v8t"


class Chip(NamedTuple):
    """Google's published figures, or None where we know of none."""

    devices: int = 1
    memory: int | None = None
    bf16_flops: int | None = None
    # Of one device.
    sparse_cores: int | None = None
    sparse_core_simd_width: int | None = None


_GIB, _TERA = 2**30, 10**12
_CHIPS = {
    TpuVersion.V4: Chip(1, 32 * _GIB, 275 * _TERA, 4, 8),
    TpuVersion.V5E: Chip(1, 16 * _GIB, 197 * _TERA, 0, 0),
    TpuVersion.V5P: Chip(1, 95 * _GIB, 459 * _TERA, 4, 8),
    TpuVersion.V6E: Chip(1, 32 * _GIB, 918 * _TERA, 2, 8),
    TpuVersion.V7: Chip(2, 192 * _GIB, 2307 * _TERA, 2, 16),
}


@functools.cache
def _chips_of_host() -> list[str]:
    return [generation for generation, _ in _C.find_chips()]


def host_version() -> TpuVersion | None:
    return TpuVersion.__members__.get(next(iter(_chips_of_host()), "").upper())


def chip_of(version: TpuVersion | None) -> Chip:
    return _CHIPS.get(version, Chip()) if version else Chip()


def slice_of(ranks: int | None = None) -> str | None:
    """Such as "2,2,1": the slice that so many ranks would form, or this host's devices."""
    count = len(_chips_of_host())
    if count == 0:
        return None
    ranks = ranks or count
    job = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": min(count, ranks)}
    given = {name: str(value) for name, value in job.items()}
    given["TPU_WORKER_HOSTNAMES"] = ",".join(["host"] * -(-ranks // count))
    try:
        return _C.libtpu_variables("/sys/bus/pci/devices", given, [])["TPU_PROCESS_BOUNDS"]
    except (KeyError, RuntimeError):
        return None


@dataclasses.dataclass(frozen=True)
class _DeviceProperties:
    """On another platform than a TPU's, all that describes a chip is None."""

    name: str
    total_memory: int
    version: TpuVersion | None = None
    topology: str | None = None
    devices_per_chip: int = 1
    hbm_bytes_per_chip: int | None = None
    hbm_bytes_per_device: int | None = None
    bf16_flops_per_chip: int | None = None
    bf16_flops_per_device: int | None = None
    sparse_cores_per_device: int | None = None
    sparse_core_simd_width: int | None = None
    multi_processor_count: int = 1


def describe(name: str, total_memory: int, version: TpuVersion | None) -> _DeviceProperties:
    chip = chip_of(version)
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else None
    return _DeviceProperties(
        name=name,
        total_memory=total_memory,
        version=version,
        topology=slice_of(ranks) if version else None,
        devices_per_chip=chip.devices,
        hbm_bytes_per_chip=chip.memory,
        hbm_bytes_per_device=chip.memory and chip.memory // chip.devices,
        bf16_flops_per_chip=chip.bf16_flops,
        bf16_flops_per_device=chip.bf16_flops and chip.bf16_flops // chip.devices,
        sparse_cores_per_device=chip.sparse_cores,
        sparse_core_simd_width=chip.sparse_core_simd_width,
    )


@constant
def get_device_name(device: Device = None) -> str:
    """What the plugin calls the device: "cpu" on the CPU platform."""
    return _C.device_kind(device_index(device))


def get_device_properties(device: Device = None) -> _DeviceProperties:
    version = host_version() if _C.runs_tpu_kernels() else None
    return describe(get_device_name(device), mem_get_info(device)[1], version)
