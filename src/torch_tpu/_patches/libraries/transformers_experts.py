"""Brings tokens to the experts of other ranks without reading their counts from the device."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import functional

# Each rank gets the tokens of all, so with more of them an all-to-all is worth its read.
_MOST_RANKS = 8


def _through_all_ranks(ep: Any, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """The products skip the routes to the experts of other ranks."""
    group, most = ep.ep_mesh.get_group(), torch.tensor(len(x), device="cpu")
    dist.all_reduce(most, dist.ReduceOp.MAX, group)

    def gathered(own: Tensor, fill: int) -> Any:
        padded = functional.pad(own, (0, 0, 0, int(most) - len(own)), value=fill)
        return collectives.all_gather_tensor_autograd(padded, 0, group)

    local = gathered(experts, -1) - ep.ep_mesh.get_local_rank() * ep.num_local_experts
    is_elsewhere = (local < 0) | (local >= ep.num_local_experts)
    y = ep.experts_forward(
        gathered(x, 0).clone(),
        local.masked_fill(is_elsewhere, ep.num_local_experts),
        gathered(weights, 0).masked_fill(is_elsewhere, 0),
    )
    own: Tensor = collectives.reduce_scatter_tensor_autograd(y, "sum", 0, group)[: len(x)].clone()
    return own


def adapt(module: Any) -> None:
    usual = module.AutoEP.__call__

    @functools.wraps(usual)
    def exchange(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Any:
        inputs, mesh = (hidden_states, top_k_index, top_k_weights), self.tp_mesh
        is_ours = hidden_states.device.type == "tpu" and self.ep_mesh.size() <= _MOST_RANKS
        if not is_ours or not hidden_states.numel():
            return usual(self, *inputs)
        if self.all_reduce is not None:
            return self.all_reduce(*inputs)
        # Ranks that share a batch each bring a part of it.
        parts = (
            DTensor.from_local(x, mesh, [Replicate()]).redistribute(mesh, [Shard(0)])
            for x in inputs
        )
        y = _through_all_ranks(self, *(x.to_local() for x in parts))
        whole = {"shape": hidden_states.shape, "stride": (y.shape[1], 1)}
        return DTensor.from_local(y, mesh, [Shard(0)], **whole).full_tensor()  # type: ignore[arg-type]

    module.AutoEP.__call__ = exchange
