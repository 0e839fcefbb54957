"""Lets Accelerate use several ranks, and several devices in one process."""

import functools
import os
from typing import Any

import torch

from torch_tpu import _C


def adapt_state(module: Any) -> None:
    """Its type for several GPUs only ever calls torch.distributed, so the ranks take that one."""
    state, kinds = module.PartialState, module.DistributedType
    prepare_backend, set_device = state._prepare_backend, state.set_device

    @functools.wraps(prepare_backend)
    def with_tpu_dist(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        backend, kind = prepare_backend(self, cpu, *args, **kwargs)
        is_rank = int(os.environ.get("LOCAL_RANK", -1)) != -1
        if kind == kinds.NO and is_rank and not cpu and backend in (None, "tpu_dist", "tpu"):
            return backend or "tpu_dist", kinds.MULTI_GPU
        return backend, kind

    @functools.wraps(set_device)
    def with_own_device(self: Any) -> None:
        if self.device is None and self.backend in ("tpu_dist", "tpu"):
            self.device = torch.device("tpu", torch.accelerator.current_device_index())
        set_device(self)

    state._prepare_backend, state.set_device = with_tpu_dist, with_own_device


def adapt_launchers(module: Any) -> None:
    current_type = module.get_current_device_type

    def with_known_type() -> Any:
        device, kind = current_type()
        return device, "MULTI_GPU" if device == "tpu" else kind

    module.get_current_device_type = with_known_type


def adapt_modeling(module: Any) -> None:
    get_max_memory = module.get_max_memory

    @functools.wraps(get_max_memory)
    def of_all_devices(max_memory: Any = None) -> Any:
        if _C.is_rank() or torch.accelerator.device_count() == 1:
            return get_max_memory(max_memory)
        devices: dict[Any, Any] = {}
        for index in range(torch.accelerator.device_count()):
            with torch.accelerator.device_index(index):
                if max_memory is None or index in max_memory:
                    devices[index] = get_max_memory(max_memory and {index: max_memory[index]})[
                        index
                    ]
        rest = max_memory and {key: size for key, size in max_memory.items() if key not in devices}
        return devices | {
            key: size for key, size in get_max_memory(rest).items() if key not in devices
        }

    module.get_max_memory = of_all_devices
