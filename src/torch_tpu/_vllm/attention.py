"""vLLM's attention layers, as paged attention."""

from typing import Any, NamedTuple

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from torch_tpu._api.paged_attention import attend_to_pages, write_tokens

_EIGHT_BITS = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class Batch(NamedTuple):
    """Where the tokens of a step are, for the layers that share a page table."""

    table: torch.Tensor
    ends: torch.Tensor
    lengths: torch.Tensor
    slots: torch.Tensor


def new_pages(layer: Any, count: int, size: int) -> torch.Tensor:
    dtype = _EIGHT_BITS.get(layer.kv_cache_dtype, layer.kv_cache_torch_dtype)
    shape = count, 2, size, layer.num_kv_heads * layer.head_size
    return torch.zeros(shape, dtype=dtype, device="tpu")


class Attention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        missing = [name for name, value in others.items() if value is not None]
        missing += ["ALiBi"] if alibi_slopes is not None else []
        missing += [f"{attn_type} attention"] if attn_type != AttentionType.DECODER else []
        if kv_cache_dtype not in Backend.supported_kv_cache_dtypes:
            missing.append(f"a cache of {kv_cache_dtype}")
        if missing:
            raise ValueError(f'vLLM on "tpu" does not support {", or ".join(missing)}')
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sliding_window, self.sinks = scale, sliding_window, sinks
        self.kv_cache_dtype, self.soft_cap = kv_cache_dtype, logits_soft_cap or None

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        pages: torch.Tensor,
        batch: Batch,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        is_scaled = self.kv_cache_dtype in _EIGHT_BITS
        if layer.kv_sharing_target_layer_name is None:
            if is_scaled:
                key, value = key / layer._k_scale_float, value / layer._v_scale_float
            write_tokens(pages, key, value, batch.slots)
        scale = self.scale * layer._k_scale_float if is_scaled else self.scale
        mixed = attend_to_pages(
            query, pages, *batch[:3], self.sinks, scale, self.sliding_window, self.soft_cap
        )
        return output.copy_(mixed * layer._v_scale_float if is_scaled else mixed)


class Backend(AttentionBackend):
    supported_dtypes = (torch.float16, torch.bfloat16, torch.float32)
    supported_kv_cache_dtypes = ("auto", "float16", "bfloat16", *_EIGHT_BITS)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention
