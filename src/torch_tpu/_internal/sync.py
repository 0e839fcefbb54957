from collections.abc import Sequence

import torch

from torch_tpu import _C


def synchronize(
    tensors: torch.Tensor | Sequence[torch.Tensor] | None = None, wait: bool = False
) -> None:
    """Launches all that this thread has pending, which includes the work behind `tensors`."""
    _C.cut()
    if not wait:
        return
    listed = [tensors] if isinstance(tensors, torch.Tensor) else tensors or []
    for index in {x.device.index for x in listed if x.device.type == "tpu"} or [None]:
        torch.accelerator.synchronize(index)
