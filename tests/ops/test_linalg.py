"""Factorisations too large for one loop, of sizes that change, and with or without LAPACK."""

import pytest
import torch
from support import assert_settled, compare, padding, programs_built, run_in_child
from torch import linalg


def solved(device, a):
    definite, b = a @ a.mH + torch.eye(a.shape[-1], device=device), a[..., :3]
    factors, pivots = linalg.lu_factor(a)
    return (
        *(linalg.inv(a), linalg.cholesky(definite), factors, pivots),
        linalg.lu_solve(factors, pivots, b, adjoint=True),
        linalg.solve_triangular(definite, b, upper=True),
    )


def reflected(_, a):
    packed, scales = torch.geqrf(a)
    return *linalg.qr(a), torch.ormqr(packed, scales, a, transpose=True), *linalg.lu(a)


def test_fewer_reflectors_than_columns():
    compare(lambda _, *x: linalg.householder_product(*x), torch.randn(2, 5, 4), torch.rand(2, 2))


@pytest.mark.parametrize("order", [0.5, 2, -3])
def test_the_norm_of_one_element_is_exact(order):
    x = torch.tensor([[0.031, -1e30, 1e-30]])
    compare(lambda _, x: linalg.vector_norm(x, order, dim=0), x, rtol=0, atol=0)


def spectra(_, a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    w, v = linalg.eigh(a @ a.mH)
    return s, u * s[..., None, :] @ vh, w, v * w[..., None, :] @ v.mH, linalg.svdvals(a)


def check_large(dtype=torch.float64):
    compare(solved, torch.randn(150, 150, dtype=dtype), atol=1e-8)
    compare(reflected, torch.randn(2, 160, 140, dtype=dtype), atol=1e-8)
    compare(spectra, torch.randn(2, 5, 7, dtype=dtype), atol=1e-8)


def check_larger():
    compare(solved, torch.randn(2, 300, 300, dtype=torch.complex128), atol=1e-7)
    # Of a large complex matrix that is not tall, MKL leaves the last element of R complex.
    compare(reflected, torch.randn(300, 270, dtype=torch.complex128), atol=1e-8)
    compare(reflected, torch.randn(140, 150, dtype=torch.float64), atol=1e-8)
    compare(spectra, torch.randn(150, 131, dtype=torch.complex128), atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_with_lapack(dtype):
    check_large(dtype)


@pytest.mark.parametrize("check", ["large", pytest.param("larger", marks=pytest.mark.slow)])
def test_in_blocks(check):
    run_in_child(__file__, f"check_{check}", TORCH_TPU_CPU_KERNELS=0)


@pytest.mark.parametrize(
    ("program", "shape"),
    [
        (solved, lambda n: (n - 16, n, n)),
        (reflected, lambda n: (n, 10)),
        (reflected, lambda n: (10, n)),
        (reflected, lambda n: (n + 1, n)),
        (spectra, lambda n: (n, 3, 4)),
    ],
)
def test_sizes_may_change(program, shape):
    counts = []
    with padding("poisoned"):
        for n in (21, 22, 23, 18, 19, 24):
            compare(program, torch.randn(shape(n), dtype=torch.float64), atol=1e-8)
            counts.append(programs_built())
    assert_settled(counts, 4)


def test_a_bad_matrix_spoils_no_other():
    a = torch.eye(3).repeat(2, 1, 1)
    a[0, 1, 1] = torch.nan
    for values in (linalg.svdvals(a.to("tpu")), linalg.eigvalsh(a.to("tpu"))):
        assert values[0].isnan().any() and values[1].tolist() == [1, 1, 1]
    a[0, 1, 1] = -1
    assert linalg.cholesky_ex(a.to("tpu")).info.tolist() == [2, 0]


@pytest.mark.parametrize("shape", [(40_000,), (3, 200, 50)], ids=str)
def test_long_scans_and_sorts(shape):
    def program(_, x, whole):
        axis = x.dim() // 2
        scans = [
            op(y, axis) for op in (torch.cumsum, torch.cummax, torch.cummin) for y in (x, whole)
        ]
        return (
            scans,
            (1 + x / 1e4).cumprod(axis),
            [y.sort(stable=True) for y in (x, whole, -whole.int())],
        )

    x = torch.randn(shape)
    x.view(-1)[-100] = torch.nan
    compare(program, x, torch.randint(-(2**40), 2**40, shape), atol=1e-3, equal_nan=True)
