"""`torch.tpu.compiler`: options for XLA."""

from torch_tpu._api.options import custom_compiler_options

__all__ = ["custom_compiler_options"]
