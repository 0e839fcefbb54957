"""Where PyTorch's Python code chooses a precision by the type of the device."""

import functools
from typing import Any

import torch


def accumulate_losses_in_float32() -> None:
    """For a device that it does not list, a chunked `linear_cross_entropy` sums in bfloat16."""
    options: Any = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    if options is None:  # Older versions of torch have no such loss.
        return
    adjust = options._adjust

    @functools.wraps(adjust)
    def as_on_the_cpu(*arguments: Any, **keywords: Any) -> Any:
        if (device := keywords.get("device")) and device.type == "tpu":
            keywords["device"] = torch.device("cpu")
        return adjust(*arguments, **keywords)

    options._adjust = as_on_the_cpu
