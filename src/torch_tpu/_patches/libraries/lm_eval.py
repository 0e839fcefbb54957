"""Lets lm-eval's Hugging Face models take device="tpu"."""

import functools
import inspect
from typing import Any

import torch


def adapt(module: Any) -> None:
    build, configure = module.HFLM.__init__, module.HFLM._get_config

    @functools.wraps(build)
    def note_device(self: Any, *arguments: Any, **named: Any) -> None:
        given = inspect.signature(build).bind_partial(self, *arguments, **named).arguments
        self._asked_for = str(given.get("device"))
        build(self, *arguments, **named)

    # This is called between the choice of a device and the loading of the model.
    @functools.wraps(configure)
    def choose_device(self: Any, *arguments: Any, **named: Any) -> Any:
        if getattr(self, "_asked_for", "").startswith("tpu") and self._device.type != "tpu":
            self._device = torch.device(self._asked_for)
            module.eval_logger.info("Using device '%s'", self._device)
        return configure(self, *arguments, **named)

    module.HFLM.__init__, module.HFLM._get_config = note_device, choose_device
