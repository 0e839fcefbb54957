"""Keeps process groups working for CPU tensors, now that there is an accelerator."""

import functools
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
