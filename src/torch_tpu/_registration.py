"""Tells PyTorch about the device. Nothing here starts the runtime."""

import atexit
import functools
import os
import sys
import warnings

import torch
from torch.utils import backend_registration

from torch_tpu import _moved

# Where each platform's PJRT plugin lies in its wheel.
_PLUGINS = {
    "cpu": ["xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"],
    "tpu": ["libtpu/libtpu.so"],
    "cuda": [
        "jax_plugins/xla_cuda13/xla_cuda_plugin.so",
        "jax_plugins/xla_cuda12/xla_cuda_plugin.so",
    ],
}


def _find(*files: str) -> str | None:
    """Looks without importing, since importing a plugin's package changes the environment."""
    paths = (os.path.join(root, file) for root in sys.path for file in files)
    return next((os.path.abspath(path) for path in paths if os.path.isfile(path)), None)


def find_plugins() -> dict[str, str]:
    return {platform: path for platform, files in _PLUGINS.items() if (path := _find(*files))}


def _pallas_exporter() -> tuple[list[str], list[str]]:
    """The command that exports our own kernels, and the files that it depends on."""
    jax = _find("jax/version.py")
    if jax is None or not sys.executable:
        return [], []
    folder = os.path.join(os.path.dirname(__file__), "_pallas")
    files = [os.path.join(folder, f"{name}.py") for name in ("script", "export", "flash", "paged")]
    return [sys.executable, files[0]], [*files, jax]


def add_device() -> None:
    choice = os.environ.get("TORCH_TPU_PLATFORM", "").strip().strip("'\"").lower()
    if choice in ("off", "0", "false", "no"):
        return

    # PyTorch has room for one accelerator, and a real GPU is a better one than our CPU platform.
    prefers_gpu = not choice and torch.cuda.device_count() > 0
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(f'the backend "{taken}" already holds the one slot for such devices')
    try:
        from torch_tpu import _C
    except ImportError as error:
        from torch_tpu._api import unavailable

        if not prefers_gpu:
            unavailable.register(str(error))
        return
    if prefers_gpu and not _C.find_chips():
        return

    from torch_tpu import _distributed, _patches
    from torch_tpu._api import device

    _C.register_backend(find_plugins(), *_pallas_exporter())
    backend_registration.rename_privateuse1_backend("tpu")
    torch._register_device_module("tpu", device)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.set_autocast_dtype("tpu", torch.bfloat16)
    _distributed.register()
    _patches.install()
    atexit.register(_C.shut_down)


def require_device() -> None:
    if not hasattr(torch, "tpu"):
        raise RuntimeError(
            'the device "tpu" is not registered: TORCH_TPU_PLATFORM is off, or this host has a GPU '
            "and no TPU. Set TORCH_TPU_PLATFORM=cpu to use it anyway"
        )


@functools.cache
def register() -> None:
    """Never raises: that would break `import torch` for programs that want no TPU."""
    _moved.install()
    try:
        add_device()
    except Exception as error:
        warnings.warn(
            f'torch_tpu could not add the device "tpu": {error}. Reinstall open-torch-tpu for '
            f"torch {torch.__version__}, or set TORCH_TPU_PLATFORM=off to silence this.",
            stacklevel=2,
        )
