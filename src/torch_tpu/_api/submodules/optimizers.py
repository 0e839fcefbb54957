"""`torch.tpu.optimizers`: functional optimisers, and a training step that is one program."""

from torch_tpu._api.optimizers import AdamW, Muon, Optimizer, Sgd
from torch_tpu._api.single_trace import SingleTraceTrainer

__all__ = ["AdamW", "Muon", "Optimizer", "Sgd", "SingleTraceTrainer"]
