"""Failures and interrupts, which tests/native/strict_plugin.cc makes on request."""

import pathlib
import signal
import textwrap

from support import STRICT_PLUGIN, run_python

PRELUDE = """
import ctypes, os, signal, threading, time, pytest, torch
plugin = ctypes.CDLL(os.environ["TORCH_TPU_PLATFORM"])
# A shell's background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Compiled graphs then compile at their call, as large ones do.
from torch_tpu import _C
_C.join_small_graphs(False)

def fail(step, times=1, after=0):
    plugin.strict_spare(after)
    plugin.strict_fail(step.encode(), times)

def megabytes(count):
    return torch.ones(count << 18, device="tpu")

def interrupt_soon():
    def press():
        while plugin.strict_failures_left():
            time.sleep(0.05)
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press).start()
"""


def run_strictly(script, **options):
    script = PRELUDE + textwrap.dedent(script)
    return run_python(script, TORCH_TPU_PLATFORM=STRICT_PLUGIN, **options)


def test_tensor_semantics_on_a_device_as_strict_as_a_tpu():
    script = "import sys, pytest; sys.exit(pytest.main(['-q', sys.argv[1]]))"
    semantics = pathlib.Path(__file__).parents[1] / "tensor" / "test_semantics.py"
    settings = {"TORCH_TPU_PLATFORM": STRICT_PLUGIN, "TORCH_TPU_VERIFY": "off"}
    child = run_python(script, semantics, check=False, **settings)
    assert child.returncode == 0, child.stdout[-4000:]


def test_failures_lose_nothing_that_can_be_kept():
    run_strictly("""
        weights, other = torch.zeros(3).to("tpu"), torch.ones(2).to("tpu")
        for number, step in enumerate(["compile", "launch"], 1):
            weights += 1
            other *= 2
            fail(step, 1000)
            for _ in range(2):
                with pytest.raises(RuntimeError, match=f"the {step}r? failed"):
                    weights.cpu()
            fail(step, 0)
            assert (weights.tolist(), other.tolist()) == ([number] * 3, [2**number] * 2)

        compiled = torch.compile(lambda x: x.add_(1).abs_(), backend="tpu")
        fail("compile")
        with pytest.raises(RuntimeError, match="the compiler failed"):
            compiled(weights)
        assert compiled(weights).tolist() == [3] * 3

        fail("execution")
        spoiled = weights * 2
        torch.tpu.memory_allocated()
        later = spoiled + 1
        for tensor in (later, spoiled, later):
            with pytest.raises(RuntimeError, match="failed on the device"):
                tensor.cpu()
        torch.tpu.synchronize()
        assert weights.tolist() == [3] * 3 and spoiled.fill_(1).tolist() == [1] * 3

        fail("execution")
        unread = weights * 3
        with pytest.raises(RuntimeError, match="failed on the device"):
            torch.tpu.synchronize()
        torch.tpu.synchronize()

        plugin.strict_limit_memory(64)
        ballast = megabytes(56)
        assert torch.tpu.mem_get_info()[1] == 64 << 20
        weights += 1
        large = megabytes(16)
        with pytest.raises(torch.OutOfMemoryError):
            weights.cpu()
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(16 << 18).to("tpu")
        assert weights.tolist() == [4] * 3
        with pytest.raises(torch.OutOfMemoryError):
            large[0].item()
        del ballast
        assert large[-1].item() == 1
    """)


def test_a_block_that_cannot_be_launched_loses_nothing():
    run_strictly("""
        def update():
            for x in tensors:
                x.mul_(3).add_(1).abs_().sub_(1).div_(3).add_(1)

        tensors = [megabytes(1) for _ in range(40)]
        torch.tpu.synchronize()
        # By then, twenty of them have been overwritten.
        update()
        fail("launch", after=10)
        with pytest.raises(RuntimeError, match="the launch failed"):
            torch.tpu.synchronize()
        assert [x[0].item() for x in tensors] == [2] * 40

        plugin.strict_limit_memory(64)
        update()
        doubled = [(x * 2).abs() for x in tensors]
        with pytest.raises(torch.OutOfMemoryError):
            torch.tpu.synchronize()
        del doubled
        assert [x[0].item() for x in tensors] == [3] * 40
    """)


MANY_BLOCKS = """
        def deep(x):
            for weight in weights:
                x = (x @ weight).softmax(1).cumsum(1) @ weight
            return x

        def launches(action):
            before = _C.block_metrics()["launches"]
            result = action()
            torch.tpu.current_stream().query()
            return result, _C.block_metrics()["launches"] - before

        weights = [torch.eye(256).to("tpu") for _ in range(80)]
        x = torch.ones(256, 256).to("tpu")
        expected, count = launches(lambda: deep(x))
        expected = expected.cpu()
        assert count > 32
"""


def test_the_host_does_not_wait_for_a_program_of_many_blocks():
    script = """
        with torch.tpu.graph(graph := torch.tpu.TPUGraph()):
            replayed = deep(x)
        graph.replay()
        assert torch.allclose(replayed.cpu(), expected)

        fail("hang")
        y, again = launches(lambda: deep(x))
        graph.replay()
        (end := torch.tpu.Event()).record()
        assert again == count and not end.query()
        interrupt_soon()
        with pytest.raises(KeyboardInterrupt):
            torch.tpu.synchronize()
    """
    run_strictly(MANY_BLOCKS + script)


def test_a_later_program_overwrites_nothing_that_an_earlier_has_yet_to_read():
    script = """
        for turn in range(6):
            start, end = (torch.tpu.Event(enable_timing=True) for _ in range(2))
            start.record()
            y, _ = launches(lambda: deep(x))
            # The first of these is new, and the others are handed over.
            weights[-1].mul_(2)
            end.record()
            assert torch.allclose(y.cpu(), expected)
            end.synchronize()
            assert start.elapsed_time(end) > 0
            weights[-1].div_(2)
            torch.tpu.synchronize()
    """
    run_strictly(MANY_BLOCKS + script)


