"""The slices that a run can be planned for."""

import dataclasses

from torch_tpu import _C


@dataclasses.dataclass(frozen=True)
class Device:
    """A chip, or for tpu7x half of one. The speeds are Google's published peaks."""

    # What libtpu's compiler allows a program, which is a little less than the chip has.
    memory: int
    flops_per_second: float
    bytes_per_second: float


_GIB = 2**30
_DEVICES = {
    "v4": Device(int(30.75 * _GIB), 275e12, 1.23e12),
    "v5e": Device(int(15.75 * _GIB), 197e12, 0.82e12),
    "v5p": Device(int(95.73 * _GIB), 459e12, 2.77e12),
    "v6e": Device(int(31.24 * _GIB), 918e12, 1.64e12),
    "tpu7x": Device(int(94.74 * _GIB), 1154e12, 3.69e12),
}


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    topology: str
    devices: int

    @property
    def generation(self) -> str:
        return self.name.partition("-")[0]

    @property
    def device(self) -> Device:
        return _DEVICES[self.generation]


def known() -> list[Target]:
    return [Target(*each) for each in _C.slices()]


def find(name: str) -> Target:
    wanted = name.strip().lower().replace("v5litepod", "v5e")
    for target in known():
        if wanted in (target.name, target.topology):
            return target
    names = ", ".join(target.name for target in known())
    raise ValueError(f"unknown target {name!r}; choose one of {names}")


def larger_than(target: Target) -> list[Target]:
    """Those that might hold what `target` cannot, by their chips, its own generation first."""
    return sorted(
        (
            other
            for other in known()
            if other.devices > target.devices or other.device.memory > target.device.memory
        ),
        key=lambda other: (
            other.devices,
            other.generation != target.generation,
            other.device.memory,
        ),
    )
