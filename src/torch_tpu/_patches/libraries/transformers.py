"""Small changes to Transformers: for kernels, for caches that offload, and for captures."""

import functools
import sys
from typing import Any

import torch

from torch_tpu import _C
from torch_tpu._decoding import masks


def _is_wanted(experts: Any) -> bool:
    """Loading always runs `kernelize`, which would warn, and unwrap sharded experts."""
    mapping = getattr(sys.modules.get("kernels._internals.layer.globals"), "_KERNEL_MAPPING", None)
    is_sharded = getattr(experts, "_is_expert_parallel", False)
    return mapping is not None and "Experts" in mapping.get() and not is_sharded


def _named(experts_class: Any) -> Any:
    if not hasattr(experts_class, "kernel_layer_name"):
        experts_class.kernel_layer_name = "Experts"
        experts_class.kernel_condition = staticmethod(_is_wanted)
    return experts_class


def name_experts(module: Any) -> None:
    decorate = module.use_experts_implementation

    @functools.wraps(decorate)
    def with_name(experts_class: Any = None, **options: Any) -> Any:
        if experts_class is None:
            return functools.partial(with_name, **options)
        return _named(decorate(experts_class, **options))

    module.use_experts_implementation = with_name


def give_caches_a_stream(_: Any) -> None:
    """An offloading cache passes the device of its keys to torch.cuda, whatever that device is."""
    of_cuda = torch.cuda.default_stream

    @functools.wraps(of_cuda)
    def default_stream(device: Any = None) -> Any:
        is_ours = isinstance(device, torch.device) and device.type == "tpu"
        return (torch.get_device_module(device).default_stream if is_ours else of_cuda)(device)

    torch.cuda.default_stream = default_stream


def answer_for_known_masks(module: Any) -> None:
    masks.answer_for_known_masks(module)


def tell_of_graph_capture(module: Any) -> None:
    of_cuda = module.is_cuda_stream_capturing

    @functools.wraps(of_cuda)
    def is_stream_capturing() -> bool:
        return of_cuda() or (not torch.compiler.is_compiling() and _C.is_capturing())

    module.is_cuda_stream_capturing = is_stream_capturing
