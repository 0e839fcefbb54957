"""`torch.tpu.pallas`: kernels written in Pallas, or any JAX function, as PyTorch ops."""

import functools
import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_tpu import _patches

__all__ = ["jax_op"]

_patches.install(wanted_by="torch.tpu.pallas")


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
    """
    if importlib.util.find_spec("jax") is None:
        raise ModuleNotFoundError(
            f"{name} needs JAX, which is not installed; run: pip install 'open-torch-tpu[pallas]'",
            name="jax",
        )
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
    if mesh is not None and math.prod(mesh.shape.values()) > 1:
        raise NotImplementedError(
            f"{name} is given a mesh of several devices, but a kernel runs on its own rank alone. "
            "Call it on the local shard, and exchange tensors with torch.distributed"
        )
    from torch_tpu._pallas.custom_op import define

    donated = [donate_argnums] if isinstance(donate_argnums, int) else list(donate_argnums or [])
    return define(name, fn, donated, padded_dims or {})
