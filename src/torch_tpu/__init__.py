"""Makes "tpu" a PyTorch device. `import torch` loads this package; the interface is `torch.tpu`."""

__all__: list[str] = []
__version__ = "0.1.0"


# Defined before torch is imported, because importing torch calls it.
def _autoload() -> None:
    from torch_tpu._registration import register

    register()


import torch  # noqa: E402, F401

_autoload()
