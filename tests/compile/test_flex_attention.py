"""flex_attention against the same scores, written out on the CPU."""

import pytest
import torch
from support import compare, counting, padding
from torch.nn.attention import flex_attention as flex

pytestmark = [
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
    pytest.mark.usefixtures("fresh_dynamo"),
]


def written_out(q, k, v, score_mod, mask_mod):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * q.shape[3] ** -0.5
    place = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *place).masked_fill(~mask_mod(*place), -torch.inf)
    return torch._safe_softmax(scores, 3) @ v, scores.logsumexp(3)


@pytest.mark.parametrize(
    ("is_compiled", "rows", "columns"),
    [(False, 32, 40), (True, 530, 700), pytest.param(False, 530, 700, marks=pytest.mark.slow)],
)
def test_it_matches_with_learned_tensors(is_compiled, rows, columns, unverified):
    def program(device, ids, *inputs):
        q, k, v, slopes, table, cap = inputs = [x.detach().requires_grad_() for x in inputs]

        def score_mod(score, b, h, i, j):
            return cap * (score / cap).tanh() + slopes[h] * (i - j) / 50 + table[h, (i - j) % 7]

        def mask_mod(b, h, i, j):
            return (i >= j) & (ids[b, i] == ids[b, j])

        if device == "cpu":
            y, totals = written_out(q, k, v, score_mod, mask_mod)
        else:
            mask = flex.create_block_mask(mask_mod, 2, None, rows, columns, device)
            attend = (
                torch.compile(flex.flex_attention, fullgraph=True)
                if is_compiled
                else flex.flex_attention
            )
            y, (totals, _) = attend(
                q, k, v, score_mod, mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True)
            )
        return y, totals, torch.autograd.grad(y.sin().mean() + totals.mean(), inputs)

    ids = torch.stack([torch.arange(columns) // 300, torch.zeros(columns).long()])
    operands = torch.randn(2, 4, rows, 16), *torch.randn(2, 1, 2, columns, 16)
    learned = -torch.rand(4), torch.randn(4, 7), torch.tensor(3.0)
    compare(program, ids, *operands, *learned, rtol=1e-4, atol=2e-5)


def test_blocks_that_are_not_listed_are_never_read():
    q, k, v = torch.randn(3, 1, 1, 1024, 16)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k[:, :, 256:512], v[:, :, 256:512]
    )
    v[:, :, :256] = v[:, :, 512:] = torch.nan
    counts, indices = (
        torch.full((1, 1, 8), 2),
        torch.tensor([3, 2, 0, 0, 0, 0, 0, 0]).expand(1, 1, 8, 8),
    )
    mask = flex.BlockMask.from_kv_blocks(counts.int().to("tpu"), indices.int().to("tpu"))
    with counting() as grown, torch.autocast("tpu"):
        actual = flex.flex_attention(q.to("tpu"), k.to("tpu"), v.to("tpu"), block_mask=mask)
    assert grown["bytes_to_host"] == 0 and actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0.02, atol=0.01)


def test_memory_is_linear(unverified):
    q = torch.randn(1, 1, 4096, 16).to("tpu").requires_grad_()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    with padding("off"):
        flex.flex_attention(q, q, q, lambda s, b, h, i, j: s + (i - j) / 99).sum().backward()
    assert torch.tpu.max_memory_allocated() - before < 4096**2
