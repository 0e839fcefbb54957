"""Keeps torch.distributed working for programs that stay on the CPU."""

import functools
from typing import Any

import torch


def keep_gloo_the_default() -> None:
    """Makes `init_process_group()` without a backend serve CPU tensors, as with no accelerator.

    PyTorch would set up a backend for the accelerator alone, and has no hook to say otherwise.
    """
    if not torch.distributed.is_available():
        return
    config = torch.distributed.distributed_c10d.BackendConfig
    configure = config.__init__

    @functools.wraps(configure)
    def with_gloo(self: Any, backend: Any) -> None:
        if backend == torch.distributed.Backend.UNDEFINED:
            backend = "cpu:gloo"
        configure(self, backend)

    config.__init__ = with_gloo  # type: ignore[method-assign]
