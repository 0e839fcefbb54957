"""torch.tpu, torch.accelerator and autocast."""

import pytest
import torch
import torch.nn.functional as F
from support import counting, to_host


def test_the_device_describes_itself():
    assert torch.tpu.device_count() == torch.accelerator.device_count() == 1
    assert torch.tpu.current_device() == 0
    free, total = torch.tpu.mem_get_info("tpu:0")
    assert 0 < free <= total == torch.tpu.get_device_properties().total_memory
    assert torch.tpu.get_device_name(0) == torch.tpu.get_device_properties("tpu").name != ""
    assert torch.bfloat16 in torch.accelerator.get_device_capability()["supported_dtypes"]
    assert torch.ones(1).tpu().is_tpu
    with pytest.raises(ValueError, match="Expected a tpu device"):
        torch.tpu.synchronize("cpu")


def test_metrics_have_their_documented_keys():
    assert set(torch.tpu.metrics()) == {
        *("compilations", "compile_seconds", "cache_hits_memory", "cache_hits_disk"),
        *("executions", "padded_executions", "cpu_fallbacks", "programs_verified"),
        *("bytes_to_device", "bytes_to_host", "collectives"),
    }


def test_memory_statistics_follow_tensors():

    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    x = torch.full((1000, 257), 2.0, device="tpu")
    assert torch.tpu.memory_allocated() == torch.tpu.memory_reserved() == before + x.nbytes
    del x
    torch.tpu.empty_cache()
    assert torch.tpu.memory_allocated() == before
    assert torch.tpu.memory_stats()["allocated_bytes.all.peak"] >= before + 1000 * 257 * 4
    torch.tpu.reset_peak_memory_stats()
    assert torch.tpu.max_memory_allocated() == before


def test_streams_are_distinct_and_ordered():
    side = torch.tpu.Stream()
    x = torch.ones(3, device="tpu")
    side.wait_stream(torch.tpu.current_stream())
    with torch.tpu.stream(side):
        assert torch.tpu.current_stream() == side != torch.tpu.default_stream()
        y = x + 1
        x.record_stream(side)
    assert torch.tpu.current_stream() == torch.tpu.default_stream()
    side.synchronize()
    assert side.query() and y.tolist() == [2, 2, 2]


def test_timed_events_bracket_the_work_between_them():
    start, end = torch.tpu.Event(enable_timing=True), torch.tpu.Event(enable_timing=True)
    start.record()
    with counting() as grown:
        x = torch.ones(256, 256, device="tpu")
        x = x @ x
        end.record()
    end.synchronize()
    assert grown["executions"] == 1 and end.query() and start.elapsed_time(end) > 0


def test_an_untimed_event_cuts_only_when_asked():
    event = torch.tpu.Event()
    assert event.query() and isinstance(event, torch.tpu.Event)

    with counting() as grown:
        x = torch.ones(2, device="tpu") * 3
        event.record()
    assert grown["executions"] == 0
    event.synchronize()
    assert event.query() and x.tolist() == [3, 3]


def test_pinned_memory():
    pinned = torch.arange(4.0).pin_memory()
    assert pinned.is_pinned() and pinned[2:].is_pinned() and not torch.ones(4).is_pinned()
    assert torch.empty(3, pin_memory=True).is_pinned()
    back = (pinned.to("tpu", non_blocking=True) * 2).to("cpu", non_blocking=True)
    torch.tpu.synchronize()
    assert back.tolist() == [0, 2, 4, 6]


def test_autocast_follows_cudas_policies():
    layer = torch.nn.Linear(8, 8).to("tpu")
    x = torch.randn(4, 8, device="tpu")
    with torch.autocast("tpu"):
        low = layer(x)
        assert low.dtype == torch.bfloat16
        assert F.layer_norm(low, (8,)).dtype == low.softmax(-1).dtype == torch.float32
        assert low.sum(dtype=torch.float16).dtype == torch.float16
        assert torch.addcmul(low, low, x).dtype == torch.float32
        assert torch.einsum("ij,kj", x, x).dtype == torch.bfloat16
        assert (x.double() @ x.double().t()).dtype == torch.float64
        assert (x.cpu() @ x.cpu().t()).dtype == torch.float32
        loss = F.cross_entropy(low, torch.zeros(4, dtype=torch.int64, device="tpu"))
    loss.backward()
    assert loss.dtype == layer.weight.grad.dtype == torch.float32
    torch.testing.assert_close(to_host(low.float()), to_host(layer(x)), rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    "setting, precision", [("highest", "HIGHEST"), ("high", "HIGH"), ("medium", "DEFAULT")]
)
def test_matmul_precision_reaches_the_program(
    setting, precision, tmp_path, monkeypatch, unverified
):
    monkeypatch.setenv("TORCH_TPU_DUMP_DIR", str(tmp_path))
    torch.set_float32_matmul_precision(setting)
    try:
        x = torch.ones(3, 11).to("tpu")
        assert (x @ x.t()).tril().sum().item() == 66
    finally:
        torch.set_float32_matmul_precision("highest")
    (program,) = tmp_path.glob("*.mlir")
    assert f"precision {precision}>" in program.read_text()
