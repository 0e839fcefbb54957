"""What can be checked without a second build. `make test-packages` does the rest."""

import importlib.metadata
import json
import pathlib
import subprocess

import pytest
import torch
from support import run_python

ROOT = pathlib.Path(__file__).parents[2]

ANOTHER_TORCH = """
    import importlib, warnings, torch
    warnings.simplefilter("error")
    {change}
    import torch_tpu
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    for (batch,) in torch.utils.data.DataLoader([(torch.ones(2),)]):
        with torch.random.fork_rng():
            torch.utils.checkpoint.checkpoint(model, batch, use_reentrant=False).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    assert not torch.tpu.is_available() and not torch.accelerator.is_available()
    for use in ("torch.ones(1, device='tpu')", "model.to('tpu')", "torch.tpu.plan"):
        try:
            exec(use)
        except (AttributeError, RuntimeError) as error:
            print(error)
"""
MISSING_SYMBOL = """
    def load(name, package=None, real=importlib.import_module):
        if name.startswith("torch_tpu._C_"):
            raise ImportError("undefined symbol: _ZN2at")
        return real(name, package)
    importlib.import_module = load
"""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ('torch.__version__ = "2.9.1.dev1+cpu"', "but torch 2.9.1.dev1+cpu is installed"),
        (MISSING_SYMBOL, "differs from the release"),
    ],
    ids=["version", "build"],
)
def test_an_unsupported_torch_is_explained_at_first_use(change, message):
    child = run_python(ANOTHER_TORCH.format(change=change), TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert child.stdout.count(message) == 3 and "symbol" not in child.stdout


def test_the_package_asks_for_the_torch_that_it_was_built_for():
    metadata = importlib.metadata.metadata("open-torch-tpu")
    version = torch.__version__.partition("+")[0]
    [needed] = [x for x in metadata.get_all("Requires-Dist") if x.startswith(("torch<", "torch>"))]
    assert set(needed.removeprefix("torch").split(",")) == {f">={version}", f"<={version}"}
    assert set(metadata.get_all("Provides-Extra")) == {"tpu", "cuda", "pallas", "examples", "dev"}


def test_an_unoptimised_build_is_refused(tmp_path):
    command = ["cmake", "-GNinja", "-S", ROOT, "-B", tmp_path, "-DCMAKE_BUILD_TYPE=Debug"]
    assert b"not optimised" in subprocess.run(command, capture_output=True, check=False).stderr
    subprocess.run([*command, "-DTORCH_TPU_ALLOW_UNOPTIMIZED=ON"], check=True)


def test_clang_can_read_the_commands_for_clangd(tmp_path):
    run_python(ROOT / "tools" / "setup_clangd.py", "--out", tmp_path / "compile_commands.json")
    entries = json.loads((tmp_path / "compile_commands.json").read_text())
    assert {entry["file"] for entry in entries} >= set(map(str, ROOT.glob("csrc/**/*.cc")))
    subprocess.run(
        ["clang-tidy", "-p", tmp_path, ROOT / "csrc/torch/tensor/view_decoder.cc"], check=True
    )
