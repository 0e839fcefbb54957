"""The error for what has no counterpart on our device."""

from torch_tpu._reports import current_place

TRITON = "a Triton kernel runs only on a GPU. Write it in Pallas or Helion, or with PyTorch's ops"


class UnmappedError(RuntimeError):
    @classmethod
    def here(cls, what: str) -> "UnmappedError":
        return cls(f'{current_place()}: this cannot be mapped to "tpu": {what}')


class UnmappedName(UnmappedError, AttributeError):
    """So that `hasattr` says no."""
