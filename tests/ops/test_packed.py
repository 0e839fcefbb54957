"""Products with packed weights, in each of their forms."""

import math

import pytest
import torch
from support import EXACT, compare, counting, padding, run_in_child

from torch_tpu._quantized.weights import FLOAT4, Packed

BF16, E8M0 = torch.bfloat16, torch.float8_e8m0fnu
# The dtype of the codes and of the scales, and the other fields.
FORMATS = [
    (torch.int8, torch.float32, {"bits": 8, "group": 328}),
    (torch.uint8, torch.float16, {"bits": 8, "group": 8, "offsets": True}),
    (torch.float8_e4m3fn, torch.float32, {"bits": 8, "group": 128, "block_rows": 16}),
    (torch.int8, BF16, {"bits": 4, "group": 24, "offsets": True}),
    (torch.uint8, E8M0, {"bits": 4, "group": 32, "code_book": FLOAT4, "high_first": True}),
]
ROWS = [(5, torch.float32), (5, BF16), (37, BF16)]
RARER_FORMATS = [
    (torch.uint8, BF16, {"bits": 4, "group": 128}),
    (torch.float8_e5m2, torch.float32, {"bits": 8, "group": 328, "block_rows": 45}),
    (torch.uint8, torch.float32, {"bits": 4, "group": 6}),
]


def random_weights(codes, scales, fields, *experts, outputs=45, depth=328):
    """Gives them on the device, and their values."""
    bits, group, rows = fields["bits"], fields["group"], fields.get("block_rows", 1)
    shape = *experts, outputs, depth
    if codes.is_floating_point:
        stored = (torch.randn(shape) * torch.rand(shape) ** 9).to(codes)
        numbers = stored.double()
    else:
        stored = torch.randint(2**bits, shape)
        half = 2 ** (bits - 1)
        numbers = (stored if codes == torch.uint8 else stored ^ half) - half
        if book := fields.get("code_book"):
            numbers = torch.tensor(book)[stored]
        if bits == 4:
            low, high = stored[..., ::2], stored[..., 1::2]
            stored = low * 16 + high if fields.get("high_first") else high * 16 + low
        stored = stored.to(codes)
    blocks = *experts, math.ceil(outputs / rows), math.ceil(depth / group)
    scale, offset = ((torch.rand(blocks) + 0.5).to(scales) for _ in range(2))
    scales, offsets = (
        x.double().repeat_interleave(rows, -2).repeat_interleave(group, -1)[..., :outputs, :depth]
        for x in (scale, offset)
    )
    has_offsets = fields.get("offsets")
    fields = fields | {"offsets": offset.to("tpu") if has_offsets else None}
    return Packed(stored.to("tpu"), scale.to("tpu"), **fields), numbers * scales + (
        offsets if has_offsets else 0
    )


def assert_product(actual, x, values):
    bound = max(2 * torch.finfo(x.dtype).eps, 2e-6) * (x.double().abs() @ values.abs().T).max() / 4
    torch.testing.assert_close(actual.cpu().double(), x.double() @ values.T, rtol=0, atol=bound)


def check_formats(formats=FORMATS, **sizes):
    for form in formats:
        weights, values = random_weights(*form, **sizes)
        inputs = [torch.randn(rows, values.shape[1]).to(dtype) for rows, dtype in ROWS]
        results = [weights.linear(x.to("tpu")) for x in inputs]
        torch.testing.assert_close(weights.unpack(torch.float32).cpu(), values.float())
        for x, actual in zip(inputs, results, strict=True):
            assert_product(actual, x, values)


def check_experts():
    weights, values = random_weights(*FORMATS[3], 4)
    x, sizes = torch.randn(30, 328), [20, 0, 1, 6]
    actual = weights.linear(x.to("tpu"), sizes=torch.tensor(sizes).to("tpu")).split([*sizes, 3])
    for rows, part, matrix in zip(x.split([*sizes, 3]), actual, values, strict=False):
        if len(rows):
            assert_product(part, rows, matrix)
    assert not actual[4].any()


def check_all():
    check_formats()
    check_experts()


def test_every_format_matches_its_values():
    check_all()
    check_formats(RARER_FORMATS)
    check_formats(FORMATS[3:4], outputs=300, depth=3000)


@pytest.mark.parametrize(
    "setting",
    [
        {"TORCH_TPU_CPU_KERNELS": 0},
        {"ATEN_CPU_CAPABILITY": "avx2"},
        pytest.param({"ATEN_CPU_CAPABILITY": "default"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_expansion_and_the_other_kernels_match_too(setting):
    run_in_child(__file__, "check_all", **setting)


def test_rows_of_any_scale_keep_their_precision_and_their_nan():
    weights, values = random_weights(*RARER_FORMATS[0])
    x = (torch.randn(4, 328) * torch.tensor([[1e-25], [1e25], [0], [1]])).to(BF16)
    x[3, 9] = math.nan
    actual = weights.linear(x.to("tpu")).cpu()
    for row in range(3):
        assert_product(actual[row : row + 1], x[row : row + 1], values)
    assert actual[3].isnan().all()


def test_changing_rows_share_a_padded_program():
    weights, values = random_weights(*FORMATS[4])
    with padding("poisoned"), counting() as grown:
        for rows in range(9, 16):
            x = torch.randn(rows, 328)
            assert_product(weights.linear(x.to("tpu") * 1), x, values)
    assert grown["programs"] <= 2


def test_the_gradient_of_the_rows_eager_and_compiled(fresh_dynamo):
    weights, values = random_weights(*FORMATS[3])
    x = torch.randn(3, 328, device="tpu", requires_grad=True)
    for function in (weights.linear, torch.compile(weights.linear, fullgraph=True)):
        [grad] = torch.autograd.grad(function(x).sum(), x)
        assert_product(grad, torch.ones(3, 45), values.T)


def test_scales_of_the_wrong_shape_are_named():
    weights, _ = random_weights(*FORMATS[0])
    with pytest.raises(RuntimeError, match=r"expected scales and offsets of \[45, 41\]"):
        weights._replace(group=8).linear(torch.ones(1, 328, device="tpu"))


def test_powers_of_two_convert_as_on_the_cpu():
    def program(device, x, codes):
        floats = codes.view(E8M0).float()
        zeros = torch.zeros(3, dtype=E8M0, device=device)
        return x.to(E8M0).view(torch.uint8), floats, zeros.view(torch.uint8)

    x = torch.cat(
        [torch.randn(999).mul(20).exp(), torch.tensor([0, 1.5, 3, -2, math.inf, math.nan])]
    )
    compare(program, x, torch.arange(256).byte(), equal_nan=True, **EXACT)


def test_pairs_of_float4_are_moved_and_not_computed_with():
    pairs = torch.randint(256, (4, 6), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    moved = pairs.to("tpu")
    joined = torch.cat([moved.T, moved.new_zeros(1, 4)]).cpu()
    assert torch.equal(joined.view(torch.uint8)[:6], pairs.view(torch.uint8).T)
    with pytest.raises(NotImplementedError, match="Float4_e2m1fn_x2"):
        moved.float()


def test_a_float8_with_no_infinity_saturates():
    x = torch.tensor([1e9, -math.inf, 465, math.nan], device="tpu").to(torch.float8_e4m3fn)
    expected = torch.tensor([448, -448, 448, math.nan])
    torch.testing.assert_close(x.cpu().float(), expected, equal_nan=True)
