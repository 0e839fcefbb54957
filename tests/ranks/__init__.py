"""Checks that every rank of a job runs. `launch` starts one job for many of them."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
from unittest import mock

import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def loopback_environment(**settings):
    tests = str(pathlib.Path(__file__).parents[1])
    path = os.pathsep.join([tests, *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", **settings}
    # A check turns it on for itself, with `compiled_for_eight_chips`.
    environment["CHECK_WITH_LIBTPU"] = "1" if environment.pop("TORCH_TPU_VERIFY", None) else ""
    return environment


def launch(size, checks, folder, **settings):
    """Gives what went wrong in each check, or None. A rank stops at its first failure."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = subprocess.run(
        [*torchrun, *address, "-m", "ranks", folder, *checks],
        env=loopback_environment(
            TORCHINDUCTOR_CACHE_DIR=str(folder / "torch"),
            **{"TORCH_TPU_CACHE_DIR": str(folder / "cache")} | settings,
        ),
        capture_output=True,
        text=True,
        timeout=1500,
        check=False,
    )
    files = [folder / f"{rank}.json" for rank in range(size)]
    results = [json.loads(file.read_text()) if file.exists() else {} for file in files]
    assert job.returncode == 0 or any(any(each.values()) for each in results), job.stderr[-4000:]
    return {
        check: "".join(each.get(check, "did not finish\n") or "" for each in results) or None
        for check in checks
    }


def job_tests(size, checks, slow=False, **settings):
    """A test for each check. The first of them runs the job."""
    outcomes = {}

    @pytest.mark.parametrize("check", checks)
    def test(check, tmp_path_factory):
        if not outcomes:
            outcomes.update(dict.fromkeys(checks, "the job failed"))
            outcomes.update(launch(size, checks, tmp_path_factory.mktemp("job"), **settings))
        assert outcomes[check] is None, outcomes[check]

    return pytest.mark.slow(test) if slow else test


@contextlib.contextmanager
def compiled_for_eight_chips():
    """Inside, jaxlib and any libtpu get each program of the last rank too."""
    import torch
    import torch.distributed as dist
    import tpu_text
    from support import forget_programs

    if dist.get_rank() != dist.get_world_size() - 1:
        yield
        return
    torch.tpu.synchronize()
    forget_programs()
    target = "v6e-8" if os.environ["CHECK_WITH_LIBTPU"] else "off"
    with mock.patch.dict(os.environ, TORCH_TPU_VERIFY=target), tpu_text.checking() as texts:
        yield
        torch.tpu.synchronize()
    assert texts
