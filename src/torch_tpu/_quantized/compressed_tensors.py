"""Keeps packed the layers that compressed-tensors would expand at the first call."""

import re
import warnings
from typing import Any, cast

import torch
from compressed_tensors.compressors import BaseCompressor, decompress_module
from compressed_tensors.quantization import QuantizationStatus
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.utils import is_module_quantized
from torch import Tensor
from torch.nn import functional

from torch_tpu._quantized.weights import FLOAT4, Packed


def packed_weights(
    codes: Tensor, scales: Tensor, zero_points: Tensor | None, bits: int, group: int | None
) -> Packed:
    """Of the format "pack-quantized": int32 words, and zero points packed along the outputs."""
    if zero_points is not None:
        shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=codes.device)
        unsigned = (zero_points[:, None] >> shifts[:, None]) & (2**bits - 1)
        zero_points = unsigned.flatten(0, 1)[: len(codes)] - 2 ** (bits - 1)
    return Packed.in_blocks(
        codes.view(torch.uint8), scales, (1, group or 0), bits=bits, zero_points=zero_points
    )


class PackedLinear(torch.nn.Linear):
    """Has the tensors of the checkpoint under their own names, so it is saved as it was loaded."""

    quantization_scheme: Any
    quantization_status: Any

    def _product(self, x: Tensor) -> Tensor:
        given = self.quantization_scheme.weights
        held = cast(dict[str, Tensor], self._parameters)
        codes, scales, zeros = (held.get(f"weight_{x}") for x in ("packed", "scale", "zero_point"))
        assert scales is not None
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        if codes is None:
            block = given.block_structure or (1, given.group_size or 0)
            weights = Packed.in_blocks(self.weight, scales, block, zero_points=zeros)
        elif given.type == "float":
            weights = Packed.in_blocks(codes, scales, bits=4, code_book=FLOAT4)
        else:
            weights = packed_weights(codes, scales, zeros, given.num_bits, given.group_size)
        if (overall := held.get("weight_global_scale")) is None:
            return weights.linear(x, self.bias)
        y = (weights.linear(x) / overall).to(x.dtype)
        return y if self.bias is None else y + self.bias

    def forward(self, input: Tensor) -> Tensor:
        scheme = self.quantization_scheme
        is_enabled = getattr(self, "quantization_enabled", True)
        if is_enabled and scheme.input_activations:
            input = forward_quantize(self, input, "input", scheme.input_activations)
        if self.quantization_status != QuantizationStatus.COMPRESSED:
            y = functional.linear(input, self.weight, self.bias)
        elif input.device.type == "tpu":
            y = self._product(input)
        else:
            compressor = BaseCompressor.get_value_from_registry(str(scheme.format.value))
            weight = compressor.decompress(dict(self._parameters), scheme)["weight"]
            y = functional.linear(input, weight.to(input.dtype), self.bias)
        if is_enabled and scheme.output_activations:
            y = forward_quantize(self, y, "output", scheme.output_activations)
        return y


def _obstacle(module: Any) -> str:
    given = module.quantization_scheme.weights
    if type(module) is not torch.nn.Linear:
        return f"layers of the class {type(module).__name__}"
    if getattr(module, "weight_g_idx", None) is not None:
        return "groups in the order of activations"
    is_in_words = hasattr(module, "weight_packed") and given.type != "float"
    if is_in_words and (given.num_bits not in (4, 8) or module.in_features * given.num_bits % 32):
        return f"rows of {module.in_features} codes of {given.num_bits} bits"
    return ""


def keep_packed(model: Any, compressor: Any) -> None:
    expanded: dict[str, int] = {}
    ignored = " ".join(compressor.quantization_config.ignore or ())
    for name, module in model.named_modules():
        if re.search(r"\bexperts$", name) and "experts" not in ignored:
            held = sum(x.nbytes for x in module.parameters(recurse=False))
            expanded["experts"] = expanded.get("experts", 0) + held
        if not is_module_quantized(module) or module.quantization_scheme.weights is None:
            continue
        if obstacle := _obstacle(module):
            decompress_module(module, compressor.force_compression_format)
            expanded[obstacle] = expanded.get(obstacle, 0) + module.weight.nbytes
        else:
            vars(module).pop("forward", None)
            module.__class__ = PackedLinear
    compressor.remove_decompression_hook(model)
    if costs := [f"{what} ({size / 1e6:.3g} MB)" for what, size in expanded.items() if size]:
        warnings.warn(
            f'On "tpu" some weights cannot stay packed, and are expanded: {", ".join(costs)}. '
            "They take that much memory, and are as slow as unquantised ones.",
            stacklevel=2,
        )
