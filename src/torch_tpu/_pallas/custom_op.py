"""Defines a PyTorch op from a JAX function."""

import collections.abc
import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from torch_tpu._compile import recording_ops
from torch_tpu._pallas.kernel import Kernel, tensors_among
from torch_tpu._pallas.padding import KernelPadding

# By the names of their ops.
kernels: dict[str, Kernel] = {}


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


def define(kernel: Kernel, padded_dims: Mapping[str, int | Sequence[int]]) -> Any:
    name, signature = kernel.name, _signature(kernel.name, kernel.function)
    padding = KernelPadding(name, signature, padded_dims)
    if padded_dims and kernel.has_several_ranks:
        raise ValueError(f"{name} may have padded_dims or a mesh of several devices, but not both")
    container = typing.get_origin(signature.return_annotation)
    count = len(typing.get_args(signature.return_annotation)) if container is tuple else 1

    def types_of(args: Any, kwargs: Any) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        results = kernel.results(kernel.call(args, kwargs))
        if container is not list and len(results) != count:
            raise TypeError(
                f"{name} is annotated to return {count} array(s), but gave {len(results)}"
            )
        return results

    def packed(results: list[torch.Tensor]) -> Any:
        return container(results) if container else results[0]

    def record(*args: Any, **kwargs: Any) -> Any:
        widened = padding.widen(args, kwargs)
        types_of(args, kwargs)
        return packed(kernel.run(args, kwargs, widened))

    def infer(*args: Any, **kwargs: Any) -> Any:
        like = tensors_among(args, kwargs)[0]
        return packed(
            [like.new_empty(shape, dtype=dtype) for dtype, shape in types_of(args, kwargs)]
        )

    record.__signature__ = signature  # type: ignore[attr-defined]
    try:
        op = torch.library.custom_op(name, record, mutates_args=(), device_types="tpu")
    except ValueError as error:
        raise TypeError(f"{name} cannot be made an op: {error}") from error
    op.register_fake(infer)
    kernels[name] = kernel
    # With collectives it must run from Python at every call.
    (recording_ops.discard if kernel.has_several_ranks else recording_ops.add)(name)
    return op
