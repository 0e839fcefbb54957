"""Importing, settings, and living beside programs that stay on the CPU."""

import pytest
import torch
from support import run_python

from torch_tpu import _C

NO_RUNTIME = """
    assert not torch.tpu.is_initialized()
    assert "pjrt.so" not in open("/proc/self/maps").read()
"""


@pytest.mark.parametrize("imports", ["torch", "torch_tpu, torch", "torch, torch_tpu"])
def test_importing_adds_the_device_and_starts_nothing(imports):
    script = f"""
    import {imports}
    assert torch.accelerator.current_accelerator().type == "tpu"
    assert torch.tpu.is_available() and torch.accelerator.device_count() == 1
    {NO_RUNTIME}
    print(torch.ones(2, device="tpu").sum().item(), torch.tpu.platform())
    """
    child = run_python(script, TORCH_TPU_PLATFORM=None)
    assert child.stdout == "2.0 cpu\n"
    assert child.stderr.count("\n") == 1 and "runs on the CPU" in child.stderr


def test_a_cpu_program_never_starts_the_runtime_even_with_bad_settings(tmp_path):
    script = f"""
    import sys, torch, torch.distributed as dist
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    for (batch,) in torch.utils.data.DataLoader([(torch.ones(4),)] * 4, 2, pin_memory=True):
        assert batch.is_pinned()
        with torch.random.fork_rng():
            torch.utils.checkpoint.checkpoint(model, batch, use_reentrant=False).sum().backward()
        optimizer.step()
    torch.accelerator.synchronize()
    torch.compile(model, backend="aot_eager")(batch).sum().backward()
    dist.init_process_group(store=dist.FileStore(sys.argv[1], 1), rank=0, world_size=1)
    dist.all_reduce(batch)
    dist.barrier()
    dist.all_reduce(batch, group=dist.new_group([0]))
    torch.nn.parallel.DistributedDataParallel(model)(batch).sum().backward()
    dist.destroy_process_group()
    {NO_RUNTIME}
    """
    run_python(script, tmp_path / "store", TORCH_TPU_PLATFORM="nonsense", GLOO_SOCKET_IFNAME="lo")


def test_platform_off_registers_nothing():
    script = (
        "import torch; print(hasattr(torch, 'tpu'), torch.accelerator.current_accelerator(True))"
    )
    assert run_python(script, TORCH_TPU_PLATFORM=" OFF").stdout == "False None\n"


def test_wrong_settings_name_the_fix_and_can_be_put_right(tmp_path):
    script = """
    import os, sys, torch
    for setting in sys.argv[1:]:
        name, _, value = setting.partition("=")
        os.environ[name] = value
        try:
            torch.ones(1, device="tpu")
        except RuntimeError as error:
            print(error)
        del os.environ[name]
    print(torch.ones(1, device="tpu").item())
    """
    (tmp_path / "text.so").write_text("no library")
    expected = {
        "TORCH_TPU_PLATFORM=gpu": "set it to tpu, cpu, cuda",
        "TORCH_TPU_PLATFORM=tpu": "this host has no TPU chips",
        "TORCH_TPU_PLATFORM=cuda": "open-torch-tpu[cuda]",
        f"TORCH_TPU_PLATFORM={tmp_path}/missing.so": "cannot load the PJRT plugin",
        f"TORCH_TPU_PLATFORM={tmp_path}/text.so": "cannot load the PJRT plugin",
        f"TORCH_TPU_PLATFORM={_C.__file__}": "is not a PJRT plugin",
        "TORCH_TPU_FALLBACK=never": "set it to warn or error",
        "TORCH_TPU_VERIFY=v9": "v6e-1",
        "TORCH_TPU_CPU_DEVICES=two": "whole number",
        "TORCH_TPU_CACHE_SIZE=large": "such as 500MB",
        "TORCH_TPU_LAUNCH_BLOCKING=maybe": "set it to 1 or 0",
    }
    if torch.tpu.platform() == "cuda":
        del expected["TORCH_TPU_PLATFORM=cuda"]
    *messages, result = run_python(script, *expected).stdout.splitlines()
    assert result == "1.0"
    for message, advice in zip(messages, expected.values(), strict=True):
        assert advice in message


