"""`torch-tpu doctor`: what is installed, and whether it works."""

import collections
import concurrent.futures
import contextlib
import datetime
import importlib.metadata
import os
import platform
import time
import types
from collections.abc import Callable

import torch

from torch_tpu import _C, _distributed, _registration
from torch_tpu._api import device
from torch_tpu._cli import cache

_PACKAGES = ("open-torch-tpu", "torch", "libtpu", "xla-cpu-pjrt", "jax", "transformers")
_SETTINGS = ("TORCH_TPU_", "TPU_", "LIBTPU_", "XLA_")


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


def _donation() -> str:
    x = torch.zeros(1 << 20).to("tpu")
    device.reset_peak_memory_stats()
    before = device.memory_allocated()
    x.add_(1)
    device.synchronize()
    if (extra := device.max_memory_allocated() - before) >= x.nbytes:
        raise RuntimeError(f"an update in place took {extra} more bytes")
    torch.testing.assert_close(x.cpu(), torch.ones(1 << 20))
    return "an update in place reused its buffer"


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


def _show(name: str, text: str) -> None:
    # Flushed, so that the report survives a driver that hangs.
    print(f"{name:<16}{text}", flush=True)


def _check(name: str, check: Callable[[], str]) -> bool:
    start = time.perf_counter()
    try:
        _show(name, f"ok: {check()} ({time.perf_counter() - start:.1f} s)")
    except _NotPossible as reason:
        _show(name, f"not checked: {reason}")
    except Exception as error:
        _show(name, f"FAILED: {error}")
        return False
    return True


def run() -> int:
    _show("python", f"{platform.python_version()} on {platform.platform()}")
    for package in _PACKAGES:
        _show(package, _version(package) or "not installed")
    for name, value in sorted(os.environ.items()):
        if name.startswith(_SETTINGS):
            _show("setting", f"{name}={value}")
    _show("chips", _chips())
    _show("cache", _cache_use())
    # The CPU platform poses as two devices, so that it can rehearse a collective.
    os.environ.setdefault("TORCH_TPU_CPU_DEVICES", "2")
    if not _check("runtime", _start):
        return 1
    checks = {"ops": _ops, "donation": _donation, "collective": _collective}
    passed = [_check(name, check) for name, check in checks.items()]
    return 0 if all(passed) else 1
