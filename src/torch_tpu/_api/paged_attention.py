"""Attention over a cache in pages, as ops that torch.compile knows."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tpu import _C
from torch_tpu._compile import recording_ops


@torch.library.custom_op("torch_tpu::attend_to_pages", mutates_args=(), device_types="tpu")
def attend_to_pages(
    query: Tensor,
    pages: Tensor,
    table: Tensor,
    ends: Tensor,
    lengths: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    """With the meaning of ir::PagedAttention, which checks no number."""
    return _C.attend_to_pages(query, pages, table, ends, lengths, sinks, scale, window, soft_cap)


@torch.library.custom_op("torch_tpu::with_tokens", mutates_args=(), device_types="tpu")
def _with_tokens(pages: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> Tensor:
    return _C.write_pages(pages, key, value, slots)


def _like_the_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


attend_to_pages.register_fake(_like_the_first)
_with_tokens.register_fake(_like_the_first)
recording_ops.update(["torch_tpu::attend_to_pages", "torch_tpu::with_tokens"])


def write_tokens(pages: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    """A slot counts tokens from the first page on. One that is negative is not written."""
    if pages.element_size() == 1:
        # Beyond its range, a conversion to float8 gives NaN or an infinity.
        most = torch.finfo(pages.dtype).max
        key, value = key.clamp(-most, most), value.clamp(-most, most)
    pages.copy_(_with_tokens(pages, key.detach(), value.detach(), slots))


def _find_slots(rows: int, table: Tensor, ends: Tensor, lengths: Tensor, page_size: int) -> Tensor:
    row = torch.arange(rows, dtype=torch.int32, device=table.device)
    request = (ends <= row[:, None]).sum(1, dtype=torch.int32)
    is_used = request < len(ends)
    request = request * is_used
    position = (row + (lengths - ends)[request]) * is_used
    return torch.where(
        is_used, table[request, position // page_size] * page_size + position % page_size, -1
    )


def _require(holds: bool, expected: str, *got: Any) -> None:
    if not holds:
        shown = (f"{x.dtype}{list(x.shape)}" if isinstance(x, Tensor) else str(x) for x in got)
        raise ValueError(f"paged_attention expected {expected}, but got {', '.join(shown)}")


def _check_numbers(
    rows: int, pages: Tensor, table: Tensor, starts: Tensor, lengths: Tensor, window: int | None
) -> Tensor:
    """Has the first fault raised at a later read, and gives whether there is none."""
    counts, size = starts.diff(), pages.shape[2]
    first = torch.arange(table.shape[1], device=table.device) * size
    is_seen = (first < lengths[:, None]) & (counts > 0)[:, None]
    if window is not None:
        is_seen &= first + size > (lengths - counts + 1 - min(window, 2**30))[:, None]
    faults = {
        "query_starts to ascend from 0, and to end within the query": (
            (starts[0] != 0) | (counts < 0).any() | (starts[-1] > rows)
        ),
        "lengths that include the queries, and fit into the page table": (
            (counts > lengths) | (lengths > table.shape[1] * size)
        ),
        "the page table to name pages that exist": is_seen & ((table < 0) | (table >= len(pages))),
    }
    is_sound = table.new_ones((), dtype=torch.bool)
    for expected, is_faulty in faults.items():
        torch._assert_async(~(is_sound & is_faulty.any()), f"paged_attention expected {expected}")
        is_sound = is_sound & ~is_faulty.any()
    return is_sound


def paged_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    pages: Tensor,
    page_table: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention for a ragged batch of prompts and decoding steps. It has no gradient.

    `query` is [rows, heads, size]. Request r has the rows from `query_starts[r]` to
    `query_starts[r + 1]`, which are the last of its `lengths[r]` tokens. Further rows give zeros.

    `pages` is [pages, 2, tokens of a page, key heads * size], with the keys and then the values.
    Row r of `page_table` lists the pages of request r. `key` and `value`, of [rows, key heads,
    size], are first written to their pages in place, unless they are None.

    A query sees the last `sliding_window` tokens, its own among them. A score becomes
    `soft_cap * tanh(score / soft_cap)`. `sinks` has for each head a score that takes its share of
    the softmax and adds nothing.
    """
    _require(
        query.dim() == 3 and pages.dim() == 4 and pages.shape[1] == 2 and pages.numel() > 0,
        "a query of [rows, heads, size] and pages of [pages, 2, tokens, key heads * size]",
        query,
        pages,
    )
    rows, heads, size = query.shape
    key_heads = pages.shape[3] // max(size, 1)
    _require(
        key_heads * size == pages.shape[3] and heads % key_heads == 0,
        "pages whose key heads have the size of the query's heads, and divide their number",
        query,
        pages,
    )
    _require(
        (key is None and value is None)
        or all(x is not None and x.shape == (rows, key_heads, size) for x in (key, value)),
        f"a key and a value of {[rows, key_heads, size]}, or neither",
        key,
        value,
    )
    numbers = page_table, query_starts, lengths
    _require(
        page_table.dim() == 2
        and (query_starts.shape, lengths.shape) == ((len(page_table) + 1,), (len(page_table),))
        and all(x.dtype in (torch.int32, torch.int64) for x in numbers),
        "integers of [requests, pages of each], [requests + 1] and [requests]",
        *numbers,
    )
    _require(sinks is None or sinks.shape == (heads,), "a sink for each head", sinks)
    for name, limit in (("sliding_window", sliding_window), ("soft_cap", soft_cap)):
        _require(limit is None or 0 < limit < math.inf, f"a positive {name}", limit)
    _require(query.device.type == "tpu", 'tensors on "tpu"', query.device)

    with torch.no_grad():
        is_sound = _check_numbers(rows, pages, page_table, query_starts, lengths, sliding_window)
        ends = query_starts[1:]
        if key is not None and value is not None and page_table.numel() > 0:
            slots = _find_slots(rows, page_table, ends * is_sound, lengths, pages.shape[2])
            write_tokens(pages, key, value, slots)
        factor = 1 / math.sqrt(size) if scale is None else scale
        output: Tensor = attend_to_pages(
            query, pages, page_table, ends, lengths, sinks, factor, sliding_window, soft_cap
        )
        return output
