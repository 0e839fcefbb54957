"""Makes "tpu" a platform of vLLM, which finds it through an entry point.

vLLM keeps its scheduler, its models and its server. worker.py is what it calls.
"""

import torch


def find_platform() -> str | None:
    accelerator = torch.accelerator.current_accelerator()
    is_ours = accelerator is not None and accelerator.type == "tpu"
    return f"{__name__}.platform.TpuPlatform" if is_ours else None
