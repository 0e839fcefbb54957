from typing import Any

import torch
from torch import nn

from .ragged import ragged_linear


class Experts(nn.Module):
    """Replaces the `forward` of any experts that Transformers can run as grouped products."""

    can_torch_compile = True
    has_backward = True

    def forward(
        self: Any,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
    ) -> torch.Tensor:
        tokens, choices = top_k_index.shape
        experts, order = top_k_index.flatten().sort(stable=True)
        # With expert parallelism, a choice of another rank's expert is numbered after all of ours.
        is_ours = (experts < self.num_experts).unsqueeze(1)
        numbers = torch.arange(self.num_experts, device=experts.device)
        sizes = (experts.unsqueeze(1) == numbers).sum(0, dtype=torch.int32)
        experts = experts.clamp(max=self.num_experts - 1)

        def project(rows: torch.Tensor, name: str) -> torch.Tensor:
            weight = getattr(self, name)
            rows = ragged_linear(rows.to(weight.dtype), weight, sizes, not self.is_transposed)
            return rows + getattr(self, f"{name}_bias")[experts] if self.has_bias else rows

        rows = project(
            hidden_states[order // choices], "gate_up_proj" if self.has_gate else "up_proj"
        )
        rows = project(self._apply_gate(rows) if self.has_gate else self.act_fn(rows), "down_proj")
        if self.has_post_expert_norm:
            rows = self._apply_post_expert_norm(rows, experts)
        rows = rows.where(is_ours, 0)[order.argsort()].view(tokens, choices, -1)
        return (rows * top_k_weights.unsqueeze(2)).sum(1).to(hidden_states.dtype)
