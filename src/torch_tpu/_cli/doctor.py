"""`torch-tpu doctor`: what is installed, and whether it works."""

import argparse
import collections
import concurrent.futures
import contextlib
import datetime
import functools
import importlib.metadata
import os
import platform
import subprocess
import sys
import time
import types
from collections.abc import Callable
from typing import TextIO

import torch

from torch_tpu import _C, _distributed, _registration
from torch_tpu._api import device
from torch_tpu._cli import cache, checks

_PACKAGES = (
    "open-torch-tpu",
    "torch",
    "libtpu",
    "xla-cpu-pjrt",
    "jax-cuda13-pjrt",
    "jax",
    "transformers",
)
_SETTINGS = ("TORCH_TPU_", "TPU_", "LIBTPU_", "XLA_")
_FILE = "torch-tpu-report.txt"
_SECONDS_OF_ALL = 570


class _NotPossible(Exception):
    pass


def _version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def _chips() -> str:
    counts = collections.Counter(generation for generation, _ in _C.find_chips())
    return ", ".join(f"{count} x {generation}" for generation, count in counts.items()) or "none"


def _cache_use() -> str:
    try:
        directory = _C.cache_directory()
        return cache.describe(directory) if directory else "off"
    except (OSError, RuntimeError) as error:
        return str(error)


def _start() -> str:
    if _version("torch-tpu"):
        raise RuntimeError(
            "Google's torch-tpu is installed too, under the same import name. Uninstall both, and "
            "then install one"
        )
    _registration.require_device()
    device.init()
    return f"platform {_C.platform()}, {device.device_count()} x {device.get_device_name()}"


def _ops() -> str:
    def program(x: torch.Tensor) -> list[torch.Tensor]:
        x = x.detach().requires_grad_()
        y = (x @ x.T).softmax(1)[:, ::2].cumsum(0).sort().values
        return [y.cpu(), torch.autograd.grad(y.square().sum(), x)[0].cpu()]

    x = torch.linspace(-1, 1, 96).reshape(12, 8).sin()
    torch.testing.assert_close(program(x.to("tpu")), program(x), rtol=1e-3, atol=1e-4)
    return "values and gradients match the CPU's"


def _collective() -> str:
    count = device.device_count()
    if count == 1:
        raise _NotPossible("it takes two devices")
    store = torch._C._distributed_c10d.HashStore()

    def rank(number: int) -> torch.Tensor:
        options = types.SimpleNamespace(
            store=store,
            group_id="doctor",
            group_rank=number,
            group_size=count,
            global_ranks_in_group=[],
            timeout=datetime.timedelta(minutes=2),
        )
        x = torch.full((8,), number + 1.0, device=f"tpu:{number}")
        _distributed.create_backend(options).allreduce([x]).wait()
        return x.cpu()

    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        for total in threads.map(rank, range(count)):
            torch.testing.assert_close(total, torch.full((8,), count * (count + 1) / 2))
    return f"an all-reduce over {count} devices"


def _seconds_for(name: str) -> float:
    return 180 if name in checks.ON_RANKS else 120


def _apart(name: str, deadline: float) -> str:
    """In a process of its own, so that one hang costs one check. This one leaves the chips free."""
    ranks = min(max(device.device_count(), 2), 8) if name in checks.ON_RANKS else 0
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}"] if ranks else []
    if ranks > device.device_count() and _C.platform() == "tpu":
        raise _NotPossible("it takes two chips")
    if (seconds := min(_seconds_for(name), deadline - time.monotonic())) <= 0:
        raise RuntimeError("the checks before it took all the time")
    with subprocess.Popen(
        [sys.executable, *command, "-m", checks.__name__, name],
        env=os.environ | {"TORCH_TPU_FALLBACK": "error", "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as child:
        try:
            output, errors = child.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            # torchrun ends its ranks when it is asked to end.
            child.terminate() if ranks else child.kill()
            raise RuntimeError(f"no answer in {seconds:.0f} s") from None
    if child.returncode != 0:
        raise RuntimeError(f"exit status {child.returncode}\n{errors[-4000:]}")
    return output.splitlines()[-1]


class _Report:
    def __init__(self, file: TextIO | None) -> None:
        self._files = [sys.stdout, *filter(None, [file])]

    def show(self, name: str, text: str) -> None:
        for file in self._files:
            # Flushed, so that the report survives a driver that hangs.
            print(f"{name:<16}{text}", file=file, flush=True)

    def check(self, name: str, check: Callable[[], str]) -> bool:
        start = time.perf_counter()
        try:
            self.show(name, f"ok: {check()} ({time.perf_counter() - start:.1f} s)")
        except _NotPossible as reason:
            self.show(name, f"not checked: {reason}")
        except Exception as error:
            self.show(name, f"FAILED: {error}")
            return False
        return True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="all checks, in under 10 minutes")
    parser.add_argument("--out", help=f"a file for the report too; with --full, {_FILE}")


def _examine(report: _Report, is_full: bool) -> bool:
    report.show("python", f"{platform.python_version()} on {platform.platform()}")
    for package in _PACKAGES:
        report.show(package, _version(package) or "not installed")
    for name, value in sorted(os.environ.items()):
        if name.startswith(_SETTINGS):
            report.show("setting", f"{name}={value}")
    report.show("chips", _chips())
    report.show("cache", _cache_use())
    if is_full:
        deadline = time.monotonic() + _SECONDS_OF_ALL
        steps = {name: functools.partial(_apart, name, deadline) for name in checks.CHECKS}
        return all([report.check(name, step) for name, step in steps.items()])
    # The CPU platform poses as two devices, so that it can rehearse a collective.
    os.environ.setdefault("TORCH_TPU_CPU_DEVICES", "2")
    quick = {"ops": _ops, "donation": checks.donation, "collective": _collective}
    return report.check("runtime", _start) and all([report.check(*each) for each in quick.items()])


def run(options: argparse.Namespace) -> int:
    path = options.out or (_FILE if options.full else None)
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(os.path.expanduser(path), "w")) if path else None
        except OSError as error:
            print(f"torch-tpu doctor: {error}", file=sys.stderr)
            return 2
        passed = _examine(_Report(file), options.full)
    if path:
        print(f"The report is in {path}.", file=sys.stderr)
    return 0 if passed else 1
