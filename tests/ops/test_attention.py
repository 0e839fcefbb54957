"""Long sequences: tiles in plain StableHLO, and the flash kernel that a TPU gets."""

import contextlib
import itertools

import pytest
import torch
from support import counting, padding
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn, varlen_attn_out
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close
from torch.tpu.ops import splash_sdpa

from torch_tpu import _C


@contextlib.contextmanager
def flash(mode):
    _C.set_pallas_mode(["off", "on", "interpreted"].index(mode))
    try:
        yield
        torch.tpu.synchronize()
    finally:
        _C.set_pallas_mode(1)


def operands(rows, columns, depth=32, dtype=torch.float32, batch=2):
    shapes = [(batch, 4, rows, depth), (batch, 2, columns, depth), (batch, 2, columns, depth)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def with_gradients(attend, tensors, device):
    inputs = [x.to(device, copy=True).requires_grad_() for x in tensors]
    output = attend(*inputs)
    output.backward(output.detach().cos())
    return [x.detach().cpu().float() for x in (output, *(x.grad for x in inputs))]


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True, enable_gqa=True)


def masked_by(mask):
    return lambda q, k, v: sdpa(q, k, v, mask.to(q.device), enable_gqa=True, scale=0.3)


def random_mask(rows, columns):
    mask = torch.rand(2, 1, rows, columns) < 0.5
    mask[0, :, 5] = False
    mask[1, :, 7, :600] = False
    return masked_by(mask), masked_by(mask)


def padded_keys(rows, columns):
    mask = torch.zeros(2, 1, 1, columns)
    mask[0, ..., -70:] = -torch.inf
    return masked_by(mask), masked_by(mask)


