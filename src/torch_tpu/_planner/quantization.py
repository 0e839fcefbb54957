"""Gives a model that has no weights the layers of its quantised checkpoint."""

from typing import Any

import torch
from transformers.quantizers.auto import get_hf_quantizer

from torch_tpu._planner import stand_ins

_METHODS = ("bitsandbytes", "compressed-tensors", "fp8", "mxfp4", "torchao")


def find_quantizer(config: Any) -> Any:
    if not (given := getattr(config, "quantization_config", None)):
        return None
    method = (given if isinstance(given, dict) else given.to_dict()).get(
        "quant_method", _METHODS[0]
    )
    if method not in _METHODS:
        raise ValueError(f'"tpu" runs checkpoints of {", ".join(_METHODS)}, but not of {method}')
    return get_hf_quantizer(config, None, {"": "tpu"}, True, {})[0]


def pack_weights(model: Any, quantizer: Any) -> None:
    """The layers of these two libraries get their real sizes only from quantising."""
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if type(weight).__name__ in ("Params4bit", "Int8Params"):
            module.weight = _quantized_by_bitsandbytes(module, quantizer.quantization_config)
        elif (
            quantizer.quantization_config.quant_method == "torchao"
            and isinstance(module, torch.nn.Linear)
            and quantizer.param_needs_quantization(model, f"{name}.weight")
        ):
            from torchao.quantization import quantize_

            module.weight = torch.nn.Parameter(stand_ins.unknown_like(module.weight))
            quantize_(module, quantizer.quantization_config.get_apply_tensor_subclass())


def _quantized_by_bitsandbytes(module: Any, config: Any) -> Any:
    shape = module.out_features, module.in_features
    plain = stand_ins.unknown_like(torch.empty(shape, dtype=torch.bfloat16, device="meta"))
    settings = {"has_fp16_weights": False}
    if config.load_in_4bit:
        names = "compress_statistics", "quant_type", "quant_storage"
        settings = {name: getattr(module.weight, name) for name in names}
    return type(module.weight)(plain, requires_grad=False, **settings).to("tpu")
