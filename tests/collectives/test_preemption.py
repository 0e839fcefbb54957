"""examples/pretrain.py on two nodes, each in a network namespace of its own, killed twice."""

import pathlib
import re
import subprocess
import sys

import pytest
from ranks import loopback_environment

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"

# The namespaces are joined to each other and to nothing else.
NODES = """
ip link set lo up
unshare --net sh -c 'until ip link set wire1 name wire 2>/dev/null; do sleep 0.1; done
  ip link set lo up; ip address add 10.0.0.2/24 dev wire; ip link set wire up
  exec "$0" -m torch.distributed.run --rdzv-conf=is_host=0 --local-addr=10.0.0.2 "$@"' "$0" "$@" &
until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
ip link add wire type veth peer name wire1 netns $! || { kill $!; exit 1; }
ip address add 10.0.0.1/24 dev wire; ip link set wire up
"$0" -m torch.distributed.run --rdzv-conf=is_host=1 --local-addr=10.0.0.1 "$@"; first=$?
wait $! && exit $first
"""

RANK = """
import os, pathlib, signal, sys, torch, pretrain
from torch.distributed.checkpoint import FileSystemWriter
from torch.optim.optimizer import register_optimizer_step_pre_hook

folder = pathlib.Path(sys.argv[sys.argv.index("--checkpoints") + 1])
write = FileSystemWriter.write_data

def die_once(name, rank, is_time):
    if folder.name == "killed" and is_time and torch.distributed.get_rank() == rank:
        if not (folder / name).exists():
            (folder / name).touch()
            os.kill(os.getpid(), signal.SIGKILL)

def write_data(self, *arguments):
    result = write(self, *arguments)
    die_once("mid-save", 0, self.path.name == "6")
    return result

FileSystemWriter.write_data = write_data
first = folder / "3/.metadata"
register_optimizer_step_pre_hook(lambda *_: die_once("mid-step", 3, first.exists()))
pretrain.main()
# In one write, since the ranks share a pipe and torchrun turns buffering off.
os.write(1, f"compilations {torch.tpu.metrics()['compilations']}\\n".encode())
"""


def train(tmp_path, name):
    (script := tmp_path / "rank.py").write_text(RANK)
    job = "--nnodes=2 --nproc-per-node=2 --max-restarts=4 --rdzv-backend=c10d --rdzv-id=job"
    job += " --rdzv-endpoint=10.0.0.1:29400"
    options = "--tensor 2 --steps 8 --every 3 --layers 2 --width 128 --length 16 --checkpoints"
    environment = loopback_environment(
        GLOO_SOCKET_IFNAME="wire", TORCH_TPU_CACHE_DIR=str(tmp_path / f"cache-{name}")
    )
    environment["PYTHONPATH"] += f":{EXAMPLES}"
    isolated = [
        "unshare",
        "--map-root-user",
        "--net",
        "--pid",
        "--fork",
        "--mount-proc",
        "--kill-child",
    ]
    run = subprocess.run(
        [
            *isolated,
            "sh",
            "-c",
            NODES,
            sys.executable,
            *job.split(),
            script,
            *options.split(),
            tmp_path / name,
        ],
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert run.returncode == 0, run.stderr[-4000:]
    return re.findall(r"step (\d+): loss ([\d.]+)", run.stdout), re.findall(
        r"compilations (\d+)", run.stdout
    )


@pytest.mark.slow
@pytest.mark.usefixtures("quick_children")
def test_a_restarted_job_goes_on_as_if_never_stopped(tmp_path):
    losses, compilations = train(tmp_path, "killed")
    assert [int(step) for step, _ in losses] == [1, 2, 3, 4, 5, 6, 4, 5, 6, 7, 8]
    assert compilations == ["0"] * 4
    assert set(losses) == set(train(tmp_path, "whole")[0])
