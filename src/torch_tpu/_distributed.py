"""Registers the backend "tpu_dist" with torch.distributed."""

from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup, PrefixStore

from torch_tpu import _C

NAMES = ("tpu_dist", "tpu")


def create_backend(options: Any, _: object = None) -> Any:
    place = options.group_rank, options.group_size

    def connect(purpose: str) -> Any:
        if _C.in_dry_run():
            return FakeProcessGroup._create_internal(*place)
        return dist.ProcessGroupGloo(PrefixStore(purpose, options.store), *place, options.timeout)

    # Our own, since a checkpoint may be saved through the group's Gloo from another thread.
    data = connect("hosts/")
    talk = connect("talk/") if options.group_size > 1 else data
    ranks = options.global_ranks_in_group
    return _C.create_backend(options.group_id, ranks, options.store, data, talk)


def register() -> None:
    if not dist.is_available():
        return
    for name in NAMES:
        dist.Backend.register_backend(name, create_backend, extended_api=True, devices=["tpu"])
