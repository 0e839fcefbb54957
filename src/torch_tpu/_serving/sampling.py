"""Chooses tokens from logits of [rows, vocabulary], with other settings for each row.

Nothing here sorts the vocabulary or reads a value back.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu import _C

# A token whose logit is this far below the greatest has no probability in float32.
_FURTHEST = 110.0
_BLOCK = 256


def penalised(
    logits: Tensor, counts: Tensor, repetition: Tensor, frequency: Tensor, presence: Tensor
) -> Tensor:
    """`counts` is twice how often a token has been generated, plus one if the prompt has it."""
    scaled = torch.where(logits > 0, logits / repetition[:, None], logits * repetition[:, None])
    generated = counts >> 1
    logits = torch.where(counts > 0, scaled, logits)
    return logits - generated * frequency[:, None] - (generated > 0) * presence[:, None]


def allowed_by(logits: Tensor, words: Tensor) -> Tensor:
    """Bit i of word w allows token 32 * w + i."""
    bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=words.device)
    return torch.where(bits.flatten(1)[:, : logits.shape[1]] & 1 != 0, logits, -math.inf)


def _threshold(x: Tensor, weights: Tensor, target: Tensor, is_wanted: Tensor) -> Tensor:
    """The greatest element of each row of `x` at or above which the weights reach the target.

    Each turn halves a range whose ends then move in to elements, so it takes about ten. There is
    none unless a row `is_wanted`; the others get the least that `x` can be.
    """

    def is_open(state: list[Tensor]) -> list[Tensor]:
        return [(state[0] < state[1]).any()]

    def halve(state: list[Tensor]) -> list[Tensor]:
        low, high, x, weights, target = state
        middle = (low + high) / 2
        is_above = x >= torch.where(middle > low, middle, high)
        is_enough = torch.where(is_above, weights, 0).sum(1, keepdim=True) >= target
        sign = torch.where(is_enough, 1.0, -1.0)
        nearest = sign * torch.where(is_above == is_enough, sign * x, math.inf).amin(1, True)
        nearest = nearest.clamp(low, high)
        return [torch.where(is_enough, nearest, low), torch.where(is_enough, high, nearest)]

    low = torch.full_like(target, -_FURTHEST)
    high = torch.where(is_wanted, 0, low)
    found: Tensor = _C.record_while_loop(is_open, halve, [low, high], [x, weights, target])[0]
    return found


def _pick(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The element in which a `share` of each row's sum ends, and how far into it that is."""
    ends = weights.cumsum(1)
    goal = share * ends[:, -1:]
    places = torch.arange(weights.shape[1], dtype=torch.int32, device=weights.device)
    # Rounding must never choose an element of no weight.
    is_candidate = (weights > 0) & (ends - weights <= goal)
    chosen = torch.where(is_candidate, places, 0).amax(1, keepdim=True)
    weight, end = (torch.where(places == chosen, x, 0).sum(1, True) for x in (weights, ends))
    return chosen[:, 0], (1 - (end - goal) / weight).clamp(0, 1)


def sample(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, share: Tensor
) -> Tensor:
    """The token at a `share` of the distribution, for which the caller draws a number in [0, 1).

    A temperature of 0 is greedy, and a `top_k` of 0 keeps all. Ties at a limit are all kept.
    """
    temperature, top_k, top_p, min_p, share = (
        x[:, None] for x in (temperature, top_k.float(), top_p, min_p, share)
    )
    is_random = temperature > 0
    x = (logits - logits.amax(1, keepdim=True)) / torch.where(is_random, temperature, 1)
    x = x.nan_to_num(-_FURTHEST).clamp(min=-_FURTHEST)
    weights = x.exp()
    least = _threshold(x, x.new_ones(()), top_k, is_random & (top_k > 0))
    weights = torch.where((x >= least) & (weights >= min_p), weights, 0)
    mass = top_p * weights.sum(1, keepdim=True)
    weights = torch.where(x >= _threshold(x, weights, mass, is_random & (top_p < 1)), weights, 0)

    blocks = functional.pad(weights, (0, -weights.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    block, share = _pick(blocks.sum(2), share)
    within, _ = _pick(blocks[torch.arange(len(block), device=block.device), block], share)
    return torch.where(is_random[:, 0], block * _BLOCK + within, logits.argmax(1).int())


def rank(scores: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token and then the best `count`, their scores, and the token's rank from 1."""
    own = scores.gather(1, tokens[:, None].long())
    best, names = scores.topk(count)
    return (
        torch.cat([tokens[:, None], names.int()], 1),
        torch.cat([own, best], 1),
        (scores >= own).sum(1, dtype=torch.int32),
    )
