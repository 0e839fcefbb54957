import os
import sys
import types

from torch_tpu._api.execution import EagerMode, get_eager_mode, set_eager_mode

__all__ = ["EagerMode", "set_eager_mode"]


class _Module(types.ModuleType):
    @property
    def eager_mode(self) -> EagerMode:
        return get_eager_mode()

    @eager_mode.setter
    def eager_mode(self, mode: EagerMode) -> None:
        set_eager_mode(mode)

    @property
    def enable_cpu_fallback(self) -> bool:
        return "error" not in os.environ.get("TORCH_TPU_FALLBACK", "").lower()

    @enable_cpu_fallback.setter
    def enable_cpu_fallback(self, allows: bool) -> None:
        os.environ["TORCH_TPU_FALLBACK"] = "warn" if allows else "error"


sys.modules[__name__].__class__ = _Module
