"""Sends libraries' quantised layers on "tpu" to _quantized/, which is imported when needed."""

import functools
import sys
import threading
import types
from typing import Any

import torch


def _is_on_device(x: torch.Tensor) -> bool:
    return x.device.type == "tpu"


def adapt_torchao(module: Any) -> None:
    def redirect(kind: Any, usual: Any) -> None:
        def linear(function: Any, classes: Any, arguments: Any, named: Any) -> Any:
            if (
                len(arguments) > 1
                and isinstance(arguments[1], kind)
                and _is_on_device(arguments[1])
            ):
                from torch_tpu._quantized import torchao

                if torchao.can_multiply(*arguments[:2]):
                    return torchao.linear(*arguments, **(named or {}))
            return usual(function, classes, arguments, named)

        kind.implements_torch_function(torch.nn.functional.linear)(linear)
        kind.implements(torch.ops.aten.linear.default)(linear)

    for name in ("Int8Tensor", "Int4Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor"):
        kind = getattr(module, name)
        redirect(kind, kind._TORCH_FN_TABLE[kind][torch.nn.functional.linear])

    to_int4 = module.quant_api._int4_weight_only_quantize_tensor

    def to_plain_int4(weight: torch.Tensor, config: Any) -> Any:
        """The other packing formats are layouts for the kernels of other devices."""
        is_plain = config.int4_choose_qparams_algorithm == "tinygemm"
        if not (is_plain and _is_on_device(weight)) or weight.shape[-1] % config.group_size:
            return to_int4(weight, config)
        from torch_tpu._quantized import torchao

        return torchao.quantize_to_int4(weight.detach(), config.group_size)

    module.quant_api._int4_weight_only_quantize_tensor = to_plain_int4
    _allow_dynamic_float8(module.quant_api)


def _allow_dynamic_float8(module: Any) -> None:
    """torchao asks for a recent GPU, wherever the weight is."""
    quantize, check = (
        module._float8_dynamic_activation_float8_weight_quantize_tensor,
        module._check_hardware_support,
    )
    thread = threading.local()

    def note_device(weight: torch.Tensor, config: Any) -> Any:
        thread.is_ours = _is_on_device(weight)
        try:
            return quantize(weight, config)
        finally:
            thread.is_ours = False

    def check_elsewhere(granularities: Any) -> None:
        if not getattr(thread, "is_ours", False):
            check(granularities)

    module._float8_dynamic_activation_float8_weight_quantize_tensor = note_device
    module._check_hardware_support = check_elsewhere


def adapt_bitsandbytes(module: Any) -> None:
    from torch_tpu._compile import recording_ops
    from torch_tpu._quantized import bitsandbytes

    host = module.backends.cpu.ops
    kernels = {
        "gemm_4bit": bitsandbytes.gemm_4bit,
        "dequantize_4bit": bitsandbytes.dequantize_4bit,
        "dequantize_blockwise": bitsandbytes.dequantize_blockwise,
        # Those for the CPU are plain PyTorch.
        "optimizer_update_32bit": host._optimizer_update_32bit_cpu,
        "optimizer_update_8bit_blockwise": host._optimizer_update_8bit_blockwise_cpu,
    }
    for name, kernel in kernels.items():
        torch.library.register_kernel(f"bitsandbytes::{name}", "tpu", kernel)
    recording_ops.update(f"bitsandbytes::{name}" for name in kernels if "optimizer" not in name)
    module.supported_torch_devices.add("tpu")
    usual = module.matmul

    @functools.wraps(usual)
    def matmul(
        A: Any, B: Any, out: Any = None, state: Any = None, threshold: float = 0.0, bias: Any = None
    ) -> Any:
        is_frozen = state is not None and state.CB is not None and not state.has_fp16_weights
        if is_frozen and _is_on_device(A) and A.numel() > 0 and out is None and not threshold:
            return bitsandbytes.int8_linear(A, state, bias)
        return usual(A, B, out, state, threshold, bias)

    module.matmul = matmul


def adapt_compressed_tensors(module: Any) -> None:
    expand_at_first_call = module.ModelCompressor.add_decompress_hook

    @functools.wraps(expand_at_first_call)
    def decide_at_first_call(self: Any, model: Any) -> None:
        def decide(model: Any, _: Any) -> None:
            if any(map(_is_on_device, model.parameters())):
                from torch_tpu._quantized import compressed_tensors

                compressed_tensors.keep_packed(model, self)
            else:
                self.decompress_model(model)

        model.ct_decompress_hook = model.register_forward_pre_hook(decide)

    module.ModelCompressor.add_decompress_hook = decide_at_first_call


def keep_ranges_on_the_host(module: Any) -> None:
    """For the code that finds scales alone. That which rounds has imported the function already."""
    helpers = sys.modules[module.compute_dynamic_scales_and_zp.__module__]
    find_range = module.calculate_range

    @functools.wraps(find_range)
    def on_the_host(quantization_args: Any, device: Any) -> Any:
        is_only_read = quantization_args.symmetric and str(device).startswith("tpu")
        return find_range(quantization_args, "cpu" if is_only_read else device)

    vars(helpers)["calculate_range"] = on_the_host


def _loads_onto_the_device(device_map: Any) -> bool:
    """A number, like a name such as "auto", means the accelerator."""
    if device_map is None:
        return torch.get_default_device().type == "tpu"
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    return not any(
        str(place).startswith(("cpu", "disk", "cuda", "xpu", "mps", "meta")) for place in places
    )


def adapt_fp8_quantizer(module: Any) -> None:
    validate = module.FineGrainedFP8HfQuantizer.validate_environment

    @functools.wraps(validate)
    def validate_elsewhere(self: Any, *arguments: Any, **named: Any) -> None:
        if not _loads_onto_the_device(named.get("device_map")):
            validate(self, *arguments, **named)

    module.FineGrainedFP8HfQuantizer.validate_environment = validate_elsewhere


def adapt_fp8_layers(module: Any) -> None:
    load = module.load_finegrained_fp8_kernel

    def by_device(name: str) -> Any:
        def kernel(x: torch.Tensor, *arguments: Any, **named: Any) -> Any:
            from torch_tpu._quantized import transformers

            return getattr(transformers if _is_on_device(x) else load(), name)(
                x, *arguments, **named
            )

        return kernel

    names = "matmul", "batched_matmul", "grouped_matmul"
    kernels = types.SimpleNamespace(**{name: by_device(name) for name in names})
    module.load_finegrained_fp8_kernel = lambda: kernels


def adapt_mxfp4_quantizer(module: Any) -> None:
    validate = module.Mxfp4HfQuantizer.validate_environment

    @functools.wraps(validate)
    def choose_quantizer(self: Any, *arguments: Any, **named: Any) -> None:
        stays_packed = self.pre_quantized and not self.quantization_config.dequantize
        if stays_packed and _loads_onto_the_device(named.get("device_map")):
            from torch_tpu._quantized.transformers import Mxfp4Quantizer

            self.__class__ = Mxfp4Quantizer
        else:
            validate(self, *arguments, **named)

    module.Mxfp4HfQuantizer.validate_environment = choose_quantizer
