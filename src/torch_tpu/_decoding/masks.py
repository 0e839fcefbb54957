"""Transformers reads a mask back in each step, to see whether it hides anything. Within one call of
`generate` the answer stays the same, so a step that is being captured is given it."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import torch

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


def _is_full(mask: object) -> bool | None:
    if torch.compiler.is_compiling():
        return None
    return next((answer for each, answer in _known.get([]) if each is mask), None)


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
        if _is_full(mask) is False and isinstance(offset, int) and offset > 0:
            # Otherwise it looks at a part of the mask.
            return mask.shape[-1] > keys and causal(mask, queries, keys, offset, *rest)
        return causal(mask, queries, keys, offset, *rest)

    @functools.wraps(bidirectional)
    def may_skip_bidirectional(mask: Any, *rest: Any) -> Any:
        answer = _is_full(mask)
        return answer is not False and bidirectional(None if answer else mask, *rest)

    module._preprocess_mask_arguments = prepare_known
    module._ignore_causal_mask_sdpa = may_skip_causal
    module._ignore_bidirectional_mask_sdpa = may_skip_bidirectional
