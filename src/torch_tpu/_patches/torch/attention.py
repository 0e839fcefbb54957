"""Attention over sequences of different lengths."""

from typing import Any

import torch


def add_varlen_out(module: Any) -> None:
    def attend_into(out: torch.Tensor, *arguments: Any, **named: Any) -> Any:
        output, log_sum_exp, _ = module._varlen_attn(*arguments, **named)
        out.copy_(output)
        return log_sum_exp

    module._varlen_attn_out.register_kernel("tpu")(attend_into)


def attend_to_jagged_tensors(module: Any) -> None:
    from torch.nested._internal import nested_tensor, sdpa

    original = module.jagged_scaled_dot_product_attention

    def attend(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        if attn_mask is not None or not all(map(_is_packed_by_heads, (query, key, value))):
            return original(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        query, key, value, _ = sdpa._autocast(query, key, value, None)
        sdpa._validate_sdpa_input(query, key, value, None, dropout_p, is_causal, scale)
        rows = (x.transpose(1, 2).values() for x in (query, key, value))
        # The kernel has no use for the longest lengths, which would have to be read.
        output = torch.ops.aten._flash_attention_forward(
            *rows, query.offsets(), key.offsets(), 0, 0, dropout_p, is_causal, False, scale=scale
        )[0]
        return nested_tensor.nested_view_from_values_offsets(
            output, query.offsets(), 1, query._maybe_min_seqlen, query._maybe_max_seqlen
        ).transpose(1, 2)

    module.jagged_scaled_dot_product_attention = attend


def _is_packed_by_heads(x: Any) -> bool:
    is_ours = x.is_nested and x.device.type == "tpu"
    return bool(is_ours and x.dim() == 4 and x._ragged_idx == 2 and x.lengths() is None)
