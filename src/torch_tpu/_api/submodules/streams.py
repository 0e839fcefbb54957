"""`torch.tpu.streams`, as `torch.cuda` has it."""

from torch_tpu._api.streams import Event, Stream

__all__ = ["Event", "Stream"]