def test_a_launch_that_fails_in_the_background_is_raised_by_a_read():
    script = """
        fail("launch", after=20)
        y, _ = launches(lambda: deep(x))
        with pytest.raises(RuntimeError, match="the launch failed"):
            y.cpu()
        with pytest.raises(RuntimeError, match="the program that was to compute it failed"):
            (y + 1).cpu()
        del y
        assert torch.equal(deep(x).cpu(), expected)
        torch.tpu.synchronize()
    """
    run_strictly(MANY_BLOCKS + script)


def test_what_a_chip_says_of_its_memory_is_believed():
    run_strictly("""
        x = torch.ones(3).to("tpu")
        results = [x + i for i in range(8)]
        fail("fit", 1000)
        with pytest.raises(torch.OutOfMemoryError, match="hbm"):
            results[0].cpu()
        # No culprit was looked for, which would take a compile for each guess.
        assert plugin.strict_failures_left() == 999
        fail("fit", 0)
        assert results[7].tolist() == [8] * 3

        free, _ = torch.tpu.mem_get_info()
        fail("pad")
        assert free - torch.tpu.mem_get_info()[0] == pytest.approx(1 << 20, abs=1024)
    """)


def test_the_search_for_what_failed_can_be_interrupted():
    run_strictly("""
        x = torch.ones(3).to("tpu")
        a, b = x + 1, x * 3
        fail("compile")
        fail("stall", after=1)
        interrupt_soon()
        with pytest.raises(KeyboardInterrupt):
            a.cpu()
        assert (a.tolist(), b.tolist()) == ([2] * 3, [3] * 3)
        os._exit(0)
    """)


def test_other_threads_go_on_while_one_compiles():
    """The compile would take an hour."""
    run_strictly("""
        done = torch.ones(3).to("tpu") + 1
        assert (done * 2).tolist() == [4] * 3
        fail("stall")
        threading.Thread(target=lambda: done.sin().cpu(), daemon=True).start()
        while plugin.strict_failures_left():
            time.sleep(0.01)
        assert done.tolist() == [2] * 3
        assert (done * 2).tolist() == [4] * 3 and done.cumsum(0).tolist() == [2, 4, 6]
        torch.tpu.synchronize()
        os._exit(0)
    """)


def test_an_upload_neither_waits_for_running_work_nor_cuts():
    run_strictly("""
        fail("hang")
        x = torch.ones(3, device="tpu") + 1
        (running := torch.tpu.Event(enable_timing=True)).record()
        pending, before = x * 2, torch.tpu.metrics()["executions"]
        batch = torch.ones(256, 1024).pin_memory().to("tpu", non_blocking=True)
        assert not running.query() and torch.tpu.metrics()["executions"] == before
        os._exit(0)
    """)


def test_ctrl_c_ends_a_compile_or_a_wait_and_loses_nothing():
    """What is interrupted would take an hour."""
    run_strictly("""
        x = torch.ones(3).to("tpu").requires_grad_()
        for step in (
            lambda: x.sin().cpu(),
            lambda: x.cos().sum().backward(),
            lambda: torch.compile(torch.tan, backend="tpu")(x.detach()),
        ):
            fail("stall")
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                step()
            # Another program, since the same would wait for the compile that is under way.
            extra = x.detach() * 2
            assert extra.tolist() == [2] * 3
        torch.testing.assert_close(x.grad.cpu(), -torch.ones(3).sin())

        # A handler may use the device, and one that does not raise ends nothing.
        seen = []
        def handler(*_):
            seen.append(extra.tolist())
            if len(seen) == 2:
                raise TimeoutError
            interrupt_soon()
        signal.signal(signal.SIGINT, handler)
        fail("hang")
        y = x + 1
        interrupt_soon()
        with pytest.raises(TimeoutError):
            torch.tpu.synchronize()
        assert seen == [[2] * 3] * 2
    """)


def test_ctrl_c_ends_the_process_too():
    script = """
        fail("hang")
        x = torch.ones(3, device="tpu")
        interrupt_soon()
        torch.tpu.synchronize()
    """
    child = run_strictly(script, check=False)
    assert child.returncode == -signal.SIGINT and child.stderr.endswith("KeyboardInterrupt\n")


def test_a_limit_on_address_space_raises_and_loses_nothing():
    script = """
        import resource, pytest, torch
        weights, host = torch.zeros(3).to("tpu").add_(1), torch.ones(12 << 20)
        (weights * host[:3].to("tpu")).cpu()
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (600 << 20), resource.RLIM_INFINITY))
        assert torch.tpu.mem_get_info()[0] <= 600 << 20

        others = [weights * number for number in range(40)]
        weights += 1
        large = weights[0] + torch.arange(1 << 28, device="tpu")
        before = torch.tpu.metrics()["compilations"]
        with pytest.raises(torch.OutOfMemoryError):
            weights.cpu()
        assert torch.tpu.metrics()["compilations"] == before + 1
        del large

        for make in (lambda: host.to("tpu"), lambda: weights[0].expand(12 << 20) + 1):
            held = []
            with pytest.raises(torch.OutOfMemoryError):
                for _ in range(20):
                    held.append(make())
                    torch.tpu.synchronize()
            assert len(held) > 4
        del held
        assert weights.tolist() == [2] * 3 and others[7].tolist() == [7] * 3
    """
    run_python(script, TORCH_TPU_PLATFORM="cpu")
