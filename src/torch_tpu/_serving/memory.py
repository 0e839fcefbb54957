"""How large a cache of keys and values should be."""

import torch

from torch_tpu import _C
from torch_tpu._api import memory


def cache_bytes(
    model: torch.nn.Module, share: float, *, scratch: int, least: int, most: int
) -> int:
    """What the weights and the `scratch` of a step leave of a `share` of the device, up to `most`.

    Programs depend on the size of the cache, so it does not depend on what happens to be free: a
    second start then finds them on disk. `least` is what the longest request needs.
    """
    _, total = memory.mem_get_info()
    weights = sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
    room = min(int(total * share) - weights - scratch, most)
    # A host has other programs to run.
    return min(room, max(total // 16, least)) if _C.is_host() else room
