"""Transformers' own schemes: fine-grained FP8, and the MXFP4 of gpt-oss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from torch_tpu._experts import by_expert
from torch_tpu._quantized.weights import FLOAT4, Packed

Block = Sequence[int] | None


def _weights(codes: Tensor, scales: Tensor, block: Block) -> Packed:
    if codes.dtype == torch.int8:
        return Packed.in_blocks(codes.view(torch.uint8), scales, bits=4, code_book=FLOAT4)
    return Packed.in_blocks(codes, scales, block)


# These three stand for the Triton kernels of fine-grained FP8. They do not round the activations.


def matmul(x: Tensor, codes: Tensor, scales: Tensor, block: Block, *_: Any, **__: Any) -> Tensor:
    return _weights(codes, scales, block).linear(x)


def grouped_matmul(
    x: Tensor, codes: Tensor, scales: Tensor, tokens_per_expert: Tensor, block_size: Block, **_: Any
) -> Tensor:
    return _weights(codes, scales, block_size).linear(x, sizes=tokens_per_expert.int())


def batched_matmul(
    x: Tensor, codes: Tensor, scales: Tensor, block_size: Block, expert_ids: Tensor
) -> Tensor:
    def compute(rows: Tensor, _: Tensor, sizes: Tensor) -> Tensor:
        return grouped_matmul(rows, codes, scales, sizes, block_size)

    return by_expert(x, expert_ids[:, None], len(codes), compute)[:, 0]


class Mxfp4Experts(torch.nn.Module):
    """Has the tensors of the checkpoint under their own names, so it is saved as it was loaded."""

    def __init__(self, usual: Any) -> None:
        super().__init__()
        self.num_experts, self.alpha, self.limit = usual.num_experts, usual.alpha, usual.limit
        self._gate = type(usual)._apply_gate
        for name in ("gate_up_proj", "down_proj"):
            count, depth, outputs = getattr(usual, name).shape
            for part, tail in (("blocks", (16,)), ("scales", ())):
                shape = count, outputs, depth // 32, *tail
                empty = torch.empty(shape, dtype=torch.uint8, device="meta")
                setattr(self, f"{name}_{part}", torch.nn.Parameter(empty, requires_grad=False))
            setattr(self, f"{name}_bias", getattr(usual, f"{name}_bias"))

    def _project(self, name: str, rows: Tensor, expert: Tensor, sizes: Tensor) -> Tensor:
        blocks, scales, bias = (getattr(self, f"{name}_{x}") for x in ("blocks", "scales", "bias"))
        if rows.device.type != "tpu":
            raise RuntimeError(
                f'these MXFP4 experts were loaded for "tpu", and cannot run on {rows.device}. '
                "Load the model again with that device_map"
            )
        scales = scales.view(torch.float8_e8m0fnu)
        weights = Packed(blocks.flatten(2), scales, None, 4, 32, code_book=FLOAT4)
        return weights.linear(rows, bias[expert], sizes)

    def forward(
        self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor
    ) -> Tensor:
        def compute(rows: Tensor, *routes: Tensor) -> Tensor:
            gated = self._gate(self, self._project("gate_up_proj", rows, *routes))
            return self._project("down_proj", gated, *routes)

        results = by_expert(hidden_states, router_indices, self.num_experts, compute)
        return (results * routing_weights[:, :, None]).sum(1).to(hidden_states.dtype)


class Mxfp4Quantizer(Mxfp4HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        skipped = self.quantization_config.modules_to_not_convert
        for name, module in list(model.named_modules()):
            if type(module).__name__ == "GptOssExperts" and should_convert_module(name, skipped):
                model.set_submodule(name, Mxfp4Experts(module))

    def get_load_operations(self) -> dict[str, Any]:
        return {}
