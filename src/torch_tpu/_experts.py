"""Sends tokens to their experts, with no read of the routing."""

from collections.abc import Callable

import torch
from torch import Tensor


def by_expert(
    x: Tensor, chosen: Tensor, count: int, compute: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """Gives [tokens, choices, features], for the experts `chosen` of [tokens, choices].

    `x` has a row for each token, or for each choice. `compute` gets them in the order of their
    experts, the expert of each, and how many each expert has.
    """
    expert, order = chosen.flatten().sort()
    sizes = (expert == torch.arange(count, device=x.device)[:, None]).sum(1, dtype=torch.int32)
    rows = x[order // chosen.shape[1]] if x.dim() == 2 else x.flatten(0, 1)[order]
    return compute(rows, expert, sizes)[order.argsort()].view(*chosen.shape, -1)