def test_settings_are_read_as_people_type_them(tmp_path):
    child = run_python(
        "import torch; torch.ones(1, device='tpu'); print(torch.tpu.get_eager_mode().name)",
        HOME=tmp_path,
        TORCH_TPU_PLATFORM="CPU\r",
        TORCH_TPU_CACHE_DIR='"~/my programs"',
        TORCH_TPU_CACHE_SIZE="1.5 GiB",
        TORCH_TPU_DEFER_AND_FUSE="False",
        TORCH_TPU_FALLBACKS="error",
    )
    assert child.stdout == "DEFER_NEVER\n"
    assert list((tmp_path / "my programs").iterdir())
    assert "TORCH_TPU_FALLBACKS is not a setting. Did you mean TORCH_TPU_FALLBACK?" in child.stderr


def test_a_plugin_can_be_named_by_path():
    from torch_tpu._registration import find_plugins

    script = "import torch; print((torch.ones(2, device='tpu') + 1).tolist())"
    assert run_python(script, TORCH_TPU_PLATFORM=find_plugins()["cpu"]).stdout == "[2.0, 2.0]\n"


def test_the_metadata_server_is_ruled_out_before_any_plugin_loads():
    script = """
    import ctypes, os, torch
    os.unsetenv("TPU_SKIP_MDS_QUERY")
    torch.tpu.init()  # Loads the CPU plugin alone.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    print(getenv(b"TPU_SKIP_MDS_QUERY"))
    """
    assert run_python(script, TORCH_TPU_PLATFORM="cpu").stdout == "b'1'\n"


def test_the_cpu_platform_can_pose_as_several_devices():
    script = """
    import torch
    assert torch.tpu.device_count() == 2
    first = torch.arange(4.0, device="tpu:0")
    second = (first * 2)[1:].to("tpu:1") + 1
    with torch.tpu.device(1):
        assert torch.ones(1, device="tpu").device == second.device
    assert torch.tpu.current_device() == 0
    assert torch.tpu.memory_allocated(1) > 0
    print(second.tolist(), (second.to("tpu:0") - first[:3]).tolist())
    try:
        first[1:] + second
    except RuntimeError as error:
        print("same device" in str(error))
    """
    child = run_python(script, TORCH_TPU_PLATFORM="cpu", TORCH_TPU_CPU_DEVICES=2)
    assert child.stdout == "[3.0, 5.0, 7.0] [3.0, 4.0, 5.0]\nTrue\n"


def test_exiting_while_autograd_lets_go_of_a_pass_does_not_abort():
    """Its thread is made to wait for the CPU, and then for Python's lock."""
    child = run_python("""
        import os, pathlib, sys, time, torch
        x = torch.ones(3).to("tpu").requires_grad_()
        torch.autograd.grad(x.view(3), x, x)
        core = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, core)
        for task in pathlib.Path("/proc/self/task").iterdir():
            if "autograd" in (task / "comm").read_text():
                os.sched_setaffinity(int(task.name), core)
                os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
        sys.setswitchinterval(10)
        y = x.view(3)
        torch.autograd.grad(y, x, x)
        end = time.monotonic() + 0.5
        while time.monotonic() < end:
            pass
    """)
    assert "terminate" not in child.stderr


@pytest.mark.parametrize("platform", ["cpu", "off"])
def test_pickles_of_the_first_release_still_load(platform):
    script = r"""
    import pickle, torch
    for module, name, now in [
        ("_device", "_DeviceProperties", "_api.hardware"),
        ("_execution", "EagerMode", "_api.execution"),
        ("_memory", "empty_cache", "_api.memory"),
        ("_planner.api", "plan", "_api.planner"),
        ("_planner.report", "Plan", "_planner.report"),
        ("_public.pallas", "jax_op", "_api.submodules.pallas"),
        ("_random", "manual_seed", "_api.random"),
        ("_streams", "Stream", "_api.streams"),
    ]:
        loaded = pickle.loads(f"ctorch_tpu.{module}\n{name}\n.".encode())
        assert loaded.__module__ == f"torch_tpu.{now}", loaded.__module__
        assert pickle.loads(pickle.dumps(loaded)) is loaded
    """
    run_python(script, TORCH_TPU_PLATFORM=platform)
