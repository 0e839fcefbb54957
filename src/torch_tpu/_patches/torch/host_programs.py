"""Keeps programs for the CPU as they were, where an accelerator makes PyTorch act otherwise."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from torch_tpu import _C
from torch_tpu._compile import constant


def keep_backward_on_its_thread(module: Any) -> None:
    run = _C.wrap_backward(module.graph._engine_run_backward, torch.cuda.device_count() > 0)
    module._engine_run_backward = module.graph._engine_run_backward = run


def _on_host_until_started(make: Callable[..., Any]) -> Callable[..., Any]:
    place = list(inspect.signature(make).parameters).index("device")

    @functools.wraps(make)
    def with_device(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= place and kwargs.get("device") is None and not _has_started():
            kwargs["device"] = "cpu"
        return make(*args, **kwargs)

    return with_device


@constant
def _has_started() -> bool:
    return _C.started()


def make_masks_where_the_program_is(module: Any) -> None:
    module.create_mask = _on_host_until_started(module.create_mask)
    module.create_block_mask = _on_host_until_started(module.create_block_mask)
