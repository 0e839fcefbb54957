"""Keeps process groups working for CPU tensors beside an accelerator, and after a restart."""

import datetime
import functools
import os
import time
import uuid
from typing import Any

from torch_tpu._distributed import NAMES


def serve_cpu_tensors_too(module: Any) -> None:
    """Adds Gloo to every group of ours, the default one included."""
    configure = module.BackendConfig.__init__

    @functools.wraps(configure)
    def with_gloo(self: Any, backend: Any) -> None:
        if backend in (module.Backend.UNDEFINED, *NAMES):
            backend = "cpu:gloo,tpu:tpu_dist"
        configure(self, backend)

    module.BackendConfig.__init__ = with_gloo


def keep_a_default_backend(module: Any) -> None:
    create = module._new_process_group_helper

    @functools.wraps(create)
    def with_default(*args: Any, **kwargs: Any) -> Any:
        group, store = create(*args, **kwargs)
        if isinstance(group, module.ProcessGroup) and group.name() == "undefined":
            kinds = module.ProcessGroup.BackendType
            has_gloo = "gloo" in module._world.pg_backend_config[group]
            group._set_default_backend(kinds.GLOO if has_gloo else kinds.CUSTOM)
        return group, store

    module._new_process_group_helper = with_default


def _name_the_attempt(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> str:
    """Any key may be left from an earlier attempt. So each rank asks under a new name of its own,
    and rank 0 answers whatever names it finds, until all have confirmed its answer."""
    own, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    if rank > 0:
        store.set(f"asks/{rank}", own)
        attempt: str = store.get(f"answers/{own}").decode()
        store.set(f"{attempt}/{rank}", "")
        return attempt
    waiting = list(range(1, size))
    while waiting := [other for other in waiting if not store.check([f"{own}/{other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"ranks {waiting} did not join the process group within {timeout}")
        for name in store.multi_get([f"asks/{other}" for other in waiting]):
            store.set(f"answers/{name.decode()}", own)
        time.sleep(0.01)
    return own


def ignore_earlier_attempts(module: Any) -> None:
    create = module._new_process_group_helper

    @functools.wraps(create)
    def in_a_new_place(
        size: int, rank: int, members: Any, backend: Any, store: Any, *rest: Any, **named: Any
    ) -> Any:
        is_ours = backend == module.Backend.UNDEFINED or "tpu" in backend
        if is_ours and not members and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0:
            attempts = module.PrefixStore("attempts/", store)
            store = module.PrefixStore(
                _name_the_attempt(attempts, rank, size, store.timeout), store
            )
        return create(size, rank, members, backend, store, *rest, **named)

    module._new_process_group_helper = in_a_new_place


def batch_messages(module: Any) -> None:
    post = module._batch_p2p

    @functools.wraps(post)
    def as_one_batch(p2p_ops: list[Any], desc: str | None = None) -> Any:
        is_ours = p2p_ops and p2p_ops[0].tensor.device.type == "tpu"
        return module.dist.batch_isend_irecv(p2p_ops) if is_ours else post(p2p_ops, desc)

    module._batch_p2p = as_one_batch


def share_one_group_between_stages(module: Any) -> None:
    """A device has one queue, so a send and a receive that cross must lie in one batch."""
    create = module._PipelineStageBase.__init__

    @functools.wraps(create)
    def with_one_group(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if str(self.device).startswith("tpu"):
            self.p2p_per_edge = False

    module._PipelineStageBase.__init__ = with_one_group
