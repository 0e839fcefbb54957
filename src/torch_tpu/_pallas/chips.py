"""The chip that kernels are exported for. This does not import JAX."""

import os

from torch_tpu import _C
from torch_tpu._api.hardware import TpuVersion
from torch_tpu._planner import planning

# What JAX calls each.
KINDS = {
    TpuVersion.V4: "TPU v4",
    TpuVersion.V5E: "TPU v5 lite",
    TpuVersion.V5P: "TPU v5p",
    TpuVersion.V6E: "TPU v6 lite",
    TpuVersion.V7: "TPU7x",
    TpuVersion.V8I: "TPU8i",
    TpuVersion.V8T: "TPU8t",
}


def stand_in() -> TpuVersion:
    """Where no chip runs them: the one that is planned or verified for, or else v6e."""
    planned = planning.current_target
    wanted = planned.name if planned else os.environ.get("TORCH_TPU_VERIFY", "")
    name = wanted.strip("\"' ").upper().replace("TPU7X", "V7")
    return next((each for each in TpuVersion if name.startswith(each.name)), TpuVersion.V6E)


def for_export() -> str:
    if not planning.current_target and _C.runs_tpu_kernels():
        return _C.device_kind(-1)
    return KINDS[stand_in()]
