import marimo

__generated_with = "0.26.1"
app = marimo.App(app_title="Parallelism")


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # Several devices

    One process sees all chips of its host. Without a TPU, `TORCH_TPU_CPU_DEVICES` makes the CPU
    platform pose as several.
    """)


@app.cell
def _():
    import os
    import pathlib
    import subprocess
    import sys
    import tempfile

    import marimo as mo
    import torch

    os.environ["TORCH_TPU_CPU_DEVICES"] = "2"
    return mo, pathlib, subprocess, sys, tempfile, torch


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## One process for each device

    Data and tensor parallelism run under plain `torchrun`. This script trains one model in the way
    that you choose, and prints each rank's share of the first weight. All ways give the same loss.
    """)


@app.cell
def _(mo):
    way = mo.ui.radio(["DDP", "FSDP", "tensor parallel"], "FSDP", inline=True)
    way
    return (way,)


@app.cell
def _():
    SCRIPT = """
    import sys, torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel as tp

    mesh = dist.init_device_mesh("tpu", (2,))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16))
    model, first, x = model.to("tpu"), model[0], torch.randn(32, 16).to("tpu")

    if sys.argv[1] == "tensor parallel":
        tp.parallelize_module(model, mesh, {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()})
    else:
        x = x.chunk(2)[dist.get_rank()]
        wrap = fully_shard if sys.argv[1] == "FSDP" else torch.nn.parallel.DistributedDataParallel
        model = wrap(model)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for _ in range(20):
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()

    dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
    share = first.weight if sys.argv[1] == "DDP" else first.weight.to_local()
    print(f"rank {dist.get_rank()} holds {list(share.shape)}, loss {loss.item():.4f}\\n", end="")
    dist.destroy_process_group()
    """
    return (SCRIPT,)


@app.cell
def _(SCRIPT, mo, pathlib, subprocess, sys, tempfile, way):
    with tempfile.TemporaryDirectory() as _folder, mo.status.spinner("Running two ranks"):
        (_script := pathlib.Path(_folder, "train.py")).write_text(SCRIPT)
        _torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        _here = ["--standalone", "--local-addr=127.0.0.1"]
        job = subprocess.run(
            [*_torchrun, *_here, _script, way.value], capture_output=True, text=True
        )
    mo.plain_text(job.stderr if job.returncode else job.stdout)
    return (job,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## One process for all devices

    Tensors move with `.to`. A process holds its chips until it ends, so on a TPU host restart the
    notebook before you run the ranks again.
    """)


@app.cell
def _(job, mo, torch):
    mo.stop(job.returncode != 0)
    devices = [f"tpu:{index}" for index in range(torch.tpu.device_count())]
    hidden = torch.ones(2, 4)
    for _device in devices:
        hidden = torch.nn.Linear(4, 4, device=_device)(hidden.to(_device))
    mo.plain_text(f"A layer on each of {devices} gives\n{hidden.detach()}")


if __name__ == "__main__":
    app.run()
