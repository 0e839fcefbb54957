"""When programs are cut, what they donate, and how they fail."""

import threading

import pytest
import torch
from support import assert_settled, compare, counting, metric, programs_built, run_python


def test_ops_are_deferred_and_fused():
    x = torch.ones(4).to("tpu")
    with counting() as recorded:
        for _ in range(20):
            x = x * 1.5 - 0.5
    assert recorded["executions"] == 0
    before = metric("executions")
    assert x.tolist() == [1] * 4
    assert metric("executions") == before + 1


def test_dead_ops_are_dropped():
    with counting() as grown:
        torch.ones(3, device="tpu").exp()
        torch.tpu.synchronize()
    assert grown["executions"] == 0


@pytest.mark.parametrize(
    "mode", [torch.tpu.EagerMode.DEFER_NEVER, torch.tpu.EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING]
)
def test_eager_modes_launch_each_op(mode):
    x = torch.ones(4).to("tpu")
    with torch.tpu.eager_mode(mode):
        with counting() as grown:
            y = (x + 1) * 3 - x
        compare(lambda device, layer: layer(torch.ones(2, 3, device=device)), torch.nn.Linear(3, 2))
    assert grown["executions"] == 3
    assert y.tolist() == [5] * 4
    assert torch.tpu.get_eager_mode() is torch.tpu.EagerMode.DEFER_AND_FUSE


def test_launch_blocking_raises_at_the_call():
    table, index = torch.ones(3, 2, device="tpu"), torch.tensor([3], device="tpu")
    blocking = torch.tpu.eager_mode(torch.tpu.EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING)
    with blocking, pytest.raises(IndexError, match="aten::index_select"):
        table.index_select(0, index)


def test_an_update_in_place_needs_no_second_buffer():
    x = torch.zeros(1 << 20).to("tpu")
    torch.tpu.reset_peak_memory_stats()
    held = torch.tpu.memory_allocated()
    x.add_(1)
    x[5] = 7
    assert torch.tpu.max_memory_allocated() - held < x.nbytes / 2
    assert x.sum().item() == (1 << 20) + 6


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_a_buffer_that_a_clone_shares_is_not_donated(size):
    x = torch.zeros(size).to("tpu")
    assert x.add_(1).cpu().max() == 1
    kept = x.clone()
    assert x.add_(1).cpu().max() == 2
    assert kept.cpu().max() == 1


def test_scalars_travel_in_one_upload_and_keep_their_precision():
    x = torch.ones(2, dtype=torch.float64).to("tpu")
    n = torch.ones(2, dtype=torch.int64).to("tpu")
    with counting() as grown:
        x, n = x * 0.1, n + (1 << 60) + 1
        torch.tpu.synchronize()
    assert grown["bytes_to_device"] == 3 * 8
    assert x.tolist() == [0.1] * 2 and n.tolist() == [(1 << 60) + 2] * 2


@pytest.mark.slow
def test_a_long_loop_that_reads_nothing_settles(unverified):
    x, counts = torch.zeros(4, device="tpu"), []
    for step in range(15_000):
        x = x.neg().abs() + 1
        if step % 3000 == 0:
            counts.append(programs_built())
    assert_settled([*counts, programs_built()], after_step=4)
    assert x.tolist() == [15_000] * 4


def test_uploads_do_not_pile_up_behind_a_loop_that_reads_nothing(unverified):
    batch, total = torch.ones(8 << 20), torch.zeros((), device="tpu")
    torch.tpu.reset_peak_memory_stats()
    held = torch.tpu.memory_allocated()
    for _ in range(40):
        total += batch.to("tpu").max()
    assert total.item() == 40
    assert torch.tpu.max_memory_allocated() - held < 12 * batch.nbytes


def test_weights_that_waited_on_the_host_are_not_held_twice():
    script = """
        import pathlib, re, torch
        def megabytes(field):
            status = pathlib.Path("/proc/self/status").read_text()
            return int(re.search(field + r":\\s*(\\d+)", status)[1]) >> 10
        def total(count, size):
            weights = [torch.ones(size).to("tpu") for _ in range(count)]
            before = megabytes("VmRSS")
            assert sum(x[0] for x in weights).item() == count
            return megabytes("VmHWM") - before
        total(50, 4)
        print(total(50, 1 << 20))
    """
    # As the heap is once a large tensor has been freed.
    heap = {"MALLOC_MMAP_THRESHOLD_": 32 << 20, "MALLOC_TRIM_THRESHOLD_": 1 << 30}
    assert int(run_python(script, **heap).stdout) < 100  # of 200


def test_a_deep_graph_is_destroyed_without_recursion():
    script = """
        import threading, torch
        def record():
            x = torch.ones(2, device="tpu")
            for _ in range(8000):
                x = x.bfloat16() if x.dtype == torch.float32 else x.float()
        threading.stack_size(256 << 10)
        thread = threading.Thread(target=record)
        thread.start()
        thread.join()
        print(torch.tpu.metrics()["executions"])
    """
    assert run_python(script).stdout == "0\n"


def test_threads_record_and_read_at_once(unverified):
    shared, results = torch.arange(8.0).to("tpu"), {}

    def work(number):
        x = torch.zeros(8, device="tpu", requires_grad=True)
        for _ in range(10):
            (x * shared * number).sum().backward()
            assert x.grad[0].item() == 0
        results[number] = x.grad.tolist()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: [10 * n * i for i in range(8)] for n in range(4)}


def test_a_bad_index_spoils_only_what_depends_on_it():
    table = torch.arange(4.0, device="tpu")
    bad, good = table[torch.tensor([1, 4])], table[torch.tensor([-1])]
    assert good.item() == 3
    later = bad * 2
    for spoiled in (later, bad, later):
        with pytest.raises(IndexError, match="aten::index: index out of range"):
            spoiled.cpu()
    torch.tpu.synchronize()
    assert bad.fill_(1).tolist() == [1, 1]


def test_synchronize_reports_an_unread_error_once():
    kept = torch.ones(2, dtype=torch.int64, device="tpu") // 0
    with pytest.raises(RuntimeError, match="aten::floor_divide: ZeroDivisionError"):
        torch.tpu.synchronize()
    torch.tpu.synchronize()
    assert kept.shape == (2,)


def test_a_refusal_by_the_tpu_compiler_raises_and_spares_other_tensors(libtpu):
    small = torch.ones(3, device="tpu") + 1
    too_large = torch.ones(1 << 18, 1 << 18, device="tpu")
    with pytest.raises(torch.OutOfMemoryError, match="TPU compiler refused"):
        small.cpu()
    assert small.tolist() == [2, 2, 2]
    with pytest.raises(torch.OutOfMemoryError):
        too_large.sum().item()


def test_an_allocation_beyond_memory_raises_and_the_process_carries_on(unverified):
    weights = torch.ones(2).to("tpu")
    weights += 1
    too_large = torch.ones(torch.tpu.mem_get_info()[1] * 2, device="tpu")
    with pytest.raises(torch.OutOfMemoryError):
        torch.tpu.synchronize()
    assert weights.tolist() == [2, 2]
    with pytest.raises(torch.OutOfMemoryError):
        too_large[0].item()


def test_exit_with_work_in_flight_is_clean():
    script = """
        import torch
        x = torch.ones(1024, 1024, device="tpu")
        for _ in range(20):
            x = x @ x
        torch.tpu.memory_allocated()
        pending = x + 1
    """
    assert run_python(script).stderr == ""
