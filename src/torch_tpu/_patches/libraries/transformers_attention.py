"""Attention with no mask for Transformers' padding-free batches, and for "flash_attention_2"."""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from torch_tpu._api.attention import attend

_OVERLAYS = ("attention_mask", "cache", "past_key_values", "or_mask_function", "and_mask_function")


def _segments(position_ids: Tensor, batch: int) -> Tensor:
    """A sequence ends wherever the positions do not go on."""
    steps = position_ids.diff(prepend=position_ids[:, :1] - 1)
    return (steps != 1).cumsum(1, dtype=torch.int32).expand(batch, -1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: tuple[Tensor, Tensor],
    window: tuple[int | None, int | None],
    scale: float | None,
    dropout: float,
) -> Tensor:
    """Takes the heads before the tokens, and gives them after. The queries are the last tokens."""
    rows, columns = query.shape[2], key.shape[2]
    factor = query.shape[3] ** -0.5 if scale is None else scale
    if rows == columns and not dropout:
        output: Tensor = attend(query, key, value, *segments, factor, *window)[0]
        return output.transpose(1, 2).contiguous()
    mask = segments[0][:, None, :, None] == segments[1][:, None, None]
    (behind, ahead), offset = window, columns - rows
    mask = mask if ahead is None else mask.tril(offset + ahead)
    mask = mask if behind is None else mask.triu(offset - behind)
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, scale=factor, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous()


def note_packed_masks(module: Any) -> None:
    """A mask that no op reads is never computed."""

    def noting(create: Any, slides: bool) -> Any:
        signature = inspect.signature(create)

        @functools.wraps(create)
        def create_mask(*arguments: Any, **named: Any) -> Any:
            mask = create(*arguments, **named)
            if (
                torch.compiler.is_compiling()
                or type(mask) is not Tensor
                or mask.device.type != "tpu"
            ):
                return mask
            given = dict(zip(signature.parameters, arguments, strict=False)) | named
            config, positions = given["config"], given.get("position_ids")
            is_plain = all(given.get(name) is None for name in (*_OVERLAYS, "block_sequence_ids"))
            is_plain = is_plain and getattr(config, "is_causal", True) and not mask.is_inference()
            if is_plain and positions is not None and positions.dim() == 2:
                behind = config.sliding_window - 1 if slides else None
                vars(mask)["packing"] = positions, behind, mask._version
            return mask

        return create_mask

    find = module.find_packed_sequence_indices

    # This reads from the device. For a second kind of mask, that cut would compute the first.
    @functools.wraps(find)
    def find_once(position_ids: Tensor) -> Any:
        if (
            torch.compiler.is_compiling()
            or position_ids.device.type != "tpu"
            or position_ids.is_inference()
        ):
            return find(position_ids)
        version, found = vars(position_ids).get("sequences", (None, None))
        if version != position_ids._version and (found := find(position_ids)) is not None:
            vars(position_ids)["sequences"] = position_ids._version, found
        return found

    module.find_packed_sequence_indices = find_once
    module.create_causal_mask = noting(module.create_causal_mask, False)
    module.create_sliding_window_causal_mask = noting(
        module.create_sliding_window_causal_mask, True
    )


def adapt_sdpa(module: Any) -> None:
    usual = module.sdpa_attention_forward

    @functools.wraps(usual)
    def attention(
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        *rest: Any,
        **named: Any,
    ) -> Any:
        packing = (
            None if torch.compiler.is_compiling() else getattr(attention_mask, "packing", None)
        )
        is_plain = not rest and all(named.get(x) is None for x in ("softcap", "position_bias"))
        if (
            packing
            and is_plain
            and packing[2] == attention_mask._version
            and not named.get("dropout")
        ):
            ids = _segments(packing[0], len(query))
            if ids.shape[1] == query.shape[2] == key.shape[2]:
                query, key, value = _in_one_dtype(query, key, value)
                window = packing[1], 0
                return _attend(query, key, value, (ids, ids), window, named.get("scaling"), 0), None
        return usual(module, query, key, value, attention_mask, *rest, **named)

    module.sdpa_attention_forward = attention


def _in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    is_cast = torch.is_autocast_enabled("tpu")
    return [
        x.to(torch.get_autocast_dtype("tpu") if is_cast else tensors[-1].dtype) for x in tensors
    ]


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    is_causal: bool,
    dropout: float = 0.0,
    softmax_scale: float | None = None,
    sliding_window: Any = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> Tensor:
    for name in ("softcap", "s_aux", "block_table"):
        if others.get(name) is not None:
            raise NotImplementedError(
                f'flash attention on "tpu" takes no {name}; use "flex_attention" or "eager"'
            )
    query, key, value = _in_one_dtype(query, key, value)
    if not isinstance(sliding_window, tuple):
        sliding_window = (sliding_window and sliding_window - 1,) * 2
    window = sliding_window[0], 0 if is_causal else sliding_window[1]
    (batch, rows), starts = query.shape[:2], [cu_seq_lens_q, cu_seq_lens_k]
    if mask is not None:
        key, value = key[:, : mask.shape[1]], value[:, : mask.shape[1]]
        segments = mask.new_ones(batch, rows, dtype=torch.int32), mask.int()
    elif (
        starts[0] is None and position_ids is not None and position_ids.shape[1:] == (key.shape[1],)
    ):
        ids = _segments(position_ids, batch)
        segments = ids[:, -rows:], ids
    else:
        inputs = [x if starts[0] is None else x.flatten(0, 1) for x in (query, key, value)]
        output: Tensor = torch.ops.aten._flash_attention_forward(
            *inputs,
            *(x if x is None else x.to(query.device) for x in starts),
            *(rows, key.shape[1], dropout, is_causal, False),
            scale=softmax_scale,
            window_size_left=window[0],
            window_size_right=window[1],
        )[0]
        return output.reshape(batch, rows, *output.shape[-2:])
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return _attend(query, key, value, segments, window, softmax_scale, dropout)


def adapt_flash(module: Any) -> None:
    usual = module._flash_attention_forward
    # On other devices, the kernel that Transformers would have chosen for want of the package.
    others = sys.modules[usual.__module__]

    def by_device(query: Tensor, *arguments: Any, **named: Any) -> Any:
        if query.device.type == "tpu":
            return _flash(query, *arguments, **named)
        if _is_accelerator() and (name := named.get("attn_implementation")):
            named["attn_implementation"] = others.FLASH_ATTN_KERNEL_FALLBACK.get(name, name)
        return usual(query, *arguments, **named)

    module._flash_attention_forward = by_device


def _is_accelerator() -> bool:
    return getattr(torch.accelerator.current_accelerator(), "type", None) == "tpu"


def allow_flash(module: Any) -> None:
    check = module.PreTrainedModel._check_and_adjust_attn_implementation

    @functools.wraps(check)
    def without_the_package(
        self: Any, attn_implementation: Any, *arguments: Any, **named: Any
    ) -> Any:
        is_flash = attn_implementation in (f"flash_attention_{n}" for n in (2, 3, 4))
        if is_flash and self._supports_flash_attn and _is_accelerator():
            return attn_implementation
        return check(self, attn_implementation, *arguments, **named)

    module.PreTrainedModel._check_and_adjust_attn_implementation = without_the_package
