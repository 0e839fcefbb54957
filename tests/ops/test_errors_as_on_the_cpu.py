"""Phrases that programs match on. Each case runs on the CPU too, so it stays true of PyTorch."""

import pytest
import torch
from support import compare

ERRORS = {
    "unsupported operation": lambda x, i: x.index_put_((i,), x[:2]),
    "shape mismatch": lambda x, i: x.index_put_((i,), x[:3].long()),
    "complex Scalar": lambda x, i: x.index_fill_(0, i, 1j),
    "scalar type Long": lambda x, i: torch.nonzero(i, out=x),
    "expects Long tensor out": lambda x, i: torch.multinomial(x * 0, 4, out=x),
    "for second argument": lambda x, i: torch.complex(x, x.double()),
    "max must be larger": lambda x, i: x.histc(4, 5, 1),
    "to - 1 is out of bounds": lambda x, i: i.byte().random_(0, 300),
    "expects to-from": lambda x, i: x.uniform_(-3e38, 3e38),
    "n cannot be greater": lambda x, i: torch.randperm(3000, dtype=torch.half, device=x.device),
    "dtype is wrong": lambda x, i: torch.searchsorted(x, x, out=i.int()),
    "for indices": lambda x, i: torch.mode(x, out=(x[0].clone(), i.int())),
    "dtype float, but got int instead": lambda x, i: torch.linalg.inv(x.diag(), out=i.int()),
    "expects exponent to have int": lambda x, i: torch.frexp(x, out=(x.clone(), x.clone())),
    "both vectors to have same dtype": lambda x, i: x.dot(x.double()),
    "inconsistent tensor size": lambda x, i: x.dot(x[:2]),
    "weight has to be a 2D": lambda x, i: torch.embedding_bag(x, i, i),
    "Expected a tensor of dimension": lambda x, i: torch.ops.aten.max_pool2d_with_indices_backward(
        *(x.view(1, 2, 2), x.view(1, 2, 2), 1, 1, 0, 1, False, i.view(1, 1, 2))
    ),
    "Expected dimensions": lambda x, i: torch.ops.aten._adaptive_avg_pool2d_backward(
        x.view(1, 2, 2), x.view(1, 1, 2, 2)
    ),
}
WARNINGS = {
    "expanded tensors": lambda x, i: x[0].expand(4).masked_fill_(x > 0, 1),
    "torch.uint8 is now deprecated": lambda x, i: x[x.byte()],
    "degrees of freedom is <= 0": lambda x, i: x.var(correction=4),
    "out tensor will be resized": lambda x, i: torch.arange(5, out=i),
}


@pytest.mark.parametrize("phrase", ERRORS | WARNINGS)
def test_the_phrase(phrase):
    for device in ("cpu", "tpu"):
        expect = pytest.raises if phrase in ERRORS else pytest.warns
        with expect(RuntimeError if phrase in ERRORS else UserWarning, match=phrase):
            (ERRORS | WARNINGS)[phrase](
                torch.ones(4, device=device), torch.arange(2, device=device)
            )


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32():
    def program(_, x, half):
        z = x.chalf()
        made = torch.cat([z.conj().resolve_conj(), z * z + half, torch.complex(z.real, z.imag)])
        return torch.view_as_real(made), half.cfloat(), z == half, torch.zeros_like(z).cdouble()

    x = torch.randn(5, dtype=torch.complex64)
    compare(program, x, x.chalf(), rtol=2e-3, atol=2e-3)  # The CPU rounds each partial product.


def test_values_at_the_edges():
    def program(device, x):
        data = torch.tensor([1, torch.nan, 3, 0, 5, 0, torch.nan, 2], device=device)
        lengths = torch.tensor([1, 2, 2, 3], device=device)
        product = torch.segment_reduce(data.requires_grad_(), "prod", lengths=lengths, initial=2)
        wrapped = torch.pow(2, lengths.byte() + 6, out=torch.empty_like(lengths))
        return torch.autograd.grad(product.sum(), data), wrapped, x.i0(), torch.special.i1e(x)

    compare(program, torch.tensor([3e38, -3e38]), equal_nan=True, atol=0)


def test_incomplete_gamma_of_middling_shapes():
    a = torch.linspace(1, 99, 200)[:, None]
    expected = torch.igamma(a.double(), a.double().T).float()
    torch.testing.assert_close(torch.igamma(a.to("tpu"), a.T.to("tpu")).cpu(), expected)


def test_segments_must_cover_their_data():
    x, lengths = torch.ones(6, device="tpu"), torch.tensor([2, 3], device="tpu")
    assert torch.segment_reduce(x, "sum", lengths=lengths, unsafe=True).tolist() == [2, 3]
    with pytest.raises(IndexError, match="segment_reduce"):
        torch.segment_reduce(x, "sum", lengths=lengths).cpu()


def test_masked_softmax():
    def program(_, x, mask):
        scores = [torch._masked_softmax(x, mask[0, 0], 3, 0)]
        scores.append(torch._masked_softmax(x, mask[:, 0, 0], 3, 1))
        y = torch._masked_softmax(x.requires_grad_(), mask, 2, 2)
        return scores, y, torch.autograd.grad(y, x, x.detach())

    compare(program, torch.randn(2, 3, 4, 4), torch.rand(2, 3, 4, 4) < 0.5, equal_nan=True)
