"""vLLM's mixtures of experts, as ragged products."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from torch_tpu._experts import by_expert

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def _activate(layer: Any, x: Tensor) -> Tensor:
    name = layer.activation.value
    if name == "swigluoai":
        gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    if (function := _ACTIVATIONS.get(name.removesuffix("_no_mul"))) is None or layer.swiglu_limit:
        raise ValueError(f'vLLM on "tpu" does not support the activation {name} of these experts')
    if not layer.activation.is_gated:
        return function(x)
    gate, up = x.chunk(2, 1)
    return function(gate) * up


def _route(layer: Any, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """vLLM's routers call CUDA kernels, but for the one of its CPU backend."""
    is_plain = layer.scoring_func == "softmax" and layer.e_score_correction_bias is None
    is_grouped = layer.use_grouped_topk or not (is_plain or layer.custom_routing_function)
    routes: tuple[Tensor, Tensor] = cpu_router.select_experts(
        x,
        logits.float(),
        layer.top_k,
        is_grouped,
        layer.renormalize,
        layer.topk_group or 1,
        layer.num_expert_group or 1,
        layer.custom_routing_function,
        layer.scoring_func,
        layer.routed_scaling_factor,
        layer.e_score_correction_bias,
    )
    return routes


class Experts(UnquantizedFusedMoEMethod):
    is_monolithic = True

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, **_: Any) -> Tensor:
        weights, chosen = _route(layer, x, router_logits)

        def compute(rows: Tensor, expert: Tensor, sizes: Tensor) -> Tensor:
            ends = sizes.cumsum(0, dtype=torch.int32)

            def times(rows: Tensor, name: str) -> Tensor:
                y = torch._grouped_mm(rows, getattr(layer, f"{name}_weight").mT, ends)
                return y + getattr(layer, f"{name}_bias")[expert] if self.moe.has_bias else y

            return times(_activate(layer, times(rows, "w13")), "w2")

        count, weights = len(layer.w2_weight), weights[:, :, None]
        if layer.apply_router_weight_on_input:
            return by_expert((x[:, None] * weights).to(x.dtype), chosen, count, compute).sum(1)
        return (by_expert(x, chosen, count, compute) * weights).sum(1).to(x.dtype)


@functools.cache
def register() -> None:
    UnquantizedFusedMoEMethod.register_oot(Experts)
