"""What could notice that a step is replayed, and not run."""

import contextlib
import gc
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.utils._device import DeviceContext

from torch_tpu import _C
from torch_tpu._api.execution import EagerMode, get_eager_mode

_LIBRARIES = {"torch", "torch_tpu", "transformers", "huggingface_hub", "kernels", "peft"}
_LIBRARIES |= {"torchao", "bitsandbytes", "compressed_tensors"}


def _is_library(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def of_process() -> str:
    if not _C.captures_generate():
        return "TORCH_TPU_CAPTURE_GENERATE is off"
    if get_eager_mode() is not EagerMode.DEFER_AND_FUSE:
        return "each op is run by itself"
    if not _C.Step.may_begin():
        return "it is being planned or captured"
    if sys.gettrace() is not None:
        return "a debugger or a tracer is attached"
    function_modes = torch.overrides._get_current_function_mode_stack()
    if torch._C._len_torch_dispatch_stack() or any(
        type(mode) is not DeviceContext for mode in function_modes
    ):
        return "a mode watches its ops"
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return "every module has a hook"
    return ""


def of_model(model: Any, parts: list[torch.nn.Module]) -> str:
    if "flex" in str(model.config._attn_implementation):
        return "it compiles its attention"
    for kind in {type(part) for part in parts}:
        if not _is_library(kind.__module__) or kind.__module__.startswith("torch._dynamo"):
            return f"{kind.__name__} is code of your own, or compiled"
    for part in parts:
        name = type(part).__name__
        if part.training:
            return f"{name} is in training mode"
        if "forward" in vars(part) or part._compiled_call_impl is not None:
            return f"the forward of {name} has been replaced"
        for hook in itertools.chain(part._forward_hooks.values(), part._forward_pre_hooks.values()):
            if not getattr(hook, "__module__", "").startswith("transformers."):
                return f"{name} has a hook"
    return ""


@contextlib.contextmanager
def finding_other_code(found: list[str]) -> Iterator[None]:
    """Appends the modules, other than the libraries', whose functions the block calls."""
    names: set[str | None] = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        names.add(frame.f_globals.get("__name__"))

    # A collection would run the callbacks and finalisers of anybody.
    was_collecting = gc.isenabled()
    gc.disable()
    sys.settrace(note)
    try:
        yield
    finally:
        sys.settrace(None)
        if was_collecting:
            gc.enable()
    found.extend(sorted(str(name) for name in names if not _is_library(name)))
