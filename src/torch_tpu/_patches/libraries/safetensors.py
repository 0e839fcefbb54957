"""Lets safetensors load onto "tpu", a device that it rejects. PEFT asks for that by itself."""

from typing import Any

import torch


def _as_tpu(device: Any) -> torch.device | None:
    # A bare index is the accelerator's, and safetensors would take it for CUDA's.
    if type(device) is int or str(device).partition(":")[0] == "tpu":
        return torch.device(device)
    return None


class _Moved:
    """A file that is read on the host, or a slice of one of its tensors."""

    def __init__(self, source: Any, device: torch.device) -> None:
        self._source, self._device = source, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __enter__(self) -> "_Moved":
        self._source.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._source.__exit__(*error)

    def __getitem__(self, index: Any) -> Any:
        return self._source[index].to(self._device)

    def get_slice(self, name: str) -> "_Moved":
        return _Moved(self._source.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._source.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}


def adapt(module: Any) -> None:
    original = module.safe_open

    class StandsForOriginal(type):
        """The original cannot be subclassed, and programs may use it as a type."""

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original | _Moved)

        def __call__(
            cls, filename: Any, framework: str, device: Any = "cpu", **options: Any
        ) -> Any:
            tpu = _as_tpu(device) if framework in ("pt", "torch", "pytorch") else None
            file = original(filename, framework, "cpu" if tpu else device, **options)
            return _Moved(file, tpu) if tpu else file

    module.safe_open = StandsForOriginal("safe_open", (), {"__doc__": original.__doc__})
