"""`torch-tpu run`, on programs that say "cuda" throughout."""

import subprocess
import sys
import textwrap

import pytest
from ranks import free_port, loopback_environment

pytestmark = pytest.mark.usefixtures("quick_children")

HELPER = """
    from __future__ import annotations
    import torch as th
    from torch import cuda
    from torch.cuda.amp import GradScaler, autocast
    import torch.cuda.nvtx as nvtx

    DEVICE = th.device("cuda:0" if cuda.is_available() else "cpu")

    def step(model, optimizer, x):
        scaler = GradScaler()
        with nvtx.range("step"), autocast(dtype=th.float16):
            y = model(x.cuda(non_blocking=True))
        assert y.dtype == th.float16 and scaler.is_enabled()
        scaler.scale(y.float().square().mean() / 1024).backward()
        scaler.step(optimizer)
"""

SCRIPT = """
    "A docstring."
    import argparse, io, json, pickle
    import torch, torch.cuda
    import helper

    class Options:
        cuda = True

    def child(rank, queue):
        queue.put(torch.ones(1, device="cuda").device.type)

    def main():
        parser = argparse.ArgumentParser()
        parser.add_argument("--device", choices=["cuda", "cpu"])
        parser.add_argument("-m")
        device = parser.parse_args().device
        assert __doc__ == "A docstring." and __file__.endswith("train.py")
        assert pickle.loads(pickle.dumps(Options())).cuda and json.loads('{"cuda": 1}')["cuda"]
        print("using", device)

        kind = "cuda" if "cuda" in device else "cpu"
        model = torch.nn.Linear(4, 2, **{"device": device}).to(f"cuda:{0}").cuda()
        before = model.weight.clone()
        helper.step(model, torch.optim.AdamW(model.parameters(), fused=True), torch.ones(3, 4))
        assert not model.weight.equal(before) and torch.amp.GradScaler().is_enabled()

        x = torch.randn(4, generator=torch.Generator(device), device=helper.DEVICE)
        assert x.is_cuda and not x.cpu().is_cuda and x.device == helper.DEVICE
        assert x.device.type == kind and x.device.type in ("cuda", "mps")
        assert "cuda" in str(x.device)
        assert str(x.device).startswith("cuda") and {"cuda": 1, "cpu": 0}[x.device.type]
        match x.device.type:
            case "cuda":
                pass
            case _:
                raise AssertionError
        longs = torch.cuda.FloatTensor(2, 3).type(torch.cuda.LongTensor)
        assert isinstance(longs, torch.cuda.LongTensor)
        assert torch.cuda.get_device_capability() >= (8, 0) and torch.cuda.is_bf16_supported()
        assert torch.cuda.get_device_properties(device).major == 8 < torch.cuda.memory_allocated()
        torch.cuda.set_device(device)
        with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device("cuda:0"):
            torch.cuda.synchronize("cuda")
        assert not hasattr(torch.cuda, "cudart")

        @torch.compile(fullgraph=True)
        def compiled(x):
            with torch.amp.autocast(device_type=kind, dtype=torch.bfloat16):
                return model(x.cuda() + torch.ones(4, device=device)) * (2 if x.is_cuda else 3)

        assert compiled(x).dtype == torch.bfloat16

        # A checkpoint as a machine with many GPUs writes it.
        torch.serialization.register_package(-1, lambda _: "cuda:5", lambda *_: None)
        torch.save(torch.ones(2), file := io.BytesIO())
        for place in (None, "cuda", {"cuda:5": "cuda:0"}):
            assert torch.load(io.BytesIO(file.getvalue()), map_location=place).is_cuda

        queue = torch.multiprocessing.get_context("spawn").SimpleQueue()
        torch.multiprocessing.spawn(child, (queue,))
        print(x.device, queue.get())

    if __name__ == "__main__":
        main()
"""

JOB = """
    import os, torch
    import torch.distributed as dist

    rank = int(os.environ["LOCAL_RANK"])
    assert dist.is_nccl_available()
    dist.init_process_group(backend="nccl", device_id=torch.device(f"cuda:{rank}"))
    torch.cuda.set_device(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda(rank), [rank])
    model(torch.full((1, 1), rank * 2.0).to(rank)).backward()
    assert dist.get_backend() == "nccl" and model.module.weight.grad.is_cuda
    print(f"gradient {model.module.weight.grad.item()}\\n", end="")
    dist.destroy_process_group()
"""


def run(folder, command, **files):
    for name, text in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    return subprocess.run(
        [sys.executable, "-m", *command.split()],
        cwd=folder,
        env=loopback_environment(),
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def test_a_script_its_modules_and_its_children(tmp_path):
    child = run(tmp_path, "torch_tpu run train.py --device cuda -m 1", train=SCRIPT, helper=HELPER)
    assert child.stdout == "using cuda\ntpu:0 tpu\n", child.stderr
    assert not (tmp_path / "__pycache__").exists()


@pytest.mark.parametrize(
    "command",
    [
        "torch_tpu run torchrun {} job.py",
        pytest.param("torch.distributed.run {} -m torch_tpu run -m job", marks=pytest.mark.slow),
    ],
)
def test_under_torchrun(command, tmp_path):
    options = f"--nproc-per-node=2 --master-addr=127.0.0.1 --master-port={free_port()}"
    child = run(tmp_path, command.format(options), job=JOB)
    assert child.stdout == "gradient 1.0\n" * 2, child.stderr


def test_what_cannot_be_mapped_names_its_line(tmp_path):
    script = """
        import sys, pytest, torch
        from torch.cuda import is_available

        with pytest.raises(RuntimeError, match=r"bad.py:6: .*torch.cuda.tunable: only CUDA has it"):
            torch.cuda.tunable.enable()
        with pytest.raises(RuntimeError, match=r"bad.py:8: .*asks for CUDA itself"):
            getattr(torch, "cuda").current_device()
        sys.modules["triton"] = None
        import triton
    """
    child = run(tmp_path, "torch_tpu run bad.py", bad=script)
    assert child.returncode == 1
    assert 'bad.py:10: this cannot be mapped to "tpu": a Triton kernel' in child.stderr
    assert "runpy" not in child.stderr
