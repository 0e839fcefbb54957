"""The kernels that replace XLA:CPU's own code, at sizes around their vector widths."""

import functools
import itertools
import pathlib

import pytest
import torch
import torch.nn.functional as F
from support import EXACT, compare, counting, padding, run_python

DTYPES = [torch.float32, torch.bfloat16]


def whole(*shape, dtype):
    """Sums of these are exact in float32, in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "depth, columns", [(128, 128), (96, 203), (131, 203), (7, 2500), (3000, 6)]
)
def test_few_rows_times_a_matrix(dtype, depth, columns):
    def program(device, x, weight):
        transposed = weight.t().contiguous().cpu().to(device)
        return [
            product
            for rows in (x[:1], x[:2], x[:5], x[:7], x, x.t().contiguous().t())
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
    here = pathlib.Path(__file__).parents[1]
    run_python(script, PYTHONPATH=here, TORCH_TPU_CPU_KERNELS=0, TORCH_TPU_DUMP_DIR=tmp_path)
    programs = [file.read_text() for file in tmp_path.iterdir()]
    assert programs and not any("custom_call" in text for text in programs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_in_every_layout(dtype, unverified):
    sizes = [(1, 45, 50, 67), (3, 9, 33, 49), (1, 1030, 18, 5), (1, 37, 1024, 700), (2, 300, 77, 1)]
    sizes += [(1, 31, 258, 13), (40, 3, 70, 17), (1, 5, 9001, 3)]

    def program(device, *matrices):
        def layouts(x):
            x = x.float() if device == "cpu" else x
            return x, x.mT.cpu().contiguous().to(device).mT

        return [
            (a @ b).to(dtype)
            for left, right in zip(matrices[::2], matrices[1::2], strict=True)
            for a in layouts(left)
            for b in layouts(right)
        ]

    pairs = [(whole(b, m, k, dtype=dtype), whole(b, k, n, dtype=dtype)) for b, m, k, n in sizes]
    compare(program, *(x for pair in pairs for x in pair), **EXACT)


def test_convolutions_and_their_gradients(unverified):
    cases = [
        ((3, 5, 7, 7), (9, 5, 3, 3), {"padding": 1}),
        ((2, 3, 37, 41), (10, 3, 7, 5), {"padding": (3, 1), "stride": 2}),
        ((2, 450, 9, 21), (11, 450, 1, 1), {}),
        ((5, 6, 11, 13), (12, 2, 2, 3), {"groups": 3, "dilation": 2, "stride": (1, 3)}),
        ((1, 4, 20, 20), (4, 1, 3, 3), {"groups": 4, "padding": 2}),
        ((2, 3, 500), (7, 3, 4), {"stride": 2, "padding": 5}),
        ((20, 70, 1, 1), (3, 70, 3, 3), {"padding": 1}),
    ]

    def program(device, *tensors):
        results = []
        for (*_, options), x, weight in zip(cases, tensors[::2], tensors[1::2], strict=True):
            inputs = x.requires_grad_(), weight.requires_grad_()
            y = (F.conv1d if x.dim() == 3 else F.conv2d)(*inputs, **options)
            results += [y, *torch.autograd.grad(y, inputs, y.sign())]
        return results

    shapes = [shape for *pair, _ in cases for shape in pair]
    compare(program, *(whole(*shape, dtype=torch.float32) for shape in shapes), **EXACT)


@pytest.mark.parametrize("inputs, outputs, length", [(1, 1, 9), (2, 3, 9), (1, 2, 300)])
def test_the_weight_gradient_of_groups_does_not_cost_their_square(
    inputs, outputs, length, tmp_path, monkeypatch, unverified
):
    def program(device, x, weight):
        y = F.conv1d(x, weight.requires_grad_(), padding=3, groups=100)
        return torch.autograd.grad(y, weight, y.detach())

    monkeypatch.setenv("TORCH_TPU_DUMP_DIR", str(tmp_path))
    x = whole(2, 100 * inputs, length, dtype=torch.float32)
    compare(program, x, whole(100 * outputs, inputs, 4, dtype=torch.float32), **EXACT)
    programs = [file.read_text() for file in tmp_path.glob("*.mlir")]
    assert programs and not any("batch_group_count = 100" in each for each in programs)


@pytest.mark.parametrize("poisoned", [False, True])
def test_winograds_convolution_rounds_little_and_keeps_infinity_local(poisoned, unverified):
    cases = [((3, 70, 13, 18), 50, 1), ((2, 32, 8, 8), 32, 1), ((2, 130, 40, 300), 33, (0, 3))]
    for shape, outputs, border in cases:
        x, weight = torch.randn(shape), torch.randn(outputs, shape[1], 3, 3) / (9 * shape[1]) ** 0.5
        x[1, 5, 4, 6] = torch.inf if poisoned else 1

        def program(device, x, weight, bias, border=border):
            wide = torch.float64 if device == "cpu" else torch.float32
            return (
                F.conv2d(x.to(wide), weight.to(wide), bias.to(wide), padding=border).relu().float()
            )

        compare(program, x, weight, torch.randn(outputs), rtol=0, atol=2e-5)


def test_what_follows_a_convolution_keeps_its_meaning(unverified):
    def program(device, x, weight, c, other):
        endings = [
            lambda y: ((y - c) * c * 2 + c + other).relu(),
            lambda y: (c - y).relu() + other,
            lambda y: (y * c + c) * c,
            lambda y: (y + other) * c,
            lambda y: (y + c) * torch.inf,
            lambda y: y + other[:, :, :1, :1],
            lambda y: y + other[0, 0, 0],
            lambda y: (y.relu(), y + y),
            lambda y: y + F.conv2d(x, weight * 2),
        ]
        return [end(F.conv2d(x + i, weight)) for i, end in enumerate(endings)]

    shapes = [(2, 3, 6, 6), (4, 3, 3, 3), (4, 1, 1), (2, 4, 4, 4)]
    x, *rest = (whole(*shape, dtype=torch.float32) for shape in shapes)
    x[0, 0, 0, 0] = torch.nan
    compare(program, x, *rest, **EXACT, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_of_many_queries(dtype, unverified):
    def program(device, q, k, v, mask):
        q, k, v = (x.float() if device == "cpu" else x for x in (q, k, v))
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v
        choices = [{}, {"is_causal": True}, {"attn_mask": mask}, {"attn_mask": mask[:, :, :1]}]
        return [
            F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options).to(dtype)
            for options in choices
        ]

    shapes = [(2, 61, 4, 20), (2, 53, 2, 20), (2, 2, 53, 50)]
    mask = torch.rand(2, 1, 61, 53) > 0.3
    mask[:, :, 7] = False
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    compare(program, *inputs, mask, rtol=None, atol=None)


def attend_and_back(attend, q, k, v):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    y = attend(inputs[0].transpose(1, 2), inputs[1].transpose(1, 2), inputs[2])
    return [y, *torch.autograd.grad(y, inputs, y.detach().cos())]


def heads(rows, keys):
    return [torch.randn(shape) for shape in [(2, rows, 4, 20), (2, keys, 2, 20), (2, 2, keys, 50)]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows, keys", [(77, 53), (3, 70)])
def test_the_gradient_of_attention(rows, keys, dtype, unverified):
    def program(device, mask, *inputs):
        inputs = [x.float() if device == "cpu" else x for x in inputs]
        choices = [{}, {"is_causal": True}, {"attn_mask": mask}, {"attn_mask": mask[:, :, :1]}]
        attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
        return [
            x.to(dtype)
            for options in choices
            for x in attend_and_back(functools.partial(attend, **options), *inputs)
        ]

    mask = torch.rand(2, 1, rows, keys) > 0.3
    mask[:, :, 1] = False
    # In bfloat16 the gradient starts from the rounded output.
    limits = {"rtol": 2e-2, "atol": 2e-2} if dtype == torch.bfloat16 else {}
    compare(program, mask, *(x.to(dtype) for x in heads(rows, keys)), **limits)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_drops_what_its_expansion_drops_however_it_is_padded(causal, unverified):
    def attend(*inputs):
        torch.manual_seed(1)
        options = {"dropout_p": 0.3, "is_causal": causal, "enable_gqa": True}
        return F.scaled_dot_product_attention(*inputs, **options)

    for length in (37, 42, 45):
        inputs = [x.to("tpu") for x in heads(length, length + 3)]
        with padding("poisoned"), counting() as grown:
            actual = attend_and_back(attend, *inputs)
        # No kernel takes float64.
        expected = attend_and_back(attend, *(x.double() for x in inputs))
        torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-5)
    assert grown["padded_executions"] > 0


@pytest.mark.parametrize("shape", [(3, 67, 35), (5000, 3), (70, 2, 1031), (2, 40, 2, 9000)])
def test_reductions_along_any_axes(shape, unverified):
    def program(device, x):
        every = range(x.dim())
        choices = [axes for n in every for axes in itertools.combinations(every, n + 1)]
        odd = x.clone()
        odd.view(-1)[[7, -1]] = torch.nan
        odd.view(-1)[100] = -torch.inf
        numbers = x.int() * 500_000_000
        return [
            (x.sum(axes), odd.sum(axes), odd.amax(axes), odd.amin(axes), numbers.amin(axes))
            for axes in choices
        ] + [(x - 9).amax(-1), (numbers.abs() * -1 - 1).amax(0), x.argmax(-1)]

    compare(program, whole(*shape, dtype=torch.float32), **EXACT, equal_nan=True)


def test_a_long_sum_rounds_little(unverified):
    x = torch.full((1 << 22, 2), 0.1)
    for total in (x.to("tpu").sum(0)[0], x.to("tpu").sum() / 2):
        assert total.item() == pytest.approx(x[0, 0].item() * (1 << 22), rel=1e-6)


@pytest.mark.parametrize("flags", [None, "--xla_backend_optimization_level=1"])
def test_starting_the_plugin_leaves_xlas_flags_as_they_were(flags):
    script = """
        import subprocess, torch
        assert torch.ones(2, device="tpu").sum().item() == 2
        subprocess.run(["printenv", "XLA_FLAGS"])
    """
    assert run_python(script, XLA_FLAGS=flags).stdout == (f"{flags}\n" if flags else "")


@pytest.mark.parametrize("length", [48, 700])
def test_sorting_is_stable_for_every_kind_of_key(length, unverified):
    odd = torch.tensor([0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 1e-40, -1e-39])
    x = torch.cat([odd.expand(3, 8), whole(3, length - 8, dtype=torch.float32) * 1.5], 1)
    large = torch.randint(-(2**63), 2**63 - 1, (length, 2))
    # XLA flushes subnormal numbers when it widens them.
    keys = [
        x,
        x.double(),
        x.round().bfloat16(),
        x > 0,
        large,
        large.to(torch.int8),
        large.to(torch.uint8),
    ]

    def program(device, *keys):
        return [
            tuple(key.sort(dim=key.shape.index(length), descending=descending, stable=True))
            for key in keys
            for descending in (False, True)
        ]

    compare(program, *keys, **EXACT, equal_nan=True)


@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_lesser_instruction_sets(capability):
    script = "import pytest, sys; sys.exit(pytest.main(sys.argv[1:]))"
    chosen = "not (lesser or plain or updates or sorting or starting)"
    run_python(
        script, __file__, "-k", chosen, ATEN_CPU_CAPABILITY=capability, TORCH_TPU_VERIFY="off"
    )
