"""`torch.tpu.plan`. What it needs is imported when it is called, to keep `import torch` quick."""

from collections.abc import Callable
from typing import Any

from torch_tpu._planner.report import Plan


def plan(
    step: Callable[..., Any],
    *arguments: Any,
    target: str = "v6e-1",
    prepare: Callable[..., Any] | None = None,
    progress: bool = False,
) -> Plan:
    """Finds what `step(*arguments)` would need on a TPU slice, with no TPU and without running it.

    `step` is a module or a function. It and the arguments are copied, with their tensors on "tpu",
    so they may be on the device "meta" and are left as they were.

    `prepare` is called once with the copied arguments, in a process group that has a rank for each
    chip of the target. It may shard them and make an optimiser. What it returns, if anything,
    becomes the arguments of `step`.
    """
    from torch_tpu._planner import planning, targets

    if not callable(step):
        raise TypeError(f"plan expected a module or a function, but got {type(step).__name__}")
    job = planning.Job(step, arguments, prepare, lambda on: on.devices if prepare else 1, progress)
    return planning.plan_job(job, targets.find(target))
