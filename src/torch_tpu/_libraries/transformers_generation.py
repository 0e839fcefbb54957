"""Lets `generate` record a step while the device runs the one before.

Transformers can check for the end one step late, but does so only on devices that it knows.
"""

import collections
from typing import Any

import torch

from torch_tpu import _C


class _Mailbox:
    """Stands for both a tensor on the host and the event that tells when a copy to it is done."""

    def copy_(self, source: torch.Tensor, non_blocking: bool) -> None:
        self._source = source

    def record(self) -> None:
        _C.cut()

    def synchronize(self) -> None:
        """A read waits for the program that computed its tensor, and for no later one."""

    def clone(self) -> torch.Tensor:
        return self._source.cpu()

    def __bool__(self) -> bool:
        return bool(self._source)


def check_for_the_end_late(module: Any) -> None:
    general = getattr(module, "DeferredStopCheck", None)
    if general is None:
        return

    class DeferredStopCheck(general):  # type: ignore[misc, valid-type]
        def __init__(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            super().__init__(input_ids, *args, **kwargs)
            if input_ids.device.type == "tpu":
                self.slots = collections.deque([_Mailbox() for _ in range(3)] for _ in range(2))

        @staticmethod
        def is_supported(
            device: torch.device, cache: Any, cache_is_returned: bool, **options: Any
        ) -> Any:
            if device.type != "tpu":
                return general.is_supported(device, cache, cache_is_returned, **options)
            # A cache that outlives the call would have to be cropped, by programs of its own.
            return not (cache_is_returned or options.get("is_assistant"))

    module.DeferredStopCheck = DeferredStopCheck


ADAPTERS = {"transformers.generation.utils": check_for_the_end_late}
