"""Phrases that programs match on. Each case runs on the CPU too, so it stays true of PyTorch."""

import pytest
import torch
from support import compare

ERRORS = {
    "unsupported operation": lambda x, i: x.index_put_((i,), x[:2]),
    "shape mismatch": lambda x, i: x.index_put_((i,), x[:3].long()),
    "complex Scalar": lambda x, i: x.index_fill_(0, i, 1j),
    "scalar type Long": lambda x, i: torch.nonzero(i, out=x),
    "for second argument": lambda x, i: torch.complex(x, x.double()),
    "max must be larger": lambda x, i: x.histc(4, 5, 1),
    "to - 1 is out of bounds": lambda x, i: i.byte().random_(0, 300),
    "expects to-from": lambda x, i: x.uniform_(-3e38, 3e38),
    "n cannot be greater": lambda x, i: torch.randperm(3000, dtype=torch.half, device=x.device),
    "dtype is wrong": lambda x, i: torch.searchsorted(x, x, out=i.int()),
    "for indices": lambda x, i: torch.mode(x, out=(x[0].clone(), i.int())),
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
