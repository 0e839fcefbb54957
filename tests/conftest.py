"""Tests run with no fallback, an empty cache, and every program checked for a TPU."""

import gc
import importlib.util
import os

import pytest

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TORCH_TPU_FALLBACK"] = "error"
os.environ["TORCH_TPU_CACHE_DIR"] = "off"
os.environ.setdefault("TORCH_TPU_PLATFORM", "cpu")
# Tests run on every core, so a thread that spins takes time from another test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
HAS_LIBTPU = importlib.util.find_spec("libtpu") is not None
if HAS_LIBTPU:
    os.environ.setdefault("TORCH_TPU_VERIFY", "v6e-1")

import torch  # noqa: E402
import tpu_text  # noqa: E402
from support import QUICK_CODE, forget_programs, stop_verifying  # noqa: E402

from torch_tpu import _C  # noqa: E402

_C.verify_passes()


def pytest_collection_finish():
    # Each full collection would otherwise walk the operator database and all that is imported.
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    if not HAS_LIBTPU:
        terminalreporter.write_line(
            "WARNING: libtpu is not installed. No program was compiled for a TPU. jaxlib verified "
            "their text, and the tests that need the compiler itself were skipped.",
            yellow=True,
            bold=True,
        )


@pytest.fixture(autouse=True)
def isolated():
    torch.manual_seed(1234)
    forget_programs()
    with tpu_text.checking():
        yield
        torch.tpu.synchronize()


@pytest.fixture
def unverified(monkeypatch, isolated):
    """For programs whose ops other tests check for a TPU, where that would only cost time."""
    stop_verifying(monkeypatch)


@pytest.fixture
def quick_children(monkeypatch):
    """For processes that `run_python` does not start."""
    torch.tpu.init()  # Or this process might read the flags too.
    monkeypatch.setenv("XLA_FLAGS", QUICK_CODE)


@pytest.fixture
def verified(monkeypatch, isolated):
    """Undoes the `unverified` of a whole file."""
    _C.keep_tpu_texts(True)
    if HAS_LIBTPU:
        monkeypatch.setenv("TORCH_TPU_VERIFY", "v6e-1")


@pytest.fixture
def libtpu(verified):
    if not HAS_LIBTPU:
        pytest.skip("libtpu is not installed")


@pytest.fixture
def fresh_dynamo(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("torch")))
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


@pytest.fixture(params=["joined", "launched"])
def both_ways_of_compiled_graphs(request):
    """Small graphs join the pending program. With "launched" they take the path of large ones."""
    _C.join_small_graphs(request.param == "joined")
    yield
    _C.join_small_graphs(True)
