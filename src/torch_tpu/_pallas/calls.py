"""One call of a JAX function on one device: what it gives, and its export."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from torch_tpu import _C
from torch_tpu._pallas import export, flops

Type = tuple[torch.dtype, tuple[int, ...]]


def _to_jax_dtype(dtype: torch.dtype) -> Any:
    return jnp.dtype(getattr(jnp, str(dtype).removeprefix("torch.")))


def abstract(sizes: Sequence[int], dtype: torch.dtype) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(sizes), _to_jax_dtype(dtype))


@dataclasses.dataclass(frozen=True)
class Call:
    """All that an export depends on."""

    function: Callable[..., Any]
    structure: Any
    # Static values, with their types since 1 == 1.0; and the sizes and dtypes of tensors.
    leaves: tuple[tuple[type, Any], ...]
    chip: str

    @classmethod
    def of(cls, function: Callable[..., Any], args: Any, kwargs: Any, chip: str) -> Self:
        leaves, structure = tree_flatten((args, kwargs))
        # Asking for the value of a symbolic number makes torch.compile specialise on it.
        described = tuple(
            (torch.Tensor, (tuple(map(int, x.shape)), x.dtype))
            if isinstance(x, torch.Tensor)
            else (int, int(x))
            if isinstance(x, torch.SymInt)
            else (type(x), x)
            for x in leaves
        )
        return cls(function, structure, described, chip)

    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        return [abstract(*leaf) for kind, leaf in self.leaves if kind is torch.Tensor]

    def as_returned(self, *arrays: jax.Array) -> Any:
        unused = iter(arrays)
        leaves = [
            next(unused)
            if kind is torch.Tensor
            else _to_jax_dtype(leaf)
            if kind is torch.dtype
            else leaf
            for kind, leaf in self.leaves
        ]
        args, kwargs = tree_unflatten(leaves, self.structure)
        # PyTorch passes lists, which JAX cannot take as static.
        args = [tuple(x) if isinstance(x, list) else x for x in args]
        kwargs = {key: tuple(x) if isinstance(x, list) else x for key, x in kwargs.items()}
        return self.function(*args, **kwargs)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        return list(jax.tree.leaves(self.as_returned(*arrays)))


def _number_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1


@functools.lru_cache(4096)
def traced(call: Call) -> tuple[Any, Any]:
    """Its jaxpr, and how it nests its results."""
    with export.tracing(call.arguments(), call.chip):
        jaxpr, returned = jax.make_jaxpr(call.as_returned, return_shape=True)(*call.arguments())
    return jaxpr, jax.tree.structure(returned)


def results(call: Call) -> list[Type]:
    return [(getattr(torch, x.dtype.name), x.shape) for x in traced(call)[0].out_avals]


@functools.cache
def exported(call: Call, name: str) -> _C.Foreign:
    """It is exported for a TPU on every platform, so that what a TPU refuses fails here too."""
    on_tpu = _C.runs_tpu_kernels()
    for_tpu = export.export(call, call.arguments(), interpreted=False, chip=call.chip)
    portable = (
        "" if on_tpu else export.export(call, call.arguments(), interpreted=True, chip=call.chip)
    )
    number = _number_of(portable + for_tpu)
    work = flops.count(traced(call)[0].jaxpr)
    for_tpu, portable = (export.named(x, f"foreign_{number}") for x in (for_tpu, portable))
    return _C.Foreign(number, for_tpu, portable, work, _number_of(name))


def record(
    name: str,
    call: Call,
    tensors: list[torch.Tensor],
    donated: Sequence[int] = (),
    padded: Call | None = None,
) -> list[torch.Tensor]:
    """With `padded`, the function is exported for those larger sizes."""
    own = padded or call
    own_sizes = [x.shape for x in own.arguments()] + [sizes for _, sizes in results(own)]
    return _C.call_foreign(exported(own, name), tensors, results(call), own_sizes, list(donated))
