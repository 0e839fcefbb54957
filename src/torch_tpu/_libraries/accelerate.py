"""Accelerate has no distributed type for "tpu", and would train one model on each rank.

Its type for several GPUs only ever calls torch.distributed, so the ranks take that one.
"""

import functools
import os
from typing import Any

import torch


def adapt(module: Any) -> None:
    """`module` is accelerate.state."""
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
    """`module` is accelerate.launchers, whose notebook_launcher asks for the distributed type."""
    current_type = module.get_current_device_type

    def with_known_type() -> Any:
        device, kind = current_type()
        return device, "MULTI_GPU" if device == "tpu" else kind

    module.get_current_device_type = with_known_type
