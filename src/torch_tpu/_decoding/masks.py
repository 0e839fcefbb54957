"""Transformers reads a mask back in each step, to see whether it hides anything. Within one call of
`generate` the answer stays the same, so a step that is being captured is given it."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import torch

from torch_tpu import _C

# Masks, and whether they are all ones.
Known = list[tuple[torch.Tensor, bool]]
_known: contextvars.ContextVar[Known] = contextvars.ContextVar("known")


@contextlib.contextmanager
def knowing(masks: Known) -> Iterator[None]:
    token = _known.set(masks.copy())  # What is added to it must not outlive the step.
    try:
        yield
    finally:
        _known.reset(token)


def _is_same(a: object, b: torch.Tensor) -> bool:
    """A model may take a view of the whole."""
    return isinstance(a, torch.Tensor) and a.data_ptr() == b.data_ptr() and a.shape == b.shape


def _is_full(mask: object) -> bool | None:
    known = None if torch.compiler.is_compiling() else _known.get(None)
    if known is None or type(mask) is not torch.Tensor:
        return None
    answer = next((answer for each, answer in known if _is_same(each, mask)), None)
    return True if answer is None and _C.Step.is_all_ones(mask) else answer


def _may_differ_between_ranks(mask: object) -> bool:
    """Under spmd_safe, a rank whose batch happens to have no padding must run the same ops."""
    is_on_device = isinstance(mask, torch.Tensor) and mask.device.type == "tpu"
    return is_on_device and not torch.compiler.is_compiling() and _C.in_fusion()


def answer_for_known_masks(module: Any) -> None:
    prepare = module._preprocess_mask_arguments
    causal, bidirectional = module._ignore_causal_mask_sdpa, module._ignore_bidirectional_mask_sdpa

    @functools.wraps(prepare)
    def prepare_known(config: Any, embeds: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(config, embeds, mask, *args, **kwargs)
        if (answer := _is_full(mask)) is not None:
            _known.get().append((prepared[1], answer))
        return prepared

    @functools.wraps(causal)
    def may_skip_causal(mask: Any, queries: Any, keys: Any, offset: Any, *rest: Any) -> Any:
        if _may_differ_between_ranks(mask):
            return False
        answer = _is_full(mask) if isinstance(offset, int) and offset > 0 else None
        # Of a longer mask it looks only at a part.
        if answer is False and mask.shape[-1] <= keys:
            return False
        return causal(None if answer else mask, queries, keys, offset, *rest)

    @functools.wraps(bidirectional)
    def may_skip_bidirectional(mask: Any, *rest: Any) -> Any:
        answer = False if _may_differ_between_ranks(mask) else _is_full(mask)
        return answer is not False and bidirectional(None if answer else mask, *rest)

    module._preprocess_mask_arguments = prepare_known
    module._ignore_causal_mask_sdpa = may_skip_causal
    module._ignore_bidirectional_mask_sdpa = may_skip_bidirectional
