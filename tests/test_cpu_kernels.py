"""The kernels that replace XLA:CPU's own code, at sizes around their vector widths."""

import pathlib

import pytest
import torch
import torch.nn.functional as F
from support import EXACT, compare, run_python

DTYPES = [torch.float32, torch.bfloat16]


def whole(*shape, dtype):
    """Sums of these are exact in float32, in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("depth, columns", [(128, 128), (131, 203), (7, 2500), (3000, 6)])
def test_few_rows_times_a_matrix(dtype, depth, columns):
    def program(device, x, weight):
        transposed = weight.t().contiguous().cpu().to(device)
        return [
            product
            for rows in (x[:1], x[:2], x[:5], x, x.t().contiguous().t())
            for product in (rows @ weight, rows @ transposed.t())
        ]

    compare(program, whole(16, depth, dtype=dtype), whole(depth, columns, dtype=dtype), **EXACT)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask_shape", [None, (3, 37), (2, 1, 3, 37), (2, 6, 1, 37), (3, 1)])
def test_attention_of_few_queries(dtype, mask_shape):
    def program(device, q, k, v, mask):
        options = {"attn_mask": mask} if mask_shape else {"is_causal": True}
        # The CPU's own bfloat16 kernel rounds the weights, and so is the less exact of the two.
        q, k, v = (x.float() if device == "cpu" else x for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options).to(dtype)

    shapes = [(2, 6, 3, 40), (2, 2, 37, 40), (2, 2, 37, 24)]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    compare(program, *inputs, torch.rand(mask_shape or ()) > 0.3, rtol=None, atol=None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_of_narrow_floats_leave_other_holders_alone(dtype):
    def program(device, x, part):
        before = x.clone()
        x[1:, 2:4, 3:] = part
        x.index_copy_(1, torch.tensor([5], device=device), before[:, :1])
        return before, x

    compare(program, whole(3, 7, 6, dtype=dtype), whole(2, 2, 3, dtype=dtype), **EXACT)


def test_plain_stablehlo_generates_the_same_tokens(tmp_path):
    script = """
        import torch, tiny_models
        torch.manual_seed(0)
        model, ids = tiny_models.llama().eval(), tiny_models.tokens(1, 5)
        expected = model.generate(ids, max_new_tokens=8)
        actual = model.to("tpu").generate(ids.to("tpu"), max_new_tokens=8)
        assert torch.equal(actual.cpu(), expected)
    """
    here = pathlib.Path(__file__).parent
    run_python(script, PYTHONPATH=here, TORCH_TPU_CPU_KERNELS=0, TORCH_TPU_DUMP_DIR=tmp_path)
    programs = [file.read_text() for file in tmp_path.iterdir()]
    assert programs and not any("custom_call" in text for text in programs)
