"""Where PyTorch's Python code chooses a precision by the type of the device."""

import functools
from typing import Any

import torch


def accumulate_losses_in_float32(module: Any) -> None:
    options = module.LinearCrossEntropyOptions
    adjust = options._adjust

    @functools.wraps(adjust)
    def as_on_the_cpu(*arguments: Any, **keywords: Any) -> Any:
        if (device := keywords.get("device")) and device.type == "tpu":
            keywords["device"] = torch.device("cpu")
        return adjust(*arguments, **keywords)

    options._adjust = as_on_the_cpu
