"""Every dtype, transposition and size of 1. The data is uploaded, since XLA folds constants."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import EXACT, compare

pytestmark = pytest.mark.usefixtures("unverified")
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64)


def slow_but(chosen, values):
    return [pytest.param(x, marks=() if x in chosen else pytest.mark.slow) for x in values]


def whole_numbers(*shape, dtype):
    """So small that every sum is exact."""
    return torch.randint(-1, 2, shape).to(dtype)


def with_gradients(function, *operands):
    if not (operands[0].is_floating_point() or operands[0].is_complex()):
        return function(*operands)
    result = function(*(x.requires_grad_() for x in operands))
    return result, torch.autograd.grad(result, operands, result.detach().sgn())


@pytest.mark.parametrize("batch", slow_but([(1,)], [(), (1,), (3,), (1, 1)]), ids=str)
@pytest.mark.parametrize(
    "dtype", slow_but(FLOATS[:1], [*FLOATS, torch.int64, torch.int32, torch.int8]), ids=str
)
def test_products(dtype, batch):
    sizes = [*itertools.product((1, 9), (1, 13), (1, 17)), (2, 3, 2), (40, 70, 33)]
    for m, k, n in sizes:
        operands = []
        for flip_a, flip_b in itertools.product((False, True), repeat=2):
            a = whole_numbers(*batch, *((k, m) if flip_a else (m, k)), dtype=dtype)
            b = whole_numbers(*batch, *((n, k) if flip_b else (k, n)), dtype=dtype)
            operands += [a.mT if flip_a else a, b.mT if flip_b else b]

        def program(device, *all):
            return [with_gradients(torch.matmul, *all[i : i + 2]) for i in range(0, len(all), 2)]

        compare(program, *operands, **EXACT)


@pytest.mark.parametrize("rank", slow_but([2], [1, 2, 3]))
@pytest.mark.parametrize("dtype", slow_but(FLOATS[:1], FLOATS), ids=str)
def test_convolutions(dtype, rank):
    forward = [F.conv1d, F.conv2d, F.conv3d][rank - 1]
    transposed = [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d][rank - 1]
    windows = [(1, 1), (3, 3), (4, 1), (4, 3)]
    channels = [(1, 1, 1), (1, 4, 1), (4, 1, 1), (4, 4, 1), (4, 4, 4)]
    cases = itertools.product((1, 2), channels, windows)
    for batch, (inputs, outputs, groups), (size, window) in cases:
        x = whole_numbers(batch, *[size] * rank, inputs, dtype=dtype).movedim(-1, 1)
        kernel = whole_numbers(outputs, inputs // groups, *[window] * rank, dtype=dtype)
        other = whole_numbers(inputs, outputs // groups, *[window] * rank, dtype=dtype)

        def program(device, x, dense, kernel, other, groups=groups):
            return [
                with_gradients(lambda a, b: forward(a, b, groups=groups), x, kernel),
                with_gradients(lambda a, b: transposed(a, b, groups=groups), dense, other),
            ]

        compare(program, x, x.contiguous(), kernel, other, **EXACT)
