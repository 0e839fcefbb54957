"""Defines a PyTorch op from a JAX function."""

import collections.abc
import dataclasses
import functools
import hashlib
import inspect
import os
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torch_tpu import _C
from torch_tpu._compile import recording_ops
from torch_tpu._pallas import export, flops
from torch_tpu._pallas.padding import KernelPadding
from torch_tpu._planner import planning

_CHIPS = {"v4": "TPU v4", "v5e": "TPU v5 lite", "v5p": "TPU v5p", "tpu7x": "TPU7x"}


def _chip() -> str:
    planned = planning.current_target
    if not planned and _C.runs_tpu_kernels():
        return _C.device_kind(-1)
    wanted = (
        planned.name if planned else os.environ.get("TORCH_TPU_VERIFY", "").strip("\"' ").lower()
    )
    return next(
        (kind for name, kind in _CHIPS.items() if wanted.startswith(name)), export.DEFAULT_CHIP
    )


def _to_jax_dtype(dtype: torch.dtype) -> Any:
    return jnp.dtype(getattr(jnp, str(dtype).removeprefix("torch.")))


def _to_torch_annotation(annotation: Any) -> Any:
    if annotation is jax.Array or getattr(annotation, "array_type", None) is jax.Array:
        return torch.Tensor
    if annotation is jnp.dtype:
        return torch.dtype
    origin, items = typing.get_origin(annotation), typing.get_args(annotation)
    translated = tuple(map(_to_torch_annotation, items))
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(lambda a, b: a | b, translated)
    if origin is tuple and items[-1:] == (Ellipsis,):
        return list[translated[0]]  # type: ignore[valid-type]
    if origin in (tuple, list, collections.abc.Sequence):
        return origin[translated]
    return annotation


def _signature(name: str, function: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(function, eval_str=True)
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.annotation is parameter.empty or parameter.annotation is torch.Tensor:
            raise TypeError(
                f"{name}: the parameter `{parameter.name}` must be annotated, as jax.Array or with "
                "a static type such as int, float, bool or str"
            )
        annotation = _to_torch_annotation(parameter.annotation)
        if typing.get_origin(annotation) is tuple and len(set(typing.get_args(annotation))) == 1:
            annotation = list[typing.get_args(annotation)[0]]  # type: ignore[misc]
        parameters.append(parameter.replace(annotation=annotation))
    result = _to_torch_annotation(signature.return_annotation)
    if set(typing.get_args(result) or [result]) != {torch.Tensor}:
        raise TypeError(
            f"{name}: the result must be annotated as jax.Array, or as a tuple or list of them"
        )
    return signature.replace(parameters=parameters, return_annotation=result)


@dataclasses.dataclass(frozen=True)
class _Call:
    """All that an export depends on."""

    function: Callable[..., Any]
    structure: Any
    # Static values, with their types since 1 == 1.0; and the sizes and dtypes of tensors.
    leaves: tuple[tuple[type, Any], ...]
    chip: str

    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(leaf[0], _to_jax_dtype(leaf[1]))
            for kind, leaf in self.leaves
            if kind is torch.Tensor
        ]

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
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
        return list(jax.tree.leaves(self.function(*args, **kwargs)))


def _number_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1


@functools.lru_cache(4096)
def _results(call: _Call) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    with export.tracing(call.arguments(), call.chip):
        results = jax.eval_shape(call, *call.arguments())
    return [(getattr(torch, x.dtype.name), x.shape) for x in results]


@functools.cache
def _exported(call: _Call, name: str) -> _C.Foreign:
    """It is exported for a TPU on every platform, so that what a TPU refuses fails here too."""
    on_tpu = _C.runs_tpu_kernels()
    for_tpu = export.export(call, call.arguments(), interpreted=False, chip=call.chip)
    portable = (
        "" if on_tpu else export.export(call, call.arguments(), interpreted=True, chip=call.chip)
    )
    number = _number_of(portable + for_tpu)
    with export.tracing(call.arguments(), call.chip):
        work = flops.count(jax.make_jaxpr(call)(*call.arguments()).jaxpr)
    for_tpu, portable = (export.named(x, f"foreign_{number}") for x in (for_tpu, portable))
    return _C.Foreign(number, for_tpu, portable, work, _number_of(name))


def _tensors_among(args: Any, kwargs: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]


def define(
    name: str,
    function: Callable[..., Any],
    donate_argnums: list[int],
    padded_dims: Mapping[str, int | Sequence[int]],
) -> Any:
    signature = _signature(name, function)
    padding = KernelPadding(name, signature, padded_dims)
    for number in donate_argnums:
        if not 0 <= number < len(signature.parameters):
            raise ValueError(
                f"{name}: donate_argnums has {number}, "
                f"but there are {len(signature.parameters)} parameters"
            )
    container = typing.get_origin(signature.return_annotation)
    count = len(typing.get_args(signature.return_annotation)) if container is tuple else 1

    def prepare(args: Any, kwargs: Any, exporting: bool) -> _Call:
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
        call = _Call(function, structure, described, _chip())
        try:
            results = _results(call)
            if exporting:
                _exported(call, name)
        except Exception as error:
            raise ValueError(f"JAX cannot export {name} for a TPU: {error}") from error
        if container is not list and len(results) != count:
            raise TypeError(
                f"{name} is annotated to return {count} array(s), but gave {len(results)}"
            )
        return call

    def packed(results: list[torch.Tensor]) -> Any:
        return container(results) if container else results[0]

    def record(*args: Any, **kwargs: Any) -> Any:
        widened = padding.widen(args, kwargs)
        call = prepare(args, kwargs, exporting=not widened)
        own = prepare(*widened, exporting=True) if widened else call
        own_sizes = [x.shape for x in own.arguments()] + [sizes for _, sizes in _results(own)]
        tensors = _tensors_among(args, kwargs)
        given = {id(x) for x in tree_leaves([args[i] for i in donate_argnums if i < len(args)])}
        donated = [i for i, x in enumerate(tensors) if id(x) in given]
        function = _exported(own, name)
        return packed(_C.call_foreign(function, tensors, _results(call), own_sizes, donated))

    def infer(*args: Any, **kwargs: Any) -> Any:
        results = _results(prepare(args, kwargs, exporting=False))
        like = _tensors_among(args, kwargs)[0]
        return packed([like.new_empty(shape, dtype=dtype) for dtype, shape in results])

    record.__signature__ = signature  # type: ignore[attr-defined]
    try:
        op = torch.library.custom_op(name, record, mutates_args=(), device_types="tpu")
    except ValueError as error:
        raise TypeError(f"{name} cannot be made an op: {error}") from error
    op.register_fake(infer)
    recording_ops.add(name)
    return op
