import pathlib

import pytest
import torch
from support import compare, counting, padding, run_python
from torch.testing import assert_close
from torch.tpu.ops import ragged_dot, ragged_dot_weight_grad

SIZES = [0, 3, 0, 40, 1, 0]


def reference(lhs, rhs, sizes):
    *groups, rest = lhs.split([*sizes, len(lhs) - sum(sizes)])
    return torch.cat([*map(torch.mm, groups, rhs), rest.new_zeros(len(rest), rhs.shape[2])])


def with_gradients(product, *tensors):
    inputs = [x.detach().requires_grad_() for x in tensors]
    result = product(*inputs)
    return [x.cpu() for x in (result.detach(), *torch.autograd.grad(result.sin().sum(), inputs))]


def assert_matches(
    sizes, rows, dtype=torch.float32, transposed=False, form=ragged_dot, **tolerance
):
    lhs, rhs = torch.randn(rows, 7).to(dtype), torch.randn(len(sizes), 7, 70).to(dtype) / 4
    rhs = rhs.mT.contiguous().mT if transposed else rhs
    counts = torch.tensor(sizes).to("tpu")
    actual = with_gradients(lambda a, b: form(a, b, counts), lhs.to("tpu"), rhs.to("tpu"))
    assert_close(actual, with_gradients(lambda a, b: reference(a, b, sizes), lhs, rhs), **tolerance)


@pytest.mark.parametrize("transposed", [False, True])
def test_empty_groups_and_rows_after_the_last(transposed):
    assert_matches(SIZES, 50, transposed=transposed)


# Float16 has no CPU kernel, and so takes the loop that other plugins get.
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats(dtype):
    step = torch.finfo(dtype).eps
    assert_matches(SIZES, 50, dtype, transposed=True, rtol=2 * step, atol=8 * step)


def test_without_cpu_kernels():
    script = """
    import sys
    sys.path[:0] = sys.argv[1:]
    from test_ragged import SIZES, assert_matches
    assert_matches(SIZES, 50)
    assert_matches([0, 0], 3, transposed=True)
    """
    run_python(script, *pathlib.Path(__file__).parents[:2], TORCH_TPU_CPU_KERNELS=0)


def test_compiled_in_float32(fresh_dynamo, unverified):
    assert_matches(SIZES, 50, form=torch.compile(ragged_dot, fullgraph=True))


def test_other_routing_compiles_and_reads_nothing(unverified):
    assert_matches(SIZES, 50)
    with counting() as grown:
        assert_matches([10, 10, 10, 10, 5, 5], 50)
        assert_matches([0] * 6, 50)
    assert grown["programs"] == 0
    lhs, rhs = torch.ones(4, 2, device="tpu"), torch.ones(1, 2, 2, device="tpu")
    with counting() as grown:
        ragged_dot(lhs, rhs, lhs.sum(0)[:1].int())
    assert grown["executions"] == 0


def test_the_rows_are_padded(unverified):
    with padding("poisoned"), counting() as grown:
        for rows in (45, 47, 50):
            assert_matches(SIZES, rows)
    assert grown["padded_executions"] > 0


@pytest.mark.parametrize(
    ("left", "right"), [((8, 12), (12, 4)), ((3, 8, 4), (4, 12)), ((3, 8, 4), (3, 4, 8))]
)
def test_the_other_forms_of_grouped_mm(left, right):
    def program(device, a, b):
        ends = torch.tensor([4, 4, 12], dtype=torch.int32).to(device)
        return torch._grouped_mm(a, b, ends if min(a.dim(), b.dim()) == 2 else None)

    compare(program, torch.randn(left), torch.randn(right))


def test_the_weight_gradient_by_name(unverified):
    lhs, grad = torch.randn(5, 3), torch.randn(5, 2)
    actual = ragged_dot_weight_grad(lhs.to("tpu"), grad.to("tpu"), torch.tensor([0, 4]).to("tpu"))
    assert_close(actual.cpu(), torch.stack([torch.zeros(3, 2), lhs[:4].T @ grad[:4]]))


def test_bad_groups_are_errors(unverified):
    lhs, rhs = torch.ones(4, 2, device="tpu"), torch.ones(2, 2, 2, device="tpu")
    for sizes in ([3, 2], [3, -1]):
        with pytest.raises(IndexError, match="_grouped_mm: index out of range"):
            ragged_dot(lhs, rhs, torch.tensor(sizes).to("tpu")).cpu()
    with pytest.raises(RuntimeError, match=r"cannot be multiplied in \[3\] groups"):
        ragged_dot(lhs, rhs, torch.tensor([1, 1, 1]).to("tpu"))
    with pytest.raises(ValueError, match="vector of integers"):
        ragged_dot(lhs, rhs, lhs[0])
