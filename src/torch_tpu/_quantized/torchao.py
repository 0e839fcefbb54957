"""The linear layers of torchao's tensors."""

from typing import Any

import torch
from torch import Tensor
from torchao import quantization
from torchao.quantization.quantize_.common import _choose_quant_func_and_quantize_tensor
from torchao.quantization.quantize_.workflows.intx import intx_unpacked_to_int8_tensor as intx

from torch_tpu._quantized.weights import Packed


def quantize_to_int4(weight: Tensor, group: int) -> Any:
    """torchao leaves this to a package for CUDA. The 16 codes span each group's range."""
    groups = weight.float().unflatten(-1, (-1, group))
    least, most = groups.aminmax(dim=-1, keepdim=True)
    step = (most - least).clamp(min=1e-6) / 15
    codes = (((groups - least) / step).round().clamp(0, 15) - 8).to(torch.int8).flatten(-2)
    pairs = codes[..., 1::2] * 16 + codes[..., ::2] % 16
    scale, middle = (
        x.squeeze(-1).to(weight.dtype).mT.contiguous() for x in (step, least + 8 * step)
    )
    block = [1] * (weight.dim() - 1) + [group]
    return quantization.Int4Tensor(pairs, scale, middle, block, weight.shape)


def _int4_weights(weight: Any) -> Packed:
    # These are kept as [groups, outputs]. Laying them out once spares every step a transpose.
    if not weight.scale.T.is_contiguous() and not torch.compiler.is_compiling():
        with torch.inference_mode(weight.scale.is_inference()):
            weight.scale, weight.zero_point = (
                x.T.contiguous().T for x in (weight.scale, weight.zero_point)
            )
    return Packed(weight.qdata, weight.scale.T, weight.zero_point.T, 4, weight.block_size[-1])


def _as_the_weight_sees_it(x: Tensor, weight: Any) -> Tensor:
    if (factor := getattr(weight, "act_pre_scale", None)) is not None:
        x = x * factor
    if getattr(weight, "activation_quantization", None) is not None:
        rounded: Tensor = intx._apply_int8_act_asym_per_token_quant_dequant(x)
        return rounded
    if (settings := getattr(weight, "act_quant_kwargs", None)) is None:
        return x
    scale, zero = (getattr(weight, f"act_quant_{name}", None) for name in ("scale", "zero_point"))
    rounded = _choose_quant_func_and_quantize_tensor(x, settings, scale, zero).dequantize(x.dtype)
    return rounded


def can_multiply(x: Tensor, weight: Any) -> bool:
    is_plain = getattr(weight, "activation_dtype", torch.bfloat16) == torch.bfloat16
    return is_plain and weight.dim() == 2 and not hasattr(x, "qdata")


def linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, quantization.Int4Tensor):
        packed = _int4_weights(weight)
    else:
        # torchao's int8 product ignores the zero points of whole rows, which are zero.
        is_by_rows = isinstance(weight, quantization.Int8Tensor) and weight.scale.shape[-1] == 1
        zeros = None if is_by_rows else getattr(weight, "zero_point", None)
        packed = Packed.in_blocks(weight.qdata, weight.scale, weight.block_size, zero_points=zeros)
    return packed.linear(_as_the_weight_sees_it(x, weight), bias)
