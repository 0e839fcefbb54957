"""vLLM's quantised linear layers, as packed products. Activations are not rounded."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.utils import w8a8_utils
from vllm.platforms.interface import PlatformEnum

from torch_tpu._quantized.compressed_tensors import packed_weights
from torch_tpu._quantized.weights import Packed


class PackedIntegers(linear.MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str]:
        return config.weight_type.size_bits in (4, 8), '"tpu" takes weights of 4 or 8 bits'

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.w_q_name != "weight_packed":
            raise ValueError(
                'vLLM on "tpu" takes integer weights in the format of compressed-tensors'
            )

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        bits, group = self.config.weight_type.size_bits, max(self.config.group_size, 0)
        codes, scales, zeros = self._get_weight_params(layer)
        return packed_weights(codes, scales, zeros, bits, group).linear(x, bias)


def _for_each_row(weight_scale: Tensor, logical_widths: list[int]) -> Tensor:
    """A fused layer has a scale for each of its parts, or one and then placeholders."""
    scales = torch.where(weight_scale > 0, weight_scale, weight_scale.max()).flatten()
    return scales.repeat_interleave(torch.tensor(logical_widths))[:, None]


class _Bytes:
    def __init__(self, config: Any, layer_param_names: Any = ()) -> None:
        self.config = config

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    def input_quant_key(self) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        pass


class Int8(_Bytes):
    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.config.is_channelwise:
            scales = _for_each_row(layer.weight_scale.data, layer.logical_widths)
            layer.weight_scale = torch.nn.Parameter(scales, requires_grad=False)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return Packed.in_blocks(layer.weight, layer.weight_scale).linear(x, bias)


class Float8(_Bytes):
    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        block = layer.weight_block_size
        scales = (
            layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
        )
        return Packed.in_blocks(layer.weight if block else layer.weight.T, scales, block).linear(
            x, bias
        )


@functools.cache
def register() -> None:
    for kernel, kind in ((PackedIntegers, "mp"), (Int8, "int8"), (Float8, "fp8")):
        linear.register_linear_kernel(kernel, PlatformEnum.OOT, kind)
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.OOT] = [Float8]

    # vLLM would round the parts of a fused layer again, to one scale, with a kernel for CUDA.
    def keep_scales(weight: Tensor, weight_scale: Tensor, logical_widths: list[int]) -> Any:
        return _for_each_row(weight_scale, logical_widths), weight

    w8a8_utils.requantize_with_max_scale = keep_scales
