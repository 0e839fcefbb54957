"""Makes Lightning's `accelerator="tpu"`, which otherwise needs torch_xla, mean our device."""

import functools
from typing import Any

import torch

from torch_tpu import _C


class _TPUAccelerator:
    """Lacks only its base class, which `lightning` and `pytorch_lightning` do not share."""

    def setup_device(self, device: torch.device) -> None:
        torch.accelerator.set_device_index(device)

    def teardown(self) -> None:
        torch.accelerator.synchronize()

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return torch.accelerator.memory_stats(device)

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        """A count, -1 for all, or the indices as a list or with commas."""
        count, text = _C.device_count(), str(devices).strip()
        if isinstance(devices, list | tuple) or "," in text:
            chosen = [int(each) for each in text.strip("[]()").split(",") if each.strip()]
        else:
            chosen = list(range(count if int(text) == -1 else int(text)))
        if not chosen or not set(chosen) <= set(range(count)):
            raise ValueError(f'devices={devices!r} was asked for, but "tpu" has {count} device(s)')
        return chosen

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("tpu", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return _C.device_count()

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "tpu"


def adapt(module: Any) -> None:
    accelerator: Any = type("TPUAccelerator", (_TPUAccelerator, module.Accelerator), {})
    connector = module._AcceleratorConnector
    set_devices = connector._set_parallel_devices_and_init_accelerator
    init_strategy, init_precision = connector._init_strategy, connector._check_and_init_precision
    choose = connector._choose_auto_accelerator

    @functools.wraps(set_devices)
    def with_our_class(self: Any) -> None:
        if self._accelerator_flag == "tpu" and not module.XLAAccelerator.is_available():
            self._accelerator_flag = accelerator()
        set_devices(self)

    # For an accelerator that it does not know, it would compute on the CPU and cast for CUDA.
    @functools.wraps(init_strategy)
    def on_our_device(self: Any) -> None:
        init_strategy(self)
        if isinstance(self.accelerator, accelerator):
            if type(self.strategy) is module.SingleDeviceStrategy:
                self.strategy._root_device = self._parallel_devices[0]
            # With a device to name, DDP would be given a CUDA stream.
            self.strategy.determine_ddp_device_ids = lambda: None

    @functools.wraps(init_precision)
    def with_our_autocast(self: Any) -> Any:
        is_ours = isinstance(self.accelerator, accelerator) and not self._precision_plugin_flag
        if is_ours and self._precision_flag == "16-mixed":
            raise ValueError('device "tpu" has no gradient scaling; use precision="bf16-mixed"')
        precision = init_precision(self)
        if is_ours and isinstance(precision, module.MixedPrecision):
            precision.device = "tpu"
        return precision

    connector._set_parallel_devices_and_init_accelerator = with_our_class
    connector._init_strategy = on_our_device
    connector._check_and_init_precision = with_our_autocast
    connector._choose_auto_accelerator = staticmethod(
        lambda: "tpu" if _C.find_chips() else choose()
    )
