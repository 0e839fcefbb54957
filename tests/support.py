import contextlib
import copy
import os
import pathlib
import subprocess
import sys
import textwrap

import torch
from torch.utils._pytree import tree_map_only

EXACT = {"rtol": 0, "atol": 0}
EXPERTS_REPOSITORY = pathlib.Path(__file__).parents[1] / "kernels" / "experts"
BUILD = pathlib.Path(__file__).parents[1] / "build"
STRICT_PLUGIN = BUILD / "libstrict_plugin.so"
POSING_PLUGIN = BUILD / "libposing_plugin.so"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Plainer code, made three times as fast: for child processes and sweeps, which mostly compile.
QUICK_CODE = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"


def metric(name):
    return torch.tpu.metrics()[name]


def block_metrics():
    from torch_tpu import _C

    return _C.block_metrics()


def programs_built():
    """Disk hits count too, or a warm cache would hide a recompiling loop."""
    return metric("compilations") + metric("cache_hits_disk")


def assert_settled(counts, after_step):
    """`counts` holds programs_built() as it stood at the end of each step."""
    assert counts[-1] == counts[after_step - 1], f"still compiling: {counts}"


@contextlib.contextmanager
def counting():
    """Gives a dict that, after the block, holds how much each metric grew in it."""
    torch.tpu.synchronize()
    before, grown = torch.tpu.metrics() | block_metrics(), {}
    yield grown
    after = torch.tpu.metrics() | block_metrics()
    grown.update({name: value - before[name] for name, value in after.items()})
    grown["programs"] = grown["compilations"] + grown["cache_hits_disk"]


@contextlib.contextmanager
def padding(mode):
    """With "poisoned", padding is filled with NaN and extreme integers after every op."""
    from torch_tpu import _C

    _C.set_padding_mode(["off", "on", "poisoned"].index(mode))
    try:
        yield
        torch.tpu.synchronize()
    finally:
        _C.set_padding_mode(1)


def forget_programs():
    """Empties the memory cache, and forgets which sizes have been seen."""
    from torch_tpu import _C

    _C.forget_programs()


def stop_verifying(monkeypatch):
    from torch_tpu import _C

    _C.keep_tpu_texts(False)
    monkeypatch.delenv("TORCH_TPU_VERIFY", raising=False)


def fresh_copy(value, device):
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(device)
    return value.to(device, copy=True)


def to_host(tree):
    def read(tensor):
        assert tensor.device.type == "tpu", "a result left the device"
        return tensor.detach().cpu()

    return tree_map_only(torch.Tensor, read, tree)


def compare(program, *inputs, rtol=1e-4, atol=1e-5, equal_nan=False):
    """Runs program(device, *inputs) on the CPU and on "tpu", each on its own copies.

    Values, shapes and dtypes must agree. Returns the device's results, on the host.
    """
    expected = program("cpu", *(fresh_copy(x, "cpu") for x in inputs))
    actual = to_host(program("tpu", *(fresh_copy(x, "tpu") for x in inputs)))
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=equal_nan)
    return actual


def run_python(script, *arguments, check=True, **settings):
    """Runs a script, or a file, in a new process. A setting of None is removed."""
    environment = {**os.environ, "TORCH_TPU_VERIFY": None, "XLA_FLAGS": QUICK_CODE, **settings}
    source = ["-c", textwrap.dedent(script)] if isinstance(script, str) else [script]
    child = subprocess.run(
        [sys.executable, *source, *map(str, arguments)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert not check or child.returncode == 0, child.stderr
    return child


def run_in_child(file, function, **settings):
    """Calls a function of a test file in a new process."""
    script = "import runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]]()"
    run_python(script, file, function, PYTHONPATH=pathlib.Path(__file__).parent, **settings)
