"""`torch.tpu` where the native layer cannot load. Using the device says why."""

import types
from typing import Any, NoReturn

import torch
from torch.utils import backend_registration


class _Module(types.ModuleType):
    def __init__(self, reason: str) -> None:
        super().__init__("torch.tpu")
        self._reason = f'The device "tpu" is unavailable: {reason}'

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self._reason)

    def _lazy_init(self) -> NoReturn:
        raise RuntimeError(self._reason)

    def is_available(self) -> bool:
        return False

    def device_count(self) -> int:
        return 0

    def _is_in_bad_fork(self) -> bool:
        return False

    def manual_seed_all(self, seed: Any) -> None:
        """`torch.manual_seed` warns if this is missing."""


def register(reason: str) -> None:
    backend_registration.rename_privateuse1_backend("tpu")
    torch._register_device_module("tpu", _Module(reason))
