"""Registers the backend "tpu_dist" with torch.distributed."""

import functools
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup, PrefixStore

from torch_tpu import _C

_NAMES = ("tpu_dist", "tpu")


def create_backend(options: Any, _: object = None) -> Any:
    place = options.group_rank, options.group_size
    hosts: Any
    if _C.rehearsing():
        hosts = FakeProcessGroup._create_internal(*place)
    else:
        # Its own, since a checkpoint may be saved through the group's Gloo from another thread.
        hosts = dist.ProcessGroupGloo(PrefixStore("hosts/", options.store), *place, options.timeout)
    return _C.create_backend(options.group_id, options.global_ranks_in_group, options.store, hosts)


def _serve_cpu_tensors_too() -> None:
    """Adds Gloo to every group of ours, the default one included.

    PyTorch would set up a backend for the accelerator alone, and has no hook to say otherwise.
    """
    config = dist.distributed_c10d.BackendConfig
    configure = config.__init__

    @functools.wraps(configure)
    def with_gloo(self: Any, backend: Any) -> None:
        if backend in (dist.Backend.UNDEFINED, *_NAMES):
            backend = "cpu:gloo,tpu:tpu_dist"
        configure(self, backend)

    config.__init__ = with_gloo  # type: ignore[method-assign]


def _keep_a_default_backend() -> None:
    """Once any backend is registered, PyTorch gives a group such as "cpu:gloo" no default one."""
    c10d = dist.distributed_c10d
    create = c10d._new_process_group_helper

    @functools.wraps(create)
    def with_default(*args: Any, **kwargs: Any) -> Any:
        group, store = create(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup) and group.name() == "undefined":
            kinds = dist.ProcessGroup.BackendType
            has_gloo = "gloo" in c10d._world.pg_backend_config[group]
            group._set_default_backend(kinds.GLOO if has_gloo else kinds.CUSTOM)
        return group, store

    c10d._new_process_group_helper = with_default


def register() -> None:
    if not dist.is_available():
        return
    for name in _NAMES:
        dist.Backend.register_backend(name, create_backend, extended_api=True, devices=["tpu"])
    _serve_cpu_tensors_too()
    _keep_a_default_backend()
