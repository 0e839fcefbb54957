"""Rows after the last sequence of a jagged tensor, to make their count a multiple of a tile."""

from typing import Any

import torch
from torch import Tensor


def _require_packed(op: str, nt: Any) -> None:
    if nt.layout != torch.jagged or nt._ragged_idx != 1:
        raise ValueError(
            f"{op} expected a tensor of layout torch.jagged that is ragged in dimension 1, but got "
            f"{nt.layout} of sizes {list(nt.shape)}"
        )


def _with_values(nt: Any, values: Tensor) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(
        values,
        nt.offsets(),
        nt.lengths(),
        min_seqlen=nt._maybe_min_seqlen,
        max_seqlen=nt._maybe_max_seqlen,
    )


def align_jagged_to_multiple(nt: Tensor, multiple: int = 128, padding_value: float = 0.0) -> Tensor:
    """The same sequences, in values whose count of rows is a multiple of `multiple`."""
    _require_packed("align_jagged_to_multiple", nt)
    if multiple < 1:
        raise ValueError(
            f"align_jagged_to_multiple expected a positive multiple, but got {multiple}"
        )
    values = nt.values()
    extra = values.new_full((-values.shape[0] % multiple, *values.shape[1:]), padding_value)
    return _with_values(nt, torch.cat([values, extra])) if extra.shape[0] else nt


def strip_jagged_padding(nt: Tensor, valid_tokens: int | None = None) -> Tensor:
    """Drops the rows after the last sequence. Without `valid_tokens`, their count is read back."""
    _require_packed("strip_jagged_padding", nt)
    values = nt.values()
    rows = int(nt.offsets()[-1]) if valid_tokens is None else valid_tokens  # type: ignore[attr-defined]
    if not 0 <= rows <= values.shape[0]:
        raise ValueError(
            f"strip_jagged_padding expected 0 to {values.shape[0]} valid tokens, but got {rows}"
        )
    return _with_values(nt, values[:rows])
