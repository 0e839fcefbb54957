"""Names that programs bring from other backends, and that have no job here. Each says why."""

from collections.abc import Callable
from typing import Any, NoReturn

_NO_SENSORS = "PJRT reports no sensors; on a TPU host, run tpu-info"
_NO_POOLS = "the plugin owns the device's memory; set_per_process_memory_fraction caps it"
# Of torch.cuda. These are missing, so that `hasattr` tells libraries the truth.
WITHOUT_MEANING = {
    **dict.fromkeys(
        ["clock_rate", "memory_usage", "power_draw", "temperature", "utilization"], _NO_SENSORS
    ),
    **dict.fromkeys(["MemPool", "change_current_allocator", "use_mem_pool"], _NO_POOLS),
    "list_gpu_processes": "a chip belongs to one process at a time",
    "get_gencode_flags": "programs are compiled when they run, for the device at hand",
    "get_stream_from_external": "PJRT shares no streams with other libraries",
}

SPARSE_CORE = (
    "it runs on a TPU's SparseCore, which this backend does not use. Use torch.nn.EmbeddingBag or "
    "torch.nn.Embedding, with sparse=True for sparse updates"
)
LAYOUTS = (
    "XLA chooses the layout of every tensor. To fix one inside a kernel, write it with "
    "torch.tpu.pallas.jax_op"
)
TRANSFERS = (
    "it tunes transfers between windows of memory, which this backend does not make. Use "
    "torch.distributed.batch_isend_irecv, and tune libtpu with LIBTPU_INIT_ARGS"
)

# Google's settings that change nothing here, and what does their job.
OTHER_SETTINGS = {
    "TORCH_TPU_ALLOW_LEGACY_DEVICE_APIS": "those interfaces are always there",
    "TORCH_TPU_DEVICES_PER_HOST": "the count is torchrun's --nproc-per-node, or LOCAL_WORLD_SIZE",
    "TORCH_TPU_ENABLE_DEBUG_CHECKS": "indices are always checked, and TORCH_TPU_LAUNCH_BLOCKING=1 "
    "raises each error at its op",
    "TORCH_TPU_SPMD_HANDSHAKE_STAGE": "ranks always compare the programs that they fuse",
    "TORCH_TPU_TIER2_COMPILATION_CACHE": "TORCH_TPU_CACHE_DIR is the cache that processes share",
    "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT": "set TORCH_TPU_CACHE_DIR to a folder",
}


def refuse(name: str, reason: str) -> NoReturn:
    raise NotImplementedError(f"{name} is not offered: {reason}")


def refused(name: str, reason: str) -> Callable[..., Any]:
    def call(*args: object, **kwargs: object) -> NoReturn:
        refuse(f"torch.tpu.{name}", reason)

    call.__name__ = call.__qualname__ = name.rpartition(".")[2]
    call.__doc__ = f"Raises NotImplementedError: {reason}."
    return call
