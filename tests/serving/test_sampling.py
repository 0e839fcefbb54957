"""The sampler, against sorting on the CPU."""

import math

import torch
from support import compare, counting

from torch_tpu._serving import sampling


def kept_by_sorting(logits, temperature, top_k, top_p, min_p):
    p, order = (logits.double() / temperature).softmax(0).sort(descending=True)
    p[(p < min_p * p[0]) | (torch.arange(len(p)) >= (top_k or len(p)))] = 0
    p[p.cumsum(0) - p >= top_p * p.sum()] = 0
    return torch.zeros_like(p).index_put((order,), p / p.sum())


def test_a_token_is_the_one_at_its_share_of_the_kept_distribution():
    settings = [(1, 0, 1, 0), (0.7, 40, 1, 0), (1.3, 0, 0.8, 0), (2, 300, 0.5, 0), (1, 1, 1, 0)]
    settings += [(1, 0, 1, 0.1), (0.01, 9999, 0.999, 0), (1.5, 0, 1e-9, 0), (0, 0, 1, 0)]
    settings *= 20
    logits, share = 3 * torch.randn(len(settings), 1000), torch.rand(len(settings))
    logits[::2, ::3], share[:9], share[9:18] = -math.inf, 0, 1
    given = (logits, *torch.tensor(settings).T, share)
    with counting() as grown:
        tokens = sampling.sample(*(x.to("tpu") for x in given)).tolist()
    assert grown["executions"] == 1
    for row, setting, u, token in zip(logits, settings, share, tokens, strict=True):
        if setting[0] == 0:
            assert token == row.argmax()
        else:
            p = kept_by_sorting(row, *setting)
            assert p[token] > 0 and p[:token].sum() - 1e-5 <= u <= p[: token + 1].sum() + 1e-5


def test_logits_that_are_all_barred_or_not_numbers_still_give_a_token():
    logits = torch.tensor([[-math.inf] * 5, [math.nan] * 5, [0, math.inf, 0, 0, 0]], device="tpu")
    one = torch.ones(3, device="tpu")
    assert set(sampling.sample(logits, one, 2 * one, one / 2, 0 * one, one / 2).tolist()) <= {
        *range(5)
    }


def test_penalties_masks_and_ranks():
    one = torch.ones(1, device="tpu")
    logits = torch.tensor([[4.0, -4, 4, 4]], device="tpu")
    counts = torch.tensor([[0, 1, 2, 7]], device="tpu")
    assert sampling.penalised(logits, counts, 2 * one, one, one / 2).tolist() == [
        [4, -8, 0.5, -1.5]
    ]
    words = torch.tensor([[1 - 2**31, 2]], dtype=torch.int32, device="tpu")
    allowed = sampling.allowed_by(torch.zeros(1, 40, device="tpu"), words)
    assert allowed.cpu().isfinite().nonzero()[:, 1].tolist() == [0, 31, 33]
    compare(lambda _, *x: sampling.rank(*x, 3), torch.randn(4, 500), torch.arange(4).int())
