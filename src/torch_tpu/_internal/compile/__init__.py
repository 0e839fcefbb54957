from torch_tpu._internal.compile._backend import TpuBackend

__all__ = ["TpuBackend"]
