"""`torch.tpu.profiler`: what the device adds to `torch.profiler`."""

import contextlib
import os
from collections.abc import Iterator, Mapping

import torch

from torch_tpu import _C

__all__ = ["TpuProfilerConfig", "named_scope"]


@contextlib.contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Names this thread's ops in a `with` block or a function: in traces, dumps and errors."""
    if not isinstance(name, str):
        raise TypeError(f"named_scope expected a str, but got {name!r}")
    if torch.compiler.is_compiling():
        yield
        return
    outer = _C.exchange_scope("")
    try:
        _C.exchange_scope(f"{outer}/{name}" if outer else name)
        with torch.profiler.record_function(name):
            yield
    finally:
        _C.exchange_scope(outer)


class TpuProfilerConfig(torch._C._profiler._ExperimentalConfig):
    """Sets up the plugin's own profiler, as the `experimental_config` of `torch.profiler.profile`.

    Its trace is saved under `run_dir`, or else TORCH_TPU_PROFILE_DIR, in a file whose name begins
    with `worker_rank`. The levels and the experimental options go to the plugin as they are.
    """

    def __init__(
        self,
        *,
        host_tracer_level: int = 2,
        device_tracer_level: int = 1,
        python_tracer_level: int = 0,
        run_dir: str | os.PathLike[str] | None = None,
        worker_rank: str | int | None = None,
        experimental_options: Mapping[str, bool | int | str] | None = None,
        check_experimental_options: bool = True,
    ) -> None:
        levels = host_tracer_level, device_tracer_level, python_tracer_level
        if not all(isinstance(level, int) and 0 <= level <= 3 for level in levels):
            raise ValueError(f"expected the tracers' levels to be from 0 to 3, but got {levels}")
        worker = "" if worker_rank is None else str(worker_rank)
        if os.sep in worker:
            raise ValueError(f"worker_rank is part of a file's name, but got {worker!r}")
        advanced = dict(experimental_options or {})
        for name, value in advanced.items():
            if not isinstance(value, (bool, int, str)):
                raise TypeError(
                    f'the option "{name}" must be a bool, an int or a str, but got {value!r}'
                )
        if advanced:
            advanced["check_experimental_options"] = check_experimental_options
        folder = "" if run_dir is None else os.path.abspath(os.path.expanduser(run_dir))
        options = _C.profile_options(*levels, list(advanced.items()))
        # csrc/torch/device/profiler.cc reads this.
        fields = [field.hex() for field in (os.fsencode(folder), os.fsencode(worker), options)]
        super().__init__(custom_profiler_config=":".join(["torch_tpu", *fields]))
