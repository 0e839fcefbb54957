"""The changes to torch that this command alone makes, for what a program's source does not show."""

import functools
from typing import Any, NoReturn

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from torch_tpu._cli.run import names
from torch_tpu._cli.run.unmapped import TRITON, UnmappedError
from torch_tpu._patches.imports import when_imported


def _move_to_our_device() -> None:
    def cuda(
        self: torch.Tensor,
        device: Any = None,
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> torch.Tensor:
        place = "tpu" if device is None else names.device(device)
        return self.to(place, non_blocking=non_blocking, memory_format=memory_format)

    # The second stands for tensors while torch.compile traces.
    torch.Tensor.cuda = FunctionalTensor.cuda = cuda  # type: ignore[method-assign, assignment]
    move_module = torch.nn.Module.to

    @functools.wraps(move_module)
    def move(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return move_module(self, *map(names.device, args), **names.keywords(kwargs))

    torch.nn.Module.to = move  # type: ignore[method-assign]


def _load_checkpoints() -> None:
    def restore(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        # The machine that saved it may have had more GPUs than this one has devices.
        index = torch.device(location).index or 0
        place = f"tpu:{index}" if index < torch.accelerator.device_count() else "tpu"
        return torch.serialization.default_restore_location(storage, place)

    torch.serialization.register_package(0, lambda _: None, restore)


def _scale_gradients() -> None:
    initialise = torch.amp.GradScaler.__init__

    @functools.wraps(initialise)
    def on_our_device(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        initialise(self, names.device(device), *args, **kwargs)

    torch.amp.GradScaler.__init__ = on_our_device  # type: ignore[method-assign]


def _refuse_the_rest() -> None:
    def start_cuda() -> NoReturn:
        raise UnmappedError.here(
            'an installed library asks for CUDA itself. Give it the device as device="cuda", or '
            'as torch.device("cuda")'
        )

    def launch(*_: object, **__: object) -> NoReturn:
        raise UnmappedError.here(TRITON)

    def refuse_triton(module: Any) -> None:
        module.KernelInterface.__getitem__ = launch

    torch.cuda._lazy_init = start_cuda
    when_imported("triton.runtime.jit", refuse_triton)


def install() -> None:
    _move_to_our_device()
    _load_checkpoints()
    _scale_gradients()
    _refuse_the_rest()
