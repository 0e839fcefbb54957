"""Tells PyTorch about the device. Nothing here starts the runtime."""

import atexit
import functools
import os
import sys
import warnings

import torch
from torch.utils import backend_registration

# Where each platform's PJRT plugin lies in its wheel.
_PLUGINS = {
    "cpu": ["xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"],
    "tpu": ["libtpu/libtpu.so"],
    "cuda": [
        "jax_plugins/xla_cuda13/xla_cuda_plugin.so",
        "jax_plugins/xla_cuda12/xla_cuda_plugin.so",
    ],
}


def _find_plugins() -> dict[str, str]:
    """Looks without importing, since importing a plugin's package changes the environment."""
    found: dict[str, str] = {}
    for platform, files in _PLUGINS.items():
        for path in (os.path.join(root, file) for root in sys.path for file in files):
            if os.path.isfile(path):
                found[platform] = os.path.abspath(path)
                break
    return found


def _register() -> None:
    choice = os.environ.get("TORCH_TPU_PLATFORM", "").strip().strip("'\"").lower()
    if choice in ("off", "0", "false", "no"):
        return

    from torch_tpu import _C, _compile, _device, _distributed, _imports, _precision

    # PyTorch has room for one accelerator, and a real GPU is a better one than our CPU platform.
    if not choice and torch.cuda.device_count() > 0 and _C.count_tpu_chips() == 0:
        return
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(f'the backend "{taken}" already holds the one slot for such devices')

    _C.register_backend(_find_plugins())
    backend_registration.rename_privateuse1_backend("tpu")
    torch._register_device_module("tpu", _device)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.set_autocast_dtype("tpu", torch.bfloat16)
    _distributed.keep_gloo_the_default()
    _precision.accumulate_losses_in_float32()
    _compile.take_over_from_inductor()
    _imports.when_imported("torch.nn.attention.flex_attention", _compile.allow_flex_attention)
    atexit.register(_C.shut_down)


@functools.cache
def register() -> None:
    """Never raises: that would break `import torch` for programs that want no TPU."""
    try:
        _register()
    except Exception as error:
        warnings.warn(
            f'torch_tpu could not add the device "tpu": {error}. Reinstall open-torch-tpu for '
            f"torch {torch.__version__}, or set TORCH_TPU_PLATFORM=off to silence this.",
            stacklevel=2,
        )