def window_and_segments(rows, columns):
    distance = torch.arange(rows)[:, None] - torch.arange(columns)
    ids = [torch.stack([torch.arange(n) // 450, torch.zeros(n).long()]) for n in (rows, columns)]
    mask = (
        (distance <= 200) & (distance >= -30) & (ids[0][:, None, :, None] == ids[1][:, None, None])
    )

    def attend(q, k, v):
        pattern = {"local_window_size": (200, 30), "segment_ids": [x.to("tpu") for x in ids]}
        return splash_sdpa(q, k, v, is_causal=False, enable_gqa=True, scale=0.3, **pattern)

    return attend, masked_by(mask)


def packed(rows, columns):
    """The queries of a sequence are its last tokens. Some rows are in no sequence."""
    starts = [0, 30, 30, 600, rows - 20], [0, 400, 420, 990, columns]
    mask = torch.zeros(rows, columns, dtype=torch.bool)
    for (top, bottom), (left, right) in zip(*map(itertools.pairwise, starts), strict=True):
        last = right - left - (bottom - top)
        mask[top:bottom, left:right] = (
            mask.new_ones(bottom - top, right - left).tril(last).triu(last - 90)
        )

    def attend(*operands):
        given = [torch.tensor(x, dtype=torch.int32).to("tpu") for x in starts]
        options = {"scale": 0.3, "window_size": (90, 0), "enable_gqa": True}
        return torch.stack(
            [
                varlen_attn(*row, *given, rows, columns, **options).transpose(0, 1)
                for row in zip(*(x.transpose(1, 2) for x in operands), strict=True)
            ]
        )

    return attend, masked_by(mask)


def assert_matches(pattern, rows, columns):
    attend, reference = pattern(rows, columns) if pattern else (causal, causal)
    tensors = operands(rows, columns)
    expected = with_gradients(reference, tensors, "cpu")
    assert_close(with_gradients(attend, tensors, "tpu"), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("pattern", [None, random_mask, padded_keys, window_and_segments, packed])
def test_tiles_match_the_cpu(pattern, unverified):
    assert_matches(pattern, 700, 1100)


@pytest.mark.parametrize(
    "pattern",
    [
        random_mask,
        window_and_segments,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (None, padded_keys, packed)),
    ],
)
def test_the_flash_kernel_matches_the_cpu(pattern, unverified):
    with flash("interpreted"):
        assert_matches(pattern, 700, 1100)


def dropping(q, k, v, *bias):
    torch.manual_seed(3)
    return sdpa(q, k, v, *bias, dropout_p=0.3, enable_gqa=True)


def composed(attend):
    def run(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(*inputs)

    return run


@pytest.mark.parametrize(
    ("rows", "columns", "bias"),
    [
        (5, 9, (1, 9)),
        (520, 700, (4, 520, 700)),
        pytest.param(520, 700, (2, 1, 1, 700), marks=pytest.mark.slow),
    ],
)
def test_dropout_and_a_learned_bias_match_the_ops_that_compose_them(
    rows, columns, bias, unverified
):
    tensors = [*operands(rows, columns), torch.randn(bias)]
    expected = with_gradients(composed(dropping), tensors, "tpu")
    assert_close(with_gradients(dropping, tensors, "tpu"), expected, rtol=1e-4, atol=1e-4)


def test_padding_moves_no_dropped_weight():
    for length in (5, 7, 9):
        tensors = [*operands(length, length + 3), torch.randn(length, length + 3)]
        with padding("poisoned"), counting() as grown:
            actual = with_gradients(dropping, tensors, "tpu")
        assert_close(actual, with_gradients(composed(dropping), tensors, "tpu"))
    assert grown["padded_executions"] > 0


def test_a_mask_may_be_causal_too():
    def attend(q, k, v, bias):
        if q.is_cpu:
            return sdpa(q, k, v, bias + bias.new_full((5, 7), -torch.inf).triu(1), enable_gqa=True)
        return sdpa(q, k, v, bias, is_causal=True, enable_gqa=True)

    tensors = [*operands(5, 7), torch.randn(5, 7)]
    assert_close(*(with_gradients(attend, tensors, device) for device in ("tpu", "cpu")))


def test_dropout_and_packed_sequences_compiled(fresh_dynamo):
    def attend(q, k, v, bias):
        starts = torch.tensor([0, 2, 6], dtype=torch.int32, device="tpu")
        y = sdpa(q, k, v, bias, dropout_p=0.3, enable_gqa=True)[0].transpose(0, 1)
        return varlen_attn(y, y, y, starts, starts, 4, 4, window_size=(-1, 0))

    tensors, results = [*operands(6, 6), torch.randn(6, 6)], []
    for form in (attend, torch.compile(attend, fullgraph=True)):
        torch.manual_seed(0)
        results.append(with_gradients(form, tensors, "tpu"))
    assert_close(*results)


def test_gradients_can_be_differentiated_again():
    def penalty(attend):
        def run(*inputs):
            gradients = torch.autograd.grad(attend(*inputs).sin().sum(), inputs, create_graph=True)
            return sum(x.square().sum() for x in gradients) / 100

        return run

    tensors = [*operands(3, 5, depth=4), torch.randn(3, 5)]
    actual, expected = (
        with_gradients(penalty(x), tensors, "tpu") for x in (dropping, composed(dropping))
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 4), (6, 4), (6, 3), (6,)],
        [(2, 5, 4), (1, 6, 4), (6, 3), (2, 1, 6)],
        [(2, 3, 2, 5, 4), (3, 2, 6, 4), (2, 1, 2, 6, 3), (2, 1, 1, 5, 6)],
    ],
)
def test_operands_of_any_rank_are_fused(shapes):
    tensors = [torch.randn(shape) for shape in shapes]
    with torch.profiler.profile() as profile, sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        actual = with_gradients(sdpa, tensors, "tpu")
    assert any("overrideable" in event.name for event in profile.events())
    assert_close(actual, with_gradients(composed(sdpa), tensors, "cpu"))


def test_packed_keys_may_lie_in_pages():
    query, (keys, values) = torch.randn(3, 2, 8), torch.randn(2, 4, 4, 2, 8)
    table, counts = torch.tensor([[3, 0], [1, 2]]).int(), torch.tensor([6, 3]).int()
    given = [x.to("tpu") for x in (query, keys, values, torch.tensor([0, 1, 3]).int())]
    options = {
        "window_size": (-1, 0),
        "seqused_k": counts.to("tpu"),
        "block_table": table.to("tpu"),
    }
    actual = varlen_attn(*given, None, 2, 6, **options).cpu()
    assert_close(varlen_attn_out(given[0] * 0, *given, None, 2, 6, **options).cpu(), actual)
    for row, (request, seen) in enumerate([(0, 6), (1, 2), (1, 3)]):
        k, v = (x[table[request]].flatten(0, 1)[:seen].transpose(0, 1) for x in (keys, values))
        assert_close(actual[row], sdpa(query[row, :, None], k, v)[:, 0])


def test_a_short_window_compiled(fresh_dynamo):
    attend, reference = window_and_segments(40, 300)
    tensors = operands(40, 300)
    actual = with_gradients(torch.compile(attend, fullgraph=True), tensors, "tpu")
    assert_close(actual, with_gradients(reference, tensors, "cpu"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["off", pytest.param("interpreted", marks=pytest.mark.slow)])
def test_long_sequences_are_padded(mode, unverified):
    with flash(mode), padding("poisoned"), counting() as grown:
        for length in (530, 600, 610):
            assert_matches(None, length, length)
    assert grown["padded_executions"] > 0


def windowed(q, k, v):
    """A mask that is computed in the same program need never exist whole."""
    position = torch.arange(q.shape[2], device=q.device)
    return sdpa(q, k, v, (position[:, None] - position).abs() < 100, enable_gqa=True)


def in_sequences(q, k, v):
    starts = torch.arange(0, q.shape[2] + 1, 256, dtype=torch.int32, device=q.device)
    return varlen_attn(
        *(x[0].transpose(0, 1) for x in (q, k, v)), starts, starts, 256, 256, enable_gqa=True
    )


@pytest.mark.parametrize("attend", [causal, windowed, dropping, in_sequences])
def test_memory_is_linear_in_the_sequence(attend, unverified):
    def peak(length):
        tensors = operands(length, length, batch=1)
        torch.tpu.reset_peak_memory_stats()
        before = torch.tpu.memory_allocated()
        with padding("off"):
            with_gradients(attend, tensors, "tpu")
        return torch.tpu.max_memory_allocated() - before

    assert peak(4096) < min(4 * peak(1024), 4096 * 4096 * 4)


@pytest.mark.parametrize(
    ("mode", "depth", "dtype", "pattern"),
    [
        ("off", 64, torch.bfloat16, None),
        ("on", 64, torch.bfloat16, window_and_segments),
        ("on", 128, torch.bfloat16, None),
        ("on", 256, torch.bfloat16, random_mask),
        pytest.param("on", 256, torch.float32, random_mask, marks=pytest.mark.slow),
        pytest.param("on", 128, torch.float32, padded_keys, marks=pytest.mark.slow),
    ],
)
def test_it_compiles_for_a_tpu(mode, depth, dtype, pattern, verified, tmp_path):
    attend, reference = pattern(1024, 1024) if pattern else (causal, causal)
    tensors = operands(1024, 1024, depth, dtype)
    with flash(mode), counting() as grown:
        actual = with_gradients(attend, tensors, "tpu")
        if not pattern:
            torch.tpu.export_stablehlo(attend, tensors, tmp_path / "a.mlir")
            assert ("tpu_custom_call" in (tmp_path / "a.mlir").read_text()) == (mode == "on")
    assert grown["programs_verified"] > 0
    # The scores' gradients are rounded to bfloat16 before they are multiplied, as on CUDA.
    for x, y in zip(
        actual, with_gradients(reference, [x.float() for x in tensors], "cpu"), strict=True
    ):
        assert (x - y).norm() < 0.02 * y.norm()


def test_bad_arguments_are_named():
    q, k, v = (x.to("tpu") for x in operands(4, 4))
    for options, error, cause in [
        ({}, ValueError, "enable_gqa"),
        ({"enable_gqa": True, "local_window_size": -1}, ValueError, "not negative"),
        ({"enable_gqa": True, "segment_ids": q[0, 0, 0]}, RuntimeError, "a segment for each query"),
        ({"windw": 3}, TypeError, "windw"),
    ]:
        with pytest.raises(error, match=cause):
            splash_sdpa(q, k, v, **options)
