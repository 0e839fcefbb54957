"""`torch.tpu.graphs`, as `torch.cuda` has it."""

from torch_tpu._api.graphed_callables import make_graphed_callables
from torch_tpu._api.graphs import TPUGraph, graph, graph_pool_handle, is_current_stream_capturing

__all__ = [
    "TPUGraph",
    "graph",
    "graph_pool_handle",
    "is_current_stream_capturing",
    "make_graphed_callables",
]
