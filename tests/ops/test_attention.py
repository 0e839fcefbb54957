"""Long sequences: tiles in plain StableHLO, and the flash kernel that a TPU gets."""

import contextlib

import pytest
import torch
from support import counting, padding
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


def assert_matches(pattern, rows, columns):
    attend, reference = pattern(rows, columns) if pattern else (causal, causal)
    tensors = operands(rows, columns)
    expected = with_gradients(reference, tensors, "cpu")
    assert_close(with_gradients(attend, tensors, "tpu"), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("pattern", [None, random_mask, padded_keys, window_and_segments])
def test_tiles_match_the_cpu(pattern, unverified):
    assert_matches(pattern, 700, 1100)


@pytest.mark.parametrize(
    "pattern",
    [
        random_mask,
        window_and_segments,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (None, padded_keys)),
    ],
)
def test_the_flash_kernel_matches_the_cpu(pattern, unverified):
    with flash("interpreted"):
        assert_matches(pattern, 700, 1100)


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


@pytest.mark.parametrize("attend", [causal, windowed])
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
