"""`torch.tpu.pallas`: kernels written in Pallas, or any JAX function, as PyTorch ops."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch.distributed as dist

from torch_tpu import _patches
from torch_tpu._api.topology import Rank
from torch_tpu._pallas import chips

__all__ = ["get_pallas_mesh", "jax_op"]

_patches.install(wanted_by="torch.tpu.pallas")


def __getattr__(name: str) -> Any:
    if name == "verifier":
        return importlib.import_module(f"{__name__}.verifier")
    raise AttributeError(f"module 'torch.tpu.pallas' has no attribute {name!r}")


def _require_jax(user: str) -> None:
    if importlib.util.find_spec("jax") is None:
        raise ModuleNotFoundError(
            f"{user} needs JAX, which is not installed; run: pip install 'open-torch-tpu[pallas]'",
            name="jax",
        )


def get_pallas_mesh(
    axis_names: str | Sequence[str],
    mesh_shape: Sequence[int] | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> Any:
    """A JAX mesh of the group's ranks, in their order, for `jax_op` and `jax.shard_map`."""
    _require_jax("get_pallas_mesh")
    import jax

    if not dist.is_initialized():
        raise RuntimeError("get_pallas_mesh needs torch.distributed.init_process_group first")
    ranks = dist.get_process_group_ranks(process_group or dist.group.WORLD)
    names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
    shape = tuple(mesh_shape or [len(ranks)])
    if len(shape) != len(names) or min(shape) < 1 or math.prod(shape) != len(ranks):
        raise ValueError(
            f"get_pallas_mesh expected a size for each of {names}, which multiply to the "
            f"{len(ranks)} ranks, but got {mesh_shape}"
        )
    devices = numpy.array([Rank(rank, chips.for_export()) for rank in ranks])
    return jax.sharding.Mesh(devices.reshape(shape), names)


def jax_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    donate_argnums: int | Sequence[int] | None = None,
    padded_dims: Mapping[str, int | Sequence[int]] | None = None,
    mesh: Any = None,
    input_partition_specs: Any = None,
    output_partition_specs: Any = None,
) -> Any:
    """Makes the custom op `name`, such as "my::add", from `fn`. Without `fn`, it is a decorator.

    The annotations of `fn` give the op's schema: a `jax.Array` is a tensor, and anything else is
    static. The tensors of the arguments at `donate_argnums` lose their values in the call.

    `fn` is compiled for each size, unless `padded_dims` names the parameters and their dimensions
    that may be extended with zeros, such as {"x": 0}. That must only extend the results.

    With a `mesh`, each rank gives and gets its shards, as the partition specs say, and `fn` sees
    the whole arrays.
    """
    _require_jax(name)
    if fn is None:
        return functools.partial(
            jax_op,
            name,
            donate_argnums=donate_argnums,
            padded_dims=padded_dims,
            mesh=mesh,
            input_partition_specs=input_partition_specs,
            output_partition_specs=output_partition_specs,
        )
    from torch_tpu._pallas.custom_op import define
    from torch_tpu._pallas.kernel import Kernel

    donated = [donate_argnums] if isinstance(donate_argnums, int) else list(donate_argnums or [])
    kernel = Kernel(name, fn, donated, mesh, input_partition_specs, output_partition_specs)
    return define(kernel, padded_dims or {})
