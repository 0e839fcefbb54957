"""Ops and sizes that torch's databases leave out. For most of these ops the CPU has no kernel."""

import pytest
import torch
import torch.nn.functional as F
from support import EXACT, compare, counting, to_host


def on_device(*tensors):
    return [x.detach().to("tpu") for x in tensors]


@pytest.mark.parametrize(
    ("batch", "multiply", "multiply_add"),
    [((), torch.mm, torch.addmm), ((2,), torch.bmm, torch.baddbmm)],
)
def test_products_can_keep_their_float32_sums(batch, multiply, multiply_add):
    a, b, c = (
        torch.randn(*batch, 3, 40).bfloat16(),
        torch.randn(*batch, 40, 5).bfloat16(),
        torch.randn(5),
    )
    product = a.float() @ b.float()
    torch.testing.assert_close(multiply(*on_device(a, b), torch.float32).cpu(), product)
    actual = multiply_add(*on_device(c, a, b), torch.float32, beta=2, alpha=3)
    torch.testing.assert_close(actual.cpu(), 2 * c + 3 * product)
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        multiply(*on_device(a, b), torch.float64)


def test_the_steps_of_sync_batch_norm_add_up_to_batch_norm():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((7, 3, 4), 3, 3)]
    grad, running = torch.randn(7, 3, 4), [torch.zeros(3), torch.ones(3)]
    x, weight, bias, x_grad, *ours = on_device(*inputs, grad, *running)
    y = F.batch_norm(inputs[0], *running, *inputs[1:], training=True, momentum=0.3, eps=0.01)

    parts, grads, counts = x.split([2, 5]), x_grad.split([2, 5]), torch.tensor([8, 20]).to("tpu")
    local = map(
        torch.stack, zip(*(torch.batch_norm_stats(part, 0.01) for part in parts), strict=True)
    )
    shared = torch.batch_norm_gather_stats_with_counts(x, *local, *ours, 0.3, 0.01, counts.float())
    sums = [
        torch.batch_norm_backward_reduce(*pair, *shared, weight, True, True, True)
        for pair in zip(grads, parts, strict=True)
    ]
    total, moment, *parameter_grads = map(torch.add, *sums)
    input_grad = torch.batch_norm_backward_elemt(
        x_grad, x, *shared, weight, total, moment, counts.int()
    )
    actual = [
        torch.batch_norm_elemt(x, weight, bias, *shared, 0.01),
        *ours,
        input_grad,
        *parameter_grads,
    ]
    torch.testing.assert_close(
        to_host(actual), [y, *running, *torch.autograd.grad(y, inputs, grad)]
    )


def test_the_slope_of_a_beta_sample():
    """The CPU's is an approximation, so it is held to closed forms too."""
    x = torch.linspace(0.02, 0.98, 25)
    for a in map(x.new_full, [x.shape] * 3, (0.3, 2.0, 50.0)):
        # The distribution function of Beta(a, 1) is x ** a.
        actual = torch._dirichlet_grad(*on_device(x, a, a + 1)).cpu()
        torch.testing.assert_close(actual, -x * x.log() / (a * (1 - x)))

    a, b = torch.logspace(-0.5, 2.5, 400), torch.logspace(-0.5, 2.5, 400)[torch.randperm(400)]
    operands = torch.distributions.Beta(a, b).sample().clamp(1e-3, 0.999), a, a + b
    actual = torch._dirichlet_grad(*on_device(*operands)).cpu()
    torch.testing.assert_close(actual, torch._dirichlet_grad(*operands), rtol=1e-2, atol=0)


@pytest.mark.parametrize("largest", [False, True])
def test_a_few_of_many_are_those_that_a_stable_sort_puts_first(largest):
    ties = torch.randint(-40, 40, (2, 1001, 3))
    special = torch.tensor([torch.nan, torch.inf, -torch.inf])[torch.randint(3, (2, 1001, 3))]
    mostly_nan = torch.where(ties == 0, special, torch.nan)
    for x in (ties, torch.where(ties == 0, special, ties).bfloat16(), mostly_nan):
        expected = [part[:, :7] for part in x.sort(dim=1, descending=largest, stable=True)]
        actual = to_host(list(x.to("tpu").topk(7, 1, largest)))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_constants_compare_by_their_signs():
    """Both sides are part of the program here, so the compiler folds them."""
    rows = torch.nonzero_static(torch.ones(5, 0, 5, device="tpu"), size=2, fill_value=7)
    assert rows.tolist() == [[7] * 3] * 2


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_integer_powers_wrap(dtype):
    bases, exponents = torch.tensor([[-1], [0], [2], [31]]), torch.tensor([-3, 0, 5, 64, 65, 127])
    compare(lambda _, a, b: (a**b, a**100), bases.to(dtype), exponents.to(dtype), **EXACT)


@pytest.mark.parametrize(
    ("dtype", "shapes", "tolerance"),
    [(torch.float32, [101, 1e4, 1e13, 1e30], 2e-5), (torch.float64, [10001, 1e8, 1e12], 1e-7)],
)
def test_the_incomplete_gamma_function_of_large_shapes(dtype, shapes, tolerance):
    a = torch.tensor(shapes, dtype=dtype)[:, None]
    x = torch.cat([a + a.sqrt() * torch.linspace(-4, 4, 9), a / 1e3, a * 1e3], 1)
    for function in (torch.igamma, torch.igammac):
        expected = function(a.double(), x.double()).to(dtype)
        actual = function(*on_device(a, x)).cpu()
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=1e-30)


def test_the_gamma_distribution_of_a_vast_shape_is_normal():
    # The CPU is no reference here: its log1p(d) - d cancels, and it is off by up to 14%.
    a, z = torch.tensor(2.0**100, dtype=torch.float64), torch.arange(-4, 5).double()
    actual = torch.igamma(*on_device(a, a + 2.0**50 * z)).cpu()
    torch.testing.assert_close(actual, torch.special.ndtr(z), rtol=1e-10, atol=0)


def test_loops_count_further_than_a_float_can():
    one, degree = on_device(torch.ones(1), torch.tensor(2e7))
    assert torch.special.chebyshev_polynomial_t(one, degree).item() == 1


def test_the_slope_of_a_gamma_sample_of_a_large_shape():
    a = torch.tensor([[1001], [1e5], [1e30]])
    a, x = torch.broadcast_tensors(a, a + a.sqrt() * torch.linspace(-3, 3, 5))
    actual = torch._standard_gamma_grad(*on_device(a, x)).cpu()
    # In float64 these shapes are still summed, which is another method.
    summed = torch._standard_gamma_grad(*on_device(a[:2].double(), x[:2].double())).cpu()
    torch.testing.assert_close(actual, torch.cat([summed.float(), torch.ones(1, 5)]))


def test_assigning_one_value_through_a_mask_reads_nothing():
    def program(x, rows, row):
        x[x > 1] = 1
        x[rows, :] = row
        x[:, rows[0]] = row[:2, None, None]
        return x.index_put((rows,), row[0], accumulate=True)

    inputs = torch.randn(2, 3, 4), torch.rand(2, 3) < 0.5, torch.randn(4)
    with counting() as grown:
        actual = program(*(x.to("tpu") for x in inputs))
    assert grown["bytes_to_host"] == 0
    torch.testing.assert_close(actual.cpu(), program(*inputs))
