"""Lets `generate` replay its steps, and record one while the device runs the one before.

Transformers can check for the end one step late, but does so only on devices that it knows. The
step after the last is then a mistake, so each step is a trial: its errors count only once the step
before it is known not to have been the last.
"""

import collections
import contextvars
import functools
import math
from typing import Any

import torch

from torch_tpu import _C
from torch_tpu._api import random
from torch_tpu._decoding import replayer

_FEWEST_STEPS_TO_REPLAY = 8

# While a call may overshoot, a list for its check.
_checks: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("checks", default=None)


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
            self._trial: _C.Trial | None = None
            self._is_checking = False
            self._prompt, self._tokens = input_ids, list[torch.Tensor]()
            if self._device.type == "tpu":
                self.slots = collections.deque([_Mailbox() for _ in range(3)] for _ in range(2))
                if (checks := _checks.get()) is not None:
                    checks.append(self)

        @staticmethod
        def is_supported(
            device: torch.device, cache: Any, cache_is_returned: bool, *args: Any, **options: Any
        ) -> Any:
            if device.type != "tpu":
                return general.is_supported(device, cache, cache_is_returned, *args, **options)
            # A cache that outlives the call would have to be cropped, by programs of its own.
            may_overshoot = _checks.get() is not None
            return may_overshoot and not (cache_is_returned or options.get("is_assistant"))

        def __call__(self, unfinished: Any, tokens: Any, *args: Any, **kwargs: Any) -> Any:
            if self._device.type != "tpu":
                return super().__call__(unfinished, tokens, *args, **kwargs)
            self._random_states.append(random.get_rng_state(self._device))
            self._is_checking = True
            stopping = super().__call__(unfinished, tokens, *args, **kwargs)
            self._is_checking = False
            self._tokens.append(tokens)
            self.end_trial(is_mistake=self.stop_reported)
            if not stopping:
                self._trial = _C.Trial()
                _C.set_trial(self._trial)
            return stopping

        def end_trial(self, is_mistake: bool) -> None:
            _C.set_trial(None)
            if self._trial:
                self._trial.dismiss() if is_mistake else self._trial.confirm()
            self._trial = None

        def finish(self) -> Any:
            undone = super().finish()
            if undone and self._random_states:
                random.set_rng_state(self._random_states[0], self._device)
            return undone

        def result_before_this_step(self) -> torch.Tensor | None:
            """For a step that raised on the host. None unless it was one too many."""
            if not self._trial or self._is_checking or not self.slots[1][0]:
                return None
            self.end_trial(is_mistake=True)
            self.finish()
            random.set_rng_state(self._random_states[-1], self._device)
            if self.streamer is not None:
                self.streamer.end()
            tokens = torch.stack([each.cpu() for each in self._tokens], 1)
            return torch.cat([self._prompt, tokens.to(self._device)], 1)

    return DeferredStopCheck


def _stand_in(model: Any, args: Any, kwargs: dict[str, Any], has_own_callbacks: bool) -> Any:
    """The model itself, or what replays its steps."""
    ids, config = args[0] if args else kwargs.get("input_ids"), kwargs.get("generation_config")
    if ids is None or config is None or ids.device.type != "tpu":
        return model
    streamer = kwargs.get("streamer")
    if has_own_callbacks or (streamer is not None and not _is_unobserved(streamer)):
        reason = "a callback of your own runs between its steps"
    elif config.return_dict_in_generate or getattr(kwargs.get("cache"), "_is_user_defined", False):
        reason = "its cache is returned"
    elif kwargs.get("synced_gpus"):
        reason = "it runs on several ranks"
    elif (config.max_length or math.inf) - ids.size(-1) < _FEWEST_STEPS_TO_REPLAY:
        reason = "it has too few steps"
    else:
        return replayer.Replayer(model)
    replayer.explain(model, reason)
    return model


def check_for_the_end_late(module: Any) -> None:
    module.DeferredStopCheck = _late_check(module.DeferredStopCheck)
    sample = module.GenerationMixin._sample

    @functools.wraps(sample)
    def sample_ahead(model: Any, *args: Any, **kwargs: Any) -> Any:
        lists = [kwargs.get(name) for name in ("logits_processor", "stopping_criteria")]
        may_overshoot = all(each is not None and all(map(_is_unobserved, each)) for each in lists)
        checks: list[Any] = []
        token = _checks.set(checks if may_overshoot else None)
        try:
            result = sample(_stand_in(model, args, kwargs, not may_overshoot), *args, **kwargs)
        except Exception:
            # Other ranks would wait for this one's next step.
            is_alone = checks and not kwargs.get("synced_gpus")
            result = checks[0].result_before_this_step() if is_alone else None
            if result is None:
                raise
        finally:
            _checks.reset(token)
            for check in checks:
                check.end_trial(is_mistake=False)
        # The step too many was sliced off.
        return result.contiguous() if isinstance(result, torch.Tensor) else result

    module.GenerationMixin._sample = sample_ahead
