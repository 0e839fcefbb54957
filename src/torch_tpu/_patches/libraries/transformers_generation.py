"""Lets `generate` record a step while the device runs the one before.

Transformers can check for the end one step late, but does so only on devices that it knows.
"""

import collections
import contextvars
import functools
from typing import Any

import torch

from torch_tpu import _C
from torch_tpu._api import random

_may_overshoot = contextvars.ContextVar("may_overshoot", default=False)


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


def _is_unobserved(callback: object) -> bool:
    """Whether no code of the user's would notice a call after the end."""
    kind = type(callback)
    return kind.__module__.startswith("transformers.") and "PrefixConstrained" not in kind.__name__


def _late_check(general: Any) -> Any:
    class DeferredStopCheck(general):  # type: ignore[misc]
        def __init__(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            super().__init__(input_ids, *args, **kwargs)
            self._device = input_ids.device
            self._random_states: collections.deque[torch.Tensor] = collections.deque(maxlen=2)
            if self._device.type == "tpu":
                self.slots = collections.deque([_Mailbox() for _ in range(3)] for _ in range(2))

        @staticmethod
        def is_supported(
            device: torch.device, cache: Any, cache_is_returned: bool, *args: Any, **options: Any
        ) -> Any:
            if device.type != "tpu":
                return general.is_supported(device, cache, cache_is_returned, *args, **options)
            # A cache that outlives the call would have to be cropped, by programs of its own.
            return _may_overshoot.get() and not (cache_is_returned or options.get("is_assistant"))

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if self._device.type == "tpu":
                self._random_states.append(random.get_rng_state(self._device))
            return super().__call__(*args, **kwargs)

        def finish(self) -> Any:
            undone = super().finish()
            if undone and self._random_states:
                random.set_rng_state(self._random_states[0], self._device)
            return undone

    return DeferredStopCheck


def check_for_the_end_late(module: Any) -> None:
    module.DeferredStopCheck = _late_check(module.DeferredStopCheck)
    sample = module.GenerationMixin._sample

    @functools.wraps(sample)
    def sample_ahead(model: Any, *args: Any, **kwargs: Any) -> Any:
        lists = [kwargs.get(name) for name in ("logits_processor", "stopping_criteria")]
        token = _may_overshoot.set(
            all(each is not None and all(map(_is_unobserved, each)) for each in lists)
        )
        try:
            result = sample(model, *args, **kwargs)
        finally:
            _may_overshoot.reset(token)
        # The step too many was sliced off.
        return result.contiguous() if isinstance(result, torch.Tensor) else result

    module.GenerationMixin._sample = sample_ahead
